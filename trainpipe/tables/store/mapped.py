"""A row of its own for every 64-bit id, up to a limit: admitting new ids, and evicting old ones.

All of it happens as a window steps, and goes by the ids that the window's backward reached. So it does not
matter how the window was divided into lookups, or among ranks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainpipe.tables.random import Bounds
from trainpipe.tables.store.id_map import NO_ROW
from trainpipe.tables.store.key_index import Array, KeyIndex
from trainpipe.tables.store.keyed import KeyedRows
from trainpipe.tables.store.oldest import Oldest
from trainpipe.tables.store.row_store import Column

COUNTS = ("admissions", "evictions", "unknown")
_FEWEST_WAITING = 1 << 20
_NONE = np.zeros(0, np.int64)


class Pool:
    """Ids that each have a "time", of which all ranks together keep the `most` latest."""

    def __init__(self, most: int, *columns: str) -> None:
        self.index, self.most, self._oldest = KeyIndex("time", *columns), most, Oldest()

    def oldest(self, count: int) -> tuple[Array, Array]:
        """The times and ids of that many, in the order in which they would go."""
        ids = self._oldest.find(count, self.index["ids"], self.index["time"], self._time_of)
        return self._time_of(ids), ids

    def _time_of(self, ids: Array) -> Array:
        return self.value_of("time", ids)

    def value_of(self, column: str, ids: Array) -> Array:
        """0 for an id that is not here."""
        numbers = self.index.find(ids)
        return self.index[column][numbers] * (numbers >= 0) if len(self.index) else np.zeros_like(numbers)


class MappedRows(KeyedRows):
    """An id is admitted as the window steps in which it is seen for the `min_count`th time.

    One that a single further sighting would admit trains in that window already, on a row that is *on trial*:
    it lies behind the others, evaluation and checkpoints do not see it, and it stays only if admitted.
    """

    admits = True

    def __init__(self, most: int, weight: Column, bounds: Bounds, seed: int, min_count: int) -> None:
        self._min_count = min_count
        super().__init__(most, weight, bounds, seed)

    def clear(self) -> None:
        super().clear()
        self.admitted = Pool(self.most)  # by the window in which each last trained
        self.waiting = Pool(max(4 * self.most, _FEWEST_WAITING), "count")  # in which each was last seen
        self.index, self._kept, self.windows = self.admitted.index, 0, 0
        self.counts: Counter[str] = Counter()
        self._close_window()

    def _close_window(self) -> None:
        self.in_window = False
        self._looked_up: list[tuple[Tensor, Array]] = []  # ids and their rows, which hold for the window
        self._seen: list[tuple[Array, Array]] = []  # the same, of those that the backward reached

    def __len__(self) -> int:
        return self._kept

    def _keep_all(self) -> None:
        self._kept = len(self.index)

    def _without_a_row(self, ids: Tensor) -> Tensor:
        return torch.zeros(len(ids), self.home.columns["weight"].width, device="cpu")

    def _rows_that_count(self, ids: Array) -> Array:
        rows = self.index.find(ids)
        return np.where(rows < self._kept, rows, NO_ROW)

    def may_lack_rows(self, training: bool) -> bool:
        return not training or self._min_count > 1

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        wanted = ids.numpy()
        self.in_window |= training
        if not training:
            rows = self._rows_that_count(wanted)
            self.counts["unknown"] += int((rows < 0).sum())
            return torch.from_numpy(rows)
        if self._min_count == 1:
            rows = self._give_rows(wanted)
        else:
            rows = self.index.find(wanted)
            missing = (rows < 0).nonzero()[0]
            due = missing[self.waiting.value_of("count", wanted[missing]) + 1 >= self._min_count]
            rows[due] = self._give_rows(wanted[due])
        self._looked_up.append((ids, rows))
        return torch.from_numpy(rows)

    def saw(self, ids: Tensor) -> None:
        rows = next((rows for asked, rows in self._looked_up if asked is ids), None)
        seen = ids.numpy()
        self._seen.append((seen, self.index.find(seen) if rows is None else rows))

    def commit(self) -> None:
        """`evict` follows, for all tables together."""
        self.windows += 1
        seen, rows = map(np.concatenate, zip(*self._seen, strict=True)) if self._seen else (_NONE, _NONE)
        # An id that was seen lacks a row if it is rare, or if the table was frozen as the window opened.
        if self._min_count > 1 or rows.min(initial=0) < 0:
            self.counts["unknown"] += int((rows < 0).sum())
            late = self._count_sightings(seen[(rows < 0) | (rows >= self._kept)])
            rows = np.concatenate([rows[rows >= 0], self._give_rows(late)])
        self.index["time"][rows] = self.windows
        before = self._kept
        self._remove(before + (self.index["time"][before:] == 0).nonzero()[0])
        self.counts["admissions"] += self._kept - before
        self._close_window()

    def _count_sightings(self, ids: Array) -> Array:
        """Returns the ids that have now been seen often enough."""
        ids, times = np.unique(ids, return_counts=True)
        waiting = self.waiting.index
        numbers = waiting.add(ids)
        waiting["count"][numbers] += times
        waiting["time"][numbers] = self.windows
        enough = waiting["count"][numbers] >= self._min_count
        waiting.remove(numbers[enough])
        return ids[enough]

    def undo(self) -> None:
        self._remove(np.arange(self._kept, len(self.index)))
        self._close_window()

    def forget(self, pool: Pool, ids: Array) -> None:
        if pool is self.waiting:
            pool.index.remove(pool.index.find(ids))
        else:
            self._remove(self.index.find(ids))
            self.counts["evictions"] += len(ids)

    def _remove(self, rows: Array) -> None:
        """The rest all count."""
        if len(rows):
            if self.cache is not None:
                self.cache.memory.settle()
            removal = self.index.remove(rows)
            self.home.remove(removal)
            if self.cache is not None:
                self.cache.renumber(removal)
        self._keep_all()

    def books(self) -> dict[str, Tensor]:
        arrays = {f"waiting_{name}": self.waiting.index[name] for name in ("ids", "time", "count")}
        arrays["time"] = self.index["time"][: self._kept]
        arrays["counts"] = np.array([self.windows, *(self.counts[name] for name in COUNTS)])
        return super().books() | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def add_books(self, books: Mapping[str, Tensor], own: Any, first: bool) -> None:
        mine = own(books["ids"])
        self.index["time"][self.index.find(books["ids"][mine].numpy())] = books["time"][mine].numpy()
        mine = own(books["waiting_ids"])
        numbers = self.waiting.index.add(books["waiting_ids"][mine].numpy())
        for name in ("time", "count"):
            self.waiting.index[name][numbers] = books[f"waiting_{name}"][mine].numpy()
        self.windows, *counts = books["counts"].tolist()
        if first:
            self.counts.update(dict(zip(COUNTS, counts, strict=True)))


def evict(tables: Sequence[MappedRows], gather: Callable[[Any], list[Any]]) -> None:
    """Bring each table back to its limit.

    `gather` gives the value of every rank that holds a part of them.
    """
    pools = [(table, pool) for table in tables for pool in (table.admitted, table.waiting)]
    sizes = map(sum, zip(*gather([len(pool.index) for _, pool in pools]), strict=True))
    full = [
        (t, pool, size - pool.most) for (t, pool), size in zip(pools, sizes, strict=True) if size > pool.most
    ]
    if not full:
        return
    own = [pool.oldest(excess) for _, pool, excess in full]
    for (table, pool, excess), (_, own_ids), offers in zip(
        full, own, zip(*gather(own), strict=True), strict=True
    ):
        if len(offers) > 1:
            times, ids = map(np.concatenate, zip(*offers, strict=True))
            own_ids = own_ids[np.isin(own_ids, ids[np.lexsort((ids, times))[:excess]])]
        table.forget(pool, own_ids)
