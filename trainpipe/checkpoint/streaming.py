"""Broadcasts a sharded model's full tensors a few rows at a time, for `gather` and `export`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.checkpoint import storage, tensor_file, weights
from trainpipe.checkpoint.storage import PathOrUrl
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.comm import ranks
from trainpipe.errors import CheckpointError, describe
from trainpipe.tables import state_dicts
from trainpipe.tables.adapters import wrappers
from trainpipe.tables.state_dicts import Spread
from trainpipe.tables.store import memory
from trainpipe.tables.store.placement import Block, overlap, within


class _Layout(NamedTuple):
    """The shape of a tensor, and the blocks that the ranks have of it, by their first row and column."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: dict[tuple[int, int], Block]


def streamed(model: nn.Module) -> dict[str, Any]:
    """Return the plain model's state dict, as Streamed tensors.

    Reading one is a collective, so every rank must go through the blocks of each, in the same order.
    """
    group = wrappers.process_group(model)
    live = weights.live_state(model)
    tensors = weights.tensors_of(live)
    local = state_dicts.plain_entries(tensors, lambda value: ranks.gather(value, group))
    own_layouts = {name: (each.shape, each.dtype, each.regions) for name, each in local.items()}
    own_extra_state = {name: value for name, value in live.items() if name not in tensors}
    layouts: dict[str, _Layout] = {}
    extra_state: dict[str, Any] = {}
    for rank, (its_layouts, its_extra_state) in enumerate(
        ranks.gather((own_layouts, own_extra_state), group)
    ):
        extra_state = its_extra_state | extra_state
        for name, (shape, dtype, regions) in its_layouts.items():
            layout = layouts.setdefault(name, _Layout(shape, dtype, {}))
            for rows, columns in regions:  # Of several copies, the lowest rank's counts.
                layout.blocks.setdefault((rows.start, columns.start), Block(rank, rows, columns))
    return extra_state | {
        name: Streamed(each.shape, each.dtype, _rows(local.get(name), each, group))
        for name, each in layouts.items()
    }


def _rows(local: Spread | None, layout: _Layout, group: Any) -> Iterator[Tensor]:
    """Yield the whole tensor from top to bottom. Each block comes from the rank that has it."""
    height, width = Spread.as_matrix(layout.shape)
    is_alone = group is None or group.size() == 1
    # These two buffers serve every block. Fresh ones would fragment the heap, to a dozen times their size.
    result = torch.empty(0, dtype=layout.dtype, device="cpu")
    incoming = torch.empty_like(result)
    for row_slice in memory.blocks(height, width * layout.dtype.itemsize):
        wanted = range(row_slice.start, row_slice.stop)
        result.resize_(len(wanted), width)
        for rank, rows, columns in layout.blocks.values():
            if not (rows := overlap(rows, wanted)):
                continue
            target = result[within(rows, wanted.start), within(columns, 0)]
            if is_alone or group.rank() == rank:
                assert local is not None
                piece = local.read(rows, columns)
            else:
                piece = incoming.resize_(target.shape)
            if not is_alone:
                piece = ranks.broadcast(piece, rank, group)
            target.copy_(piece)
        yield result.view(len(wanted), *layout.shape[1:])


def write_together(
    tensors: Mapping[str, Any], path: PathOrUrl, metadata: Mapping[str, str] | None, group: Any
) -> None:
    """Have rank 0 write the tensors of `streamed` to a file. If that fails, every rank raises."""
    path = storage.as_path(path)
    if others := [name for name, value in tensors.items() if not isinstance(value, Streamed)]:
        raise CheckpointError(f"cannot export to {path}: {others[0]} is not a tensor")
    complaint = None
    if group is None or group.rank() == 0:
        try:
            with storage.writing_whole(path) as file:
                tensor_file.write_to(file, tensors, metadata)
        except OSError as error:
            complaint = f"cannot export to {path}: {describe(error)}"
    # Every rank takes part in each block's broadcast, also if rank 0 has stopped writing.
    for each in tensor_file.in_file_order(tensors).values():
        for _ in each.blocks:
            pass
    if (complaint := ranks.gather(complaint, group)[0]) is not None:
        raise CheckpointError(complaint)
