"""Joins several mapped tables into one fused table, which has one lookup and one update.

A *mapped* table (`ids="map"`) gives each raw id a row of its own. Raw ids take all 64 bits, so they cannot be
shifted behind another table's. Each travels as a *pair*: the id, and the number of its table in the fused
one. The rows are numbered as one range again, in which table n begins at `n << ROW_BITS`.

An *arena* is one block of memory in which each table has a range of rows (arena.py), and a *slot* is a row's
place in it. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.store.fused_caches import ByTable
from trainpipe.tables.store.growing import (
    Arena,
    Change,
    Deferral,
    GrowingStore,
    as_slots,
    make_changes,
    move_to_new_arena,
)
from trainpipe.tables.store.id_map import NO_ROW, IdMap
from trainpipe.tables.store.mapped import MappedRows
from trainpipe.tables.store.row_store import RowStore, Slots

ROW_BITS = 40  # No table has this many bits of rows on one rank.


def first_rows(tables: int) -> list[int]:
    """Return the number that each table's first row has in the fused table."""
    return [number << ROW_BITS for number in range(tables)]


class FusedMaps(IdMap):
    """Mapped tables that act as one. `which_train` says for each of them whether it trains in this window.

    A frozen table admits no id and counts no step, so none of its ids expire.
    """

    def __init__(self, tables: Sequence[MappedRows], which_train: Callable[[], list[bool]]) -> None:
        self._tables = tables
        self._which_train = which_train
        self._first_rows = first_rows(len(tables))
        # For each lookup of the open window, this has its pairs and each table's ids among them.
        self._looked_up: list[tuple[Tensor, list[Tensor]]] = []

    def _divide(self, pairs: Tensor) -> tuple[ByTable, list[Tensor]]:
        """Sort pairs of an id and a table's number by table. Return that sorting, and each table's ids."""
        ids, tables = pairs.numpy().T
        by_table = ByTable(ids, tables, len(self._tables))
        return by_table, list(map(torch.from_numpy, by_table.parts))

    def may_lack_rows(self, training: bool) -> bool:
        with_flags = zip(self._tables, self._which_train(), strict=True)
        return any([table.may_lack_rows(training and trains) for table, trains in with_flags])

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        by_table, parts = self._divide(ids)
        rows = []
        for table, own, trains in zip(self._tables, parts, self._which_train(), strict=True):
            rows.append(table.rows_of(own, training and trains).numpy())
        if training:
            self._looked_up.append((ids, parts))
        joined = by_table.joined(rows, self._first_rows)
        if self.may_lack_rows(training):
            # The shift has changed NO_ROW too, so the ids without a row are found among unshifted answers.
            is_missing = by_table.joined(rows, [0] * len(rows)) == NO_ROW
            joined.masked_fill_(is_missing, NO_ROW)
        return joined

    def known_rows(self, ids: Tensor) -> Tensor:
        parts = zip(self._tables, self._divide(ids)[1], self._first_rows, strict=True)
        return torch.cat([table.known_rows(own) + first for table, own, first in parts])

    def saw(self, ids: Tensor) -> None:
        # A table that gets the very tensor that it has looked up need not search for the rows again.
        parts = next((parts for asked, parts in self._looked_up if asked is ids), None)
        if parts is None:
            parts = self._divide(ids)[1]
        for table, own in zip(self._tables, parts, strict=True):
            table.saw(own)

    def commit(self) -> None:
        self._looked_up = []
        for table, trains in zip(self._tables, self._which_train(), strict=True):
            if trains:
                table.commit()
            else:
                table.undo()

    def undo(self) -> None:
        self._looked_up = []
        for table in self._tables:
            table.undo()


class ArenaStore(RowStore):
    """Growing stores that share an arena on the device. One that has left it, as by a load, is brought back.

    The arena may move between two lookups of a window, so a row's slot is worked out only as a kernel starts.
    """

    def __init__(self, stores: Sequence[GrowingStore], streams: Streams) -> None:
        self._stores = stores
        self._streams = streams

    def _shared_arena(self) -> Arena | None:
        """Return the arena that has exactly these stores in this order, if there is one."""
        arena = self._stores[0].arena
        if arena is None or not all([store.arena is arena for store in self._stores]):
            return None
        if [store.first_slot for store in self._stores] != [0, *arena.ends[:-1]]:
            return None
        return arena

    def _arena(self) -> Arena:
        """Return the stores' arena, after moving them into a new one if they share none."""
        arena = self._shared_arena()
        if arena is None:
            return move_to_new_arena(self._stores, [store.size for store in self._stores])
        return arena

    @property
    def slots(self) -> Slots:  # type: ignore[override]
        return as_slots(*self._arena())

    def resolve(self, fetched: Tensor) -> Tensor:
        if len(self._stores) == 1:
            return fetched
        first_slots = [0, *self._arena().ends[:-1]]
        starts = zip(first_slots, first_rows(len(self._stores)), strict=True)
        shifts = self._streams.constant([slot - row for slot, row in starts], torch.int64)
        return shifts.index_select(0, fetched >> ROW_BITS).add_(fetched)

    @contextlib.contextmanager
    def changing_rows(self) -> Iterator[None]:
        """Defer the stores' additions and removals, and make them together as the block ends."""
        changes: list[list[Change]] = [[] for _ in self._stores]
        for store, own in zip(self._stores, changes, strict=True):
            store.deferral = Deferral(self._stores, own)
        try:
            yield
        finally:  # The tables' indexes have changed already, even if there was an error.
            for store in self._stores:
                store.deferral = None
            self._make_changes(changes)

    def _make_changes(self, changes: list[list[Change]]) -> None:
        """Apply the stores' deferred changes in rounds, each of which has every store's next change."""
        arena = self._shared_arena()
        for each_stores_next in zip_longest(*changes):
            by_store = zip(self._stores, each_stores_next, strict=True)
            next_changes = [(store, change) for store, change in by_store if change is not None]
            if arena is None:
                for store, change in next_changes:
                    make_changes(store.columns, store.buffers, [(0, change)])
            else:
                placed = [(store.first_slot, change) for store, change in next_changes]
                make_changes(self._stores[0].columns, arena.columns, placed)
        for store in self._stores:
            store.note_changes_made()
