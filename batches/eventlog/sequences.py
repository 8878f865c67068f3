"""Batches for next-item models: users' events to train on, and histories to rank items for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batches.containers.clicks import ClickBatch
from batches.containers.dataclass import DataclassBatch
from batches.containers.jagged import Jagged
from batches.errors import DataError
from batches.eventlog.events import Events
from batches.eventlog.periods import before_last
from batches.eventlog.repeats import MEMORY, repeats_of
from batches.eventlog.targets import targets_of
from batches.loading.rows import spans
from batches.loading.shares import place_among_ranks
from batches.values.ids import row_keys

_VERSION = 1
ITEM_KEY = "item"
FULL_SOFTMAX_ITEMS = 8192  # beyond this, sampled negatives are much the cheaper
SAMPLED_NEGATIVES = 1024
_HIDDEN_IDS = 0.25  # The share of a batch's items that are learned by their columns alone, if any are.


@dataclass
class SequenceBatch(DataclassBatch):
    """`items` has each item of the batch once, to be looked up. Other fields name an item by its place there.

    A row may hold several users' events, one user's after another's; `users` tells them apart. The model
    makes a query at each event. In training, a query goes by its place in the flattened rows. In evaluation,
    only the last of each row counts, and it goes by the row's number.
    """

    batch_size: int  # type: ignore[assignment]  # events to learn, or in evaluation queries
    items: Jagged
    history: Tensor  # [rows, length]
    users: Tensor  # [rows, length]: numbers within the batch, and -1 for padding
    item_columns: ClickBatch | None = None  # a row for each of `items`
    user_columns: ClickBatch | None = None
    hidden_ids: Tensor | None = None  # for each of `items`, whether its columns alone must describe it
    # What users have seen, [3, pairs]: the user, the negative or in evaluation the item's number, and when.
    seen: Tensor | None = None
    # The items that users may come back to, [2, pairs] of a query and an item, and what describes each pair.
    repeats: Tensor | None = None
    repeat_features: Tensor | None = None

    # Training has `targets`, [3, pairs] of a query, an item, and that pair's place in `repeats` or -1.
    targets: Tensor | None = None
    target_weights: Tensor | None = None
    positions: Tensor | None = None  # [rows, length]: the place of a query's last target in its user's events
    log_q: Tensor | None = (
        None  # The first of `items` are the negatives. This is the log of each one's chance.
    )

    # Evaluation has `held_out`, [2, pairs] of a query and an item's number.
    held_out: Tensor | None = None
    repeat_items: Tensor | None = None  # the number of each item in `repeats`
    next_visit: Tensor | None = None  # for each query, whether it is its user's first of the period


class SequenceLoader:
    """Each iteration is one epoch over all but each user's last `held_out` baskets, or the first `ends[u]`.

    The users are shuffled, their events laid end to end, and that is cut into rows of `length`: so nothing is
    padded, and the cuts fall elsewhere in each epoch. A batch has about `batch_size` events **over all
    ranks**, which divide its rows and share its negatives, so their number does not change the training.

    A basket's order is drawn anew in each epoch. The targets before a basket are all of its items, and with
    less weight the `horizon` events after it.

    `negatives` is how many items to sample for a batch, or 0 for all; by default all of a small catalogue.
    Cold items are never drawn. A model that recommends repeats needs `repeats`.
    """

    def __init__(
        self,
        events: Events,
        batch_size: int = 2048,
        *,
        length: int = 200,
        held_out: int = 2,
        ends: np.ndarray | None = None,
        negatives: int | None = None,
        repeats: bool = False,
        horizon: int = 0,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size < 1 or length < 1 or (negatives or 0) < 0:
            raise ValueError("batch_size and length must be at least 1, and negatives at least 0")
        self.rank, self.world_size = place_among_ranks(rank, world_size)
        self.events = events
        self.length = min(length, batch_size)
        self.seed = seed
        self._rows = batch_size // self.length
        self._repeats = repeats
        self._horizon = horizon
        self._ends = before_last(events, held_out) if ends is None else ends

        learned = learnable(events, self._ends)
        self.targets = int(learned.sum())
        first_learned = self._ends.copy()
        np.minimum.at(first_learned, events.owners[learned], events.positions[learned])
        # A user's part begins some way before the first target, to give new events a history to follow.
        self._counts = self._ends - np.maximum(first_learned - length // 2, 1)
        self._counts[first_learned == self._ends] = 0

        self._available = np.flatnonzero(events.trained)
        if negatives is None:
            negatives = 0 if len(self._available) <= FULL_SOFTMAX_ITEMS else SAMPLED_NEGATIVES
        self.negatives = negatives
        # The chances are damped and have a floor, or nothing would ever push rare items down.
        self._popularity = events.counts(self._ends) if events.popularity is None else events.popularity
        chances = (self._popularity[self._available] + 1.0) ** 0.5
        self._chances = chances / chances.sum()
        self._cumulative = np.cumsum(self._chances)
        # If some items will be known by their columns alone, the others must sometimes be learned so too.
        self._hides_ids = bool((events.rankable & ~events.trained).any())
        self._epoch = self._given = self._resume_at = 0

    def __len__(self) -> int:
        return -(-int(self._counts.sum()) // (self._rows * self.length))

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._given, self._resume_at = epoch, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "epoch": self._epoch, "batches": self._given, "order": self._order()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Of any number of ranks."""
        if state.get("version") != _VERSION:
            raise DataError(f"the position has version {state.get('version')}; this release reads {_VERSION}")
        if state["order"] != self._order():
            raise DataError(f"the position belongs to another order of the events: {state['order']}")
        self._epoch = state["epoch"]
        self._given = self._resume_at = state["batches"]

    def take_over(self, states: Sequence[dict[str, Any]]) -> None:
        self.load_state_dict(states[0])

    def _order(self) -> dict[str, int]:
        return {"rows": self._rows, "length": self.length, "seed": self.seed, "targets": self.targets}

    def __iter__(self) -> Iterator[SequenceBatch]:
        self._given, self._resume_at = self._resume_at, 0
        return self._batches(self._epoch, self._given)

    def _batches(self, epoch: int, done: int) -> Iterator[SequenceBatch]:
        events = _with_shuffled_baskets(self.events, self.seed, epoch)
        users = np.argsort(row_keys(np.arange(len(self._counts)), self.seed, epoch, 11))
        ends = np.cumsum(self._counts[users])
        # The rows are shuffled too, or one long history would fill a whole batch.
        rows = np.argsort(row_keys(np.arange(-(-ends[-1] // self.length)), self.seed, epoch, 12))
        for index in range(done, len(self)):
            own = rows[index * self._rows : (index + 1) * self._rows][self.rank :: self.world_size]
            places = own[:, None] * self.length + np.arange(self.length)
            real, places = places < ends[-1], np.minimum(places, ends[-1] - 1)
            turn = np.searchsorted(ends, places, side="right")
            positions = self._ends[users[turn]] - (ends[turn] - places)
            batch = self._batch(events, users[turn], positions, real, *self._draw(epoch, index))
            if self._hides_ids:
                draws = row_keys(batch.items.values().numpy(), self.seed, epoch, index, 16)
                batch.hidden_ids = torch.from_numpy(draws < _HIDDEN_IDS * 2.0**64)
            self._given = index + 1
            yield batch
        if self._epoch == epoch:
            self._epoch, self._given = epoch + 1, 0

    def _draw(self, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A batch's negatives in rising order, and the log of each one's chance to be drawn at least once."""
        if not self.negatives:
            return self._available, np.zeros(len(self._chances), np.float32)
        draws = row_keys(np.arange(self.negatives), self.seed, epoch, index, 13) / 2.0**64
        drawn = np.unique(np.searchsorted(self._cumulative, draws).clip(max=len(self._chances) - 1))
        log_q = np.log1p(-((1 - self._chances[drawn]) ** self.negatives))
        return self._available[drawn], log_q.astype(np.float32)

    def _batch(
        self,
        events: Events,
        owners: np.ndarray,
        positions: np.ndarray,
        real: np.ndarray,
        negatives: np.ndarray,
        log_q: np.ndarray,
    ) -> SequenceBatch:
        """The query at `[row, column]` follows the first `positions[row, column]` events of its owner."""
        at = events.starts[owners] + positions
        history = events.sequence[at - 1]
        queries = np.flatnonzero(real & ~events.earlier[at])
        askers = owners.flat[queries]
        known = positions.flat[queries]
        targets = targets_of(events, at.flat[queries], self._ends[askers] - known, self._horizon)
        last_targets = positions.copy()
        last_targets.flat[queries] += targets.reach - 1

        # Only the queries before a basket are asked whether the user comes back to an item.
        returning = np.flatnonzero(events.opens_basket[at.flat[queries]] & self._repeats)
        askers = askers[returning]
        repeats = repeats_of(events, askers, known[returning], self._popularity, self._ends[askers])
        repeat_queries = returning[repeats.queries]
        count = len(events.items)
        as_repeat = _places_in(
            repeat_queries * count + repeats.items, targets.queries * count + targets.items
        )

        needed = np.concatenate([history.ravel(), targets.items, repeats.items])
        items = np.concatenate([negatives, np.setdiff1d(needed, negatives)])
        by_id = np.argsort(items)

        def places_of(ids: np.ndarray) -> np.ndarray:
            return by_id[np.searchsorted(items, ids, sorter=by_id)]

        users, numbers = np.unique(owners, return_inverse=True)
        seen = _seen(events, users, self._ends[users])
        seen[1] = _places_in(negatives, seen[1])

        batch = _of_users(events, users, items, places_of(history), np.where(real, numbers, -1))
        batch.batch_size = len(queries)
        batch.seen = torch.from_numpy(seen[:, seen[1] >= 0])
        batch.targets = torch.from_numpy(
            np.stack([queries[targets.queries], places_of(targets.items), as_repeat])
        )
        batch.target_weights = torch.from_numpy(targets.weights)
        batch.positions = torch.from_numpy(last_targets)
        batch.log_q = torch.from_numpy(log_q)
        if self._repeats:
            batch.repeats = torch.from_numpy(np.stack([queries[repeat_queries], places_of(repeats.items)]))
            batch.repeat_features = torch.from_numpy(repeats.features)
        return batch


def learnable(events: Events, ends: np.ndarray) -> np.ndarray:
    """Return whether each event trains: it is new, it precedes its user's end, and it follows another."""
    return events.before(ends) & ~events.earlier & (events.positions > 0)


def _with_shuffled_baskets(events: Events, seed: int, epoch: int) -> Events:
    if events.opens_basket.all():
        return events
    keys = row_keys(np.arange(len(events.sequence)), seed, epoch, 17)
    # New events lead their basket, so that the query before it is learned if any of the basket is new.
    order = np.lexsort([keys, events.earlier, events.baskets])
    return replace(events, sequence=events.sequence[order], earlier=events.earlier[order])


def _places_in(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's place in a sorted array, or -1."""
    places = np.searchsorted(rising, values)
    return np.where(np.append(rising, -1)[places] == values, places, -1)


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
        self._context = events if usable.all() else events.only(usable)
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

    seen = _seen(events, users, known, MEMORY if repeats else None)
    items = np.union1d(ids, seen[1]) if repeats else np.unique(ids)
    batch = _of_users(events, users, items, np.searchsorted(items, ids), numbers)
    batch.seen = torch.from_numpy(seen)
    if repeats:
        popularity = events.counts() if events.popularity is None else events.popularity
        found = repeats_of(events, users, known, popularity)
        batch.repeats = torch.from_numpy(np.stack([found.queries, np.searchsorted(items, found.items)]))
        batch.repeat_features = torch.from_numpy(found.features)
        batch.repeat_items = torch.from_numpy(found.items)
    return batch


def of_items(events: Events, items: np.ndarray) -> SequenceBatch:
    """Return a batch with no user, for which a model gives the vectors of these items."""
    nobody = np.zeros((0, 1), np.int64)
    batch = _of_users(events, nobody[:, 0], items, nobody, nobody)
    batch.batch_size = len(items)
    batch.user_columns = None
    return batch


def _of_users(
    events: Events, users: np.ndarray, items: np.ndarray, history: np.ndarray, numbers: np.ndarray
) -> SequenceBatch:
    # A cold item may have come after the table was made. It reads row 0, which the model then hides.
    rows = items if events.cold is None else np.where(events.cold[items], 0, items)
    return SequenceBatch(
        len(users),
        Jagged(
            [ITEM_KEY], torch.from_numpy(rows.astype(np.int64)), torch.ones(len(items), dtype=torch.int64)
        ),
        torch.from_numpy(history),
        torch.from_numpy(numbers),
        item_columns=None if events.item_columns is None else events.item_columns.batch(items),
        user_columns=None if events.user_columns is None else events.user_columns.batch(users),
        hidden_ids=None if events.cold is None else torch.from_numpy(events.cold[items]),
    )


def _seen(events: Events, users: np.ndarray, known: np.ndarray, latest: int | None = None) -> np.ndarray:
    """Return the user's place in `users`, the item and the position of each one's first `known` events.

    With `latest`, only so many of them count.
    """
    lengths = known if latest is None else np.minimum(known, latest)
    at = spans(events.starts[users] + known - lengths, lengths)
    numbers = np.repeat(np.arange(len(users)), lengths)
    return np.stack([numbers, events.sequence[at], at - events.starts[users][numbers]])
