"""Presents the dense parameters that FSDP2 has sharded, which are DTensors, in the form checkpoints need.

A matrix is stored block by block, like a sharded table. Any other tensor is small, and is stored in full.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.placement import Block, Placement
from trainpipe.tables.store.rows import WEIGHT


def is_dtensor(value: Any) -> bool:
    """Say whether the value is a DTensor with an ordinary local tensor, which torchrec's is not."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(value, module.DTensor):
        return False
    return not hasattr(value.detach().to_local(), "local_shards")


def own_ranges(tensor: Any) -> list[range]:
    """Return the indices that this rank has, in each dimension. They are divided as by `torch.chunk`."""
    ranges = [range(size) for size in tensor.shape]
    mesh = tensor.device_mesh
    for placement, place, parts in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_shard():
            size = -(-len(ranges[placement.dim]) // parts)
            ranges[placement.dim] = ranges[placement.dim][place * size : (place + 1) * size]
    return ranges


def rows_of_matrix(matrix: Any, name: str) -> DenseRows:
    """Wrap this rank's part of a DTensor matrix as DenseRows, which list no other rank's shards."""
    local = matrix.detach().to_local()
    if local.numel():
        own = [Block(matrix.device_mesh.get_rank(), *own_ranges(matrix))]
    else:
        own = []
    placement = Placement(tuple(own), tuple(own), matrix.device_mesh.size())
    rows = DenseRows(name, matrix.shape, placement, matrix.dtype, local.device)
    rows.tensors[WEIGHT] = [local] * len(own)
    return rows


def fill(target: Any, full: Tensor) -> None:
    """Copy this rank's part of a full tensor into a DTensor."""
    own = tuple(slice(each.start, each.stop) for each in own_ranges(target))
    target.detach().to_local().copy_(full[own])
