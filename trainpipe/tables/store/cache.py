"""Tracks which rows of one cached table are on the device, and chooses which to evict.

The table's *store* has all of its rows, in host memory or in files. A *slot* is the place of a row in the
device memory that the kernels work on. A *window* is the batches of one optimizer step. cache_memory.py moves
the rows.
"""

from __future__ import annotations

import mmap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from trainpipe.tables.store.budget import Share, row_bytes
from trainpipe.tables.store.cache_memory import CacheMemory, Move
from trainpipe.tables.store.changes import ChangeLog
from trainpipe.tables.store.key_index import Array, Removal, padded_to
from trainpipe.tables.store.memory import ScratchFile, blocks
from trainpipe.tables.store.row_store import Column, RowStore

_PINNED = np.iinfo(np.int64).max  # A slot with this time of last use is never evicted.
_STRETCH = 4  # This many slots are looked at for each one that is needed.
_MAPPED_BYTES = 1 << 28  # This much of all scratch files together may count as the process's memory.


class CacheSlots(NamedTuple):
    """A table's place in a cache's memory: its share of the budget, as the slots from `first_slot` on."""

    share: Share
    memory: CacheMemory
    first_slot: int


class TableCache:
    """Keeps the rows that were used last, and writes a trained row back to its `store` when it has to leave.

    A window's rows are pinned until it ends, so every lookup and update finds its rows here. `store` holds
    one shard, in host memory or in files, which begins at the table's row `first_row`. After `fetch` and
    `prefetch`, the rows move at the memory's next `transfer`.
    """

    def __init__(
        self, store: RowStore, first_row: int, slots: CacheSlots, files: Sequence[ScratchFile]
    ) -> None:
        share, self.memory, first_slot = slots
        self.store = store
        self._first_row = first_row
        self._share = share
        self._files = files
        # These are the cache's slots in the memory. Everywhere else in this class, they count from 0.
        self.slots = range(first_slot, first_slot + share.rows)
        # For each row of the store, this has its slot plus one, or 0 if it is not cached.
        self._slot_plus_one = np.zeros(0, np.uint32)
        # For each slot, these have its row, its last use, and whether it has trained since its write-back.
        self._row = np.full(share.rows, -1)
        self._used_at = np.zeros(share.rows, np.int64)
        self._trained = np.zeros(share.rows, bool)
        self._now = 0  # This is the time for `_used_at`. It advances with each lookup and each window.
        self._clock_hand = 0  # The search for slots to evict goes on from here.
        self._pinned: list[Array] = []
        self._must_reload = False  # Since `flush`, anyone may have written to the store.
        self._mapped_bytes = 0  # At most this many bytes of the files are mapped into memory.
        self._lookups = self._loads = 0
        self.log: ChangeLog | None = None  # This log is told of the rows that are written back.

    def fetch(self, rows: Array, training: bool) -> Array:
        """Return each row's slot, after loading the missing rows. `training` pins them until `release`."""
        slots, missing = self._find(rows)
        if len(missing):
            if len(free := self._free_slots(len(missing))) < len(missing):
                raise MemoryError(self._share.overflow_message(self._share.rows + len(missing) - len(free)))
            self._load(missing, free)
            slots = self._slots_of(rows)
        self._lookups += len(rows)
        if training:
            self._used_at[slots] = _PINNED
            self._pinned.append(slots)
        return slots

    def prefetch(self, rows: Array) -> None:
        """Load as many of these rows as there is room for beside those of the open window."""
        if len(missing := self._find(rows)[1]):
            free = self._free_slots(len(missing))
            self._load(missing[: len(free)], free)

    def take_counts(self) -> tuple[int, int]:
        """Return how many rows were asked for since the last call, and how many came from the store."""
        counts = self._lookups, self._loads
        self._lookups = self._loads = 0
        return counts

    def before_step(self) -> None:
        """Mark the window's rows as trained. A frozen table never steps, so it writes no row back."""
        self._reload()
        for slots in self._pinned:
            self._trained[slots] = True

    def release(self) -> None:
        """Unpin the rows of the window that has ended."""
        self._now += 1
        for slots in self._pinned:
            self._used_at[slots] = self._now
        self._pinned = []

    def flush(self) -> None:
        """Write the trained rows back to the store.

        The caller may then write to the store, so all cached rows are reloaded before their next use.
        """
        if not self._must_reload:
            trained = self._trained.nonzero()[0]
            for block in blocks(len(trained), self._share.row_bytes):
                self._write_back(trained[block])
                self.memory.transfer()
            self.memory.settle()
            self._trained[:] = False
            self._must_reload = True

    def _reload(self) -> None:
        """Reload the cached rows, because the user may have written to the store since `flush`."""
        if self._must_reload:
            self._must_reload = False
            cached = (self._row >= 0).nonzero()[0]
            for block in blocks(len(cached), self._share.row_bytes):
                self.memory.coming.append(self._move(self._row[cached[block]], cached[block]))
                self.memory.transfer()

    def renumber(self, removal: Removal) -> None:
        """Update the cache's row numbers after the store has removed rows and moved others into the gaps."""
        self._slot_plus_one = padded_to(self._slot_plus_one, int(removal.removed.max(initial=0)) + 1)
        self._slot_plus_one = padded_to(self._slot_plus_one, int(removal.moved.max(initial=0)) + 1)
        freed = self._slots_of(removal.removed)
        freed = freed[freed >= 0]
        self._row[freed] = -1
        self._trained[freed] = False
        self._slot_plus_one[removal.removed] = 0
        slots = self._slots_of(removal.moved)
        self._slot_plus_one[removal.to] = slots + 1
        self._slot_plus_one[removal.moved] = 0
        self._row[slots[slots >= 0]] = removal.to[slots >= 0]

    def slots_for(self, weight: Column, state: Mapping[str, Column]) -> CacheSlots:
        """Return new slots that take the same bytes as these, for rows with other optimizer state."""
        size = row_bytes(weight, state)
        share = self._share._replace(rows=self._share.rows * self._share.row_bytes // size, row_bytes=size)
        return CacheSlots(share, CacheMemory(weight, state, [share.rows], self.memory.slots.weight.device), 0)

    def _slots_of(self, rows: Array) -> Array:
        return self._slot_plus_one[rows].astype(np.int64) - 1

    def _find(self, rows: Array) -> tuple[Array, Array]:
        """Return each row's slot, and the distinct rows that have none. The cached ones count as used."""
        self._reload()
        self._now += 1
        self._slot_plus_one = padded_to(self._slot_plus_one, self.store.slots.ends[0])
        slots = self._slots_of(rows)
        absent = slots < 0
        cached_slots = slots[~absent]
        missing = rows[absent]
        self._used_at[cached_slots] = np.maximum(self._used_at[cached_slots], self._now)
        if len(missing):  # np.unique would take several times as long.
            missing.sort()
            missing = missing[np.concatenate([[True], missing[1:] != missing[:-1]])]
        return slots, missing

    def _free_slots(self, count: int) -> Array:
        """Return up to `count` slots whose rows may be evicted.

        As in the clock algorithm, a pointer cycles through the slots. It takes the least recently used ones
        of each range that it passes.
        """
        for length in (_STRETCH * count, self._share.rows):
            start = max(0, min(self._clock_hand, self._share.rows - length))
            used_at = self._used_at[start : start + length]
            if count < len(used_at):
                chosen = used_at.argpartition(count)[:count]
            else:
                chosen = np.arange(len(used_at))
            chosen = chosen[used_at[chosen] < self._now]
            if len(chosen) == count:
                break
        self._clock_hand = (start + len(used_at)) % max(self._share.rows, 1)
        return start + chosen

    def _load(self, rows: Array, slots: Array) -> None:
        """Give these slots to these rows, after writing back the trained rows that are in them."""
        self._loads += len(rows)
        if len(trained := slots[self._trained[slots]]):
            self._write_back(trained)
        leaving = self._row[slots]
        self._slot_plus_one[leaving[leaving >= 0]] = 0
        self.memory.coming.append(self._move(rows, slots))
        self._slot_plus_one[rows] = slots + 1
        self._row[slots] = rows
        self._used_at[slots] = self._now
        self._trained[slots] = False

    def _write_back(self, slots: Array) -> None:
        """Have the rows in these slots go to the store at the next transfer."""
        rows = self._row[slots]
        self.memory.leaving.append(self._move(rows, slots))
        if self.log is not None:
            self.log.note(0, torch.from_numpy(rows), self.store.slots.ends[0])

    def _move(self, rows: Array, slots: Array) -> Move:
        self._count_pages(len(rows))
        return Move(self.store, self._first_row, rows, slots + self.slots.start)

    def _count_pages(self, rows: int) -> None:
        """Unmap the files' pages when they may be too many. Each row may map another page of each file."""
        if not self._files:
            return
        self._mapped_bytes += rows * len(self._files) * mmap.PAGESIZE
        most_bytes = _MAPPED_BYTES // len(self._share.wanted)
        if min(self._mapped_bytes, self.store.slots.ends[0] * self._share.row_bytes) > most_bytes:
            self._mapped_bytes = 0
            for file in self._files:
                file.unmap_pages()
