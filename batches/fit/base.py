"""What all fitters share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from batches.columns.cells import read_weights
from batches.columns.schema import Column, Target
from batches.errors import DataError
from batches.files.chunk import Chunk
from batches.fit.evidence import TrainingRows
from batches.fit.leaks import Evidence

FEWEST_TO_CALL_UNIQUE = 20


@dataclass(frozen=True)
class Encoding:
    """How values become table rows.

    An id seen fewer than `min_count` times shares the row for unknown ids. A column with more than
    `max_vocabulary` ids is hashed, into at most `max_table_rows` rows. A number is normalised and also
    falls into one of at most `buckets` quantile buckets (0: none).
    """

    min_count: int = 2
    max_vocabulary: int = 100_000
    max_table_rows: int = 1_000_000
    buckets: int = 16

    def __post_init__(self) -> None:
        for name, least in (("min_count", 1), ("max_vocabulary", 0), ("max_table_rows", 1), ("buckets", 0)):
            if not least <= getattr(self, name) < 2**31:
                raise DataError(f"{name} must be from {least} to {2**31 - 1}, not {getattr(self, name)}")


class Fitter:
    """Gathers one column's statistics. `asked` is whether the user chose its kind, which then stands.

    Each reader has its own, and they are merged. So only `finish` may write to the column.
    """

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        self.column, self.encoding, self.asked = column, encoding, asked
        self.evidence = Evidence(targets)
        self.notes: list[tuple[int, str]] = []  # each with its row; only the earliest is shown
        self.rows = self.missing = self.infinite = 0

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        self.evidence.merge(other.evidence)
        self.notes += other.notes
        self.rows += other.rows
        self.missing += other.missing
        self.infinite += other.infinite

    def finish(self) -> None:
        """Writes the results into the column."""
        self.column.missing, self.column.infinite = self.missing, self.infinite

    def _leave_out(self, reason: str) -> None:
        if not self.asked:
            self.column.kind, self.column.reason = "ignored", reason

    def _leave_out_if_constant(self) -> bool:
        if constant := self.column.distinct + (self.missing > 0) < 2:
            self._leave_out("one value" if self.column.distinct else "empty")
        return constant


class WeightFitter(Fitter):
    """Weights are only checked."""

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        read_weights(chunk, self.column.name)
