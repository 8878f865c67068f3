"""The table optimizers as ordinary `torch.optim` classes. The kernels must match a plain loop with these.

Each steps the rows of a sparse gradient, even where it is zero, and no others; of a dense gradient, all rows.
State is float32, and is made at the first step.
Half-precision rows are stepped in float32 and rounded stochastically, by `seed`.

`weight_decay` adds that multiple of the row to its gradient (L2); or, if `decoupled`, shrinks the row by
`lr * weight_decay` of itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables import random

HALF = (torch.float16, torch.bfloat16)
Group = dict[str, Any]


class TouchedRows(torch.optim.Optimizer):
    """The base of the sparse optimizers. A subclass gives the initial state, and how far a row moves."""

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        if negative := [name for name in ("lr", "eps", "weight_decay") if not defaults.get(name, 0) >= 0]:
            raise ValueError(f"{negative[0]} cannot be {defaults[negative[0]]}")
        super().__init__(params, defaults)
        keep_state_in_float32(self)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            if weight.dim() != 2:
                name = type(self).__name__
                shape = list(weight.shape)
                raise ValueError(f"{name} trains tables, not a tensor of shape {shape}")

    def _first_state(self, group: Group, width: int) -> dict[str, tuple[int, float]]:
        """Return the width and the initial value of each state tensor."""
        return {}

    def _move(self, group: Group, gradient: Tensor, state: dict[str, Tensor], step: int) -> Tensor:
        """Update the rows' state in place, and return what to subtract from the rows."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            loss = torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._step_table(group, weight, weight.grad)
        return loss

    def _step_table(self, group: Group, weight: Tensor, gradient: Tensor) -> None:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        table_state = self.state[weight]
        table_state["step"] = step = int(table_state.get("step", 0)) + 1
        for name, (width, value) in self._first_state(group, weight.shape[1]).items():
            if name not in table_state:
                table_state[name] = weight.new_full((len(weight), width), value, dtype=dtype)
        if gradient.is_sparse:
            gradient = gradient.to(dtype).coalesce()
            rows = gradient.indices()[0]
            gradient = gradient.values()
        else:
            rows = torch.arange(len(weight), device=weight.device)
            gradient = gradient.to(dtype)
        values = weight[rows].to(dtype)
        if group["decoupled"]:
            values *= 1 - group["lr"] * group["weight_decay"]
        elif group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * values
        state = {name: table_state[name][rows] for name in self._first_state(group, weight.shape[1])}
        values -= self._move(group, gradient, state, step)
        if weight.dtype in HALF:
            columns = torch.arange(weight.shape[1], device=weight.device)
            drawn = random.draws(random.salt_of(group["seed"], step), rows[:, None], columns)
            values = random.round_stochastically(values, weight.dtype, drawn)
        weight[rows] = values
        for name, tensor in state.items():
            table_state[name][rows] = tensor


class SparseSGD(TouchedRows):
    """SGD for the rows that were looked up, with weight decay for those rows only."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.001,
        *,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _move(self, group: Group, gradient: Tensor, state: dict[str, Tensor], step: int) -> Tensor:
        return gradient * group["lr"]


class SparseAdagrad(TouchedRows):
    """torch's Adagrad, with weight decay for the rows that were looked up."""

    _row_wise = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        eps: float = 1e-10,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _first_state(self, group: Group, width: int) -> dict[str, tuple[int, float]]:
        return {"sum": (1 if self._row_wise else width, group.get("initial_accumulator_value", 0.0))}

    def _move(self, group: Group, gradient: Tensor, state: dict[str, Tensor], step: int) -> Tensor:
        total = state["sum"].add_(_squares(gradient, self._row_wise))
        lr = group["lr"] / (1 + (step - 1) * group.get("lr_decay", 0.0))
        return gradient / total.sqrt().add_(group["eps"]) * lr


class RowWiseAdagrad(SparseAdagrad):
    """Adagrad with one accumulator a row: the running sum of the row's mean squared gradient."""

    _row_wise = True


class SparseAdam(TouchedRows):
    """torch's SparseAdam, with weight decay. It adds `eps` before the bias correction."""

    _row_wise = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(params, _settings(locals()))

    def _first_state(self, group: Group, width: int) -> dict[str, tuple[int, float]]:
        return {"exp_avg": (width, 0.0), "exp_avg_sq": (1 if self._row_wise else width, 0.0)}

    def _move(self, group: Group, gradient: Tensor, state: dict[str, Tensor], step: int) -> Tensor:
        first, second = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        square = state["exp_avg_sq"].lerp_(_squares(gradient, self._row_wise), 1 - second)
        root = self._corrected_root(square, 1 - second**step, group["eps"])
        return mean / (1 - first**step) / root * group["lr"]

    def _corrected_root(self, square: Tensor, correction: float, eps: float) -> Tensor:
        return (square.sqrt() + eps) / correction**0.5


class SparseAdamW(SparseAdam):
    """torch's AdamW for the rows that were looked up, corrected by the table's steps. It is fbgemm's Adam."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        decoupled: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay=weight_decay, decoupled=decoupled, seed=seed)

    def _corrected_root(self, square: Tensor, correction: float, eps: float) -> Tensor:
        return (square / correction).sqrt() + eps


class PartialRowWiseAdam(SparseAdamW):
    """SparseAdamW with one second moment a row, which saves half of its state."""

    _row_wise = True


def _settings(arguments: dict[str, Any]) -> Group:
    return {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}


def _squares(gradient: Tensor, row_wise: bool) -> Tensor:
    if row_wise:
        return gradient.square().mean(1, keepdim=True)
    return gradient.square()


def keep_state_in_float32(optimizer: torch.optim.Optimizer) -> None:
    """Keep a half-precision table's optimizer state in float32 through `load_state_dict`.

    torch would give it the parameter's dtype, in which small sums become zero.
    """
    if _set_aside not in optimizer._optimizer_load_state_dict_pre_hooks.values():
        optimizer.register_load_state_dict_pre_hook(_set_aside)


def _set_aside(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Before a load, arrange for the saved float32 state to replace torch's rounded copy afterwards."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]

    def put_back(_: object) -> None:
        handle.remove()
        for number, weight in zip(numbers, weights, strict=False):
            for name, value in saved["state"].get(number, {}).items() if weight.dtype in HALF else ():
                if isinstance(value, Tensor) and value.dim() == 2:
                    optimizer.state[weight][name] = value.to(weight.device)

    handle = optimizer.register_load_state_dict_post_hook(put_back, prepend=True)
