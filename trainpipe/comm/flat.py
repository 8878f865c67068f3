"""Flat buffers, as collectives want them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """torch.cat, without the copy where there is one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def split(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Into views of so many rows. One piece is the tensor itself, which saves a call into torch."""
    return [tensor] if len(sizes) == 1 else tensor.split_with_sizes(sizes)


def sum_in_order(tensors: Sequence[Tensor]) -> Tensor:
    """Of two tensors or more. Ranks that add the same tensors in the same order get the same bits."""
    total = tensors[0] + tensors[1]
    for tensor in tensors[2:]:
        total += tensor
    return total
