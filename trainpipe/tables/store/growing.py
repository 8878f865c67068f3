"""Stores the rows of a table in memory that grows as rows are added.

It is for lazy tables (lazy.py), which store only the rows that have been used, and for mapped tables
(mapped.py), which give each raw id a row of its own. Several stores can lie in one *arena* (arena.py), so
that one kernel launch serves them all.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.streams import streams_for
from trainpipe.tables.store.arena import ArenaColumn, allocate
from trainpipe.tables.store.key_index import Removal
from trainpipe.tables.store.memory import ScratchFile
from trainpipe.tables.store.moving import move_rows
from trainpipe.tables.store.row_store import Column, RowStore, Slots

FILE_STEP_BYTES = 1 << 24  # The files of a store grow by about this much at a time, or by a quarter.
_GROWTH_ON_THE_HOST = 4  # On the host, a range gets up to this many times the rows that it needs.
# A table may exceed its expected rows by this many, as a step's new ids come before any row is evicted.
_SPARE_ROWS = 1 << 20


class Addition(NamedTuple):
    """New rows for a store, from its row `start` on. The tensors are on the host."""

    start: int
    ids: Tensor
    weight: Tensor


Change = Addition | Removal


class Arena(NamedTuple):
    """The memory that some stores share, by column. Each store's range ends at one of `ends`."""

    columns: dict[str, Tensor]
    ends: list[int]


class Deferral(NamedTuple):
    """The additions and removals that one store has put off, so that all `stores` can make theirs at once."""

    stores: Sequence[GrowingStore]
    changes: list[Change]


