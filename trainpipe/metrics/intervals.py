"""95% intervals, from the same sums as the metrics. They take the rows for independent draws."""

from __future__ import annotations

import math

from torch import Tensor

_Z = 1.96


def auc_interval(auc: float, mass: Tensor, squares: Tensor) -> list[float]:
    """DeLong's variance, in Wilson's interval so that it stays within 0 and 1 and is never a point.

    `mass` is `[bins, 2]`: the weight of negatives and of positives. `squares` sums the squared weights.
    """
    totals = mass.sum(0)
    shares = mass / totals
    below = shares.cumsum(0) - shares / 2
    # The AUC that one negative, or one positive, of each bin would have against the whole other class.
    placements = 1 - below[:, 1], below[:, 0]
    variance = sum(
        float(squares[:, side] @ (placements[side] - auc).square() / totals[side] ** 2) for side in (0, 1)
    )
    if variance < 1e-18 and 0 < auc < 1:  # every score is the same, so no other rows would change it
        return [auc, auc]
    rarer_class = float((totals.square() / squares.sum(0)).min())
    size = auc * (1 - auc) / variance if variance >= 1e-18 else rarer_class
    if rarer_class < 10:  # too few rows to estimate a variance from
        size = min(size, rarer_class)
    middle = (auc * size + _Z**2 / 2) / (size + _Z**2)
    reach = _Z * math.sqrt(max(auc * (1 - auc), 0) * size + _Z**2 / 4) / (size + _Z**2)
    return [max(middle - reach, 0.0), min(middle + reach, 1.0)]


def mean_interval(mean: float, weight: float, moments: list[float]) -> list[float]:
    """For a weighted mean of losses. `moments` sum the squared weights times 1, the loss and its square."""
    spread = moments[2] - 2 * mean * moments[1] + mean**2 * moments[0]
    reach = _Z * math.sqrt(max(spread, 0.0)) / weight
    return [max(mean - reach, 0.0), mean + reach]
