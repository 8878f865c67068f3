"""Computes 95% confidence intervals for the AUC and the log loss, from the sums that `ClickMetrics` keeps.

The intervals assume that the rows are independent.
"""

from __future__ import annotations

import math

from torch import Tensor

_Z = 1.96  # 95% of a normal distribution lie within this many standard deviations.


def auc_interval(auc: float, class_weights: Tensor, squares: Tensor) -> list[float]:
    """Return the AUC's interval. It uses DeLong's variance in Wilson's formula, which stays within 0 and 1.

    The rows are in bins of rising score. `class_weights` has the shape `[bins, 2]`, and sums the weights of
    each bin's negatives and positives. `squares` sums their squared weights.
    """
    totals = class_weights.sum(0)
    shares = class_weights / totals
    below = shares.cumsum(0) - shares / 2
    # A placement is the AUC that one negative, or one positive, of a bin has against the whole other class.
    placements = 1 - below[:, 1], below[:, 0]
    variance = sum(
        float(squares[:, label] @ (placements[label] - auc).square() / totals[label] ** 2) for label in (0, 1)
    )
    if variance < 1e-18 and 0 < auc < 1:  # Every score is the same, so no other rows would change the AUC.
        return [auc, auc]
    # This is Kish's effective sample size, which is the number of rows if all weigh the same.
    rarer_class_rows = float((totals.square() / squares.sum(0)).min())
    if variance >= 1e-18:
        effective_rows = auc * (1 - auc) / variance
    else:
        effective_rows = rarer_class_rows
    if rarer_class_rows < 10:  # So few rows give no reliable estimate of the variance.
        effective_rows = min(effective_rows, rarer_class_rows)
    middle = (auc * effective_rows + _Z**2 / 2) / (effective_rows + _Z**2)
    half_width = (
        _Z * math.sqrt(max(auc * (1 - auc), 0) * effective_rows + _Z**2 / 4) / (effective_rows + _Z**2)
    )
    return [max(middle - half_width, 0.0), min(middle + half_width, 1.0)]


def mean_interval(mean: float, weight: float, moments: list[float]) -> list[float]:
    """Return the interval of a weighted mean of losses, whose total weight is `weight`.

    `moments` has the sums of the squared weights times 1, times the loss, and times the squared loss.
    """
    spread = moments[2] - 2 * mean * moments[1] + mean**2 * moments[0]
    half_width = _Z * math.sqrt(max(spread, 0.0)) / weight
    return [max(mean - half_width, 0.0), mean + half_width]
