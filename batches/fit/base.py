"""`Fitter`, the base class that collects one column's statistics, and `Encoding`, the options for it."""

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

FEWEST_TO_CALL_UNIQUE = 20  # With fewer rows, a column may have a different value in each by chance.


@dataclass(frozen=True)
class Encoding:
    """The options that decide how values become rows of embedding tables.

    An id seen fewer than `min_count` times shares the row for unknown ids. A column with more than
    `max_vocabulary` ids is hashed, into at most `max_table_rows` rows. A number is normalised and also falls
    into one of at most `buckets` quantile buckets (0: none).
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
    """Collects one column's statistics. If the user `asked` for the column's kind, that is never changed.

    Each thread and rank that reads the data has a fitter of its own, and they are merged at the end. They
    share the column, so only `finish` may write to it.
    """

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        self.column = column
        self.encoding = encoding
        self.asked = asked
        self.evidence = Evidence(targets)  # This samples the column beside the labels, to find a leak.
        self.notes: list[tuple[int, str]] = []  # Each has its row's number, and only the earliest is shown.
        self.rows = self.missing = self.infinite = 0

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        """Check all the chunk's values of this column, and count those of its `training` rows."""
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Add the statistics that another fitter has collected for the same column."""
        self.evidence.merge(other.evidence)
        self.notes += other.notes
        self.rows += other.rows
        self.missing += other.missing
        self.infinite += other.infinite

    def finish(self) -> None:
        """Write the results into the column."""
        self.column.missing = self.missing
        self.column.infinite = self.infinite

    def _leave_out(self, reason: str) -> None:
        """Mark the column as ignored, unless the user asked for its kind."""
        if not self.asked:
            self.column.kind = "ignored"
            self.column.reason = reason

    def _leave_out_if_constant(self) -> bool:
        """Ignore the column if it has the same value in every row, and return whether it has."""
        if self.column.distinct + (self.missing > 0) >= 2:
            return False
        if self.column.distinct:
            self._leave_out("one value")
        else:
            self._leave_out("empty")
        return True


class WeightFitter(Fitter):
    """Checks the rows' weights. They need no statistics."""

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        read_weights(chunk, self.column.name)