class GrowingStore(RowStore):
    """Stores rows without gaps, on `device` or in files under `folder`. `expected_rows` is no hard limit.

    `buffers` has the memory of each column (the weights, or one tensor of their state), with its spare rows.
    """

    def __init__(
        self,
        weight: Column,
        state: Mapping[str, Column],
        expected_rows: int,
        device: torch.device,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.columns = {"weight": weight, **state}
        self.device = device
        self.folder = folder
        self.expected_rows = expected_rows
        if weight.dtype != torch.float32:  # The rounding of a half-precision row depends on its id.
            self.columns["keys"] = Column(1, torch.int64)
        if folder is None:
            self.files = []
        else:
            self.files = [ScratchFile(folder) for _ in self.columns]
        self.buffers = {
            name: torch.empty(0, column.width, dtype=column.dtype, device=device)
            for name, column in self.columns.items()
        }
        self.size = 0  # The store has this many rows, once the deferred changes are made.
        self.filled = 0  # This many rows of the buffers are in use now.
        self.arena: Arena | None = None
        self.first_slot = 0  # Its range of the arena begins here.
        self.deferral: Deferral | None = None  # While this is set, additions and removals wait in it.

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has the rows but no spare rows, files or arena."""
        rows = {name: tensor[: self.size].clone() for name, tensor in self.buffers.items()}
        state: dict[str, Any] = vars(self) | {"buffers": rows, "files": [], "folder": None, "arena": None}
        state.pop("slots", None)
        return state

    @functools.cached_property
    def slots(self) -> Slots:  # type: ignore[override]
        """A view of the rows that are in use."""
        return as_slots({name: tensor[: self.filled] for name, tensor in self.buffers.items()}, [self.filled])

    def forget_view(self) -> None:
        """Have `slots` made anew, because the rows have moved or their number has changed."""
        vars(self).pop("slots", None)

    def note_changes_made(self) -> None:
        """Record that the buffers now have all of the store's rows."""
        self.filled = self.size
        self.forget_view()

    def append(self, ids: Tensor, weight: Tensor) -> None:
        """Add rows with these ids and weights, and with a fresh optimizer state."""
        self.reserve(self.size + len(ids))
        # The ids may be a view of an index, in which a removal moves them before a deferred change is made.
        self._change(Addition(self.size, ids.clone(), weight), self.size + len(ids))

    def remove(self, removal: Removal) -> None:
        self._change(removal, self.size - len(removal.removed))

    def _change(self, change: Change, size: int) -> None:
        if self.deferral is not None:
            self.deferral.changes.append(change)
            self.size = size
            return
        make_changes(self.columns, self.buffers, [(0, change)])
        self.size = size
        self.note_changes_made()

    @property
    def capacity(self) -> int:
        return min([tensor.shape[0] for tensor in self.buffers.values()])

    def reserve(self, rows: int) -> None:
        """Make room for that many rows in all. If this raises, the rows are as they were."""
        if rows <= self.capacity:
            return
        if self.files:
            self._grow_files(rows)
        elif self.deferral is None:
            move_to_new_arena([self], [rows])
        else:
            stores = self.deferral.stores
            move_to_new_arena(stores, [rows if store is self else store.size for store in stores])

    @torch.inference_mode(False)  # An evaluation may be what needs the room, but training will write to it.
    def _grow_files(self, needed: int) -> None:
        """Grow the files in a large step, because all their pages then have to be mapped again."""
        row_bytes = sum(column.width * column.dtype.itemsize for column in self.columns.values())
        rows = max(needed + needed // 4, min(self.expected_rows, needed + FILE_STEP_BYTES // row_bytes))
        pairs = zip(self.files, self.columns.items(), strict=True)
        self.buffers = {
            name: file.tensor((rows, column.width), column.dtype) for file, (name, column) in pairs
        }
        self.forget_view()


def as_slots(columns: Mapping[str, Tensor], ends: list[int]) -> Slots:
    """Present the columns of a store or of an arena as the kernels take them."""
    state = dict(columns)
    weight = state.pop("weight")
    keys = None
    if "keys" in state:
        keys = state.pop("keys")[:, 0]
    return Slots(weight, state, ends, keys)


def make_changes(
    columns: Mapping[str, Column], memory: Mapping[str, Tensor], changes: Sequence[tuple[int, Change]]
) -> None:
    """Make at most one change for each store, with as many launches as a single store would take.

    Each change comes with the row of `memory` at which its store begins.
    """
    additions = [(first, change) for first, change in changes if isinstance(change, Addition)]
    removals = [(first, change) for first, change in changes if isinstance(change, Removal)]
    if additions:
        _add_rows(columns, memory, additions)
    if removals:
        moved = np.concatenate([first + removal.moved for first, removal in removals])
        gaps = np.concatenate([first + removal.to for first, removal in removals])
        tensors = list(memory.values())
        move_rows(tensors, moved, tensors, gaps)


def _add_rows(
    columns: Mapping[str, Column], memory: Mapping[str, Tensor], additions: Sequence[tuple[int, Addition]]
) -> None:
    places = np.concatenate([first + each.start + np.arange(len(each.ids)) for first, each in additions])
    ids = concat([each.ids for _, each in additions])
    weight = concat([each.weight for _, each in additions])
    slots = torch.from_numpy(places)
    if not memory["weight"].is_cpu:
        slots, ids, weight = streams_for(memory["weight"].device).put((slots, ids, weight))
    for name, tensor in memory.items():
        if name == "weight":
            tensor.index_copy_(0, slots, weight.to(tensor.dtype))
        elif name == "keys":
            tensor.index_copy_(0, slots, ids[:, None])
        else:
            tensor.index_fill_(0, slots, columns[name].first_value)


@torch.inference_mode(False)  # An evaluation may be what needs the room, but training will write to it.
def move_to_new_arena(stores: Sequence[GrowingStore], needed: Sequence[int]) -> Arena:
    """Move stores that have the same columns into one arena, with room for at least the `needed` rows.

    If this raises, every store still has its rows, but they share no arena.
    """
    # A store that is small for now gets a fair share of spare rows, or else its growth would move them all.
    mean_needed = sum(needed) // len(stores)
    capacities = [_capacity(store, rows, mean_needed) for store, rows in zip(stores, needed, strict=True)]
    for store in stores:
        store.arena = None
        store.forget_view()
    # The columns move one by one, so that only one of them is in memory twice.
    columns = {name: _move_column(stores, name, capacities) for name in stores[0].columns}
    arena = Arena(columns, list(accumulate(capacities)))
    for store, end, capacity in zip(stores, arena.ends, capacities, strict=True):
        store.arena = arena
        store.first_slot = end - capacity
    return arena


def _capacity(store: GrowingStore, needed: int, mean_needed: int) -> int:
    """Return the rows that a store's new range is to have. It never has fewer than it has reserved."""
    spare = max(needed, min(mean_needed, store.expected_rows)) // 4
    if store.device.type == "cpu":  # A page costs no memory until it is written, so the rows seldom move.
        generous = min(_GROWTH_ON_THE_HOST * needed, store.expected_rows + _SPARE_ROWS)
        spare = max(spare, generous - needed)
    return max(needed + spare, store.capacity)


def _move_column(stores: Sequence[GrowingStore], name: str, capacities: Sequence[int]) -> Tensor:
    """Move one column of the stores into new memory, and return all of that memory."""
    all_rows, ranges = _allocate_column(stores, name, capacities)
    for store, larger in zip(stores, ranges, strict=True):
        larger[: store.filled] = store.buffers[name][: store.filled]
        store.buffers[name] = larger
    return all_rows


def _allocate_column(stores: Sequence[GrowingStore], name: str, capacities: Sequence[int]) -> ArenaColumn:
    """Allocate a column's new memory. If a GPU cannot hold it beside the old, the old waits on the host."""
    column = stores[0].columns[name]
    device = stores[0].device
    try:
        return allocate(column, capacities, device)
    except torch.OutOfMemoryError:
        _move_buffers(stores, name, torch.device("cpu"))
    try:
        return allocate(column, capacities, device)
    except torch.OutOfMemoryError:
        _move_buffers(stores, name, device)
        raise


def _move_buffers(stores: Sequence[GrowingStore], name: str, device: torch.device) -> None:
    for store in stores:
        store.buffers[name] = store.buffers[name].to(device)
