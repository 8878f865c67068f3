"""Fits the columns that hold amounts, times or vectors, which need a centre, a scale and perhaps buckets."""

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
from batches.values.ids import Salt, row_keys
from batches.values.numbers import signed_log

_NUMBER_SAMPLE = 2**15
_VECTOR_SAMPLE = 2**11
_LEAST_SKEW_REMOVED = 0.5  # A column goes through a log only if that lowers its skewness by this much.


class NumberFitter(Fitter):
    """Samples a column of amounts or times, to find its centre, its scale and its quantile buckets."""

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.sample = Sample(_NUMBER_SAMPLE)
        self.distinct = IdCounts(4096)
        # An offset is a value less its row's number. A column that counts the rows has only 0, or only 1.
        self.offsets: set[float] = set()
        self._falls_in_a_chunk = False
        # While no chunk has fallen, this collects each one's first row number, first value and last value.
        self._chunk_ends: list[tuple[int, float, float]] = []

    @property
    def ever_falls(self) -> bool:
        """Whether any value is below the one before it, however the rows were divided into chunks."""
        in_order = np.array([values for _, *values in sorted(self._chunk_ends)]).ravel()
        return self._falls_in_a_chunk or _falls(in_order)

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        self.add_numbers(read_numbers(chunk, self.column), chunk.rows, training)

    def add_numbers(self, numbers: np.ndarray, rows: np.ndarray, training: TrainingRows) -> None:
        """Count numbers that have been parsed already. `rows` has their row numbers."""
        if len(self.offsets) < 2:
            self.offsets.update(np.unique(numbers - rows)[:2].tolist())
        self._note_order(numbers[~np.isnan(numbers)], rows)
        self.infinite += int(np.isinf(numbers).sum())
        numbers = numbers[training.mask]
        finite = np.isfinite(numbers)
        missing = np.isnan(numbers)
        self.sample.add(numbers[finite], training.keys[finite])
        self.evidence.add(numbers, training.keys, training.labels)
        bits = (numbers[~missing] + 0.0).view(np.int64)  # Adding 0.0 turns -0.0 into 0.0.
        self.distinct.add(row_keys(bits, Salt.DISTINCT_NUMBERS))
        self.missing += int(missing.sum())

    def _note_order(self, values: np.ndarray, rows: np.ndarray) -> None:
        self._falls_in_a_chunk |= _falls(values)
        if len(values) and not self._falls_in_a_chunk:
            self._chunk_ends.append((int(rows[0]), float(values[0]), float(values[-1])))

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.sample.merge(other.sample)
        self.distinct.merge(other.distinct)
        self.offsets |= other.offsets
        self._falls_in_a_chunk |= other._falls_in_a_chunk
        self._chunk_ends += other._chunk_ends

    def finish(self) -> None:
        super().finish()
        self.column.distinct = self.distinct.distinct
        counts_rows = self.offsets in ({0}, {1}) and self.sample.seen >= FEWEST_TO_CALL_UNIQUE
        if not self._leave_out_if_constant() and self.column.kind == "numeric" and counts_rows:
            self._leave_out("unique in every row")
        self.set_scale(self.encoding.buckets)

    def set_scale(self, buckets: int) -> None:
        """Write the column's centre, scale and bucket edges, and whether a log makes it less skewed."""
        column = self.column
        values = np.sort(self.sample.values())
        if not len(values):
            return
        if buckets:
            column.edges = _edges(values, max(buckets, 2)).tolist()
        column.log = (
            column.kind != "timestamp" and _skew(signed_log(values)) < _skew(values) - _LEAST_SKEW_REMOVED
        )
        if column.log:
            values = signed_log(values)
        column.center = float(values.mean())
        column.scale = float(values.std()) or 1.0


def _falls(values: np.ndarray) -> bool:
    return bool((values[1:] < values[:-1]).any())


def _edges(values: np.ndarray, buckets: int) -> np.ndarray:
    """Return the edges of quantile buckets for sorted values.

    If most rows have one value, as 0 for money spent, that value gets one bucket and the other rows share the
    rest.
    """
    distinct, counts = np.unique(values, return_counts=True)
    commonest = distinct[counts.argmax()]
    if counts.max() <= len(values) / 2 or len(distinct) < 4 * buckets or buckets < 4:
        return np.unique(np.quantile(values, np.arange(1, buckets) / buckets, method="lower"))
    cuts = np.quantile(values[values != commonest], np.arange(1, buckets - 2) / (buckets - 2), method="lower")
    # A bucket ends at its edge, so the value below the commonest closes the one before.
    return np.unique([*cuts, *distinct[distinct <= commonest][-2:]])


def _skew(values: np.ndarray) -> float:
    return abs(float((((values - values.mean()) / (values.std() or 1.0)) ** 3).mean()))


class VectorFitter(Fitter):
    """Samples a column of vectors, to find a centre and a scale for each element."""

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.sample = Sample(_VECTOR_SAMPLE)

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        vectors = read_numbers(chunk, self.column)
        self.infinite += int(np.isinf(vectors).sum())
        vectors = vectors[training.mask]
        missing = np.isnan(vectors).all(1)
        self.sample.add(vectors[~missing], training.keys[~missing])
        # Of a vector, only whether it is there is checked for a leak of the label.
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
