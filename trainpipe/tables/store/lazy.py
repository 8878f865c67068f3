"""Stores a *lazy* table, which creates each row on its first use and finds it by its id.

When such a table is saved, each rank's part has this metadata beside its rows:

    header    the format's version, the seed of new rows, and which part this is of how many
    ids       the id of each row
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainpipe.tables.store import memory
from trainpipe.tables.store.cache import CacheSlots, TableCache
from trainpipe.tables.store.growing import GrowingStore
from trainpipe.tables.store.id_map import IdMap
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.key_index import Array, KeyIndex
from trainpipe.tables.store.placement import Placement, overlap
from trainpipe.tables.store.row_store import Column, Shard
from trainpipe.tables.store.rows import WEIGHT, Ids, RowBlock, Rows, SavedRows, as_tensor

_HOST = torch.device("cpu")


class LazyRows(Rows, IdMap):
    """Stores only the rows that have been used. A rank has at most one shard, and its ids are on the host.

    A row's first value follows from the `initializer` and its id, so nobody can tell when the row was made,
    and a window that does not step leaves nothing to undo.
    """

    is_lazy = True

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        placement: Placement,
        dtype: torch.dtype,
        device: torch.device,
        initializer: Initializer,
    ) -> None:
        super().__init__(name, shape, placement, dtype, device)
        self.initializer = initializer
        self.index = KeyIndex()
        self.store = GrowingStore(self.columns[WEIGHT], {}, shape[0], device)

    def __len__(self) -> int:
        """Return the number of rows, without any provisional ones. They come first in the store."""
        return len(self.index)

    @property
    def memory(self) -> object:
        return self.store

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(self.index["ids"][: len(self)])

    def owns(self, ids: Tensor) -> Tensor:
        """Say which of these ids belong to this rank."""
        own = self._own_range()
        return (own.start <= ids) & (ids < own.stop)

    def _own_range(self) -> range:
        if not self.placement.own:
            return range(0)
        return self.placement.own[0].rows

    def first_values(self, ids: Tensor) -> Tensor:
        return self.initializer.values(ids, range(self.shape[1]))

    # These methods serve a training step, as the table's IdMap.

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        return torch.from_numpy(self._find_or_add_rows(ids.numpy()))

    def known_rows(self, ids: Tensor) -> Tensor:
        rows = self._admitted_rows(ids.numpy())
        return torch.from_numpy(rows[rows >= 0])

    def _admitted_rows(self, ids: Array) -> Array:
        """Return the row of each id, or -1 if it has none, or only a provisional one (see mapped.py)."""
        return self.index.find(ids)

    def _find_or_add_rows(self, ids: Array) -> Array:
        """Return the row of each id, and make one for each that has none."""
        before = len(self.index)
        rows = self.index.add(ids)
        if len(self.index) > before:
            new = torch.from_numpy(self.index["ids"][before:])
            try:
                self.store.append(new, self.first_values(new))
            except BaseException:  # The disk may be full.
                self.index.remove(np.arange(before, len(self.index)))
                raise
        return rows

    # These methods give and take blocks of rows.

    def read(self, names: Sequence[str], ids: Ids | None = None) -> list[RowBlock]:
        self.flush()
        if not self.placement.own:
            return []
        if ids is None:
            return [RowBlock(self.ids, {name: self._stored(name) for name in names})]
        if isinstance(ids, range) and not self.is_mapped:
            ids = overlap(ids, self.placement.own[0].rows)
        else:
            ids = as_tensor(ids)[self.owns(as_tensor(ids))]
        if not len(ids):
            return []
        return [RowBlock(ids, {name: self._values(name, as_tensor(ids)) for name in names})]

    def _stored(self, name: str) -> Tensor:
        slots = self.store.slots
        if name == WEIGHT:
            return slots.weight[: len(self)]
        return slots.state[name][: len(self)]

    def _values(self, name: str, ids: Tensor) -> Tensor:
        """Return a copy of these rows, whether they are stored or not. It changes nothing."""
        stored = self._stored(name)
        if name == WEIGHT:
            values = self._values_if_not_stored(ids).to(stored)
        else:
            values = stored.new_full((len(ids), stored.shape[1]), self.columns[name].first_value)
        rows = torch.from_numpy(self._admitted_rows(ids.numpy())).to(stored.device)
        values[rows >= 0] = stored[rows[rows >= 0]]
        return values

    def _values_if_not_stored(self, ids: Tensor) -> Tensor:
        return self.first_values(ids)

    def write(self, block: RowBlock) -> None:
        self.flush()
        if isinstance(block.ids, range) and not self.is_mapped:
            block = block.among(self._own_range())
        for piece in block.pieces():
            piece = piece.where(self._takes(as_tensor(piece.ids), WEIGHT in piece.values))
            rows = torch.from_numpy(self._rows_to_write(as_tensor(piece.ids).numpy()))
            for name, values in piece.values.items():
                stored = self._stored(name).narrow(1, piece.first_column, values.shape[1])
                stored.index_copy_(0, rows.to(stored.device), values.to(stored))
            if self.log is not None:
                self.log.note(0, rows, len(self.index))

    def _takes(self, ids: Tensor, with_weights: bool) -> Tensor:
        """Say which of these ids `write` stores here."""
        return self.owns(ids)

    def _rows_to_write(self, ids: Array) -> Array:
        return self._find_or_add_rows(ids)

    def reset(self, name: str, initializer: Initializer) -> None:
        if name == WEIGHT:
            self.initializer = initializer
        super().reset(name, initializer)

    def metadata(self) -> dict[str, Tensor]:
        """Return what is saved beside this rank's rows, as the top of this file lists it."""
        version = 1
        if self.initializer.steps:
            version = 2
        header = self.own_header()._replace(version=version, seed=self.initializer.seed)
        return {"header": torch.tensor(header, device="cpu"), "ids": self.ids}

    def save(self, name: str) -> SavedRows:
        initializer = self.initializer
        if name != WEIGHT:
            initializer = Initializer.constant(self.columns[name].first_value)
        metadata = [self.metadata() for _ in self.placement.own]
        return super().save(name)._replace(initializer=initializer, metadata=metadata)

    def layout(self) -> str:
        return f"{super().layout()} {type(self).__name__} {self.initializer}"

    def _load_blocks(self, name: str, saved: SavedRows) -> None:
        """Load the saved blocks, and reset the stored rows that they lack to their initial values.

        The other rows are not reset first, because the blocks may be views of them.
        """
        if saved.initializer is not None:
            if name == WEIGHT:
                self.initializer = saved.initializer
            named = torch.cat([self.ids[:0], *(as_tensor(block.ids) for block in saved.blocks)])
            others = self.ids[torch.from_numpy(np.isin(self.ids.numpy(), named.numpy(), invert=True))]
            columns = range(self.columns[name].width)
            for rows in memory.blocks(len(others), 8 * len(columns)):
                self.write(RowBlock(others[rows], {name: saved.initializer.values(others[rows], columns)}))
        super()._load_blocks(name, saved._replace(initializer=None))

    def reserve(self, saved: SavedRows) -> None:
        new = 0
        changed = [each.block for changes in saved.changes for each in changes]
        for block in [*saved.blocks, *changed]:
            for rows in memory.blocks(len(block.ids), 8):
                ids = as_tensor(block.ids[rows])
                new += int((self.index.find(ids[self.owns(ids)].numpy()) < 0).sum())
        self.flush()
        self.store.reserve(len(self.index) + min(new, self.shape[0]))

    # These methods decide where the rows are stored.

    def shards(self) -> list[Shard]:
        """Return a shard without rows, which only says where it begins: its memory changes as it grows."""
        empty = torch.empty(0, self.shape[1], dtype=self.columns[WEIGHT].dtype, device=self.device)
        return [Shard(own.rows.start, 0, empty) for own in self.placement.own]

    def copy(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
        saved = self.save(name)
        assert saved.initializer is not None
        other = type(self)(
            self.name,
            saved.shape,
            self.placement,
            dtype or self.columns[name].dtype,
            device or self.storage_device,
            saved.initializer,
        )
        other.load(WEIGHT, saved)
        return other

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self._store_anew(self.state_columns, device, None)

    def set_state(self, state: Mapping[str, Column]) -> None:
        if state == self.state_columns:
            return
        if self.cache is None:
            slots = None
        else:
            slots = self.cache.slots_for(self.columns[WEIGHT], state)
        self._store_anew(state, self.storage_device, self.store.folder)
        if slots is not None:
            self.cache = TableCache(self.store, 0, slots, self.store.files)

    def put_behind_cache(self, slots: CacheSlots, folder: Any) -> None:
        """Move the rows to the host or into scratch files, and train them through a cache."""
        self._store_anew(self.state_columns, _HOST, folder)
        self.cache = TableCache(self.store, 0, slots, self.store.files)
        self.device = slots.memory.slots.weight.device

    def _store_anew(self, state: Mapping[str, Column], device: torch.device, folder: Any) -> None:
        """Copy the rows into another store, with the columns of their state that stay the same."""
        self.flush()
        self.forget_changes()
        old = self.store
        new = GrowingStore(self.columns[WEIGHT], state, self.shape[0], device, folder)
        new.reserve(len(self.index))
        kept = [name for name, column in state.items() if self.columns.get(name) == column]
        for rows in memory.blocks(len(self.index), old.slots.weight[:1].nbytes):
            new.append(torch.from_numpy(self.index["ids"][rows]), old.slots.weight[rows].cpu())
            for name in kept:
                new.slots.state[name][rows] = old.slots.state[name][rows]
        self.store = new
        self.columns = {WEIGHT: self.columns[WEIGHT], **state}
