"""The initializer, which gives a table's rows their initial values as a function of their ids."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables import random

# A checkpoint names the steps, so loading one can call these methods of a tensor and no others.
STEPS = ("add_", "sub_", "mul_", "div_", "neg_", "abs_", "erfinv_", "clamp_", "clamp_min_", "clamp_max_")
MOST_STEPS = 16


class Initializer(NamedTuple):
    """Draws uniformly between `bounds`, or from the standard normal distribution if they are None.

    Each of `steps` is then applied: it is the name of an element-wise method, and its arguments.
    """

    seed: int
    bounds: random.Bounds
    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @classmethod
    def constant(cls, value: float, seed: int = 0) -> Initializer:
        return cls(seed, (value, value))

    @classmethod
    def of(cls, seed: int, bounds: Any, steps: Any = ()) -> Initializer:
        """Build one from plain values that were stored."""
        initializer = cls(seed, None if bounds is None else (bounds[0], bounds[1]))
        for step, arguments in steps:
            initializer = initializer.then(step, *arguments)
        return initializer

    def then(self, step: str, *arguments: Any) -> Initializer:
        if step not in STEPS:
            raise ValueError(f"{step!r} is not a step of an initializer")
        return self._replace(steps=(*self.steps, (step, arguments)))

    def values(self, ids: Tensor, columns: range) -> Tensor:
        """Return these columns of the rows with these ids, in float32."""
        if self.bounds is not None and self.bounds[0] == self.bounds[1]:
            values = ids.new_full((len(ids), len(columns)), self.bounds[0], dtype=torch.float32)
        else:
            values = random.initial_rows(self.seed, ids, columns, self.bounds)
        for step, arguments in self.steps:
            getattr(values, step)(*arguments)
        return values
