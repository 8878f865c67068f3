"""Adagrad."""

from __future__ import annotations

import torch
from torch import Tensor

from trainpipe.tables.optim.base import RowOptimizer, State


class SparseAdagrad(RowOptimizer):
    """s += g^2;  w -= lr g / (sqrt(s) + eps)"""

    kind, plain, fused_name = "adagrad", torch.optim.Adagrad, "EXACT_ADAGRAD"
    state = (State("sum", "momentum1"),)

    def step(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: Tensor | float) -> None:
        total = state["sum"].addcmul_(gradient, gradient)
        weight -= gradient.div_(total.sqrt().add_(self.eps)).mul_(lr)
