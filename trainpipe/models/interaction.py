"""Computes the dot product of every pair of a row's vectors for DLRM, with a fast backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class DotInteraction(nn.Module):
    """Maps `[rows, count, dim]` to `[rows, pairs]`, in the order of the upper triangle, as torchrec does."""

    pairs: Tensor
    cells: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        # No state dict fills these in, so they are real even in a model built on the meta device.
        first, second = torch.triu_indices(count, count, offset=1, device="cpu")
        cells = torch.zeros(count, count, dtype=torch.int64, device="cpu")
        cells[first, second] = cells[second, first] = torch.arange(len(first), device="cpu")
        # `pairs` has each pair's cell in the flattened matrix of products, and `cells` has each cell's pair.
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.register_buffer("cells", cells.view(-1), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return _Dots.apply(vectors, self.pairs, self.cells)


class _Dots(torch.autograd.Function):
    """Computes the pairs' dot products.

    They are symmetric, so the backward needs one matrix product, not two.
    """

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, pairs: Tensor, cells: Tensor) -> Tensor:
        ctx.save_for_backward(vectors, cells)
        return torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, pairs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        vectors, cells = ctx.saved_tensors
        count = vectors.shape[1]
        matrix = gradient.index_select(1, cells)
        matrix[:, :: count + 1] = 0  # A vector is not paired with itself.
        return torch.bmm(matrix.unflatten(1, (count, count)), vectors.to(matrix.dtype)), None, None
