"""One pass that fits every column of a schema."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from batches.drift import clipped
from batches.errors import DataError, shown
from batches.files.chunk import Chunk
from batches.fit.base import Encoding, Fitter, WeightFitter
from batches.fit.evidence import TrainingRows
from batches.fit.ids import IdFitter, WholeNumberFitter
from batches.fit.numbers import NumberFitter, VectorFitter
from batches.schema import FEATURE_KINDS, Column, Schema
from batches.shares import Chooser
from batches.values.ids import row_keys
from batches.values.numbers import to_signs

FITTERS: dict[str, type[Fitter]] = {
    "weight": WeightFitter,
    "numeric": NumberFitter,
    "timestamp": NumberFitter,
    "vector": VectorFitter,
    "categorical": IdFitter,
    "list": IdFitter,
}


class Fitted(NamedTuple):
    """A finished column, and what there is to say about it."""

    column: Column
    notes: list[str]
    warnings: list[str]


class SchemaFitter:
    """A fitter for each column, and the counts of rows and labels. The kinds of `asked` columns stand."""

    def __init__(
        self, schema: Schema, encoding: Encoding, asked: Collection[str], rows: Chooser | None
    ) -> None:
        self._schema, self._rows = schema, rows
        self.fitters = [
            (WholeNumberFitter if column.amount else FITTERS[column.kind])(
                column, encoding, column.name in asked
            )
            for column in schema.columns
            if column.kind in FITTERS
        ]
        self.rows = self.training_rows = self.positives = 0
        self.negatives: dict[float, tuple[int, str]] = {}  # 0 and -1 -> the row where each is first seen

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_rows": None}  # it may be a lambda, and merging does not need it

    def add(self, chunk: Chunk) -> None:
        mask = np.ones(len(chunk), bool) if self._rows is None else self._rows(chunk.rows)
        labels = self._labels(chunk, self._schema.label)[mask] if self._schema.label is not None else None
        training = TrainingRows(mask, row_keys(chunk.rows[mask], 1), labels)
        self.rows += len(chunk)
        self.training_rows += int(mask.sum())
        self.positives += 0 if labels is None else int(labels.sum())
        for fitter in self.fitters:
            fitter.add(chunk, training)

    def _labels(self, chunk: Chunk, name: str) -> np.ndarray:
        signs = chunk.parse(name, to_signs)
        for sign in (0, -1):
            if sign not in self.negatives and (signs == sign).any():
                index = int(np.argmax(signs == sign))
                self.negatives[sign] = int(chunk.rows[index]), chunk.where(index, name)
        return signs > 0

    def merge(self, other: SchemaFitter) -> None:
        self.rows += other.rows
        self.training_rows += other.training_rows
        self.positives += other.positives
        for sign, place in other.negatives.items():
            self.negatives[sign] = min(place, self.negatives.get(sign, place))
        for ours, theirs in zip(self.fitters, other.fitters, strict=True):
            ours.merge(theirs)

    def by_columns(self, count: int) -> list[SchemaFitter]:
        """`count` pieces, each with the totals and with some of the columns."""
        pieces = [copy.copy(self) for _ in range(count)]
        for index, piece in enumerate(pieces):
            piece.fitters = self.fitters[index::count]
        return pieces

    def finish_columns(self) -> list[Fitted]:
        if len(self.negatives) > 1:
            _, where = max(self.negatives.values())
            raise DataError(
                f"{where}: the labels have both 0 and -1; use 0/1 or -1/1, and drop unlabelled rows"
            )
        classes = (self.training_rows - self.positives, self.positives)
        return [_finished(fitter, classes) for fitter in self.fitters]

    def schema(self, fitted: list[Fitted]) -> Schema:
        """From the finished columns of all pieces."""
        by_name = {each.column.name: each for each in fitted}
        found = [by_name.get(column.name, Fitted(column, [], [])) for column in self._schema.columns]
        schema = dataclasses.replace(
            self._schema,
            columns=[each.column for each in found],
            rows=self.rows,
            fitted_rows=self.training_rows,
            notes=self._schema.notes + [note for each in found for note in each.notes],
            warnings=[warning for each in found for warning in each.warnings],
        )
        if schema.label is not None and self.training_rows:
            schema.positive_rate = self.positives / self.training_rows
            schema[schema.label].distinct = 1 + (0 < schema.positive_rate < 1)
        return schema


def _finished(fitter: Fitter, classes: tuple[int, int]) -> Fitted:
    fitter.finish()
    column, warnings = fitter.column, []
    notes = [note for _, note in sorted(fitter.notes)[:1]]
    if column.infinite:
        notes.append(clipped(column, column.infinite))
    if column.kind in FEATURE_KINDS and (why := fitter.by_class.leak(classes, column.kind != "list")):
        warnings.append(
            f"a likely leak in column {shown(column.name)}: {why}. If it is not known at the time of the "
            "prediction, leave it out with --ignore"
        )
    return Fitted(column, notes, warnings)
