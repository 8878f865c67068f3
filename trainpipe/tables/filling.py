"""Copies an unsharded table's values into this rank's shards for `shard`, a few rows at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm import ranks
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.memory import ScratchFile, blocks, is_in_memory
from trainpipe.tables.store.rows import WEIGHT, RowBlock, Rows

WORTH_SETTING_ASIDE = 1 << 26  # Tables go to a scratch file only if together they have this many bytes.


def set_aside(weights: Sequence[Tensor], device: torch.device) -> ScratchFile | None:
    """Move the unsharded weights on `device` to a scratch file, to free that memory for the shards."""
    weights = [weight for weight in weights if weight.device.type == device.type]
    sizes = [-(-weight.nbytes // 8) * 8 for weight in weights]  # Each is aligned for any dtype.
    if sum(sizes) < WORTH_SETTING_ASIDE:
        return None
    try:
        if is_in_memory(folder := tempfile.gettempdir()):
            return None
        file = ScratchFile(folder, read_in_order=True)
        in_file = file.tensor([sum(sizes)], torch.uint8)
    except OSError:  # The disk is full, or there is none to write to. The memory may be enough for both.
        return None
    for weight, its_bytes in zip(weights, in_file.split(sizes), strict=True):
        moved = its_bytes[: weight.nbytes].view(weight.dtype).view(weight.shape)
        copy_rows(DenseRows.of(moved), weight.detach(), from_rank_0=False)
        weight.data = moved
        file.unmap_pages()
    return file


def copy_rows(rows: Rows, unsharded: Tensor, from_rank_0: bool) -> None:
    """Copy an unsharded table into this rank's shards.

    With `from_rank_0`, every rank must call this, even one that has no shard.
    """
    for some in blocks(len(unsharded), unsharded[:1].nbytes):
        values = unsharded[some]
        if from_rank_0:
            values = ranks.broadcast(values, 0, dist.group.WORLD)  # type: ignore[arg-type]
        rows.write(RowBlock(range(some.start, some.stop), {WEIGHT: values}))
