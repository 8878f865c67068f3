"""The registry of row optimizers, and the translation of a user's optimizer class and settings to one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.rules import RULES

KINDS: dict[str, type[RowOptimizer]] = {each.kind: each for each in RULES}

# This maps the class names of torch.optim and torchrec.optim to kinds.
_OF_LIBRARIES = {
    "SGD": "sgd",
    "Adagrad": "adagrad",
    "RowWiseAdagrad": "rowwise_adagrad",
    "SparseAdam": "adam",
    "PartialRowWiseAdam": "partial_rowwise_adam",
}
_SPARSE_WHEN_FUSED = {"Adam": "adamw", "AdamW": "adamw"}  # Unfused, these move every row at every step.
_OF_TORCH = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}

# No row optimizer has these settings.
_MUST_BE_OFF = ("momentum", "maximize", "amsgrad", "gradient_clipping", "max_norm")
_SETTINGS = [field.name for field in dataclasses.fields(RowOptimizer)]
NEEDS_WHOLE_ROWS = "a row-wise optimizer needs whole rows, but the plan shards the table column-wise"


@dataclass(frozen=True)
class TableOptimizer:
    """The optimizer and the settings that a table trains with. Each kind steps only the rows looked up.

    `kind` is "sgd", "adagrad", "rowwise_adagrad", "adam", "adamw" or "partial_rowwise_adam". `weight_decay`
    is L2 or `decoupled`; by default the latter for the last two kinds. `lr_decay` and
    `initial_accumulator_value` are Adagrad's. `seed` is for the rounding of half-precision rows.
    """

    kind: str = "sgd"
    lr: float = 0.01
    eps: float = 1e-10
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    decoupled: bool | None = None
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"a table optimizer is one of {', '.join(KINDS)}, not {self.kind!r}")
        if not (self.lr >= 0 and self.eps >= 0):
            raise ValueError(f"lr and eps cannot be negative, but they are {self.lr} and {self.eps}")
        for name in ("weight_decay", "lr_decay", "initial_accumulator_value"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} cannot be {getattr(self, name)}")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas are two numbers from 0 to below 1, not {self.betas}")
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))
        accepted = _defaults(KINDS[self.kind].plain)
        for name in ("betas", "lr_decay", "initial_accumulator_value"):
            if name not in accepted and getattr(self, name) != getattr(RowOptimizer, name):
                raise ValueError(f'the table optimizer "{self.kind}" has no {name}')

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments for this kind's plain optimizer class, without most of those at their default."""
        defaults = _defaults(KINDS[self.kind].plain)
        rule = row_optimizer(self)
        given = {name: getattr(rule, name) for name in _SETTINGS if name in defaults}
        return {"lr": self.lr} | {n: v for n, v in given.items() if n == "eps" or v != defaults[n]}


@functools.cache
def _defaults(optimizer_class: Any) -> dict[str, Any]:
    arguments = inspect.signature(optimizer_class).parameters.values()
    return {each.name: each.default for each in arguments if each.default is not each.empty}


def row_optimizer(chosen: TableOptimizer) -> RowOptimizer:
    settings = {name: getattr(chosen, name) for name in _SETTINGS}
    if chosen.decoupled is None or not chosen.weight_decay:
        settings["decoupled"] = _defaults(KINDS[chosen.kind].plain).get("decoupled", False)
    return KINDS[chosen.kind](**settings)


def is_ours(optimizer_class: type) -> bool:
    return any(optimizer_class is rule.plain for rule in KINDS.values())


def kind_of(optimizer_class: type, fused: bool = False) -> str | None:
    """Return the kind of a class of torch, torchrec or trainpipe. A subclass may differ, so has none."""
    if optimizer_class.__module__.startswith(("torch.optim.", "torchrec.optim.")):
        return (_OF_LIBRARIES | _SPARSE_WHEN_FUSED if fused else _OF_LIBRARIES).get(optimizer_class.__name__)
    return next((kind for kind, rule in KINDS.items() if optimizer_class is rule.plain), None)


