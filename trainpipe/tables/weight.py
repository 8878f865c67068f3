"""The tensor that users see as the `weight` of a table that is sharded, mapped, cached or lazy.

It has the full table's shape and no memory of its own. operators.py says what each operator does to it.
This file adds what goes past the operators: `.data`, copies, pickles and torch's distributed checkpoints.

A *mapped* table (`ids="map"`) gives each raw id a row of its own. A *lazy* table stores only the rows that
have been used.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.tables import dtensors
from trainpipe.tables.derived import read_only_array
from trainpipe.tables.operators import ViewTensor, is_one_tensor, refuse_reading
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.placement import Block, Placement
from trainpipe.tables.store.rows import WEIGHT, RowBlock, Rows, SavedRows
from trainpipe.tables.uncompiled import uncompiled
from trainpipe.tables.views import View
from trainpipe.tables.whole_reads import running_batch


class Weight(ViewTensor):
    """All of a table's weights, one tensor of its optimizer's state, or a rectangle of either."""

    @staticmethod
    def of(source: Rows | View) -> Weight:
        return Weight(source)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        where = "in this process"
        if self.rows.placement.is_sharded:
            where = self.rows.placement.describe()
        return f'Weight(table "{self.rows.name}", shape {list(self.shape)}, {self.dtype}, {where})'

    # These methods of a tensor go to its memory without an operator.

    def numpy(self, *, force: bool = False) -> Any:
        if is_one_tensor(self.view_of_rows):
            return self.read().numpy(force=force)
        return read_only_array(self.read(), force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def data_ptr(self) -> int:
        if not is_one_tensor(self.view_of_rows):
            refuse_reading(self.rows)
        return self.read().data_ptr()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @uncompiled
    def data(self, value: Tensor) -> None:
        """Give the table other memory. Views that were taken before keep the old memory, as in torch."""
        old = self.rows
        if old.is_lazy or old.cache is not None or (value.shape, value.dtype) != (self.shape, self.dtype):
            raise NotImplementedError(
                f'the `.data` of table "{old.name}" cannot be replaced, since the table is mapped or cached, '
                "or has another shape or dtype; copy values in with `copy_` or load_state_dict"
            )
        assert isinstance(old, DenseRows)
        if running_batch() is not None:
            # The open window needs the table's memory, so the earlier views get other memory in its place.
            new = copy.copy(old)
            old.tensors = old.tensors | {WEIGHT: [shard.clone() for shard in old.tensors[WEIGHT]]}
            self.view_of_rows = View.of(new, WEIGHT)
            with torch.no_grad():
                Weight(new).copy_(value)
            return
        fits = isinstance(value, Weight) and value.view_of_rows.lines_up_with(self.view_of_rows)
        source: Any = value if fits and value.device == self.device else self.detach().clone().copy_(value)
        new = copy.copy(old)
        new.columns = dict(old.columns)
        new.tensors = old.tensors | {WEIGHT: source.rows.tensors[source.view_of_rows.name]}
        new.lend()  # Users can write to its memory through `value`, and through the old views.
        self.view_of_rows = View.of(new, WEIGHT)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copy the weights, without any cache or optimizer state."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(Weight(self.rows.copy(WEIGHT)), self.requires_grad)
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle this rank's rows. Using the result where other rows are needed raises."""
        if isinstance(self, nn.Parameter):
            return _as_parameter, (self.rows, self.requires_grad)
        view = self.view_of_rows
        if is_one_tensor(view) or not view.is_full:
            return self.read().clone().__reduce_ex__(protocol)
        if view.rows.is_mapped:
            refuse_reading(self.rows)
        saved = view.rows.save(view.name)
        placement = view.rows.placement
        layout = _as_numbers(placement.blocks), _as_numbers(placement.own), placement.ranks
        values = [block.values[WEIGHT] for block in saved.blocks]
        lazy = None
        if saved.initializer is not None:  # Its tensors have spare room, which a pickle would store too.
            lazy = tuple(saved.initializer), [block.ids.clone() for block in saved.blocks]  # type: ignore[union-attr]
            values = [each.clone() for each in values]
        return rebuild_weight, (view.rows.name, saved.shape, layout, view.empty_matrix(), values, lazy)

    # These methods are how torch.distributed.checkpoint, and code for a ShardedTensor, find the shards.

    def local_shards(self) -> list[Any]:
        """Return this rank's shards, each with its `tensor` and the offsets in its `metadata`."""
        from torch.distributed._shard.sharded_tensor import Shard, ShardMetadata

        if not self.rows.is_lazy:  # The caller may write to the shards, unless they are copies.
            self.rows.lend()
        shards = []
        for ids, columns in self.view_of_rows.own_regions():
            tensor = self.view_of_rows.read(ids, columns)
            place = f"rank:{ranks.rank()}/{tensor.device}"
            shards.append(Shard(tensor, ShardMetadata([ids.start, columns.start], list(tensor.shape), place)))
        return shards

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        if self.rows.is_lazy:
            refuse_reading(self.rows)
        return [
            ChunkStorageMetadata(torch.Size([ids.start, columns.start]), torch.Size([len(ids), len(columns)]))
            for ids, columns in self.view_of_rows.own_regions()
        ]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(
            each.tensor for each in self.local_shards() if each.metadata.shard_offsets == [*index.offset]
        )


