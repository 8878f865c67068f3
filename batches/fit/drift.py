"""Notices when new rows no longer look like the training rows, and words the warnings.

A model scores such rows without complaint, but badly. The signs are many more unknown ids or missing values
than in training, infinite numbers, and rows that have no match in a side table, which is a joined file of
users or items.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from batches.columns.schema import Column, Schema
from batches.errors import shown
from batches.values.ids import MISSING
from batches.values.lists import Bags

_LEAST_RISE = 0.1  # A share must rise by at least this much to get a warning.
_STANDARD_ERRORS = 4.0  # It must also rise by this many standard errors, so that chance does not explain it.
# The variance of a share that was 0 in training would be 0, and a single row of a small file would then get a
# warning. So it is taken to be at least that of a share of about 5%.
_LEAST_VARIANCE = 0.05


class Drift:
    """Counts the values of new rows while they are encoded, and compares them with the training rows'."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.unmatched: Counter[tuple[str, str]] = Counter()  # It counts rows by side table and key.

    def saw_ids(self, column: Column, bags: Bags, table_rows: np.ndarray) -> None:
        """Count a chunk's missing and unknown ids in one column.

        `bags` has the ids' hashes, and `table_rows` their rows. An id that the vocabulary lacks has row 0.
        """
        filled = bags.ids != MISSING
        if column.hashed_rows:
            # A hashed table has a row for any id, and no vocabulary. But `sample` has the smallest hashes of
            # the training ids, so it has every known hash up to its largest. Only those can be checked.
            checkable = filled & (bags.ids <= column.sample.max(initial=MISSING))
            unknown = ~np.isin(bags.ids[checkable], column.sample)
        else:
            unknown = table_rows[filled] == 0
        if bags.lengths is None:
            missing = ~filled
        else:
            missing = bags.lengths == 0
        self.counts[column.name].update(
            rows=len(missing), missing=int(missing.sum()), ids=len(unknown), unknown=int(unknown.sum())
        )

    def saw_numbers(self, column: Column, numbers: np.ndarray) -> None:
        """Count a chunk's missing and infinite numbers in one column."""
        self.counts[column.name].update(infinite=int(np.isinf(numbers).sum()))
        if not column.holds_ids:  # Otherwise `saw_ids` has counted its rows.
            missing = np.isnan(numbers).reshape(len(numbers), -1).all(1)
            self.counts[column.name].update(rows=len(missing), missing=int(missing.sum()))

    def merge(self, other: Drift) -> None:
        for name, counts in other.counts.items():
            self.counts[name].update(counts)
        self.unmatched.update(other.unmatched)

    def warnings(self, schema: Schema) -> list[str]:
        """Return a warning for each way in which the rows seen differ from the schema's training rows."""
        warnings = [no_match(*join, count) for join, count in self.unmatched.items() if count]
        for column in schema.inputs:
            counts = self.counts[column.name]
            name = shown(column.name)
            if _far_above(counts["unknown"], counts["ids"], column.unknown_share):
                share = _as_percentage(counts["unknown"], counts["ids"])
                warnings.append(
                    f"changed data: {share} of the ids in column {name} are unknown, against "
                    f"{column.unknown_share:.0%} in training; they are new, or respelled, as 7 for 007"
                )
            missing_share = column.missing / max(schema.fitted_rows, 1)
            if _far_above(counts["missing"], counts["rows"], missing_share):
                share = _as_percentage(counts["missing"], counts["rows"])
                warnings.append(
                    f"changed data: {share} of the values in column {name} are missing, against "
                    f"{missing_share:.0%} in training"
                )
            if counts["infinite"]:
                warnings.append(clipped(column, counts["infinite"]))
        return warnings


def no_match(table: str, key: str, count: int) -> str:
    """Return the warning for rows that have no match in a side table."""
    rows = "rows have"
    if count == 1:
        rows = "row has"
    return f"{count:,} {rows} no match in {table} by {shown(key)}, so its columns are empty there"


def clipped(column: Column, count: int) -> str:
    """Return the note for a column's infinite numbers."""
    numbers = "numbers were"
    if count == 1:
        numbers = "number was"
    return f"column {shown(column.name)}: {count:,} infinite {numbers} clipped"


def _far_above(count: int, total: int, expected: float) -> bool:
    """Return whether `count / total` exceeds the expected share beyond chance, and enough to matter."""
    if not total:
        return False
    error = math.sqrt(max(expected * (1 - expected), _LEAST_VARIANCE) / total)
    # A rise matters if it doubles the share, or takes it halfway to all rows.
    matters = max(_LEAST_RISE, min(expected, (1 - expected) / 2))
    return count / total - expected > max(matters, _STANDARD_ERRORS * error)


def _as_percentage(count: int, total: int) -> str:
    """Word a share for a warning. One that is not quite all is never rounded up to 100%."""
    if count == total:
        return "all"
    return f"{min(count / total, 0.99):.0%}"
