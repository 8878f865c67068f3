"""Reads a log with a row for each event, and turns it into `Events`.

`read_events` does it all in one call. The command line uses `EventLog`, which also has each event's row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.columns import names
from batches.columns.schema import Column, Schema
from batches.errors import DataError, shown
from batches.eventlog.attributes import Attributes
from batches.eventlog.events import Events, grouped
from batches.eventlog.times import read_times, time_columns
from batches.files.chunk import Chunk
from batches.files.source import Source, as_source
from batches.values.ids import id_text
from batches.values.text import HIVE_NULL, is_empty, is_missing, refuse


@dataclass
class EventLog:
    """A log's events in the order of its rows.

    `users` and `items` have the distinct ids. They are sorted, so the order of the rows does not change them.
    `user_of_event` and `item_of_event` have each event's places in those two, and `rows` its row in the
    source. `guests` counts the rows that were skipped because they have no user.
    """

    users: pa.Array
    items: pa.Array
    rows: np.ndarray
    user_of_event: np.ndarray
    item_of_event: np.ndarray
    times: np.ndarray
    guests: int

    @classmethod
    def read(cls, source: Source, user: str, item: str, time: Sequence[Column]) -> EventLog:
        """Read the user, the item and the time of every row that has a user."""
        users = []
        items = []
        rows = []
        times = []
        guests = 0
        for with_guests in source.chunks([user, item, *(column.name for column in time)]):
            chunk = without_guests(with_guests, user)
            guests += len(with_guests) - len(chunk)
            if len(chunk):
                users.append(read_names(chunk, user))
                items.append(read_names(chunk, item))
                rows.append(chunk.rows)
                times.append(read_times(chunk, time))
        if not rows:
            problem = "no rows of data"
            if guests:
                problem = f"no row has a user in column {shown(user)}"
            raise DataError(f"{source.name}: {problem}")
        user_ids, user_of_event = _numbered(users)
        item_ids, item_of_event = _numbered(items)
        return cls(
            users=user_ids,
            items=item_ids,
            rows=np.concatenate(rows),
            user_of_event=user_of_event,
            item_of_event=item_of_event,
            times=np.concatenate(times),
            guests=guests,
        )

    def events(self, source: Source, schema: Schema | None = None) -> Events:
        """Return the events grouped by user.

        With `schema`, users and items get the columns of their last row.
        """
        events = grouped(self.users, self.items, self.user_of_event, self.item_of_event, self.times)
        if schema is not None:
            events.user_columns = Attributes.read(
                source, schema, "user", self.rows[last_rows(self.user_of_event)]
            )
            events.item_columns = Attributes.read(
                source, schema, "item", self.rows[last_rows(self.item_of_event)]
            )
        return events


def read_events(data: Any, user: str, item: str, time: str | Sequence[str] | None = None) -> Events:
    """Read whatever Source takes, in order of `time`, or of the log's one time column, or of the rows.

    `time` may name several columns, the most significant first. Rows with no user are skipped.
    """
    source = as_source(data)
    user, item = names.match([user, item], source.names, source.name)
    if isinstance(time, str):
        time = [time]
    columns = time_columns(source, time or [], [user, item])
    return EventLog.read(source, user, item, columns).events(source)


def without_guests(chunk: Chunk, user: str) -> Chunk:
    """Return the rows that have a user. R, SQL and pandas write a missing one as NA, NULL or nan."""
    return chunk.take(~is_missing(chunk.parse(user, lambda values: id_text(values, form=""))))


def read_names(chunk: Chunk, column: str) -> pa.Array:
    """Return a column's ids as the text that they are."""

    def parse(values: pa.Array) -> pa.Array:
        text = id_text(values, "integer", HIVE_NULL)
        refuse(is_empty(text), "is no id; every event needs an item, so drop the row")
        return text.cast(pa.large_string())

    return chunk.parse(column, parse)


def last_rows(numbers: np.ndarray) -> np.ndarray:
    """Return, for each number from 0 up, the last place where it stands."""
    rows = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    np.maximum.at(rows, numbers, np.arange(len(numbers)))
    return rows


def _numbered(parts: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct ids in rising order, and each value's place among them."""
    values = pa.concat_arrays(parts)
    ids = pc.unique(values).sort()
    return ids, pc.index_in(values, ids).to_numpy()