def _as_parameter(rows: Rows, requires_grad: bool) -> Tensor:
    return nn.Parameter(Weight(rows), requires_grad)


def _as_numbers(blocks: Sequence[Block]) -> list[tuple[int, ...]]:
    return [(rank, rows.start, rows.stop, columns.start, columns.stop) for rank, rows, columns in blocks]


def rebuild_weight(
    name: str, shape: Any, layout: Any, like: Tensor, values: list[Tensor], lazy: Any
) -> Weight:
    """Unpickle a Weight. Pickles name this function and its arguments, so they are a stored format."""
    blocks, own = (
        tuple(Block(rank, range(top, bottom), range(left, right)) for rank, top, bottom, left, right in each)
        for each in layout[:2]
    )
    arguments = name, shape, Placement(blocks, own, layout[2]), like.dtype, like.device
    if lazy is None:
        dense = DenseRows(*arguments)
        dense.tensors[WEIGHT] = values
        return Weight(dense)
    from trainpipe.tables.store.lazy import LazyRows  # It imports NumPy, which other tables do without.

    (seed, bounds, steps), ids = lazy
    rows = LazyRows(*arguments, Initializer.of(seed, bounds, steps))
    for its_ids, its_values in zip(ids, values, strict=True):
        rows.write(RowBlock(its_ids, {WEIGHT: its_values}))
    return Weight(rows)


torch.serialization.add_safe_globals([rebuild_weight])


def rows_of(matrix: Tensor, table: str = "") -> tuple[Rows, str]:
    """Return the rows behind any matrix, and the name of its column there."""
    if isinstance(matrix, Weight) and matrix.view_of_rows.is_full:
        return matrix.rows, matrix.view_of_rows.name
    if dtensors.is_dtensor(matrix):
        return dtensors.rows_of_matrix(matrix, table), WEIGHT
    return DenseRows.of(matrix.read() if isinstance(matrix, Weight) else matrix, table), WEIGHT


def saved_rows(matrix: Any) -> SavedRows:
    """Return what this rank has of a Weight, a ShardedTensor, a DTensor or an ordinary matrix."""
    if isinstance(matrix, Weight) or dtensors.is_dtensor(matrix):
        rows, name = rows_of(matrix)
        return rows.save(name)
    if hasattr(matrix, "to_local"):  # torchrec's DTensor has several shards in its local part.
        local = matrix.to_local()
        shards = list(zip(local.local_offsets(), local.local_shards(), strict=True))
    elif hasattr(matrix, "local_shards"):
        shards = [(shard.metadata.shard_offsets, shard.tensor) for shard in matrix.local_shards()]
    else:
        return SavedRows.whole(matrix.detach())
    blocks = []
    for offsets, tensor in shards:
        row, column = (*offsets, 0)[:2]
        if tensor.dim() == 2:
            values = tensor.detach()
        else:
            values = tensor.detach()[:, None]
        if len(values):
            blocks.append(RowBlock(range(row, row + len(values)), {WEIGHT: values}, column))
    return SavedRows(tuple(matrix.size()), blocks)


def local_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the memory that this rank has of a tensor, such as a gradient."""
    if not isinstance(tensor, Weight):
        return [tensor.detach().to_local() if dtensors.is_dtensor(tensor) else tensor]  # type: ignore[attr-defined]
    view = tensor.view_of_rows
    if isinstance(view.rows, DenseRows) and view.rows.cache is None and view.is_full:
        return view.rows.tensors[view.name]
    return [block.values[WEIGHT] for block in saved_rows(tensor).blocks]
