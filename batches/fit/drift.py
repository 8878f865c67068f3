"""Whether new rows still look like the training rows: unknown ids, missing values, infinite numbers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from batches.columns.schema import Column, Schema
from batches.errors import shown
from batches.values.ids import MISSING
from batches.values.lists import Bags

_LEAST_RISE = 0.1  # of a share
_STANDARD_ERRORS = 4.0


class Drift:
    """Counts what an Encoder sees, column by column, and compares it with the schema's training rows."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.unmatched: Counter[tuple[str, str]] = Counter()  # rows, by side table and key

    def saw_ids(self, column: Column, bags: Bags, table_rows: np.ndarray) -> None:
        filled = bags.ids != MISSING
        if column.hashed_rows:
            # A hashed table has a row for any id, so only those in the stored sample's range can be told.
            told = filled & (bags.ids <= column.sample.max(initial=MISSING))
            unknown = ~np.isin(bags.ids[told], column.sample)
        else:
            unknown = table_rows[filled] == 0
        missing = ~filled if bags.lengths is None else bags.lengths == 0
        self.counts[column.name].update(
            rows=len(missing), missing=int(missing.sum()), ids=len(unknown), unknown=int(unknown.sum())
        )

    def saw_numbers(self, column: Column, numbers: np.ndarray) -> None:
        self.counts[column.name].update(infinite=int(np.isinf(numbers).sum()))
        if not column.holds_ids:  # else its rows have been counted
            missing = np.isnan(numbers).reshape(len(numbers), -1).all(1)
            self.counts[column.name].update(rows=len(missing), missing=int(missing.sum()))

    def merge(self, other: Drift) -> None:
        for name, counts in other.counts.items():
            self.counts[name].update(counts)
        self.unmatched.update(other.unmatched)

    def warnings(self, schema: Schema) -> list[str]:
        found = [no_match(*join, count) for join, count in self.unmatched.items() if count]
        for column in schema.inputs:
            counts, name = self.counts[column.name], shown(column.name)
            if _far_above(counts["unknown"], counts["ids"], column.unknown_share):
                share = _share(counts["unknown"], counts["ids"])
                found.append(
                    f"changed data: {share} of the ids in column {name} are unknown, against "
                    f"{column.unknown_share:.0%} in training; they are new, or respelled, as 7 for 007"
                )
            missing_share = column.missing / max(schema.fitted_rows, 1)
            if _far_above(counts["missing"], counts["rows"], missing_share):
                share = _share(counts["missing"], counts["rows"])
                found.append(
                    f"changed data: {share} of the values in column {name} are missing, against "
                    f"{missing_share:.0%} in training"
                )
            if counts["infinite"]:
                found.append(clipped(column, counts["infinite"]))
        return found


def no_match(table: str, key: str, count: int) -> str:
    rows = "row has" if count == 1 else "rows have"
    return f"{count:,} {rows} no match in {table} by {shown(key)}, so its columns are empty there"


def clipped(column: Column, count: int) -> str:
    numbers = "number was" if count == 1 else "numbers were"
    return f"column {shown(column.name)}: {count:,} infinite {numbers} clipped"


def _far_above(count: int, total: int, expected: float) -> bool:
    """By a margin that matters, and that chance does not explain in a small file."""
    if not total:
        return False
    error = math.sqrt(max(expected * (1 - expected), 0.05) / total)
    matters = max(_LEAST_RISE, min(expected, (1 - expected) / 2))  # twice the share, or halfway to all
    return count / total - expected > max(matters, _STANDARD_ERRORS * error)


def _share(count: int, total: int) -> str:
    return "all" if count == total else f"{min(count / total, 0.99):.0%}"
