"""Computes 95% confidence intervals for the AUC and the log loss, from the sums that `ClickMetrics` keeps.

The intervals assume that the rows are independent.
"""

from __future__ import annotations

import math

from torch import Tensor

_Z = 1.96


def auc_interval(auc: float, mass: Tensor, squares: Tensor) -> list[float]:
    """Return the AUC's interval. It uses DeLong's variance in Wilson's formula, which stays within 0 and 1.

    `mass` has the shape `[bins, 2]`, and sums the weights of each bin's negatives and positives. `squares`
    sums their squared weights.
    """
    totals = mass.sum(0)
    shares = mass / totals
    below = shares.cumsum(0) - shares / 2
    # A placement is the AUC that one negative, or one positive, of a bin has against the whole other class.
    placements = 1 - below[:, 1], below[:, 0]
    variance = sum(
        float(squares[:, side] @ (placements[side] - auc).square() / totals[side] ** 2) for side in (0, 1)
    )
    if variance < 1e-18 and 0 < auc < 1:  # Every score is the same, so no other rows would change the AUC.
        return [auc, auc]
    rarer_class = float((totals.square() / squares.sum(0)).min())
    if variance >= 1e-18:
        size = auc * (1 - auc) / variance
    else:
        size = rarer_class
    if rarer_class < 10:  # So few rows give no reliable estimate of the variance.
        size = min(size, rarer_class)
    middle = (auc * size + _Z**2 / 2) / (size + _Z**2)
    reach = _Z * math.sqrt(max(auc * (1 - auc), 0) * size + _Z**2 / 4) / (size + _Z**2)
    return [max(middle - reach, 0.0), min(middle + reach, 1.0)]


def mean_interval(mean: float, weight: float, moments: list[float]) -> list[float]:
    """Return the interval of a weighted mean of losses, whose total weight is `weight`.

    `moments` has the sums of the squared weights times 1, times the loss, and times the squared loss.
    """
    spread = moments[2] - 2 * mean * moments[1] + mean**2 * moments[0]
    reach = _Z * math.sqrt(max(spread, 0.0)) / weight
    return [max(mean - reach, 0.0), mean + reach]
