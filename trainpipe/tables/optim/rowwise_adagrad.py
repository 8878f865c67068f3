"""Row-wise Adagrad, which torch lacks: as a plain optimizer, and as a rule for touched rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.optim.base import RowOptimizer, State


class RowWiseAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator a row: the running sum of the row's mean squared gradient."""

    def __init__(self, params: Iterable[Any], lr: float = 0.01, eps: float = 1e-10) -> None:
        super().__init__(params, {"lr": lr, "eps": eps})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            if weight.dim() != 2:
                raise ValueError(f"RowWiseAdagrad trains tables, not a tensor of shape {list(weight.shape)}")
            self.state[weight]["sum"] = weight.new_zeros(len(weight), 1)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    gradient = weight.grad.to_dense()
                    total = self.state[weight]["sum"].add_(gradient.square().mean(1, keepdim=True))
                    weight.addcdiv_(gradient, total.sqrt().add_(group["eps"]), value=-group["lr"])
        return loss


class SparseRowWiseAdagrad(RowOptimizer):
    """s += mean(g^2);  w -= lr g / (sqrt(s) + eps)"""

    kind, plain, fused_name = "rowwise_adagrad", RowWiseAdagrad, "EXACT_ROWWISE_ADAGRAD"
    state = (State("sum", "momentum1", row_wise=True),)

    def step(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: Tensor | float) -> None:
        total = state["sum"].add_(gradient.square().mean(1, keepdim=True))
        weight -= gradient.div_(total.sqrt().add_(self.eps)).mul_(lr)
