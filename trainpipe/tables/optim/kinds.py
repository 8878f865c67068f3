"""The row optimizers that there are, and which of them an optimizer class and its settings amount to."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainpipe.tables.optim.adagrad import SparseAdagrad
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.rowwise_adagrad import SparseRowWiseAdagrad
from trainpipe.tables.optim.sgd import SparseSGD

KINDS: dict[str, type[RowOptimizer]] = {
    each.kind: each for each in (SparseSGD, SparseAdagrad, SparseRowWiseAdagrad)
}

# Any other value of these than zero moves rows that a window did not use, or depends on the step count.
_MUST_BE_OFF = ("momentum", "weight_decay", "lr_decay", "maximize", "gradient_clipping", "max_norm")
NEEDS_WHOLE_ROWS = "row-wise Adagrad needs whole rows, but the plan shards the table column-wise"


@dataclass(frozen=True)
class TableOptimizer:
    """How a table trains. `kind` is "sgd", "adagrad" or "rowwise_adagrad"."""

    kind: str = "sgd"
    lr: float = 0.01
    eps: float = 1e-10

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"a table optimizer is one of {', '.join(KINDS)}, not {self.kind!r}")
        if not (self.lr >= 0 and self.eps >= 0):
            raise ValueError(f"lr and eps cannot be negative, but they are {self.lr} and {self.eps}")

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the plain optimizer class of this kind."""
        return {"lr": self.lr, **row_optimizer(self).arguments()}


def row_optimizer(chosen: TableOptimizer) -> RowOptimizer:
    return KINDS[chosen.kind](chosen.eps)


def kind_of(optimizer_class: type) -> str | None:
    """The kind of one of torch's, torchrec's or our classes. A subclass may do anything, so it has none."""
    from_a_library = optimizer_class.__module__.startswith(("torch.optim.", "torchrec.optim."))
    for kind, rule in KINDS.items():
        if optimizer_class is rule.plain or (
            from_a_library and optimizer_class.__name__ == rule.plain.__name__
        ):
            return kind
    return None


def kind_of_fused(name: str) -> str | None:
    """The kind of one of fbgemm's optimizers."""
    return next((kind for kind, rule in KINDS.items() if rule.fused_name == name), None)


def needs_whole_rows(kind: str | None) -> bool:
    return kind is not None and KINDS[kind].needs_whole_rows()


def sparse_form(kind: str | None, name: str, settings: Mapping[str, Any]) -> TableOptimizer:
    """Raises ValueError, with the reason, if updating only the rows used would give other weights."""
    if kind is None:
        raise ValueError(f"{name} cannot update only the rows used; use SGD, Adagrad or row-wise Adagrad")
    if unmet := [setting for setting in _MUST_BE_OFF if settings.get(setting)]:
        raise ValueError(f"{name} with {unmet[0]}={settings[unmet[0]]} cannot update only the rows used")
    if settings.get("initial_accumulator_value"):
        raise ValueError(f"{name} has an initial_accumulator_value, but fused kernels start their sums at 0")
    lr = settings.get("learning_rate", settings.get("lr", KINDS[kind].default_lr))
    return TableOptimizer(kind, float(lr), settings.get("eps", 1e-10))


def dense_form(kind: str | None, name: str, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The plain optimizer class, and its arguments with "lr" among them, for a fused optimizer's settings."""
    if kind is not None:
        plain = KINDS[kind].plain
    elif name.upper() == "ADAM":
        plain = torch.optim.Adam
    else:
        raise NotImplementedError(f"the optimizer {name} exists only in fused kernels")
    accepted = inspect.signature(plain).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    for key in (*_MUST_BE_OFF, "initial_accumulator_value"):
        if settings.get(key) and key not in arguments:
            raise NotImplementedError(f"the optimizer {name} is not supported with {key}={settings[key]}")
    arguments["lr"] = settings.get("learning_rate", settings.get("lr", accepted["lr"].default))
    if "beta1" in settings or "beta2" in settings:
        arguments["betas"] = settings.get("beta1", 0.9), settings.get("beta2", 0.999)
    return plain, arguments


def as_table_optimizer(value: Any) -> TableOptimizer:
    """From a kind, an optimizer class, `(class, settings)` or `functools.partial(class, ...)`."""
    if isinstance(value, TableOptimizer):
        return value
    settings: Mapping[str, Any] = {}
    if isinstance(value, functools.partial):
        value, settings = value.func, value.keywords
    elif isinstance(value, (tuple, list)) and len(value) == 2:
        value, settings = value
    if isinstance(value, str):
        return TableOptimizer(value, **settings)
    if not isinstance(value, type):
        raise TypeError(f'table_optimizer must be like TableOptimizer("adagrad", lr=0.05), not {value!r}')
    if unknown := [name for name in settings.keys() - {"lr", "eps", *_MUST_BE_OFF} if settings[name]]:
        raise ValueError(f"table_optimizer takes lr and eps, not {unknown[0]}")
    return sparse_form(kind_of(value), value.__name__, settings)
