"""The seam for table optimizers: named state, and one rule for a row that a window touched."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor


class State(NamedTuple):
    """One tensor of an optimizer's state."""

    name: str  # in the plain optimizer's state, and so in checkpoints
    fused_name: str  # in the state of torchrec's fused optimizer
    row_wise: bool = False  # one number a row, not one a weight


@dataclass(frozen=True)
class RowOptimizer(ABC):
    """An optimizer that steps only the rows that were used. Equal instances can share a fused table.

    The learning rate is not part of it: that changes from step to step, and from table to table.
    A new kind is a subclass and a line in kinds.py. It runs on the torch kernel until others learn its rule.
    """

    kind: ClassVar[str]  # as users and checkpoints spell it
    plain: ClassVar[Any]  # the torch.optim class that gives the same weights from a dense gradient
    fused_name: ClassVar[str]  # fbgemm's
    state: ClassVar[tuple[State, ...]] = ()
    default_lr: ClassVar[float] = 0.01  # the plain class's

    eps: float = 1e-10

    @classmethod
    def needs_whole_rows(cls) -> bool:
        """State that belongs to a row as a whole cannot be kept by a column-wise shard."""
        return any(each.row_wise for each in cls.state)

    def arguments(self) -> dict[str, Any]:
        """For the plain class, but for the learning rate."""
        return {"eps": self.eps}

    @abstractmethod
    def step(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: Tensor | float) -> None:
        """Step some rows and their state in place. `gradient` is each row's whole sum, and may be used up."""
