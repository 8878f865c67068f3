"""The base class of the row optimizers. Each has named state, and updates the rows that a step looked up.

All of ours are cases of one formula, which is what each kernel implements:

    g += l2 w
    m  = beta1 m + (1 - beta1) g                          with a first moment; else m = g
    v  = keep v + take g^2                                with a second; row-wise, the mean of g^2
    w  = shrink w - rate m / (root_scale sqrt(v) + eps)   without a second, no division
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from trainpipe.tables.store.row_store import Column


class State(NamedTuple):
    """One tensor of an optimizer's state."""

    name: str  # This is its name in the plain optimizer's state, and so in checkpoints.
    fused_name: str  # This is its name in the state of torchrec's fused optimizer.
    row_wise: bool = False  # If true, it has one number for each row instead of one for each weight.


class Factors(NamedTuple):
    """The terms of the formula that change from step to step. Each is a number, or has one for each row."""

    rate: Any
    root_scale: Any = 1.0
    shrink: Any = 1.0


@dataclass(frozen=True)
class RowOptimizer:
    """An optimizer that steps only the rows that were used. Equal instances can share a fused table.

    The learning rate is not part of it: that changes from step to step, and from table to table.
    A new kind is a subclass and a line in kinds.py. If it overrides `step`, it runs on the torch kernel.
    """

    kind: ClassVar[str]  # Users and checkpoints call the optimizer by this name.
    plain: ClassVar[Any]  # This torch.optim class gives the same weights.
    fused_name: ClassVar[str | None] = None  # This is fbgemm's name for the optimizer.
    # The last entry is the formula's second moment. If there are two, the other is the first moment.
    state: ClassVar[tuple[State, ...]] = ()

    eps: float = 1e-10
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    decoupled: bool = False
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    seed: int = 0  # This seeds the stochastic rounding of half-precision rows.

    @classmethod
    def needs_whole_rows(cls) -> bool:
        """Return whether any state belongs to a whole row, which a column-wise shard cannot keep."""
        return any(each.row_wise for each in cls.state)

    def state_columns(self, width: int) -> dict[str, Column]:
        """Describe the state of a table, or of a shard, that is so many columns wide."""
        first_value = self.initial_accumulator_value
        return {
            each.name: Column(1 if each.row_wise else width, first_value=first_value) for each in self.state
        }

    @property
    def follows_the_formula(self) -> bool:
        """Whether `step` is not overridden, so that the C and Triton kernels can do it."""
        return type(self).step is _THE_FORMULA

    @property
    def has_first_moment(self) -> bool:
        return len(self.state) == 2

    @property
    def counts_steps(self) -> bool:
        """Whether `factors` depends on the number of steps that the table has taken."""
        return self.has_first_moment or bool(self.lr_decay)

    @property
    def moves_on_zero_gradient(self) -> bool:
        """Whether it moves a row whose gradient is zero, so that a dense gradient gives other weights."""
        return self.has_first_moment or bool(self.weight_decay)

    @property
    def l2(self) -> float:
        if self.decoupled:
            return 0.0
        return self.weight_decay

    @property
    def keep_and_take(self) -> tuple[float, float]:
        """The formula's `keep` and `take`: a moving average for Adam, and a plain sum for Adagrad."""
        if self.has_first_moment:
            return self.betas[1], 1 - self.betas[1]
        return 1.0, 1.0

    def factors(self, lr: float, step: int) -> Factors:
        """Return the factors of a table's `step`th step, counted from 1."""
        shrink = 1.0
        if self.decoupled:
            shrink = 1 - lr * self.weight_decay
        return Factors(lr / (1 + (step - 1) * self.lr_decay), 1.0, shrink)

    def step(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], factors: Factors) -> None:
        """Step float32 rows and their state in place. `gradient` has each row's sum, and is overwritten."""
        if self.l2:
            gradient.add_(weight, alpha=self.l2)
        if self.state:
            squares = gradient.square()
            keep, take = self.keep_and_take
            if self.state[-1].row_wise:
                squares = squares.mean(1, keepdim=True)
            second = state[self.state[-1].name].mul_(keep).add_(squares, alpha=take)
            if self.has_first_moment:
                gradient.copy_(state[self.state[0].name].lerp_(gradient, 1 - self.betas[0]))
            gradient.div_(second.sqrt().mul_(factors.root_scale).add_(self.eps))
        if self.decoupled:
            weight *= factors.shrink
        weight -= gradient.mul_(factors.rate)


_THE_FORMULA = RowOptimizer.step
