"""Makes the batches for which a next-item model ranks items, in a test or for `recommend`.

Each row of such a batch is one *query*: a user's history, for which the model ranks the items. A *basket* is
one user's events at one moment.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from batches.eventlog.batch import SequenceBatch, batch_of_users, seen_events
from batches.eventlog.events import Events
from batches.eventlog.periods import before_last
from batches.eventlog.repeats import MEMORY, repeats_of
from batches.loading.rows import spans
from batches.loading.shares import place_among_ranks
from batches.values.ids import Salt, row_keys


class HeldOutLoader:
    """Gives a query for each held-out basket, with all of its user's events before it as the history.

    The baskets are each user's `from_end`-th from the end (1 is the last), unless that is the user's first.
    With `between`, they are all those from event `between[0][u]` of user `u` up to `between[1][u]`.

    Items that the model cannot score are left out of the histories. `most_users` takes a fixed sample of so
    many queries. The ranks divide the queries.
    """

    def __init__(
        self,
        events: Events,
        from_end: int = 1,
        *,
        length: int = 200,
        batch_size: int = 64,
        between: tuple[np.ndarray, np.ndarray] | None = None,
        repeats: bool = False,
        most_users: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        rank, world_size = place_among_ranks(rank, world_size)
        self.events = events
        self._length = length
        self._batch_size = batch_size
        self._repeats = repeats

        if between is None:
            between = before_last(events, from_end), before_last(events, from_end - 1)
        if events.popularity is None:
            events = replace(events, popularity=events.counts(between[0]))
        # The `earlier` events are those of a run that this one goes on from. They are never held out.
        held_out = ~events.before(between[0]) & events.before(between[1]) & ~events.earlier
        self._first_events = events.basket_starts[np.unique(events.baskets[held_out])]
        self._users = events.user_of_event[self._first_events]
        self._next_visit = np.diff(self._users, prepend=-1) != 0

        usable = events.rankable[events.sequence]
        if usable.all():
            self._history_events = events
        else:
            self._history_events = events.only(usable)
        usable_before = np.cumsum(usable) - usable
        self._history_lengths = usable_before[self._first_events] - self._history_events.starts[self._users]

        sample = np.argsort(row_keys(self._first_events, Salt.SAMPLE_OF_QUERIES))[:most_users]
        # This rank's queries come in the order of their lengths, so that little of a batch is padding.
        self._own_queries = sample[np.argsort(self._history_lengths[sample], kind="stable")][rank::world_size]

    def __iter__(self) -> Iterator[SequenceBatch]:
        events = self.events
        for first in range(0, len(self._own_queries), self._batch_size):
            queries = self._own_queries[first : first + self._batch_size]
            batch = histories(
                self._history_events,
                self._users[queries],
                self._history_lengths[queries],
                self._length,
                self._repeats,
            )
            first_events = self._first_events[queries]
            sizes = events.basket_starts[events.baskets[first_events] + 1] - first_events
            event_index = spans(first_events, sizes)
            pairs = np.stack([np.repeat(np.arange(len(queries)), sizes), events.sequence[event_index]])
            batch.held_out = torch.from_numpy(pairs[:, ~events.earlier[event_index]])
            batch.next_visit = torch.from_numpy(self._next_visit[queries])
            yield batch


def histories(
    events: Events, users: np.ndarray, history_lengths: np.ndarray, length: int, repeats: bool = False
) -> SequenceBatch:
    """Return a row for each of the `users`, with the last `length` of its first `history_lengths[u]` events.

    The rows are padded in front. With `repeats`, the batch also describes the items that each user has had.
    """
    width = max(1, min(length, history_lengths.max()))
    positions = history_lengths[:, None] + np.arange(-width, 0)
    ids = np.zeros(positions.shape, np.int64)
    ids[positions >= 0] = events.sequence[(events.starts[users, None] + positions)[positions >= 0]]
    user_places = np.where(positions < 0, -1, np.arange(len(users))[:, None])

    if repeats:
        seen = seen_events(events, users, history_lengths, MEMORY)
        items = np.union1d(ids, seen[1])
    else:
        seen = seen_events(events, users, history_lengths)
        items = np.unique(ids)
    batch = batch_of_users(events, users, items, np.searchsorted(items, ids), user_places)
    batch.seen = torch.from_numpy(seen)
    if repeats:
        if events.popularity is None:
            popularity = events.counts()
        else:
            popularity = events.popularity
        repeated = repeats_of(events, users, history_lengths, popularity)
        batch.repeats = torch.from_numpy(np.stack([repeated.queries, np.searchsorted(items, repeated.items)]))
        batch.repeat_features = torch.from_numpy(repeated.features)
        batch.repeat_items = torch.from_numpy(repeated.items)
    return batch


def of_items(events: Events, items: np.ndarray) -> SequenceBatch:
    """Return a batch with no user, for which a model gives the vectors of these items."""
    nobody = np.zeros((0, 1), np.int64)
    batch = batch_of_users(events, users=nobody[:, 0], items=items, history=nobody, user_places=nobody)
    batch.batch_size = len(items)
    batch.user_columns = None
    return batch
