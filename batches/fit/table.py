"""Fits all the columns of a schema in one pass over the data.

`infer_schema` gives each thread and rank a `SchemaFitter`, and merges them. It hands each chunk of rows to a
*fitter* for each column and each label, which collects statistics, and at the end builds the finished schema.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from batches.columns.labels import read_labels
from batches.columns.schema import FEATURE_KINDS, Column, Schema, Target
from batches.errors import shown
from batches.files.chunk import Chunk
from batches.fit.base import Encoding, Fitter, WeightFitter
from batches.fit.drift import clipped
from batches.fit.evidence import TrainingRows
from batches.fit.ids import IdFitter, ItemFitter, WholeNumberFitter
from batches.fit.labels import LabelFitter
from batches.fit.numbers import NumberFitter, VectorFitter
from batches.loading.shares import Chooser
from batches.values.ids import Salt, row_keys

FITTERS: dict[str, type[Fitter]] = {
    "weight": WeightFitter,
    "numeric": NumberFitter,
    "timestamp": NumberFitter,
    "vector": VectorFitter,
    "categorical": IdFitter,
    "list": IdFitter,
}


class Fitted(NamedTuple):
    """A fitted column, with the notes and warnings about it."""

    column: Column
    notes: list[str]
    warnings: list[str]


class SchemaFitter:
    """Has a fitter for each column and label.

    The kinds of the `asked` columns are the user's choice, and are never changed. `rows` chooses the training
    rows by their numbers.
    """

    def __init__(
        self, schema: Schema, encoding: Encoding, asked: Collection[str], rows: Chooser | None
    ) -> None:
        self._schema = schema
        self._is_training = rows
        self.fitters = [
            _fitter_of(column, schema, encoding, column.name in asked)
            for column in schema.columns
            if column.kind in FITTERS
        ]
        self.label_fitters = [LabelFitter(target) for target in schema.targets]
        self.rows = self.training_rows = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_is_training": None}  # A lambda cannot be pickled, and merging needs none.

    def add(self, chunk: Chunk) -> None:
        if self._is_training is None:
            mask = np.ones(len(chunk), bool)
        else:
            mask = self._is_training(chunk.rows)
        keys = row_keys(chunk.rows[mask], Salt.FITTED_SAMPLE)
        training_labels = None
        if self.label_fitters:
            labels = read_labels(chunk, self._schema.targets)
            for label_fitter, values in zip(self.label_fitters, labels.T, strict=True):
                label_fitter.add(chunk, values, mask, keys)
            training_labels = labels[mask]
        self.rows += len(chunk)
        self.training_rows += int(mask.sum())
        for fitter in self.fitters:
            fitter.add(chunk, TrainingRows(mask, keys, training_labels))

    def merge(self, other: SchemaFitter) -> None:
        self.rows += other.rows
        self.training_rows += other.training_rows
        for label_fitter, others in zip(self.label_fitters, other.label_fitters, strict=True):
            label_fitter.merge(others)
        for ours, theirs in zip(self.fitters, other.fitters, strict=True):
            ours.merge(theirs)

    def by_columns(self, count: int) -> list[SchemaFitter]:
        """Divide the fitters into `count` pieces, one for each rank to finish. Every piece has the totals."""
        pieces = [copy.copy(self) for _ in range(count)]
        for index, piece in enumerate(pieces):
            piece.fitters = self.fitters[index::count]
        return pieces

    def finish_columns(self) -> list[Fitted]:
        """Finish this piece's columns, and check each for leaks."""
        targets = [label_fitter.finished() for label_fitter in self.label_fitters]
        return [_finished(fitter, targets) for fitter in self.fitters]

    def schema(self, fitted: list[Fitted]) -> Schema:
        """Return the finished schema, given the fitted columns of all pieces."""
        by_name = {each.column.name: each for each in fitted}
        in_order = [by_name.get(column.name, Fitted(column, [], [])) for column in self._schema.columns]
        schema = dataclasses.replace(
            self._schema,
            columns=[each.column for each in in_order],
            rows=self.rows,
            fitted_rows=self.training_rows,
            notes=self._schema.notes + [note for each in in_order for note in each.notes],
            warnings=[warning for each in in_order for warning in each.warnings],
            targets=[label_fitter.finished() for label_fitter in self.label_fitters],
        )
        for target in schema.targets:
            if target.kind == "binary" and target.rows and not target.comparison:
                schema[target.column].distinct = 1 + (0 < target.mean < 1)
                schema[target.column].missing = self.training_rows - target.rows
        if schema.one_binary_label and self.training_rows:
            schema.positive_rate = schema.targets[0].mean
        schema.share_vocabularies()
        return schema


def _fitter_of(column: Column, schema: Schema, encoding: Encoding, asked: bool) -> Fitter:
    if histories := [other for other in schema.columns if other.history_of == column.name]:
        return ItemFitter(column, encoding, histories, schema.targets)
    if column.amount:  # These whole numbers could be ids or amounts.
        return WholeNumberFitter(column, encoding, asked, schema.targets)
    return FITTERS[column.kind](column, encoding, asked, schema.targets)


def _finished(fitter: Fitter, targets: list[Target]) -> Fitted:
    fitter.finish()
    column = fitter.column
    notes = [note for _, note in sorted(fitter.notes)[:1]]
    if column.infinite:
        notes.append(clipped(column, column.infinite))
    return Fitted(column, notes, _leak_warnings(fitter, targets))


def _leak_warnings(fitter: Fitter, targets: list[Target]) -> list[str]:
    def opening(name: str, target: Target) -> str:
        of_label = ""
        if len(targets) > 1:
            of_label = f", for the label {shown(target.name)}"
        return f"a likely leak in column {shown(name)}{of_label}"

    column = fitter.column
    warnings = []
    if column.kind in FEATURE_KINDS and (
        leak := fitter.evidence.leak(targets, one_value_a_row=column.kind != "list")
    ):
        warnings.append(
            f"{opening(column.name, leak[0])}: {leak[1]}. If it is not known at the time of the prediction, "
            "leave it out with --ignore"
        )
    if not isinstance(fitter, ItemFitter):
        return warnings
    for name, evidence in fitter.candidate_in_history.items():
        if leak := evidence.leak(targets):
            warnings.append(
                f"{opening(name, leak[0])}: whether the history holds the row's own item gives the label "
                "away. A history must hold only what came before its row"
            )
    return warnings
