"""Giving a rank's block of a table its first values, a few rows at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.tables import random
from trainpipe.tables.modules import Table
from trainpipe.tables.optim.declarations import Declaration
from trainpipe.tables.store.memory import ScratchFile, blocks, is_in_memory
from trainpipe.tables.store.row_store import Shard

WORTH_SETTING_ASIDE = 1 << 26  # bytes, of all tables together


@dataclass(eq=False)
class Unplaced:
    """A table as `shard` finds it."""

    path: str  # of `module`, which the model calls
    module: nn.Module
    table: Table
    leaf: Any  # the nn.Embedding or nn.EmbeddingBag
    start: random.Bounds | Callable[[Tensor], Any]  # how its weights start, if they are on the meta device
    seed: int = 0  # of those
    declaration: Declaration | None = None  # None if it keeps the one that it has
    file: ScratchFile | None = None  # in which its weights have been set aside


def set_aside(tables: Sequence[Unplaced], device: torch.device) -> None:
    """Move the whole tables that are on `device` to a scratch file, so that their shards get their memory.

    Every rank keeps its values, for a caller who still holds the modules that are being replaced.
    """
    tables = [each for each in tables if each.leaf.weight.device.type == device.type]
    sizes = [-(-each.leaf.weight.nbytes // 8) * 8 for each in tables]  # aligned for any dtype
    if sum(sizes) < WORTH_SETTING_ASIDE:
        return
    try:
        if is_in_memory(folder := tempfile.gettempdir()):
            return
        file = ScratchFile(folder, read_in_order=True)
        room = file.tensor([sum(sizes)], torch.uint8)
    except OSError:  # a full disk, or none to write to; the memory may well be enough for both
        return
    for each, its_room in zip(tables, room.split(sizes), strict=True):
        weight = each.leaf.weight
        moved = its_room[: weight.nbytes].view(weight.dtype).view(weight.shape)
        copy([Shard(0, 0, moved)], weight.detach(), shared=False)
        weight.data, each.file = moved, file
        file.let_go()


def fill(shards: Sequence[Shard], each: Unplaced, whole: Tensor, shared: bool) -> None:
    """From `whole`, which is rank 0's if `shared`: then every rank calls this, even with no shards."""
    if not whole.is_meta:
        copy(shards, whole, shared)
        if each.file is not None:
            each.file.let_go()
        return
    for shard in shards:
        rows, width = shard.weight.shape
        if callable(each.start):
            each.start(shard.weight)
            continue
        for block in blocks(rows, 8 * width):
            ids = torch.arange(block.start, block.stop, device=shard.weight.device) + shard.row
            columns = range(shard.column, shard.column + width)
            shard.weight[block] = random.initial_rows(each.seed, ids, columns, each.start)
        if each.leaf.padding_idx is not None and 0 <= each.leaf.padding_idx - shard.row < rows:
            shard.weight[each.leaf.padding_idx - shard.row] = 0


def copy(shards: Sequence[Shard], whole: Tensor, shared: bool) -> None:
    for block in blocks(len(whole), whole[:1].nbytes):
        rows = ranks.broadcast(whole[block], 0, dist.group.WORLD) if shared else whole[block]  # type: ignore[arg-type]
        for shard in shards:
            start, end = max(block.start, shard.row), min(block.stop, shard.row + len(shard.weight))
            if start < end:
                part = rows[start - block.start : end - block.start].narrow(
                    1, shard.column, shard.weight.shape[1]
                )
                shard.weight[start - shard.row : end - shard.row] = part
