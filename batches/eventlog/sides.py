"""Measures whether a column of an event log describes the user, the item, or neither.

An event log has a row for each interaction of a user with an item, which are its two *sides*. A column
describes the item if each item has one value of it, as a brand does. The two-tower model and `recommend` need
to know that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batches.columns.cells import read_marks
from batches.columns.schema import Column
from batches.eventlog.reading import EventLog
from batches.files.source import Source


class Agreement(NamedTuple):
    """How constant a column is for each user, and for each item.

    `user` is the share of events whose value equals that in the same user's first row. `item` is the same for
    items.
    """

    user: float
    item: float


def agreements(source: Source, columns: Sequence[Column], log: EventLog) -> dict[str, Agreement]:
    """Return each column's Agreement. `user` is 1 if no user has two values, and likewise `item`."""
    if not columns:
        return {}
    owners = {"user": log.owners, "item": log.sequence}
    sizes = {"user": len(log.users), "item": len(log.items)}
    # A value is kept as an odd hash, so that 0 can stand for a user or an item not seen yet.
    firsts = {(column.name, side): np.zeros(sizes[side], np.uint64) for column in columns for side in owners}
    agreeing: Counter[tuple[str, str]] = Counter()

    for whole in source.chunks([column.name for column in columns]):
        at = np.searchsorted(log.rows, whole.rows).clip(max=len(log.rows) - 1)
        is_event = log.rows[at] == whole.rows
        if not is_event.any():
            continue
        chunk = whole.take(is_event)
        for column in columns:
            marks = read_marks(chunk, column) | np.uint64(1)
            for side, of_event in owners.items():
                own = of_event[at[is_event]]
                first = firsts[column.name, side]
                new = first[own] == 0
                first[own[new][::-1]] = marks[new][::-1]
                agreeing[column.name, side] += int((first[own] == marks).sum())

    events = len(log.rows)
    return {
        column.name: Agreement(agreeing[column.name, "user"] / events, agreeing[column.name, "item"] / events)
        for column in columns
    }
