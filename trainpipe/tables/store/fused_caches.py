"""Joins several cached or lazy tables into one fused table, which has one lookup and one update.

Each table keeps its own cache metadata, and the device sees one table. A *lazy* table stores only the rows
that have been used.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from trainpipe.tables.store.cache import TableCache
from trainpipe.tables.store.id_map import IdMap
from trainpipe.tables.store.key_index import Array
from trainpipe.tables.store.row_store import RowStore, Slots


class ByTable:
    """A fused table's ids or rows, divided into `parts` by the number of the table that each belongs to."""

    def __init__(self, values: Array, table_of_each: Array, tables: int) -> None:
        self._order = None
        self.parts = [values]
        if tables == 1:
            return
        # NumPy sorts short integers by their digits, which is several times as fast.
        self._order = table_of_each.astype(np.min_scalar_type(tables)).argsort(kind="stable")
        ends = np.bincount(table_of_each, minlength=tables).cumsum().tolist()
        in_order = values[self._order]
        self.parts = [in_order[start:end] for start, end in pairwise([0, *ends])]

    @classmethod
    def of_ranges(cls, numbers: Tensor, starts: Sequence[int]) -> ByTable:
        """Divide numbers of which each table has those from its `start` on. The parts count from 0."""
        values = numbers.numpy()
        table_of_each = np.searchsorted(starts[1:], values, "right")
        return cls(values - np.take(starts, table_of_each), table_of_each, len(starts))

    def joined(self, answers: Sequence[Array], shifts: Sequence[int]) -> Tensor:
        """Add each table's shift to its answers, and return them all in the order of the input."""
        joined = np.concatenate([each + shift for each, shift in zip(answers, shifts, strict=True)])
        if self._order is not None:
            joined[self._order] = joined.copy()
        return torch.from_numpy(joined)


class CachedStore(RowStore):
    """Caches that follow one another in one memory. The rows of each are numbered from its `start` on."""

    def __init__(self, caches: Sequence[TableCache], starts: Sequence[int]) -> None:
        self._caches = caches
        self._starts = starts
        self._memory = caches[0].memory
        own = slice(caches[0].slots.start, caches[-1].slots.stop)
        all_slots = self._memory.slots
        self._first_slots = [cache.slots.start - own.start for cache in caches]
        self.slots = Slots(
            all_slots.weight[own],
            {name: tensor[own] for name, tensor in all_slots.state.items()},
            [cache.slots.stop - own.start for cache in caches],
            None if all_slots.keys is None else all_slots.keys[own],
        )

    def fetch(self, rows: Tensor, training: bool) -> Tensor:
        by_table = ByTable.of_ranges(rows, self._starts)
        try:
            parts = zip(self._caches, by_table.parts, strict=True)
            return by_table.joined([cache.fetch(own, training) for cache, own in parts], self._first_slots)
        finally:  # If one cache is too small, the metadata of those before it has changed already.
            self._memory.transfer()

    def prefetch(self, rows: Tensor) -> None:
        try:
            for cache, own in zip(self._caches, ByTable.of_ranges(rows, self._starts).parts, strict=True):
                cache.prefetch(own)
        finally:
            self._memory.transfer()

    def release(self) -> None:
        for cache in self._caches:
            cache.release()

    def flush(self) -> None:
        for cache in self._caches:
            cache.flush()


class FusedIds(IdMap):
    """Lazy tables that act as one. The ids and the rows of each are numbered from its `start` on."""

    def __init__(self, tables: Sequence[IdMap], starts: Sequence[int]) -> None:
        self._tables = tables
        self._starts = starts

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        by_table = ByTable.of_ranges(ids, self._starts)
        parts = zip(self._tables, map(torch.from_numpy, by_table.parts), strict=True)
        return by_table.joined([table.rows_of(own, training).numpy() for table, own in parts], self._starts)

    def known_rows(self, ids: Tensor) -> Tensor:
        parts = zip(self._tables, ByTable.of_ranges(ids, self._starts).parts, self._starts, strict=True)
        return torch.cat([table.known_rows(torch.from_numpy(own)) + start for table, own, start in parts])