def kind_of_fused(name: str) -> str | None:
    """Return the kind of the fbgemm optimizer of this name, if there is one."""
    return next((kind for kind, rule in KINDS.items() if rule.fused_name == name), None)


def needs_whole_rows(kind: str | None) -> bool:
    return kind is not None and KINDS[kind].needs_whole_rows()


def _in_our_words(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the settings that have fbgemm's names, which torchrec passes through."""
    renamed = dict(settings)
    if "learning_rate" in renamed:
        renamed["lr"] = renamed.pop("learning_rate")
    if "beta1" in renamed or "beta2" in renamed:
        renamed["betas"] = renamed.pop("beta1", 0.9), renamed.pop("beta2", 0.999)
    if (mode := getattr(renamed.pop("weight_decay_mode", None), "name", "NONE")) != "NONE":
        if mode not in ("L2", "DECOUPLE"):
            raise ValueError(f"the weight_decay_mode {mode} is not supported; use L2 or DECOUPLE")
        renamed["decoupled"] = mode == "DECOUPLE"
    return renamed


def sparse_form(kind: str | None, name: str, settings: Mapping[str, Any]) -> TableOptimizer:
    """Return the optimizer that applies these settings to the used rows alone.

    If there is none, raise ValueError with the reason.
    """
    if kind is None:
        raise ValueError(f"{name} cannot update only the rows used; use SGD, Adagrad or Adam")
    if unmet := [setting for setting in _MUST_BE_OFF if settings.get(setting)]:
        raise ValueError(f"{name} with {unmet[0]}={settings[unmet[0]]} cannot update only the rows used")
    defaults = _defaults(KINDS[kind].plain)
    given = defaults | {key: value for key, value in _in_our_words(settings).items() if key in defaults}
    return TableOptimizer(kind, float(given.pop("lr")), **given)


def fused_form(optimizer_class: type, settings: Mapping[str, Any]) -> TableOptimizer:
    """Return what a class and its settings mean on a fused table. Raise as `sparse_form` does."""
    kind = kind_of(optimizer_class, fused=True)
    # The class's defaults count too, such as AdamW's weight decay.
    return sparse_form(kind, optimizer_class.__name__, _defaults(optimizer_class) | _in_our_words(settings))


def dense_form(kind: str | None, name: str, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the plain optimizer class and its arguments, with "lr", for a fused optimizer's settings."""
    if name.upper() == "ADAM":
        plain: Any = torch.optim.Adam
    elif kind is not None:
        plain = _OF_TORCH.get(kind, KINDS[kind].plain)
    else:
        raise NotImplementedError(f"the optimizer {name} exists only in fused kernels")
    accepted = _defaults(plain)
    given = _in_our_words(settings)
    for key in (*_MUST_BE_OFF, "weight_decay", "decoupled", "lr_decay", "initial_accumulator_value"):
        if given.get(key) and key not in accepted:
            raise NotImplementedError(f"the optimizer {name} is not supported with {key}={given[key]}")
    return plain, {"lr": accepted["lr"]} | {key: value for key, value in given.items() if key in accepted}


def as_table_optimizer(value: Any) -> TableOptimizer:
    """Convert a kind, an optimizer class, `(class, settings)` or `functools.partial(class, ...)`."""
    if isinstance(value, TableOptimizer):
        return value
    settings: Mapping[str, Any] = {}
    if isinstance(value, functools.partial):
        settings = value.keywords
        value = value.func
    elif isinstance(value, (tuple, list)) and len(value) == 2:
        value, settings = value
    if isinstance(value, str):
        return TableOptimizer(value, **settings)
    if not isinstance(value, type):
        raise TypeError(f'table_optimizer must be like TableOptimizer("adagrad", lr=0.05), not {value!r}')
    chosen = fused_form(value, settings)
    settings = _in_our_words(settings)
    known = {"lr", "eps", *_defaults(KINDS[chosen.kind].plain)}
    if unknown := [name for name in settings if name not in known and settings[name]]:
        raise ValueError(f"table_optimizer takes {', '.join(sorted(known))}, not {unknown[0]}")
    return chosen
