"""`Events`, which keeps a log in memory as one sequence of items for each user, in order of time.

All the next-item code works on this: the splits, the loaders and the baselines. A run stores its events, so
that it can later recommend for its users.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.columns.schema import Schema
from batches.eventlog.attributes import Attributes
from batches.files import stored
from batches.values.ids import hash_text, with_plain_spaces
from batches.values.text import plain

FILES = ("events-users.parquet", "events-items.parquet", "events-users.npz", "events-items.npz")


@dataclass
class Events:
    """All users' events. A user or an item is known by its number, which is its place in `users` or `items`.

    User `u`'s items are `sequence[starts[u]:starts[u + 1]]`, oldest first. `times` has a row for each event
    and a column for each column of the log that orders them, the most significant first. One user's events at
    one moment are a basket. An event without a time has NaN there, and is a basket by itself.

    `earlier` marks the events of an earlier training run that this one goes on from. They are history, and
    neither train nor test again. `user_columns` and `item_columns` have any features of users and items.

    The last two fields say what a model has learned from. `popularity` counts each item's events among those.
    `cold` marks the items that have none, if there are any.
    """

    users: pa.Array
    items: pa.Array
    starts: np.ndarray
    sequence: np.ndarray
    times: np.ndarray
    earlier: np.ndarray
    user_columns: Attributes | None = None
    item_columns: Attributes | None = None
    popularity: np.ndarray | None = None
    cold: np.ndarray | None = None

    @property
    def trained(self) -> np.ndarray:
        """Whether the model has learned each item's row of the table."""
        if self.cold is None:
            return np.ones(len(self.items), bool)
        return ~self.cold

    @property
    def rankable(self) -> np.ndarray:
        """Whether the model can score each item, by its row of the table or else by its features."""
        if self.item_columns is None:
            items_with_columns = 0
        else:
            items_with_columns = len(self.item_columns.rows)
        return self.trained | (np.arange(len(self.items)) < items_with_columns)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def user_of_event(self) -> np.ndarray:
        """Each event's user, as `sequence` has each event's item."""
        return np.repeat(np.arange(len(self.users)), self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each event's place among the events of its user."""
        return np.arange(len(self.sequence)) - self.starts[self.user_of_event]

    @cached_property
    def timed(self) -> np.ndarray:
        """Whether each event has a time."""
        return ~np.isnan(self.times[:, 0])

    @cached_property
    def opens_basket(self) -> np.ndarray:
        """Whether each event is the first of its basket."""
        opens = self.positions == 0
        opens[1:] |= (self.times[1:] != self.times[:-1]).any(1)
        return opens

    @cached_property
    def baskets(self) -> np.ndarray:
        """Each event's basket. The baskets of all users are numbered in the order of `sequence`."""
        return np.cumsum(self.opens_basket) - 1

    @cached_property
    def basket_starts(self) -> np.ndarray:
        """Where each basket begins in `sequence`, and then where the last one ends."""
        return np.append(np.flatnonzero(self.opens_basket), len(self.sequence))

    def before(self, ends: np.ndarray) -> np.ndarray:
        """Return whether each event is among the first `ends[u]` of its user `u`."""
        return self.positions < ends[self.user_of_event]

    def per_user(self, mask: np.ndarray) -> np.ndarray:
        """Return how many of each user's events are in the mask."""
        return np.bincount(self.user_of_event[mask], minlength=len(self.users))

    def counts(self, ends: np.ndarray | None = None) -> np.ndarray:
        """Return each item's popularity: all its events, or those before `ends` and the earlier ones."""
        if ends is None:
            counted = self.sequence
        else:
            counted = self.sequence[self.before(ends) | self.earlier]
        return np.bincount(counted, minlength=len(self.items))

    def learned_up_to(self, ends: np.ndarray | None = None) -> Events:
        """Return a copy with the `popularity` and `cold` of a model that has trained up to `ends`."""
        popularity = self.counts(ends)
        cold = None
        if not popularity.all():
            cold = popularity == 0
        return replace(self, popularity=popularity, cold=cold)

    def only(self, mask: np.ndarray) -> Events:
        """Return the events in the mask. All users and items keep their numbers."""
        starts = np.concatenate([[0], np.cumsum(self.per_user(mask))])
        return replace(
            self,
            starts=starts,
            sequence=self.sequence[mask],
            times=self.times[mask],
            earlier=self.earlier[mask],
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the events, and any columns of the users and items, into the folder."""
        users, items, user_columns, item_columns = (Path(folder) / name for name in FILES)
        fields = {"items": self.sequence, "is_earlier": self.earlier}
        for index, column in enumerate(self.times.T):
            fields[f"time_{index}"] = np.ascontiguousarray(column)
        lists = {name: pa.LargeListArray.from_arrays(self.starts, field) for name, field in fields.items()}
        stored.write_table(pa.table({"id": self.users, **lists}), users, version=2)
        stored.write_table(pa.table({"id": self.items}), items)
        for columns, path in ((self.user_columns, user_columns), (self.item_columns, item_columns)):
            if columns is not None:
                columns.save(path)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], schema: Schema | None = None) -> Events:
        """Read what `save` wrote. With `schema`, that includes the users' and the items' columns."""
        user_file, item_file, user_columns, item_columns = (Path(folder) / name for name in FILES)
        users, notes = stored.read_table(user_file, ["id", "items"], latest=2)
        items, _ = stored.read_table(item_file, ["id"])

        def field(name: str) -> np.ndarray:
            return plain(users[name]).flatten().to_numpy(zero_copy_only=False)

        starts = plain(users["items"]).offsets.to_numpy()
        sequence = field("items")
        events = cls(
            users=plain(users["id"]),
            items=plain(items["id"]),
            starts=starts,
            sequence=sequence,
            times=no_times(len(sequence)),
            earlier=np.zeros(len(sequence), bool),
        )
        if notes["version"] == 1:  # It stored no times, and each user's number of earlier events.
            events.earlier = events.before(users["earlier"].to_numpy())
        else:
            events.earlier = field("is_earlier")
            times = [field(name) for name in users.column_names if name.startswith("time_")]
            events.times = np.stack(times, axis=1)
        if schema is not None:
            events.user_columns = Attributes.load(user_columns, schema, "user")
            events.item_columns = Attributes.load(item_columns, schema, "item")
        return events


def no_times(count: int) -> np.ndarray:
    """Return the `times` of this many events that have none."""
    return np.full((count, 1), np.nan)


def grouped(
    users: pa.Array,
    items: pa.Array,
    user_of_event: np.ndarray,
    sequence: np.ndarray,
    times: np.ndarray,
    earlier: np.ndarray | None = None,
) -> Events:
    """Sort events, given by their users, items and times, into one sequence for each user.

    A basket is ordered by a hash of its items' ids, so the order of its rows in the file changes nothing.
    Events without a time come first, in the order in which they are given.
    """
    timed = ~np.isnan(times[:, 0])
    used, places = np.unique(sequence, return_inverse=True)
    in_basket = np.where(timed, hash_text(items.take(used).cast(pa.string()))[places], 0)
    order = np.lexsort([in_basket, moments_of(times), user_of_event])
    starts = np.concatenate([[0], np.cumsum(np.bincount(user_of_event, minlength=len(users)))])
    if earlier is None:
        earlier = np.zeros(len(sequence), bool)
    return Events(users, items, starts, sequence[order].astype(np.int32), times[order], earlier[order])


def moments_of(times: np.ndarray) -> np.ndarray:
    """Number the distinct times from 0, in rising order. An event without a time gets -1."""
    timed = ~np.isnan(times[:, 0])
    ranks = np.zeros(int(timed.sum()), np.int64)
    for column in times[timed].T:
        values, places = np.unique(column, return_inverse=True)
        _, ranks = np.unique(ranks * len(values) + places, return_inverse=True)
    moments = np.full(len(times), -1)
    moments[timed] = ranks
    return moments


def numbers_of(ids: pa.Array, known: pa.Array) -> np.ndarray:
    """Return each id's place among the known ones, or -1."""
    ids = ids.cast(known.type)
    places = pc.index_in(ids, known)
    if pc.any(pc.match_substring(ids.filter(places.is_null()), " ")).as_py():
        # Version 1 stored an id with the no-break spaces that it had in the log.
        places = pc.coalesce(places, pc.index_in(ids, with_plain_spaces(known)))
    return places.fill_null(-1).to_numpy().astype(np.int64)


def appended(known: pa.Array, later: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the known ids followed by the new ones, and the place of each later id among them."""
    places = numbers_of(later, known)
    new = places < 0
    places[new] = len(known) + np.arange(new.sum())
    return pa.concat_arrays([known, later.filter(new).cast(known.type)]), places
