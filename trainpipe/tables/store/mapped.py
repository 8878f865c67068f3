"""Stores a *mapped* table, which gives every 64-bit id its own row, and evicts old ids at a limit.

To *admit* an id is to give it a row, and a *sighting* is one occurrence of it in training. A *window* is the
batches of one optimizer step.

Ids are admitted and evicted as a window steps, going by the ids that its backward reached. So it does not
matter how the window was divided into lookups, or among ranks.

A saved part has this metadata, beyond that of store/lazy.py:

    time                                        the window in which each row last trained
    waiting_ids, waiting_time, waiting_count    the ids that have been seen too seldom to have a row
    counts                                      the number of windows, and then those of COUNTS

An increment has the same, but only for the ids that have changed. It also has:

    removed, waiting_removed                    the ids that have lost their row, or no longer wait for one
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainpipe.tables.random import hashed
from trainpipe.tables.store.changes import Mark
from trainpipe.tables.store.id_map import NO_ROW
from trainpipe.tables.store.key_index import Array
from trainpipe.tables.store.lazy import LazyRows
from trainpipe.tables.store.pool import Pool
from trainpipe.tables.store.rows import IN_A_WINDOW, WEIGHT, Header, Ids, SavedRows, ShardChanges, as_tensor

COUNTS = ("admissions", "evictions", "unknown")
_FEWEST_WAITING = 1 << 20  # Sightings are kept for four times as many ids as rows, and at least this many.
_NONE = np.zeros(0, np.int64)


class MappedRows(LazyRows):
    """The rows of a table with ids="map". An id is admitted by the step of its `min_count`th sighting.

    An id that a single further sighting would admit trains in that window already, on a provisional row. That
    row lies behind the others, evaluation and checkpoints do not see it, and it stays only if it is admitted.
    """

    is_mapped = True
    min_count = 1
    ttl: int | None = None  # An id that has not trained for this many windows is removed.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.admitted = Pool(self.shape[0])  # Its times are the windows in which the ids last trained.
        self.index = self.admitted.index
        self._kept = 0  # This many rows are admitted. Any after them are provisional.
        self._forget_sightings()
        self._close_window()

    def _forget_sightings(self) -> None:
        most = max(4 * self.shape[0], _FEWEST_WAITING)
        self.waiting = Pool(most, "count")  # Its times are the windows in which the ids were last seen.
        self.windows = 0
        self.counts: Counter[str] = Counter()

    def _close_window(self) -> None:
        self.in_window = False  # An open window's gradient refers to the rows by their numbers.
        self._looked_up: list[tuple[Tensor, Array]] = []  # These ids have these rows until the window ends.
        self._seen: list[tuple[Array, Array]] = []  # These are the ids and rows that the backward reached.
        self._without_rows = 0  # This many of the window's sightings were of ids that got no row.

    def __len__(self) -> int:
        return self._kept

    def owns(self, ids: Tensor) -> Tensor:
        if not self.placement.blocks:
            return torch.ones_like(ids, dtype=torch.bool)
        return super().owns(hashed(ids, len(self.placement.blocks)))

    def own_ids(self) -> list[Ids]:
        return [self.ids.sort().values]

    def _values_if_not_stored(self, ids: Tensor) -> Tensor:
        return torch.zeros(len(ids), self.shape[1], device="cpu")

    def _admitted_rows(self, ids: Array) -> Array:
        rows = self.index.find(ids)
        return np.where(rows < self._kept, rows, NO_ROW)

    def may_lack_rows(self, training: bool) -> bool:
        return not training or self.min_count > 1

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        wanted = ids.numpy()
        self.in_window |= training
        if not training:
            rows = self._admitted_rows(wanted)
            self.counts["unknown"] += int((rows < 0).sum())
            return torch.from_numpy(rows)
        if self.min_count == 1:
            rows = self._find_or_add_rows(wanted)
        else:
            rows = self.index.find(wanted)
            missing = (rows < 0).nonzero()[0]
            provisional = missing[self.waiting.value_of("count", wanted[missing]) + 1 >= self.min_count]
            # The others may be admitted as the window steps, when it is too late to find the disk full.
            self._reserve_for(len(missing) - len(provisional), beside=len(provisional))
            rows[provisional] = self._find_or_add_rows(wanted[provisional])
        self._looked_up.append((ids, rows))
        return torch.from_numpy(rows)

    def _reserve_for(self, sightings: int, beside: int) -> None:
        """Reserve memory in case every sighting so far adds a row, and for `beside` further rows."""
        self.store.reserve(len(self.index) + beside + self._without_rows + sightings)
        self._without_rows += sightings

    def saw(self, ids: Tensor) -> None:
        rows = next((rows for asked, rows in self._looked_up if asked is ids), None)
        seen = ids.numpy()
        if rows is None:
            rows = self.index.find(seen)
        self._seen.append((seen, rows))

    def commit(self) -> None:
        """Keep the window's admissions, and remove the ids that expire. `evict` follows for all tables."""
        self.windows += 1
        seen = np.concatenate([_NONE, *(ids for ids, _ in self._seen)])
        rows = np.concatenate([_NONE, *(rows for _, rows in self._seen)])
        # An id that was seen lacks a row if it is rare, or if the table was frozen as the window opened.
        if self.min_count > 1 or rows.min(initial=0) < 0:
            self.counts["unknown"] += int((rows < 0).sum())
            admitted_now = self._count_sightings(seen[(rows < 0) | (rows >= self._kept)])
            rows = np.concatenate([rows[rows >= 0], self._find_or_add_rows(admitted_now)])
        self.index["time"][rows] = self.windows
        before = self._kept
        self._remove(before + (self.index["time"][before:] == 0).nonzero()[0])
        self.counts["admissions"] += self._kept - before
        if self.ttl is not None:
            self.forget(self.admitted, self.admitted.unused_after(self.windows - self.ttl))
        self._close_window()

    def _count_sightings(self, ids: Array) -> Array:
        """Count a sighting for each of these ids, and return those that have now been seen often enough."""
        ids, times = np.unique(ids, return_counts=True)
        waiting = self.waiting.index
        numbers = waiting.add(ids)
        waiting["count"][numbers] += times
        waiting["time"][numbers] = self.windows
        enough = waiting["count"][numbers] >= self.min_count
        self._stop_waiting(numbers[enough])
        return ids[enough]

    def _stop_waiting(self, numbers: Array) -> None:
        """Forget the sightings of the ids that have these numbers among the waiting ones."""
        waiting = self.waiting.index
        if self.log is not None:
            ids = torch.from_numpy(waiting["ids"][numbers])
            self.log.note_removed("waiting_removed", ids, len(waiting) + len(self))
        waiting.remove(numbers)

    def undo(self) -> None:
        self._remove(np.arange(self._kept, len(self.index)))
        self._close_window()

    def forget(self, pool: Pool, ids: Array) -> None:
        """Remove these ids from the admitted ones, with their rows, or from the waiting ones."""
        if pool is self.waiting:
            self._stop_waiting(pool.index.find(ids))
        else:
            self._remove(self.index.find(ids))
            self.counts["evictions"] += len(ids)

    def _remove(self, rows: Array) -> None:
        """Delete these rows, and mark all remaining rows as admitted."""
        if len(rows):
            if self.cache is not None:
                self.cache.memory.settle()
            before = len(self.index)
            admitted_ids = self.index["ids"][rows[rows < self._kept]]
            removal = self.index.remove(rows)
            if self.log is not None:
                self.log.note_removed("removed", torch.from_numpy(admitted_ids), before)
                self.log.renumber(removal, before)
            self.store.remove(removal)
            if self.cache is not None:
                self.cache.renumber(removal)
        self._kept = len(self.index)

    def _takes(self, ids: Tensor, with_weights: bool) -> Tensor:
        """Say which of these ids `write` stores here. Optimizer state alone gives an id no row."""
        if with_weights:
            return self.owns(ids)
        return torch.from_numpy(self._admitted_rows(ids.numpy()) >= 0)

    def _rows_to_write(self, ids: Array) -> Array:
        rows = self._admitted_rows(ids)
        if rows.min(initial=0) >= 0:
            return rows
        self._require_closed_window()
        rows = self._find_or_add_rows(ids)
        self.index["time"][self._kept :] = max(self.windows, 1)
        self._kept = len(self.index)
        return rows

    def keep_only(self, ids: Tensor) -> None:
        """Remove the rows of all other ids. Those that stay keep their optimizer state."""
        others = np.isin(self.ids.numpy(), ids.numpy(), invert=True).nonzero()[0]
        if len(others):
            self._require_closed_window()
            self.flush()
            self._remove(others)

    def _require_closed_window(self) -> None:
        if self.in_window:
            raise NotImplementedError(f'table "{self.name}" {IN_A_WINDOW}')

    def metadata(self) -> dict[str, Tensor]:
        arrays = {f"waiting_{name}": self.waiting.index[name] for name in ("ids", "time", "count")}
        arrays["time"] = self.index["time"][: self._kept]
        arrays["counts"] = np.array([self.windows, *(self.counts[name] for name in COUNTS)])
        return super().metadata() | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def save(self, name: str) -> SavedRows:
        return super().save(name)._replace(is_mapped=True)

    def copy(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
        other = super().copy(name, device, dtype)
        other.min_count = self.min_count
        other.ttl = self.ttl
        return other

    def mismatch(self, name: str, saved: SavedRows) -> str | None:
        if (count := sum(block.values[WEIGHT].shape[0] for block in saved.blocks)) > self.shape[0]:
            return f"has {count} rows, but there is room for {self.shape[0]}"
        return super().mismatch(name, saved)

    def changed_since(self, since: Mark, shard: int, rows: int) -> Tensor:
        """Return a flag for each row that has been written to or trained since the mark.

        Each row's "time" shows when it trained, so a training step has nothing to log.
        """
        has_trained = torch.from_numpy(self.index["time"][:rows] > since.windows)
        return super().changed_since(since, shard, rows) | has_trained

    def changed_metadata(self, name: str, since: Mark, places: Tensor) -> dict[str, Tensor]:
        if name != WEIGHT:
            return {}
        metadata = self.metadata()
        del metadata["ids"]
        metadata["time"] = metadata["time"][places]
        seen = (metadata["waiting_time"] > since.windows).nonzero()[:, 0]
        for key in ("waiting_ids", "waiting_time", "waiting_count"):
            metadata[key] = metadata[key][seen]
        for key in ("removed", "waiting_removed"):
            metadata[key] = since.log.removed_since(since, key)
        return metadata

    def _load_changes(self, name: str, changes: Sequence[ShardChanges]) -> None:
        if name != WEIGHT or not self.placement.own:
            super()._load_changes(name, changes)
            return
        self._require_closed_window()
        self.flush()
        # An id may have been removed and then have come back, so the removals come first.
        for each in changes:
            rows = self.index.find(each.metadata["removed"].numpy())
            self._remove(rows[rows >= 0])
            numbers = self.waiting.index.find(each.metadata["waiting_removed"].numpy())
            self._stop_waiting(numbers[numbers >= 0])
        super()._load_changes(name, changes)
        self._load_metadata([{"ids": as_tensor(each.block.ids), **each.metadata} for each in changes])

    def _load_blocks(self, name: str, saved: SavedRows) -> None:
        if name != WEIGHT:
            super()._load_blocks(name, saved)
        elif saved.metadata and self.placement.own:
            self.keep_only(torch.cat([as_tensor(block.ids) for block in saved.blocks]))
            self.initializer = self.initializer._replace(seed=Header.of(saved.metadata[0]).seed)
            super()._load_blocks(name, saved._replace(initializer=None))
            self._forget_sightings()
            self._load_metadata(saved.metadata)

    def _load_metadata(self, parts: Sequence[Mapping[str, Tensor]]) -> None:
        """Take the times and the sightings of this rank's ids from every part, and the counts."""
        self.counts.clear()
        self.admitted.forget_order()
        self.waiting.forget_order()
        # The counts belong to no id. They go to the first shard, unless each has been given its own part.
        takes_counts = self.own_header().part == 0 or len(parts) < Header.of(parts[0]).parts
        for part in parts:
            part = {name: tensor.cpu() for name, tensor in part.items()}
            mine = self.owns(part["ids"])
            self.index["time"][self.index.find(part["ids"][mine].numpy())] = part["time"][mine].numpy()
            mine = self.owns(part["waiting_ids"])
            numbers = self.waiting.index.add(part["waiting_ids"][mine].numpy())
            for name in ("time", "count"):
                self.waiting.index[name][numbers] = part[f"waiting_{name}"][mine].numpy()
            self.windows, *counts = part["counts"].tolist()
            if takes_counts:
                self.counts.update(dict(zip(COUNTS, counts, strict=True)))


def evict(tables: Sequence[MappedRows], gather: Callable[[Any], list[Any]]) -> None:
    """Bring each table back to its limit, by removing the ids that are the oldest over all ranks.

    `gather` takes a value, and gives that of every rank that has a shard of these tables.
    """
    pools = [(table, pool) for table in tables for pool in (table.admitted, table.waiting)]
    sizes = map(sum, zip(*gather([len(pool.index) for _, pool in pools]), strict=True))
    full = []
    for (table, pool), size in zip(pools, sizes, strict=True):
        if size > pool.most:
            full.append((table, pool, size - pool.most))
    if not full:
        return
    # Each rank offers as many of its oldest ids as have to go, and all choose the same ones among the offers.
    own_offers = [pool.oldest(excess) for _, pool, excess in full]
    offers_by_pool = zip(*gather(own_offers), strict=True)
    for (table, pool, excess), (_, own_ids), offers in zip(full, own_offers, offers_by_pool, strict=True):
        if len(offers) > 1:
            times, ids = map(np.concatenate, zip(*offers, strict=True))
            evicted = ids[np.lexsort((ids, times))[:excess]]
            own_ids = own_ids[np.isin(own_ids, evicted)]
        table.forget(pool, own_ids)
