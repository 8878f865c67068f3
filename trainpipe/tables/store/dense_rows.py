"""Stores every row of a table, in one tensor for each shard: on the device, or on the host if cached."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainpipe.tables.store.memory import ScratchFile, on_huge_pages
from trainpipe.tables.store.placement import Block, Placement, overlap, within
from trainpipe.tables.store.row_store import Column, ResidentStore, Shard
from trainpipe.tables.store.rows import WEIGHT, Ids, RowBlock, Rows, as_tensor

if TYPE_CHECKING:  # It imports NumPy, which tables without a cache do without.
    from trainpipe.tables.store.cache import CacheSlots


class DenseRows(Rows):
    """Rows that are all stored. `tensors` has the weights and the state, with one tensor for each shard.

    Behind a cache with a `folder`, the tensors are mapped from scratch files there.
    """

    def __init__(
        self, name: str, shape: Sequence[int], placement: Placement, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(name, shape, placement, dtype, device)
        self.tensors: dict[str, list[Tensor]] = {WEIGHT: []}
        self.folder: Any = None
        self._files: list[ScratchFile] = []

    @classmethod
    def of(cls, matrix: Tensor, name: str = "") -> DenseRows:
        """Wrap an unsharded table's weight tensor as rows, without copying it."""
        rows = cls(name, matrix.shape, Placement.unsharded(matrix.shape), matrix.dtype, matrix.device)
        rows.tensors[WEIGHT] = [matrix]
        return rows

    @classmethod
    def placed_like(cls, other: Rows, name: str, weights: list[Tensor], like: Tensor) -> DenseRows:
        """Wrap `weights` as rows that are shaped and sharded like the column `name` of `other`.

        `like` gives the dtype and the device, since `weights` is empty on a rank that has no shard.
        """
        rows = cls(other.name, other.shape_of(name), other.placement, like.dtype, like.device)
        rows.tensors[WEIGHT] = weights
        return rows

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"folder": None, "_files": []}

    @property
    def memory(self) -> object:
        return self.tensors[WEIGHT]

    def read(self, names: Sequence[str], ids: Ids | None = None) -> list[RowBlock]:
        self.flush()
        blocks = []
        for number, own in enumerate(self.placement.own):
            values = {name: self.tensors[name][number].detach() for name in names}
            block = RowBlock(own.rows, values, own.columns.start)
            if isinstance(ids, Tensor):
                mine = ids[(ids >= own.rows.start) & (ids < own.rows.stop)]
                places = (mine - own.rows.start).to(self.storage_device)
                block = RowBlock(
                    mine, {name: each[places] for name, each in values.items()}, block.first_column
                )
            elif ids is not None:
                block = block.among(ids)
            if ids is None or len(block.ids):
                blocks.append(block)
        return blocks

    def write(self, block: RowBlock) -> None:
        for number, target in enumerate(self.read(list(block.values))):
            assert isinstance(target.ids, range)
            wanted = block
            if isinstance(block.ids, range):  # Then the rows of other shards need not be read from disk.
                wanted = block.among(target.ids)
            for piece in wanted.pieces():
                own = piece.among(target.ids)
                _put(own, target)
                if self.log is not None and not self.log.compares:
                    self.log.note(number, as_tensor(own.ids) - target.ids.start, len(target.ids))

    def shards(self) -> list[Shard]:
        shards = []
        for number, own in enumerate(self.placement.own):
            state = {name: self.tensors[name][number] for name in self.state_columns}
            shards.append(
                Shard(own.rows.start, own.columns.start, self.tensors[WEIGHT][number].detach(), state)
            )
        return shards

    def copy(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Rows:
        like = torch.empty(0, dtype=dtype or self.columns[name].dtype, device=device or self.storage_device)
        weights = [block.values[name].to(like, copy=True) for block in self.read([name])]
        return DenseRows.placed_like(self, name, weights, like)

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.tensors = {name: [each.to(device) for each in own] for name, own in self.tensors.items()}

    def put_column(self, name: str, column: Column, tensors: list[Tensor]) -> None:
        """Use these very tensors, one for each of this rank's blocks, for a column of the state."""
        self.columns[name] = column
        self.tensors[name] = tensors

    def set_state(self, state: Mapping[str, Column]) -> None:
        if state == self.state_columns:
            return
        self.flush()
        self.forget_changes()
        for name, column in self.state_columns.items():
            if state.get(name) != column:
                del self.columns[name], self.tensors[name]
        for name, column in state.items():
            if name not in self.columns:
                self.put_column(name, column, [self._fresh(own, column) for own in self.placement.own])
        if self.cache is not None:
            of_shard = {name: Column(own[0].shape[1], own[0].dtype) for name, own in self.tensors.items()}
            self.put_behind_cache(self.cache.slots_for(of_shard.pop(WEIGHT), of_shard))

    def _fresh(self, block: Block, column: Column) -> Tensor:
        tensor = self.allocate(block, column, self.storage_device)
        is_zeros_already = self.folder is not None and not column.first_value
        if not is_zeros_already:
            tensor.fill_(column.first_value)
        return tensor

    def allocate(self, block: Block, column: Column, device: torch.device) -> Tensor:
        """Return memory for one column of a shard. It is in a scratch file if the rows have a folder."""
        shape = (len(block.rows), min(column.width, len(block.columns)))
        if self.folder is None:
            return on_huge_pages(torch.empty(shape, dtype=column.dtype, device=device))
        self._files.append(ScratchFile(self.folder))
        return self._files[-1].tensor(shape, column.dtype)

    def put_behind_cache(self, slots: CacheSlots) -> None:
        """Train the one shard, which is on the host, through a cache with these slots."""
        from trainpipe.tables.store.cache import TableCache

        self.forget_changes()
        (shard,) = self.shards()
        self.cache = TableCache(ResidentStore([shard]), shard.row, slots, self._files)
        self.device = slots.memory.slots.weight.device


def _put(source: RowBlock, target: RowBlock) -> None:
    """Copy rows into the shard that has all of them, as far as its columns go."""
    assert isinstance(target.ids, range)
    for name, values in source.values.items():
        stored = target.values[name]
        if not (columns := overlap(source.columns(name), target.columns(name))):
            continue
        values = values[:, within(columns, source.first_column)]
        stored = stored[:, within(columns, target.first_column)]
        if isinstance(source.ids, range):
            stored[within(source.ids, target.ids.start)].copy_(values)
        else:
            stored[(source.ids - target.ids.start).to(stored.device)] = values.to(stored)
