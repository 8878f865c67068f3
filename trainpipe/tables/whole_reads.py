"""Gathers a full copy of a sharded table, which takes the help of every rank that owns a part of it.

While a pipeline runs a batch, the `RunningBatch` arranges that help, and the other ranks need not make the
same read; tables/direct/ implements that. Anywhere else, every rank must call the same function of this file.
An `operations_checksum` stands for the operators that made a tensor from the table, and must agree on all.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm import meeting, ranks
from trainpipe.tables.store.placement import overlap, within
from trainpipe.tables.store.rows import Rows
from trainpipe.tables.views import View


class RunningBatch(Protocol):
    """What a table's `weight` needs of the pipeline while the model's forward or backward uses it."""

    def serves(self, view: View) -> bool:
        """Say whether this is a view of the weights of one of the pipeline's tables."""

    def full_copy(self, view: View) -> Tensor:
        """Return a full copy of the table behind the view. The caller must not write to it."""

    def defer(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Return a tensor that stands for an element-wise operator's uncomputed result, if possible."""

    def total(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Return the result of a function that sums all elements, if the owners can work that out."""

    def writing(self, targets: Sequence[View], operations_checksum: int) -> AbstractContextManager[None]:
        """Return the context for a write, which must have the same checksum on every rank."""

    def note_use(self, table: Any, tensor: Tensor, needs_gradient: bool) -> None:
        """Take note that the model uses a table through this tensor, and raise if it cannot."""


_running: tuple[RunningBatch, int] | None = None  # The number identifies the training thread.


def set_running_batch(batch: RunningBatch | None) -> None:
    global _running
    _running = None
    if batch is not None:
        _running = (batch, threading.get_ident())


def running_batch() -> RunningBatch | None:
    """Return the batch that this thread is running. On a GPU, a backward runs on a thread of autograd's."""
    if _running is None:
        return None
    batch, thread = _running
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward or thread == threading.get_ident():
        return batch
    return None


def checksum(values: Sequence[Any]) -> int:
    """Return a number by which the ranks can tell whether they have the same operands."""
    number = 0
    for value in values:
        if isinstance(value, Tensor):
            as_bytes = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            number = zlib.crc32(as_bytes.numpy().data, number)
        else:
            number = zlib.crc32(repr(value).encode(), number)
    return number


def require_own_ranks(rows: Rows) -> None:
    """Raise unless the rows were sharded for this rank and world size, which a pickle's may not be."""
    placement = rows.placement
    own = tuple(block for block in placement.blocks if block.rank == ranks.rank())
    if placement.is_sharded and (placement.ranks, placement.own) != (ranks.world_size(), own):
        raise NotImplementedError(
            f'table "{rows.name}" has the shard of another rank, or of another number of ranks; move a '
            "sharded model with trainpipe.checkpoint"
        )


def _gather(view: View, operations_checksum: int, value: Any) -> list[Any]:
    """Return every rank's value, once it is clear that all are reading the same thing."""
    table = view.rows.name
    require_own_ranks(view.rows)
    if not meeting.every_rank_comes():
        raise NotImplementedError(
            f'rank {ranks.rank()} reads the weights of table "{table}", of which it has only a shard, and '
            f"the other ranks did not do so within {meeting.PATIENCE_SECONDS:g} s; read them on every rank, "
            "after a barrier if the ranks are far apart, or get a whole copy by calling "
            "trainpipe.checkpoint.gather(model) on every rank"
        )
    what_is_read = table, view.name, operations_checksum
    reports = ranks.gather((what_is_read, value))
    if any(theirs != what_is_read for theirs, _ in reports):
        raise NotImplementedError(
            f'rank {ranks.rank()} reads table "{table}", but another rank reads another table, or has '
            "computed something else from this one; get a whole copy by calling "
            "trainpipe.checkpoint.gather(model) on every rank"
        )
    return [theirs for _, theirs in reports]


def read_together(view: View, operations_checksum: int) -> Tensor:
    """Return a copy of the view. Each rank may ask for another rectangle of the table."""
    result = view.empty_matrix().new_empty(tuple(map(len, view.ranges)))
    for wanted in dict.fromkeys(_gather(view, operations_checksum, view.ranges)):
        for block in view.rows.placement.blocks:
            rows = overlap(wanted[0], block.rows)
            columns = overlap(wanted[1], block.columns)
            if not (rows and columns):
                continue
            if block.rank == ranks.rank():
                piece = view.read(rows, columns)
            else:
                piece = result.new_empty(len(rows), len(columns))
            piece = ranks.broadcast(piece, block.rank, dist.group.WORLD)  # type: ignore[arg-type]
            if wanted == view.ranges:
                result[within(rows, wanted[0].start), within(columns, wanted[1].start)] = piece
    return result.view(view.shape)


def reduce_together(reduce: Callable[[Tensor], Tensor], view: View, operations_checksum: int) -> Tensor:
    """Return a reduction such as a sum, for which each rank reduces its own rows and nothing else travels."""
    operations_checksum = checksum([operations_checksum, reduce, view.ranges])
    own_results = [reduce(view.read(*region)).cpu() for region in view.own_regions()]
    parts = [part for theirs in _gather(view, operations_checksum, own_results) for part in theirs]
    return reduce(torch.stack(parts) if parts else view.empty_matrix())
