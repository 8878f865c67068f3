"""Finds the users that a next-item run is asked to recommend or evaluate for, and their histories.

A file or a request names the users, and may have new events for them. Those are merged with the events that
the run has stored, so that the model sees each user's whole history.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batches import Events, Schema, Source
from batches.columns import list_kinds, names
from batches.columns.schema import Column
from batches.eventlog.attributes import Attributes, side_of
from batches.eventlog.events import grouped, no_times, numbers_of
from batches.eventlog.merging import merged, respelled
from batches.eventlog.reading import last_rows, read_names, without_guests
from batches.eventlog.times import read_times, time_columns
from batches.files.chunk import Chunk
from batches.files.source import as_source
from batches.loading.rows import spans
from batches.values.ids import id_text
from batches.values.lists import split_items
from batches.values.text import HIVE_NULL, is_empty, is_list, to_text

_FEWEST_TO_COMPARE = 10  # With fewer users than this, ids in another spelling are not searched for.
_TEXTS = {
    "guests": "rows have no user, and were skipped",
    "known": "events were known to the run already",
    "unknown": "events are of items that the run does not know, and were left out of the histories",
    "empty": "users have no known item, so only popularity can rank for them",
}


class Audience(NamedTuple):
    """The users to recommend for, with their events and what there is to warn about.

    `events` has the users in the order in which the file first names them. Its items are the run's, followed
    by any that only the file has, and the run's events are marked as `earlier`. `counts` counts the rows,
    events and users that were skipped or unknown, and `spelling_warnings` is about ids that the run knows
    in another spelling, such as 7 for 007.
    """

    events: Events
    counts: Counter[str]
    spelling_warnings: Sequence[str] = ()

    def warnings(self) -> list[str]:
        """Return the warnings about this file, as text for the user."""
        counted = [f"{self.counts[name]:,} {text}" for name, text in _TEXTS.items() if self.counts[name]]
        return [*self.spelling_warnings, *counted]


def source_of_users(users: Any, user: str) -> Source:
    """Return a Source for a list of ids, one request, a list of requests, or anything that Source takes."""
    if isinstance(users, Mapping) and not isinstance(users.get(user), (list, np.ndarray)):
        users = [users]
    if isinstance(users, (list, tuple, np.ndarray)):
        requests = [_as_request(each, user) for each in users]
        columns = dict.fromkeys(name for request in requests for name in request) or [user]
        users = {name: [request.get(name) for request in requests] for name in columns}
    return as_source(users)


def _as_request(request_or_id: Any, user: str) -> Mapping[str, Any]:
    if isinstance(request_or_id, Mapping):
        return request_or_id
    return {user: str(request_or_id)}


def audience_of(source: Source, run: Events, schema: Schema) -> Audience:
    """Read the users and any events of `source`, and merge them with the events of the `run`."""
    file, user_rows, guests = _read(source, schema)
    stored = numbers_of(file.users, run.users)  # This is each user's number in the run, or -1.
    events, known = merged(_of_users(run, stored, file.users), file)

    added = len(events.items) - len(run.items)
    events.cold = np.concatenate([~run.trained, np.ones(added, bool)])
    events.popularity = run.popularity
    if run.user_columns is not None and len(file.users):
        present = set(map(names.key, source.names))
        if all(names.key(column.name) in present for column in side_of(schema, "user").columns):
            events.user_columns = Attributes.read(source, schema, "user", user_rows)
        else:
            events.user_columns = run.user_columns.taken(stored)

    usable = events.rankable[events.sequence]
    empty = int((events.per_user(usable) == 0).sum())
    counts = Counter(guests=guests, known=known, unknown=int((~usable).sum()), empty=empty)
    spelling_warnings = []
    # The search goes over all of the run's ids, which a single request should not wait for.
    if len(file.users) >= _FEWEST_TO_COMPARE:
        spelling_warnings += respelled(file.users, run.users, str(schema.column_of_kind("user")))
        spelling_warnings += respelled(file.items, run.items, str(schema.column_of_kind("item")))
    return Audience(events, counts, spelling_warnings)


def _of_users(run: Events, stored: np.ndarray, ids: pa.Array) -> Events:
    """Return the run's events of the users numbered `stored`, under these ids. A user of -1 has none."""
    lengths = np.where(stored >= 0, run.lengths[stored], 0)
    event_indices = spans(run.starts[stored], lengths)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return Events(
        ids,
        run.items,
        starts,
        run.sequence[event_indices],
        run.times[event_indices],
        run.earlier[event_indices],
        item_columns=run.item_columns,
    )


def _read(source: Source, schema: Schema) -> tuple[Events, np.ndarray, int]:
    """Return the file's events, each user's last row, and the number of rows without a user."""
    (user,) = names.match([str(schema.column_of_kind("user"))], source.names, source.name)
    present = set(map(names.key, source.names))
    item: str | None = str(schema.column_of_kind("item"))
    time: list[Column] = []
    if names.key(str(item)) not in present:
        item = None
        if "history" in present:
            item = "history"
    elif schema.time_order and present.issuperset(map(names.key, schema.time_order)):
        time = time_columns(source, schema.time_order)
    in_lists = item != schema.column_of_kind("item")

    nothing = pa.array([], pa.large_string())
    users = [nothing]
    items = [nothing]
    rows = [np.zeros(0, np.int64)]
    event_rows = [np.zeros(0, np.int64)]
    times = [no_times(0).reshape(0, max(len(time), 1))]
    guests = 0
    for all_of_chunk in source.chunks([user, *filter(None, [item]), *(column.name for column in time)]):
        chunk = without_guests(all_of_chunk, user)
        guests += len(all_of_chunk) - len(chunk)
        users.append(read_names(chunk, user))
        rows.append(chunk.rows)
        if item is not None:
            items_of_chunk, index = _items(chunk, item, in_lists)
            items.append(items_of_chunk.cast(pa.large_string()))
            event_rows.append(chunk.rows[index])
            times.append(read_times(chunk, time)[index])

    coded_users = pa.concat_arrays(users).dictionary_encode()
    coded_items = pa.concat_arrays(items).dictionary_encode()
    all_rows = np.concatenate(rows)
    user_of_row = coded_users.indices.to_numpy()
    user_of_event = user_of_row[np.searchsorted(all_rows, np.concatenate(event_rows))]
    sequence = coded_items.indices.to_numpy()
    events = grouped(
        coded_users.dictionary, coded_items.dictionary, user_of_event, sequence, np.concatenate(times)
    )
    return events, all_rows[last_rows(user_of_row)], guests


def _items(chunk: Chunk, column: str, lists: bool) -> tuple[pa.Array, np.ndarray]:
    """Return the items, and the row of each in the chunk. With `lists`, a cell of text may have several.

    An empty cell is a user with no event.
    """

    def parse(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
        index = np.arange(len(values))
        if is_list(values.type):
            values, index = split_items(values, "|")
        elif lists:
            values, index = split_items(values, list_kinds.any_separator(to_text(values)))
        text = id_text(values, "integer", HIVE_NULL)
        return text.filter(~is_empty(text)), index[~is_empty(text)]

    return chunk.parse(column, parse)
