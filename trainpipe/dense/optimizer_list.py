"""Wraps several dense optimizers, so that the pipeline steps and saves them as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainpipe.tables.optim.declarations import groups_of


class OptimizerList:
    """The optimizers that a user gave in a list, such as Muon for the matrices and AdamW for the rest.

    It has the `optimizers` attribute of torchrec's CombinedOptimizer, so whatever looks inside that one, as
    checkpoints do, looks inside this one too.
    """

    def __init__(self, given: Sequence[Any]) -> None:
        self.given = given
        _require_distinct_parameters(given)

    @property
    def optimizers(self) -> list[tuple[str, Any]]:
        return [(str(number), optimizer) for number, optimizer in enumerate(self.given)]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.given for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.given:
            optimizer.step()


def as_one_optimizer(given: Any) -> Any:
    """Return what the training loop steps, given one optimizer, a list of them, or None."""
    if not isinstance(given, list | tuple):
        return given
    if given:
        return OptimizerList(given)
    return None


def as_given(optimizer: Any) -> Any:
    """Return what the user gave. This is the reverse of `as_one_optimizer`."""
    if isinstance(optimizer, OptimizerList):
        return optimizer.given
    return optimizer


def _require_distinct_parameters(optimizers: Sequence[Any]) -> None:
    """Raise if two optimizers share a parameter.

    A checkpoint has one optimizer state for each parameter, and a second step is nearly always a slip.
    """
    holders: dict[Any, int] = {}
    for number, optimizer in enumerate(optimizers):
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"entry {number} of the list of optimizers is a {type(optimizer).__name__}")
        for parameter in groups_of(optimizer):
            first = holders.setdefault(parameter, number)
            if first != number:
                raise ValueError(
                    f"optimizers {first} and {number} of the list both hold a parameter of shape "
                    f"{list(parameter.shape)}; give each parameter to one of them"
                )
