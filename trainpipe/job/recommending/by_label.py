"""Finds each user's best items with a model of ratings or clicks.

Such a model has no vectors to search. So `LabelRanker` builds a row for every pair of a user and an item,
from the columns that each had in the log, and lets the model score them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batches import Schema, Source
from batches.columns import names
from batches.columns.histories import ITEM_WORDS
from batches.errors import listed, shown
from batches.eventlog.events import moments_of, numbers_of
from batches.eventlog.reading import EventLog, last_rows, read_names, without_guests
from batches.eventlog.repeats import repeat_share
from batches.eventlog.sides import agreements
from batches.eventlog.times import time_columns
from batches.files.joins import SideTable, completed
from batches.loading.encode import Encoder
from batches.loading.rows import Rows
from trainpipe.job.inputs.event_data import FEWEST_REPEATS
from trainpipe.job.planning.settings import JobError
from trainpipe.job.recommending.audience import source_of_users
from trainpipe.job.recommending.filters import ItemFilter
from trainpipe.job.recommending.listing import USERS_A_TABLE, Listing

_USER_WORDS = ("user", "customer", "client", "member", "visitor", "shopper", "reader", "uid")
# A column counts as the item's if the item determines its value more often than the user does, by this share
# of the rows.
_CLEARLY_MORE = 0.25


class LabelRanker:
    """Ranks the items of `log` for its users. The log has the columns of the training rows.

    A column that describes the item, as a price does, takes its value from the item's latest row. Any other
    column, whether it describes the user or the context, such as the device or the time, takes it from the
    user's latest row. `score` is the model, as a function from encoded rows to scores.
    """

    def __init__(
        self,
        score: Callable[[Rows], np.ndarray],
        schema: Schema,
        log: Source,
        sides: Sequence[SideTable],
        user: str | None = None,
        item: str | None = None,
    ) -> None:
        self._score = score
        self._schema = schema
        self._sides = sides
        self._encoder = Encoder(schema, labelled=False)
        self.user = _column_of(log, "user", user, _USER_WORDS)
        self.item = _column_of(log, "item", item, ITEM_WORDS)
        if self.user == self.item:
            raise JobError("--user and --item name the same column")

        times = [column.name for column in schema.inputs if column.kind == "timestamp"]
        times_in_the_log = [name for name in times if names.key(name) in map(names.key, log.parts[0].names)]
        time = []
        if times_in_the_log:
            time = time_columns(log, times_in_the_log)
        rows = EventLog.read(log, self.user, self.item, time)
        self._events = rows.events(log)
        self._item_columns: list[str] = []
        self._context_columns: list[str] = []  # These describe neither the user nor the item.
        for name, agreement in agreements(log, schema.inputs, rows).items():
            mostly_the_items = agreement.item > agreement.user + _CLEARLY_MORE
            if name != self.user and (agreement.item == 1 or mostly_the_items):
                self._item_columns.append(name)
            elif agreement.user < 1:
                self._context_columns.append(name)
        if not self._item_columns:
            raise JobError(
                f"the model reads no column of the item {shown(self.item)}, so it cannot rank items"
            )

        by_time = np.argsort(moments_of(rows.times), kind="stable")
        self._user_rows = self._encoded(log, rows.rows[by_time][last_rows(rows.user_of_event[by_time])])
        self._item_rows = self._encoded(log, rows.rows[by_time][last_rows(rows.item_of_event[by_time])])
        self.warnings: list[str] = []

    def _encoded(self, source: Source, numbers: np.ndarray) -> Rows:
        """Return the source's rows of these numbers, in this order."""
        wanted = np.unique(numbers)
        parts = []
        for chunk in source.chunks(self._encoder.columns):
            if (keep := np.isin(chunk.rows, wanted)).any():
                parts.append(self._encoder.encode(chunk.take(keep)))
        return Rows.join(parts).take(np.searchsorted(wanted, numbers))

    def recommendations(
        self, users: Any, k: int, item_filter: ItemFilter, repeats: bool | None
    ) -> Iterator[pa.Table]:
        """Yield each user's `k` best items as rows, in the users' order and for some thousands at a time.

        `repeats` says whether a user's own items may be recommended. If it is None, they may be if the log's
        users come back to items.
        """
        if k < 1:
            raise JobError(f"k must be at least 1, not {k}")
        events = self._events
        allowed_items = item_filter.passed(events.items, self.item, self._sides)
        k = min(k, len(allowed_items))
        if repeats is None:
            repeats = repeat_share(events) >= FEWEST_REPEATS
        ids, profiles, profile_of = self._users_and_profiles(users)
        number_in_log = numbers_of(ids, events.users)
        candidates = self._item_rows.take(allowed_items)
        popular = allowed_items[np.argsort(-events.counts()[allowed_items], kind="stable")[:k]]
        listing = Listing(self.user, self.item, ids, events.items)

        for first in range(0, max(len(ids), 1), USERS_A_TABLE):
            numbers = np.arange(first, min(first + USERS_A_TABLE, len(ids)))
            items = np.tile(popular, (len(numbers), 1))
            scores = np.full(items.shape, np.nan, np.float32)
            for number in numbers[profile_of[numbers] >= 0]:
                item_scores = self._scores(profiles, profile_of[number], candidates)
                if not repeats and (known := number_in_log[number]) >= 0:
                    seen = events.sequence[events.starts[known] : events.starts[known + 1]]
                    item_scores[np.isin(allowed_items, seen)] = -np.inf
                best = np.argsort(-item_scores, kind="stable")[:k]
                items[number - first] = np.where(item_scores[best] > -np.inf, allowed_items[best], -1)
                scores[number - first] = item_scores[best]
            yield listing.table(numbers, items, scores)

    def _scores(self, profiles: Rows, profile: int, candidates: Rows) -> np.ndarray:
        """Return the score of each candidate item for the user whose row is `profiles[profile]`."""
        pairs = profiles.take(np.full(len(candidates), profile))
        for name in self._item_columns:
            pairs = self._encoder.with_column_of(pairs, candidates, name)
        return self._score(pairs)

    def _users_and_profiles(self, users: Any) -> tuple[pa.Array, Rows, np.ndarray]:
        """Return the users' ids, their profiles, and the index of each one's profile, or -1 for none.

        A profile is an encoded row that has a user's values in all columns but the item's.

        The columns that `users` has replace those of the log. A user who is not in the log needs all of them.
        """
        ids = self._events.users
        profiles = self._user_rows
        profile_of = np.arange(len(ids))
        given: list[str] = []
        if users is not None:
            needed = [column.name for column in self._schema.inputs if column.name not in self._item_columns]
            source = source_of_users(users, self.user)
            present = set(map(names.key, source.names))
            joinable = [side for side in self._sides if names.key(side.key) in present]
            source = completed(source, joinable, needed)
            given = [name for name in needed if names.key(name) in map(names.key, source.names)]
            ids, rows = _users_of(source, self.user)
            stored = numbers_of(ids, self._events.users)
            profiles = self._with_columns(self._user_rows.take(stored), source, rows, given)
            profile_of = np.where((stored >= 0) | (given == needed), np.arange(len(ids)), -1)

        if strangers := int((profile_of < 0).sum()):
            self.warnings.append(
                f"{strangers:,} users are not in the log, so only popularity can rank for them"
            )
        if assumed := [name for name in self._context_columns if name not in given]:
            self.warnings.append(
                f"{listed(assumed)} describe neither the user nor the item, and are taken from each user's "
                "latest row; a file for --users can give other values"
            )
        return ids, profiles, profile_of

    def _with_columns(self, profiles: Rows, source: Source, numbers: np.ndarray, given: list[str]) -> Rows:
        """Return the profiles with the `given` columns taken from the source's rows of these numbers."""
        if not given or not len(numbers):
            return profiles
        table = pa.concat_tables(
            pa.table({name: chunk.column(name) for name in given}) for chunk in source.chunks(given)
        ).take(numbers)
        for name in self._encoder.columns:
            if name not in given:
                table = table.append_column(name, pa.nulls(len(table), pa.string()))
        given_rows = self._encoded(Source(table), np.arange(len(table)))
        for name in given:
            profiles = self._encoder.with_column_of(profiles, given_rows, name)
        return profiles


def _users_of(source: Source, user: str) -> tuple[pa.Array, np.ndarray]:
    """Return the source's users, in the order in which it first names them, and each one's last row."""
    ids = [pa.array([], pa.large_string())]
    rows = [np.zeros(0, np.int64)]
    for all_of_chunk in source.chunks([user]):
        chunk = without_guests(all_of_chunk, user)
        ids.append(read_names(chunk, user))
        rows.append(chunk.rows)
    coded = pa.concat_arrays(ids).dictionary_encode()
    return coded.dictionary, np.concatenate(rows)[last_rows(coded.indices.to_numpy())]


def _column_of(log: Source, role: str, asked: str | None, words: Sequence[str]) -> str:
    """Return the `asked` column, or else the one that is named like an id of this role, such as `user_id`."""
    if asked is not None:
        return names.match([asked], log.names, log.name)[0]
    usual = {word + ending for word in words for ending in ("", "id")}
    matching = [name for name in log.parts[0].names if names.key(name) in usual]
    if len(matching) != 1:
        raise JobError(f"name the {role}'s column with --{role}; the columns are {listed(log.names)}")
    return matching[0]
