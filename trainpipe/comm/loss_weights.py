"""The arithmetic of loss weights, by which the losses of many batches and ranks become one mean.

A batch's loss is a mean over something, usually its rows, and its weight says how much of that it has. A
model with several named losses may have a weight for each.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Losses = Tensor | dict[str, Tensor]


class NamedWeights(float):
    """A weight for each named loss. As a number it is their sum, so it goes wherever one weight does.

    Sums and products go name by name. A name that is absent weighs nothing.
    """

    by_name: dict[str, float]

    def __new__(cls, by_name: Mapping[str, float]) -> NamedWeights:
        weights = super().__new__(cls, sum(by_name.values()))
        weights.by_name = dict(by_name)
        return weights

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedWeights, (self.by_name,)

    def __add__(self, other: float) -> NamedWeights:
        if not isinstance(other, NamedWeights):
            if other:
                raise TypeError("loss_weight must give a dict for every batch on every rank, or for none")
            return self
        names = self.by_name | other.by_name
        return NamedWeights({name: weight_of(self, name) + weight_of(other, name) for name in names})

    def __mul__(self, other: float) -> NamedWeights:
        return NamedWeights({name: weight * weight_of(other, name) for name, weight in self.by_name.items()})

    __radd__ = __add__
    __rmul__ = __mul__


def checked_weight(given: Any) -> float:
    """Return the result of the user's `loss_weight` as a weight. Refuse a negative or infinite one."""
    if isinstance(given, Mapping):
        return NamedWeights({name: checked_weight(float(weight)) for name, weight in given.items()})
    if not 0 <= (weight := float(given)) < math.inf:
        raise ValueError(f"loss_weight gave {weight}; it must be finite and not negative")
    return weight


def weight_of(weight: float, name: str) -> float:
    """Return the weight of one named loss. A plain number applies to all names."""
    if isinstance(weight, NamedWeights):
        return weight.by_name.get(name, 0.0)
    return weight


def share(part: float, whole: float) -> float:
    """Return `part / whole`, name by name, with 0 where the whole is 0."""
    if isinstance(part, NamedWeights):
        return NamedWeights(
            {name: share(each, weight_of(whole, name)) for name, each in part.by_name.items()}
        )
    if whole:
        return part / whole
    return 0.0


def in_proportion(first: float, second: float) -> bool:
    """Return whether one weight is the other times a single factor, the same for every name."""
    names = [name for each in (first, second) if isinstance(each, NamedWeights) for name in each.by_name]
    return all(
        math.isclose(weight_of(first, name) * float(second), weight_of(second, name) * float(first))
        for name in names
    )


def as_losses(value: Any) -> Losses | None:
    """Return a model's loss, or its named losses, summed to scalars. Return None if the value is no loss."""
    if isinstance(value, Tensor):
        return _as_scalar(value)
    if isinstance(value, Mapping) and value and all(isinstance(loss, Tensor) for loss in value.values()):
        return {name: _as_scalar(loss) for name, loss in value.items()}
    return None


def _as_scalar(loss: Tensor) -> Tensor:
    if loss.dim():
        return loss.sum()
    return loss


def without_weightless(losses: Losses, weight: float) -> Losses:
    """Return the losses without the named ones of weight 0, which are means over nothing and may be NaN."""
    if isinstance(losses, Tensor) or not isinstance(weight, NamedWeights):
        return losses
    return {name: loss for name, loss in losses.items() if weight_of(weight, name)}


def weighted_sum(losses: Losses, weight: float) -> Tensor:
    """Return the sum of the losses times their weights, for the backward. The weight must not be 0."""
    if isinstance(weight, NamedWeights):
        if isinstance(losses, Tensor):
            returned = set()
        else:
            returned = set(losses)
        lack_a_weight = returned - set(weight.by_name)
        lack_a_loss = {name for name, each in weight.by_name.items() if each} - returned
        if lack_a_weight or lack_a_loss:
            found = "one loss"
            if returned:
                found = f"the losses {sorted(returned)}"
            raise ValueError(f"loss_weight names {sorted(weight.by_name)}, but the model returned {found}")
    kept = without_weightless(losses, weight)
    if isinstance(kept, Tensor):
        terms = {"": kept}
    else:
        terms = kept
    scaled = [
        loss.to(torch.promote_types(loss.dtype, torch.float32)) * weight_of(weight, name)
        for name, loss in terms.items()
    ]
    return sum(scaled[1:], scaled[0])


def detached(losses: Losses) -> Losses:
    """Return the losses without their autograd graph."""
    if isinstance(losses, Tensor):
        return losses.detach()
    return {k: loss.detach() for k, loss in losses.items()}


def total(losses: Losses | None) -> Tensor | None:
    """Return the sum of the named losses, or a single loss as it is. Return None if there is none."""
    if losses is None or isinstance(losses, Tensor):
        return losses
    if losses:
        return torch.stack([loss.float() for loss in losses.values()]).sum()
    return None
