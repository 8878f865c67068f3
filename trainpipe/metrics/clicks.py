"""The metrics of a yes-or-no label: AUC, log loss, normalised entropy, calibration and grouped AUC.

Rows are summed into bins by their logit, so the memory does not grow with their number, and the ranks' sums
can simply be added.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.ranks import gather
from trainpipe.metrics.intervals import auc_interval, mean_interval
from trainpipe.metrics.ranking import BINS, GroupedScores, auc, bin_of

_CURVE_POINTS = 10


class ClickMetrics:
    """Accumulates click metrics. Call `update` with each batch, and then `compute` on every rank.

    Grouped AUC is exact up to `group_limit` rows, and beyond that an estimate from a sample of the groups.
    """

    def __init__(self, group_limit: int = 2**20) -> None:
        self._group_limit = group_limit
        self.reset()

    def reset(self) -> None:
        """Forget all rows so far."""
        # Each bin sums the weights of its negatives, the weights of its positives, and the weighted scores.
        # For the AUC's interval, it also sums the squared weights of its negatives and of its positives.
        self._bins = torch.zeros(BINS, 5, dtype=torch.float64)
        # With w as a row's weight, this has the sum of w * loss. For the interval, it also has those of w**2,
        # w**2 * loss and (w * loss)**2.
        self._losses = torch.zeros(4, dtype=torch.float64)
        self._rows = self._positives = 0
        self._grouped: GroupedScores | None = None
        self._problem: str | None = None

    def update(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
    ) -> None:
        """Add a batch of rows. Invalid input is reported later, by `compute`."""
        logits = _flat_float64(logits)
        labels = _flat_float64(labels)
        if weights is None:
            weights = torch.ones_like(logits)
        else:
            weights = _flat_float64(weights)
        # compute() raises this on all ranks. Raising it here would leave the other ranks waiting there.
        if problem := _problem(logits, labels, weights, groups):
            self._problem = self._problem or problem
            return
        class_weights = torch.stack([weights * (1 - labels), weights * labels], dim=1)
        bins = bin_of(logits)
        predicted = (weights * logits.sigmoid())[:, None]
        self._bins.index_add_(0, bins, torch.cat([class_weights, predicted, class_weights.square()], dim=1))
        self._rows += len(logits)
        self._positives += int(labels.sum())
        # This is the log loss. Torch's default threshold of 20 would cost float64 some of its digits.
        losses = torch.nn.functional.softplus(logits * (1 - 2 * labels), threshold=40)
        squares = weights.square()
        self._losses += torch.stack(
            [weights @ losses, squares.sum(), squares @ losses, squares @ losses.square()]
        )
        if groups is not None:
            self._grouped = self._grouped or GroupedScores(self._group_limit)
            self._grouped.add(
                groups.detach().reshape(-1).to("cpu", torch.int64, copy=True), bins, class_weights
            )

    def compute(self, across_ranks: bool = True) -> dict[str, Any]:
        """Return the metrics of all ranks' rows. Every rank must call it, even one that had no rows.

        The keys are `rows`, `positives`, `positive_rate`, `auc`, `logloss`, `normalized_entropy`,
        `calibration` (the mean score over the mean label), `calibration_curve` (the mean score and label of
        each decile) and, with groups, `grouped_auc`. `auc_interval` and `logloss_interval` are 95% intervals,
        and `constant_logloss` is the log loss of always predicting `positive_rate`.

        A metric that the rows leave undefined is None, and `note` says why.
        """
        used_bins = self._bins.any(1).nonzero().squeeze(1)
        state = (
            used_bins,
            self._bins[used_bins],
            self._rows,
            self._positives,
            self._losses,
            self._grouped,
            self._problem,
        )
        if across_ranks:
            states = gather(state)
        else:
            states = [state]
        bin_numbers, sums, rows, positives, losses, grouped, problems = zip(*states, strict=True)
        if problem := next(filter(None, problems), None):
            raise ValueError(problem)
        filled, index = torch.cat(bin_numbers).unique(return_inverse=True)
        bins = self._bins.new_zeros(len(filled), 5).index_add_(0, index, torch.cat(sums))
        totals = torch.stack(losses).sum(0).tolist()
        results = {"rows": sum(rows), "positives": sum(positives), **_results(bins, totals[0], totals[1:])}
        if any(grouped):
            merged = GroupedScores(self._group_limit)
            for part in filter(None, grouped):
                merged.merge(part)
            results.update(grouped_auc=merged.auc(), share_of_groups=0.5**merged.halvings)
        return results


def _flat_float64(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).cpu().double()


def _problem(logits: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> str | None:
    """Return a message that says what is wrong with a batch, or None if nothing is."""
    sizes = [len(logits), len(labels), len(weights)]
    if groups is not None:
        sizes.append(groups.numel())
    if len(set(sizes)) > 1:
        return f"logits, labels, weights and groups need one value a row, but their sizes are {sizes}"
    if not logits.isfinite().all():
        return "the model's logits are not finite: training has diverged; lower the learning rates"
    if not ((labels == 0) | (labels == 1)).all():
        return "labels must be 0 or 1"
    if not (weights.isfinite() & (weights >= 0)).all():
        return "weights must be finite and not negative"
    return None


def _results(bins: Tensor, loss: float, moments: list[float]) -> dict[str, Any]:
    """Compute the metrics from the sums of all ranks.

    `loss` is the weighted sum of the losses, and `moments` has the three sums that `mean_interval` takes.
    """
    negative, positive, predicted = bins[:, :3].sum(0).tolist()
    results: dict[str, Any] = dict.fromkeys(
        ["positive_rate", "auc", "logloss", "normalized_entropy", "calibration"]
    )
    results |= dict.fromkeys(["auc_interval", "logloss_interval", "constant_logloss"])
    if not (total := negative + positive):
        return {**results, "calibration_curve": [], "note": "no rows"}
    rate = positive / total
    results.update(
        positive_rate=rate, auc=auc(bins[:, :2]), logloss=loss / total, calibration_curve=_curve(bins)
    )
    results["logloss_interval"] = mean_interval(loss / total, total, moments)
    if positive:
        results["calibration"] = predicted / positive
    if not (positive and negative):
        return {**results, "note": f"only one class: every label is {int(bool(positive))}"}
    entropy = -(rate * math.log(rate) + negative / total * math.log(negative / total))
    results["auc_interval"] = auc_interval(results["auc"], bins[:, :2], bins[:, 3:])
    return {**results, "normalized_entropy": loss / total / entropy, "constant_logloss": entropy}


def _curve(bins: Tensor) -> list[list[float]]:
    """Return the mean score and the mean label of each decile of the scores."""
    weight = bins[:, :2].sum(1)
    below = (weight.cumsum(0) - weight / 2) / weight.sum()
    decile = (below * _CURVE_POINTS).long().clamp(0, _CURVE_POINTS - 1)
    sums = bins.new_zeros(_CURVE_POINTS, 3).index_add_(0, decile, bins[:, :3]).tolist()
    return [[score / (no + yes), yes / (no + yes)] for no, yes, score in sums if no + yes]
