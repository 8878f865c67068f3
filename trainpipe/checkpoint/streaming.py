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


class _Outline(NamedTuple):
    """The shape of a tensor, and the blocks that the ranks have of it, by their first row and column."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: dict[tuple[int, int], Block]


def streamed(model: nn.Module) -> dict[str, Any]:
    """Return the plain model's state dict, as Streamed tensors.

    Every rank goes through the blocks of each tensor, in the same order.
    """
    group = wrappers.process_group(model)
    live = weights.live_state(model)
    tensors = weights.tensors_of(live)
    own = state_dicts.plain_entries(tensors, lambda value: ranks.gather(value, group))
    own_outlines = {name: (each.shape, each.dtype, each.regions) for name, each in own.items()}
    own_extras = {name: value for name, value in live.items() if name not in tensors}
    outlines: dict[str, _Outline] = {}
    extras: dict[str, Any] = {}
    for rank, (its_outlines, its_extras) in enumerate(ranks.gather((own_outlines, own_extras), group)):
        extras = its_extras | extras
        for name, (shape, dtype, regions) in its_outlines.items():
            outline = outlines.setdefault(name, _Outline(shape, dtype, {}))
            for rows, columns in regions:  # Of several copies, the lowest rank's counts.
                outline.blocks.setdefault((rows.start, columns.start), Block(rank, rows, columns))
    return extras | {
        name: Streamed(each.shape, each.dtype, _rows(own.get(name), each, group))
        for name, each in outlines.items()
    }


def _rows(own: Spread | None, outline: _Outline, group: Any) -> Iterator[Tensor]:
    """Yield the whole tensor from top to bottom. Each block comes from the rank that has it."""
    height, width = Spread.as_matrix(outline.shape)
    is_alone = group is None or group.size() == 1
    # These two buffers serve every block. Fresh ones would fragment the heap, to a dozen times their size.
    result = torch.empty(0, dtype=outline.dtype, device="cpu")
    incoming = torch.empty_like(result)
    for some in memory.blocks(height, width * outline.dtype.itemsize):
        wanted = range(some.start, some.stop)
        result.resize_(len(wanted), width)
        for rank, rows, columns in outline.blocks.values():
            if not (rows := overlap(rows, wanted)):
                continue
            target = result[within(rows, wanted.start), within(columns, 0)]
            if is_alone or group.rank() == rank:
                assert own is not None
                piece = own.read(rows, columns)
            else:
                piece = incoming.resize_(target.shape)
            if not is_alone:
                piece = ranks.broadcast(piece, rank, group)
            target.copy_(piece)
        yield result.view(len(wanted), *outline.shape[1:])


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
