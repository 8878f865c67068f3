"""Makes the batches for which a next-item model ranks items, in a test or for `recommend`.

Each row of such a batch is the history of one query.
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
from batches.values.ids import row_keys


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
        held_out = ~events.before(between[0]) & events.before(between[1]) & ~events.earlier
        self._firsts = events.basket_starts[np.unique(events.baskets[held_out])]
        self._users = events.owners[self._firsts]
        self._next_visit = np.diff(self._users, prepend=-1) != 0

        usable = events.rankable[events.sequence]
        if usable.all():
            self._context = events
        else:
            self._context = events.only(usable)
        usable_before = np.cumsum(usable) - usable
        self._known = usable_before[self._firsts] - self._context.starts[self._users]

        sample = np.argsort(row_keys(self._firsts, 14))[:most_users]
        # The queries come in the order of their lengths, so that little of a batch is padding.
        self._own = sample[np.argsort(self._known[sample], kind="stable")][rank::world_size]

    def __iter__(self) -> Iterator[SequenceBatch]:
        events = self.events
        for first in range(0, len(self._own), self._batch_size):
            own = self._own[first : first + self._batch_size]
            batch = histories(self._context, self._users[own], self._known[own], self._length, self._repeats)
            firsts = self._firsts[own]
            sizes = events.basket_starts[events.baskets[firsts] + 1] - firsts
            at = spans(firsts, sizes)
            pairs = np.stack([np.repeat(np.arange(len(own)), sizes), events.sequence[at]])
            batch.held_out = torch.from_numpy(pairs[:, ~events.earlier[at]])
            batch.next_visit = torch.from_numpy(self._next_visit[own])
            yield batch


def histories(
    events: Events, users: np.ndarray, known: np.ndarray, length: int, repeats: bool = False
) -> SequenceBatch:
    """Return a row for each user that ends with the last of its first `known` events, or is all padding."""
    width = max(1, min(length, known.max()))
    positions = known[:, None] + np.arange(-width, 0)
    ids = np.zeros(positions.shape, np.int64)
    ids[positions >= 0] = events.sequence[(events.starts[users, None] + positions)[positions >= 0]]
    numbers = np.where(positions < 0, -1, np.arange(len(users))[:, None])

    if repeats:
        seen = seen_events(events, users, known, MEMORY)
        items = np.union1d(ids, seen[1])
    else:
        seen = seen_events(events, users, known)
        items = np.unique(ids)
    batch = batch_of_users(events, users, items, np.searchsorted(items, ids), numbers)
    batch.seen = torch.from_numpy(seen)
    if repeats:
        if events.popularity is None:
            popularity = events.counts()
        else:
            popularity = events.popularity
        found = repeats_of(events, users, known, popularity)
        batch.repeats = torch.from_numpy(np.stack([found.queries, np.searchsorted(items, found.items)]))
        batch.repeat_features = torch.from_numpy(found.features)
        batch.repeat_items = torch.from_numpy(found.items)
    return batch


def of_items(events: Events, items: np.ndarray) -> SequenceBatch:
    """Return a batch with no user, for which a model gives the vectors of these items."""
    nobody = np.zeros((0, 1), np.int64)
    batch = batch_of_users(events, nobody[:, 0], items, nobody, nobody)
    batch.batch_size = len(items)
    batch.user_columns = None
    return batch
