"""Fitters of amounts, times and vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from batches.columns.cells import read_numbers
from batches.columns.schema import Column, Target
from batches.files.chunk import Chunk
from batches.fit.base import FEWEST_TO_CALL_UNIQUE, Encoding, Fitter
from batches.fit.evidence import TrainingRows
from batches.fit.sketches import IdCounts, Sample
from batches.values.ids import row_keys
from batches.values.numbers import signed_log

_NUMBER_SAMPLE = 2**15
_VECTOR_SAMPLE = 2**11


class NumberFitter(Fitter):
    """Amounts and times: a centre, a scale and quantile buckets."""

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.sample, self.distinct = Sample(_NUMBER_SAMPLE), IdCounts(4096)
        self.offsets: set[float] = set()  # from the row's number: 0 or 1 throughout for a row counter
        self.falls = False  # whether any value is below the one before it

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        self.add_numbers(read_numbers(chunk, self.column), chunk.rows, training)

    def add_numbers(self, numbers: np.ndarray, rows: np.ndarray, training: TrainingRows) -> None:
        if len(self.offsets) < 2:
            self.offsets.update(np.unique(numbers - rows)[:2].tolist())
        self.falls |= bool((numbers[1:] < numbers[:-1]).any())
        self.infinite += int(np.isinf(numbers).sum())
        numbers = numbers[training.mask]
        finite, missing = np.isfinite(numbers), np.isnan(numbers)
        self.sample.add(numbers[finite], training.keys[finite])
        self.evidence.add(numbers, training.keys, training.labels)
        self.distinct.add(row_keys((numbers[~missing] + 0.0).view(np.int64), 2))
        self.missing += int(missing.sum())

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.sample.merge(other.sample)
        self.distinct.merge(other.distinct)
        self.offsets |= other.offsets
        self.falls |= other.falls

    def finish(self) -> None:
        super().finish()
        self.column.distinct = self.distinct.distinct
        counts_rows = self.offsets in ({0}, {1}) and self.sample.seen >= FEWEST_TO_CALL_UNIQUE
        if not self._leave_out_if_constant() and self.column.kind == "numeric" and counts_rows:
            self._leave_out("unique in every row")
        self.set_scale(self.encoding.buckets)

    def set_scale(self, buckets: int) -> None:
        column, values = self.column, np.sort(self.sample.values())
        if not len(values):
            return
        if buckets:
            column.edges = _edges(values, max(buckets, 2)).tolist()
        column.log = column.kind != "timestamp" and _skew(signed_log(values)) < _skew(values) - 0.5
        values = signed_log(values) if column.log else values
        column.center, column.scale = float(values.mean()), float(values.std()) or 1.0


def _edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """Quantiles. Where most rows have one value, as with money spent, they are those of the other rows."""
    distinct, counts = np.unique(values, return_counts=True)
    spike = distinct[counts.argmax()]
    if counts.max() <= len(values) / 2 or len(distinct) < 4 * buckets or buckets < 4:
        return np.unique(np.quantile(values, np.arange(1, buckets) / buckets, method="lower"))
    cuts = np.quantile(values[values != spike], np.arange(1, buckets - 2) / (buckets - 2), method="lower")
    # A bucket ends at its edge, so the value below the spike closes the one before.
    return np.unique([*cuts, *distinct[distinct <= spike][-2:]])


def _skew(values: np.ndarray) -> float:
    return abs(float((((values - values.mean()) / (values.std() or 1.0)) ** 3).mean()))


class VectorFitter(Fitter):
    """A centre and a scale for each of a vector's numbers."""

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.sample = Sample(_VECTOR_SAMPLE)

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        vectors = read_numbers(chunk, self.column)
        self.infinite += int(np.isinf(vectors).sum())
        vectors = vectors[training.mask]
        missing = np.isnan(vectors).all(1)
        self.sample.add(vectors[~missing], training.keys[~missing])
        self.evidence.add(np.where(missing, np.nan, 1.0), training.keys, training.labels)
        self.missing += int(missing.sum())

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.sample.merge(other.sample)

    def finish(self) -> None:
        super().finish()
        vectors = np.ma.masked_invalid(self.sample.values().reshape(-1, self.column.width))
        self.column.centers = np.ma.filled(vectors.mean(0), 0.0).tolist()
        self.column.scales = [scale or 1.0 for scale in np.ma.filled(vectors.std(0), 1.0).tolist()]
