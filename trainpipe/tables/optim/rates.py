"""Keeps a table's learning rate in step with the parameter groups through which users change it."""

from __future__ import annotations

import math
from typing import Any

ParamGroup = dict[str, Any]


def same_rate(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-7)  # torchrec rounds its copy to float32.


class Rate:
    """A table's learning rate. Groups of several optimizers may stand for it, and the last change counts.

    `group` is the table's group in `trainpipe.table_optimizer(model)`. If several groups change at once,
    `group` wins, and after it the one whose optimizer was passed to `follow` first.
    """

    def __init__(self, table: str, lr: float) -> None:
        self.first = lr  # This is the initial rate.
        self.group: ParamGroup = {"params": [], "name": table, "lr": lr}
        self._value = lr
        self._suggested = lr
        # An optimizer's `load_state_dict` replaces its groups, so each is found by its number.
        self._followed: list[tuple[Any, int]] = []
        self._seen = [lr]  # This has the rate that each of `_groups` had when it was last looked at.

    def follow(self, optimizer: Any, number: int = 0) -> None:
        """Track the rate of this group of the optimizer.

        If the group's rate already differs from its initial one, that counts as a change.
        """
        if not any(each is optimizer for each, _ in self._followed):
            now = float(optimizer.param_groups[number]["lr"])
            self._followed.insert(0, (optimizer, number))
            self._seen.insert(0, now if same_rate(now, self.first) else self.first)

    def _groups(self) -> list[ParamGroup]:
        return [optimizer.param_groups[number] for optimizer, number in self._followed] + [self.group]

    def __call__(self) -> float:
        if not self._followed and self.group["lr"] == self._seen[0]:  # Every step asks every table.
            return self._value
        for index, group in enumerate(self._groups()):
            if (lr := group["lr"]) != self._seen[index]:
                self._value = self._seen[index] = float(lr)
        return self._value

    def set(self, lr: float) -> None:
        """Write `lr` into every group."""
        self._suggested = lr
        for group in self._groups():
            group["lr"] = lr

    def settle(self, lr: float) -> None:
        """Use `lr` until a group next changes, whatever the groups say now."""
        self()
        self._value = lr

    def suggest(self, lr: float) -> None:
        """Use a rate that was derived for the table, if it is new and no group changes too."""
        if lr != self._suggested:
            self._value = self._suggested = lr

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a copy, which has the current rate and follows no optimizer."""
        lr = self()
        return vars(self) | {"group": self.group | {"lr": lr}, "_followed": [], "_seen": [lr]}
