"""SGD."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.optim.base import RowOptimizer


class SparseSGD(RowOptimizer):
    """w -= lr g"""

    kind, plain, fused_name = "sgd", torch.optim.SGD, "EXACT_SGD"
    default_lr = 0.001

    def arguments(self) -> dict[str, Any]:
        return {}

    def step(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: Tensor | float) -> None:
        weight -= gradient.mul_(lr)
