"""A table's learning rate, and the parameter groups through which users change it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

ParamGroup = dict[str, Any]

# They last as long as their module, so that a scheduler can be built before the pipeline or after it.
_schedule_groups: weakref.WeakKeyDictionary[nn.Module, dict[str, ParamGroup]] = weakref.WeakKeyDictionary()


def schedule_group(module: nn.Module, table: str, lr: float) -> ParamGroup:
    """The table's group in `trainpipe.table_optimizer(model)`, which starts at `lr` if it is new."""
    return _schedule_groups.setdefault(module, {}).setdefault(table, {"params": [], "name": table, "lr": lr})


def forget_schedule(module: nn.Module) -> None:
    _schedule_groups.pop(module, None)


class TableSchedule(torch.optim.Optimizer):
    """An optimizer that holds learning rates only, for a scheduler. The pipeline does the stepping."""

    def __init__(self, groups: list[ParamGroup]) -> None:
        super().__init__([{"params": []}], {})
        self.param_groups = groups

    def step(self, closure: Any = None) -> Any:
        pass

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)  # in place: the tables read these very groups


def same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-7)  # torchrec rounds its copy to float32


def first_group(optimizer: Any) -> Callable[[], ParamGroup]:
    """A function, because `load_state_dict` replaces an optimizer's groups."""
    return lambda: optimizer.param_groups[0]


class Rate:
    """A table's learning rate. Several optimizers' groups stand for one table; the last change counts.

    Of two changes at once, that of the group given first counts.
    """

    def __init__(self, lr: float, groups: Sequence[Callable[[], ParamGroup]]) -> None:
        self.declared = self._value = lr
        self._groups: list[Callable[[], ParamGroup]] = []  # the one that counts most comes last
        self._seen: list[float] = []
        for group in groups:
            self.follow(group)

    def follow(self, group: Callable[[], ParamGroup]) -> None:
        """A group that has already left the declared rate counts as changed."""
        now = float(group()["lr"])
        self._groups.insert(0, group)
        self._seen.insert(0, now if same_rate(now, self.declared) else self.declared)

    def __call__(self) -> float:
        for index, group in enumerate(self._groups):
            if (lr := group()["lr"]) != self._seen[index]:
                self._value = self._seen[index] = float(lr)
        return self._value

    def set(self, lr: float) -> None:
        """Write `lr` into every group."""
        for group in self._groups:
            group()["lr"] = lr

    def settle(self, lr: float) -> None:
        """Take `lr`, whatever the groups say now."""
        self()
        self._value = lr
