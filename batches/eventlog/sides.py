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

from batches.columns.cells import read_value_hashes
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
    # For each side, this has the number of each event's user or item, which is here called its key.
    keys_of_events = {"user": log.user_of_event, "item": log.item_of_event}
    sizes = {"user": len(log.users), "item": len(log.items)}
    # This has each key's first value as an odd hash, so that 0 can stand for a key not seen yet.
    first_hashes = {
        (column.name, side): np.zeros(sizes[side], np.uint64) for column in columns for side in keys_of_events
    }
    agreeing: Counter[tuple[str, str]] = Counter()

    for all_rows in source.chunks([column.name for column in columns]):
        # A row without a user is no event, and is skipped.
        event_index = np.searchsorted(log.rows, all_rows.rows).clip(max=len(log.rows) - 1)
        is_event = log.rows[event_index] == all_rows.rows
        if not is_event.any():
            continue
        chunk = all_rows.take(is_event)
        for column in columns:
            hashes = read_value_hashes(chunk, column) | np.uint64(1)
            for side, key_of_event in keys_of_events.items():
                keys = key_of_event[event_index[is_event]]
                first_hash_of = first_hashes[column.name, side]
                is_unseen = first_hash_of[keys] == 0
                # Of several assignments to one key NumPy keeps the last. In reverse, that is the first row's.
                first_hash_of[keys[is_unseen][::-1]] = hashes[is_unseen][::-1]
                agreeing[column.name, side] += int((first_hash_of[keys] == hashes).sum())

    events = len(log.rows)
    return {
        column.name: Agreement(agreeing[column.name, "user"] / events, agreeing[column.name, "item"] / events)
        for column in columns
    }
