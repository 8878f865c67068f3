"""AUC, log loss, normalised entropy, calibration and grouped AUC."""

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
    """`update` with each batch, then `compute` on every rank; a rank may have had no rows.

    Grouped AUC is exact up to `group_limit` rows, and beyond that an estimate from a sample of the groups.
    """

    def __init__(self, group_limit: int = 2**20) -> None:
        self._group_limit = group_limit
        self.reset()

    def reset(self) -> None:
        # By bin: the weight of negatives, that of positives, the weighted sum of the scores, and for the
        # interval the squared weights of negatives and of positives.
        self._bins = torch.zeros(BINS, 5, dtype=torch.float64)
        # The weighted loss; then the squared weights times 1, the loss and its square.
        self._losses = torch.zeros(4, dtype=torch.float64)
        self._rows = self._positives = 0
        self._grouped: GroupedScores | None = None
        self._problem: str | None = None

    def update(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None = None, groups: Tensor | None = None
    ) -> None:
        logits, labels = _column(logits), _column(labels)
        weights = torch.ones_like(logits) if weights is None else _column(weights)
        # Raised by compute() on all ranks; raising here would leave the others waiting in it.
        if problem := _problem(logits, labels, weights, groups):
            self._problem = self._problem or problem
            return
        mass = torch.stack([weights * (1 - labels), weights * labels], dim=1)
        bins = bin_of(logits)
        predicted = (weights * logits.sigmoid())[:, None]
        self._bins.index_add_(0, bins, torch.cat([mass, predicted, mass.square()], dim=1))
        self._rows += len(logits)
        self._positives += int(labels.sum())
        losses = torch.nn.functional.softplus(logits * (1 - 2 * labels), threshold=40)
        squares = weights.square()
        self._losses += torch.stack(
            [weights @ losses, squares.sum(), squares @ losses, squares @ losses.square()]
        )
        if groups is not None:
            self._grouped = self._grouped or GroupedScores(self._group_limit)
            self._grouped.add(groups.detach().reshape(-1).to("cpu", torch.int64, copy=True), bins, mass)

    def compute(self, across_ranks: bool = True) -> dict[str, Any]:
        """`rows`, `positives`, `positive_rate`, `auc`, `logloss`, `normalized_entropy`, `calibration` (mean
        score over mean label), `calibration_curve` ([score, label] means by decile) and, with groups,
        `grouped_auc`. `auc_interval` and `logloss_interval` are 95% intervals, and `constant_logloss` is the
        log loss of always predicting `positive_rate`.

        What the rows leave undefined is None, and `note` says why.
        """
        used = self._bins.any(1).nonzero().squeeze(1)
        state = (
            used,
            self._bins[used],
            self._rows,
            self._positives,
            self._losses,
            self._grouped,
            self._problem,
        )
        states = gather(state) if across_ranks else [state]
        places, sums, rows, positives, losses, grouped, problems = zip(*states, strict=True)
        if problem := next(filter(None, problems), None):
            raise ValueError(problem)
        filled, index = torch.cat(places).unique(return_inverse=True)
        bins = self._bins.new_zeros(len(filled), 5).index_add_(0, index, torch.cat(sums))
        totals = torch.stack(losses).sum(0).tolist()
        results = {"rows": sum(rows), "positives": sum(positives), **_results(bins, totals[0], totals[1:])}
        if any(grouped):
            merged = GroupedScores(self._group_limit)
            for part in filter(None, grouped):
                merged.merge(part)
            results.update(grouped_auc=merged.auc(), share_of_groups=0.5**merged.halvings)
        return results


def _column(values: Tensor) -> Tensor:
    return values.detach().reshape(-1).cpu().double()


def _problem(logits: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> str | None:
    sizes = [len(logits), len(labels), len(weights), *([] if groups is None else [groups.numel()])]
    if len(set(sizes)) > 1:
        return f"logits, labels, weights and groups need one value a row, but their sizes are {sizes}"
    if not logits.isfinite().all():
        return "the model's logits are not finite: training has diverged; lower the learning rates"
    if not ((labels == 0) | (labels == 1)).all():
        return "labels must be 0 or 1"
    return None if (weights.isfinite() & (weights >= 0)).all() else "weights must be finite and not negative"


def _results(bins: Tensor, loss: float, moments: list[float]) -> dict[str, Any]:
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
    weight = bins[:, :2].sum(1)
    below = (weight.cumsum(0) - weight / 2) / weight.sum()
    decile = (below * _CURVE_POINTS).long().clamp(0, _CURVE_POINTS - 1)
    sums = bins.new_zeros(_CURVE_POINTS, 3).index_add_(0, decile, bins[:, :3]).tolist()
    return [[score / (no + yes), yes / (no + yes)] for no, yes, score in sums if no + yes]
