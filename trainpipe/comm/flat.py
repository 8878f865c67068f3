"""Joins, splits and sums the flat buffers that collectives send, with as few calls into torch as possible."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors. A single one is returned as it is, without a copy."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors))


def split(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Split the tensor into views of these many rows. A single piece is the tensor itself."""
    if len(sizes) == 1:
        return [tensor]
    return tensor.split_with_sizes(sizes)


def sum_in_order(tensors: Sequence[Tensor]) -> Tensor:
    """Add two or more tensors from first to last, so that every rank that adds them gets the same bits."""
    total = tensors[0] + tensors[1]
    for tensor in tensors[2:]:
        total += tensor
    return total
