"""`SequenceLoader`, which cuts users' events into the batches that a next-item model trains on.

A *basket* is one user's events at one moment. A *query* is a place in a user's events, at which the model
predicts the items to come, its *targets*. The softmax sets those against the batch's *negatives*. A *repeat*
is an item that the user has had before.

A run may continue an earlier run, with more events. It then has that run's events as history, and trains only
on the *new* ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batches.errors import DataError
from batches.eventlog.batch import SequenceBatch, batch_of_users, seen_events
from batches.eventlog.events import Events
from batches.eventlog.periods import before_last
from batches.eventlog.repeats import repeats_of
from batches.eventlog.targets import targets_of
from batches.loading.shares import place_among_ranks
from batches.values.ids import Salt, row_keys

_VERSION = 1
FULL_SOFTMAX_ITEMS = 8192  # With more items than this, sampling the negatives is much cheaper.
SAMPLED_NEGATIVES = 1024
# This share of a batch's items have their id hidden, so the model must describe them by their features alone.
_HIDDEN_IDS = 0.25


class SequenceLoader:
    """Yields one epoch of training batches each time it is iterated.

    It trains on all but each user's last `held_out` baskets, or on the first `ends[u]` events of each user
    `u`.

    The users are shuffled, their events are laid end to end, and that is cut into rows of `length`. So
    nothing is padded, and the cuts fall elsewhere in each epoch. A batch has about `batch_size` events **over
    all ranks**. The ranks divide its rows and share its negatives, so their number does not change the
    training.

    A basket's order is drawn anew in each epoch. The query in front of a basket has all of the basket's items
    as its targets, and with less weight the `horizon` events after it.

    `negatives` is how many items to sample for a batch, or 0 for all. By default, a small catalogue is used
    whole. Cold items, which have no event to train on, are never drawn. With `repeats`, a batch also lists
    the items that each user could come back to, with their features, for a model that recommends repeats.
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
        self._rows_per_batch = batch_size // self.length
        self._repeats = repeats
        self._horizon = horizon
        if ends is None:
            self._ends = before_last(events, held_out)
        else:
            self._ends = ends

        learned = learnable(events, self._ends)
        self.targets = int(learned.sum())
        first_learned = self._ends.copy()
        np.minimum.at(first_learned, events.user_of_event[learned], events.positions[learned])
        # A user's queries begin some way before their first new event, so that the model sees its history.
        self._queries_per_user = self._ends - np.maximum(first_learned - length // 2, 1)
        self._queries_per_user[first_learned == self._ends] = 0

        self._trained_items = np.flatnonzero(events.trained)
        if negatives is None:
            if len(self._trained_items) <= FULL_SOFTMAX_ITEMS:
                negatives = 0
            else:
                negatives = SAMPLED_NEGATIVES
        self.negatives = negatives
        if events.popularity is None:
            self._popularity = events.counts(self._ends)
        else:
            self._popularity = events.popularity
        # An item's chance to be a negative is damped and has a floor, or rare items would never be pushed
        # down.
        chances = (self._popularity[self._trained_items] + 1.0) ** 0.5
        self._chances = chances / chances.sum()
        self._cumulative = np.cumsum(self._chances)
        # An item that has features but no event will be scored without its id. The model can learn to do that
        # only if the other items' ids are sometimes hidden.
        self._hides_ids = bool((events.rankable & ~events.trained).any())
        self._epoch = self._yielded = self._resume_at = 0

    def __len__(self) -> int:
        return -(-int(self._queries_per_user.sum()) // (self._rows_per_batch * self.length))

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch = epoch
            self._yielded = 0
            self._resume_at = 0

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "epoch": self._epoch, "batches": self._yielded, "order": self._order()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, which may come from any number of ranks."""
        if state.get("version") != _VERSION:
            raise DataError(f"the position has version {state.get('version')}; this release reads {_VERSION}")
        if state["order"] != self._order():
            raise DataError(f"the position belongs to another order of the events: {state['order']}")
        self._epoch = state["epoch"]
        self._yielded = self._resume_at = state["batches"]

    def take_over(self, states: Sequence[dict[str, Any]]) -> None:
        """Go on from the positions of another number of ranks. They are all the same, so the first serves."""
        self.load_state_dict(states[0])

    def _order(self) -> dict[str, int]:
        """Return the settings that decide the order of the batches, which a saved position must match."""
        return {
            "rows": self._rows_per_batch,
            "length": self.length,
            "seed": self.seed,
            "targets": self.targets,
        }

    def __iter__(self) -> Iterator[SequenceBatch]:
        self._yielded = self._resume_at
        self._resume_at = 0
        return self._batches(self._epoch, self._yielded)

    def _batches(self, epoch: int, done: int) -> Iterator[SequenceBatch]:
        events = _with_shuffled_baskets(self.events, self.seed, epoch)
        users = np.argsort(
            row_keys(np.arange(len(self._queries_per_user)), self.seed, epoch, Salt.ORDER_OF_USERS)
        )
        # All users' queries form one long line, in which each user's end at these offsets.
        user_ends = np.cumsum(self._queries_per_user[users])
        total = user_ends[-1]
        # The rows are shuffled too, or one long history would fill a whole batch.
        rows = np.argsort(
            row_keys(np.arange(-(-total // self.length)), self.seed, epoch, Salt.ORDER_OF_SEQUENCES)
        )
        for index in range(done, len(self)):
            batch_rows = rows[index * self._rows_per_batch : (index + 1) * self._rows_per_batch]
            own_rows = batch_rows[self.rank :: self.world_size]
            offsets = own_rows[:, None] * self.length + np.arange(self.length)
            is_real = offsets < total
            offsets = np.minimum(offsets, total - 1)
            turn_of_user = np.searchsorted(user_ends, offsets, side="right")
            user_of_query = users[turn_of_user]
            positions = self._ends[user_of_query] - (user_ends[turn_of_user] - offsets)
            negatives, log_q = self._draw(epoch, index)
            batch = self._batch(events, user_of_query, positions, is_real, negatives, log_q)
            if self._hides_ids:
                draws = row_keys(batch.items.values().numpy(), self.seed, epoch, index, Salt.HIDDEN_IDS)
                batch.hidden_ids = torch.from_numpy(draws < _HIDDEN_IDS * 2.0**64)
            self._yielded = index + 1
            yield batch
        if self._epoch == epoch:
            self._epoch = epoch + 1
            self._yielded = 0

    def _draw(self, epoch: int, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch's sorted negatives, and the log of each one's chance to be drawn at least once."""
        if not self.negatives:
            return self._trained_items, np.zeros(len(self._chances), np.float32)
        draws = row_keys(np.arange(self.negatives), self.seed, epoch, index, Salt.NEGATIVES) / 2.0**64
        drawn = np.unique(np.searchsorted(self._cumulative, draws).clip(max=len(self._chances) - 1))
        log_q = np.log1p(-((1 - self._chances[drawn]) ** self.negatives))
        return self._trained_items[drawn], log_q.astype(np.float32)

    def _batch(
        self,
        events: Events,
        user_of_query: np.ndarray,
        positions: np.ndarray,
        is_real: np.ndarray,
        negatives: np.ndarray,
        log_q: np.ndarray,
    ) -> SequenceBatch:
        """Build a batch from a matrix of queries, which has one sequence in each row.

        For each query, `user_of_query` has its user, and `positions` has how many of that user's events come
        before it. `is_real` is False for the padding at the end of an epoch.
        """
        # A query's input is the item just before it. Only the queries in front of a new event have targets.
        event_index = events.starts[user_of_query] + positions
        history = events.sequence[event_index - 1]
        queries = np.flatnonzero(is_real & ~events.earlier[event_index])
        query_users = user_of_query.flat[queries]
        history_lengths = positions.flat[queries]
        targets = targets_of(
            events, event_index.flat[queries], self._ends[query_users] - history_lengths, self._horizon
        )
        # This has the position of each query's last target among its user's events.
        last_targets = positions.copy()
        last_targets.flat[queries] += targets.reach - 1

        # Only the queries before a basket are asked whether the user comes back to an item.
        before_basket = np.flatnonzero(events.opens_basket[event_index.flat[queries]] & self._repeats)
        query_users = query_users[before_basket]
        repeats = repeats_of(
            events, query_users, history_lengths[before_basket], self._popularity, self._ends[query_users]
        )
        repeat_queries = before_basket[repeats.queries]
        item_count = len(events.items)
        repeat_index = _places_in(
            repeat_queries * item_count + repeats.items, targets.queries * item_count + targets.items
        )

        # The batch lists each item once, with the negatives first, and refers to items by their index there.
        needed = np.concatenate([history.ravel(), targets.items, repeats.items])
        items = np.concatenate([negatives, np.setdiff1d(needed, negatives)])
        by_id = np.argsort(items)

        def places_of(ids: np.ndarray) -> np.ndarray:
            return by_id[np.searchsorted(items, ids, sorter=by_id)]

        users, user_places = np.unique(user_of_query, return_inverse=True)
        # These are the users' own events, of which only those of an item among the negatives are kept.
        seen = seen_events(events, users, self._ends[users])
        seen[1] = _places_in(negatives, seen[1])

        batch = batch_of_users(events, users, items, places_of(history), np.where(is_real, user_places, -1))
        batch.batch_size = len(queries)
        batch.seen = torch.from_numpy(seen[:, seen[1] >= 0])
        batch.targets = torch.from_numpy(
            np.stack([queries[targets.queries], places_of(targets.items), repeat_index])
        )
        batch.target_weights = torch.from_numpy(targets.weights)
        batch.positions = torch.from_numpy(last_targets)
        batch.log_q = torch.from_numpy(log_q)
        if self._repeats:
            batch.repeats = torch.from_numpy(np.stack([queries[repeat_queries], places_of(repeats.items)]))
            batch.repeat_features = torch.from_numpy(repeats.features)
        return batch


def learnable(events: Events, ends: np.ndarray) -> np.ndarray:
    """Return whether each event trains: no earlier run had it, it precedes `ends`, and it follows another."""
    return events.before(ends) & ~events.earlier & (events.positions > 0)


def _with_shuffled_baskets(events: Events, seed: int, epoch: int) -> Events:
    """Return the events with each basket's items in this epoch's random order."""
    if events.opens_basket.all():
        return events
    keys = row_keys(np.arange(len(events.sequence)), seed, epoch, Salt.ORDER_IN_BASKET)
    # A basket's new events come first, since the query in front of it trains only if a new event follows.
    order = np.lexsort([keys, events.earlier, events.baskets])
    return replace(events, sequence=events.sequence[order], earlier=events.earlier[order])


def _places_in(rising: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's place in a sorted array, or -1."""
    places = np.searchsorted(rising, values)
    return np.where(np.append(rising, -1)[places] == values, places, -1)
