"""The metrics of numbers, of soft labels, and of several labels at once."""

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
    """`update` with each TaskOutput, then `compute` on every rank. A task counts its labelled rows.

    One target's metrics stand at the top of the results, and those of several under `tasks`, by name.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets, self._rows = list(targets), 0
        self._tasks = [ClickMetrics() if each.kind == "binary" else _Errors(each) for each in targets]

    def update(self, output: Any) -> None:
        self._rows += len(output.logits)
        for index, task in enumerate(self._tasks):
            known = ~output.labels[:, index].isnan()
            weights, groups = (
                None if each is None else each[known] for each in (output.weights, output.groups)
            )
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
        """`loss` is what training lowers, less the penalty: the sum of the tasks' mean losses."""
        found = [task.compute(across_ranks) for task in self._tasks]
        if len(found) == 1:
            return found[0]
        losses = [each.pop("loss", each.get("logloss")) for each in found]
        return {
            "loss": sum(loss for loss in losses if loss is not None),
            "rows": sum(gather(self._rows)) if across_ranks else self._rows,
            "tasks": {target.name: results for target, results in zip(self._targets, found, strict=True)},
        }


class _Errors:
    """`rmse`, `mae`, and `constant_rmse` of always predicting the mean. Soft labels add `logloss`."""

    def __init__(self, target: Target) -> None:
        self._target, self._rows = target, 0
        self._sums = torch.zeros(6, dtype=torch.float64)

    def update(self, logits: Tensor, scores: Tensor, labels: Tensor, weights: Tensor | None) -> None:
        target, logits, labels = self._target, logits.cpu().double(), labels.cpu().double()
        centred = labels - target.mean  # or the variance of large numbers would be lost to rounding
        errors = scores.cpu().double() - labels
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
        self._sums += terms.sum(1) if weights is None else terms @ weights.cpu().double()
        self._rows += len(labels)

    def compute(self, across_ranks: bool) -> dict[str, Any]:
        states = gather((self._rows, self._sums)) if across_ranks else [(self._rows, self._sums)]
        rows, sums = sum(rows for rows, _ in states), torch.stack([sums for _, sums in states]).sum(0)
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
        return results | ({"logloss": loss} if self._target.kind == "soft" else {})
