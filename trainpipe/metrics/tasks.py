"""The metrics of models that predict numbers, soft labels, or several labels at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainpipe.comm.ranks import gather
from trainpipe.metrics.clicks import ClickMetrics

if TYPE_CHECKING:
    from batches.columns.schema import Target


class TaskMetrics:
    """Accumulates metrics for each target. Call `update` with each TaskOutput, then `compute` on every rank.

    A target counts only the rows that have its label. The metrics of a single target stand at the top of the
    results, and those of several are under `tasks`, by name.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = list(targets)
        self._rows = 0
        self._tasks = [_metrics_for(target) for target in targets]

    def update(self, output: Any) -> None:
        self._rows += len(output.logits)
        for index, task in enumerate(self._tasks):
            known = ~output.labels[:, index].isnan()
            weights = groups = None
            if output.weights is not None:
                weights = output.weights[known]
            if output.groups is not None:
                groups = output.groups[known]
            if isinstance(task, ClickMetrics):
                task.update(output.logits[known, index], output.labels[known, index], weights, groups)
            else:
                task.update(
                    output.logits[known, index],
                    output.scores[known, index],
                    output.labels[known, index],
                    weights,
                )

    def compute(self, across_ranks: bool = True) -> dict[str, Any]:
        """Return the metrics. `loss` is the sum of the targets' mean losses, without the L2 penalty."""
        task_results = [task.compute(across_ranks) for task in self._tasks]
        if len(task_results) == 1:
            return task_results[0]
        rows = self._rows
        if across_ranks:
            rows = sum(gather(self._rows))
        losses = [each.pop("loss", each.get("logloss")) for each in task_results]
        return {
            "loss": sum(loss for loss in losses if loss is not None),
            "rows": rows,
            "tasks": {
                target.name: results for target, results in zip(self._targets, task_results, strict=True)
            },
        }


def _metrics_for(target: Target) -> ClickMetrics | _RegressionMetrics:
    if target.kind == "binary":
        return ClickMetrics()
    return _RegressionMetrics(target)


class _RegressionMetrics:
    """Accumulates `rmse` and `mae` for a label that is a number, and also `logloss` for a soft label.

    A soft label is a probability from 0 to 1. `constant_rmse` is the error of always predicting the mean.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._rows = 0
        # These are the weighted sums of 1, the loss, the squared and the absolute error, and the centred
        # label and its square.
        self._sums = torch.zeros(6, dtype=torch.float64)

    def update(self, logits: Tensor, scores: Tensor, labels: Tensor, weights: Tensor | None) -> None:
        target = self._target
        logits = logits.cpu().double()
        labels = labels.cpu().double()
        centred = labels - target.mean  # Uncentred, the variance of large numbers would be lost to rounding.
        errors = scores.cpu().double() - labels
        # These are the losses that the model trains by: log loss, Poisson deviance, or half the squared
        # error.
        if target.kind == "soft":
            losses = torch.nn.functional.softplus(logits) - labels * logits
        elif target.kind == "count":
            losses = (
                errors + torch.xlogy(labels, labels / target.mean)
            ) / target.mean - labels / target.mean * logits
        else:
            losses = 0.5 * (logits - centred / target.scale).square()
        terms = torch.stack(
            [torch.ones_like(labels), losses, errors.square(), errors.abs(), centred, centred**2]
        )
        if weights is None:
            self._sums += terms.sum(1)
        else:
            self._sums += terms @ weights.cpu().double()
        self._rows += len(labels)

    def compute(self, across_ranks: bool) -> dict[str, Any]:
        if across_ranks:
            states = gather((self._rows, self._sums))
        else:
            states = [(self._rows, self._sums)]
        rows = sum(rows for rows, _ in states)
        sums = torch.stack([sums for _, sums in states]).sum(0)
        if not sums.isfinite().all():
            raise ValueError(
                "the model's scores are not finite: training has diverged; lower the learning rates"
            )
        if not sums[0]:
            return {
                "rows": rows,
                **dict.fromkeys(["loss", "rmse", "mae", "constant_rmse"]),
                "note": "no rows",
            }
        loss, squared, absolute, mean, mean_square = (sums[1:] / sums[0]).tolist()
        results = {"rows": rows, "loss": loss, "rmse": math.sqrt(squared), "mae": absolute}
        results["constant_rmse"] = math.sqrt(max(mean_square - mean**2, 0.0))
        if self._target.kind == "soft":
            results["logloss"] = loss
        return results
