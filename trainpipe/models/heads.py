"""The losses and scores of labels other than a single yes or no: numbers, counts, soft labels, or several.

A soft label is a probability from 0 to 1, and a `Target` describes one label. A `ClickModel` with such labels
takes its loss from a `Head`. Exported models use the same scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from batches import ClickBatch

if TYPE_CHECKING:
    from batches.columns.schema import Target

_PENALTY = "(penalty)"  # Among the targets' named losses, this names the L2 penalty.
MOST_LOG_COUNT = 20.0  # A predicted count is at most e to this power times the mean, and so stays finite.


class TaskOutput(NamedTuple):
    """The output of a model with a `Head`. `logits`, `scores` and `labels` have the shape `[rows, targets]`.

    A score is a probability, or a number in the label's own unit.
    """

    logits: Tensor
    scores: Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None


class Head:
    """Turns a model's logits into losses and scores, as the kind of each target requires.

    A number is standardised and learned by half its squared error, so that one learning rate suits any unit.
    A count's logit is the log of its ratio to the mean, and is learned by the Poisson deviance. With several
    targets the losses are named, and each is a mean over the rows that have that label.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = list(targets)

    def scores(self, logits: Tensor) -> Tensor:
        """Return the scores for logits of the shape `[rows, targets]`."""
        columns = [
            scores_of(target, column) for target, column in zip(self.targets, logits.unbind(1), strict=True)
        ]
        return torch.stack(columns, dim=1)

    def loss(
        self, result: tuple[Tensor, Tensor], batch: ClickBatch
    ) -> tuple[Tensor | dict[str, Tensor] | None, TaskOutput]:
        """Return the loss, or the named losses, and the output. `result` is the logits and the penalty."""
        shape = len(result[1]), len(self.targets)
        logits = result[0].float().view(shape)
        penalty = result[1]
        if batch.labels is None:
            labels = None
        else:
            labels = batch.labels.view(shape)
        output = TaskOutput(
            logits.detach(), self.scores(logits.detach()), labels, batch.weights, batch.groups
        )
        if labels is None:
            return None, output
        if batch.weights is None:
            weights = torch.ones_like(penalty)
        else:
            weights = batch.weights
        losses = {_PENALTY: weighted_mean(penalty, weights)}
        for target, logit, label in zip(self.targets, logits.unbind(1), labels.unbind(1), strict=True):
            known = ~label.isnan()
            losses[target.name] = weighted_mean(losses_of(target, logit, label.nan_to_num()), weights * known)
        if len(self.targets) == 1:
            return losses[self.targets[0].name] + losses[_PENALTY], output
        return losses, output

    def loss_weight(self, batch: ClickBatch) -> float | dict[str, float]:
        """Return the total weight of the rows over which each loss is a mean."""
        if batch.weights is None:
            weights = torch.ones(len(batch.dense), device=batch.dense.device)
        else:
            weights = batch.weights
        if len(self.targets) == 1 or batch.labels is None:
            return float(weights.sum())
        labelled_weights = (weights[:, None] * ~batch.labels.isnan()).sum(0).tolist()
        named = {target.name: weight for target, weight in zip(self.targets, labelled_weights, strict=True)}
        return named | {_PENALTY: float(weights.sum())}


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the values, which is 0 if all weights are."""
    return (values * weights).sum() / weights.sum().clamp_min(1e-30)


def scores_of(target: Target, logits: Tensor) -> Tensor:
    """Return probabilities, or numbers in the label's own unit."""
    if target.kind == "count":
        return logits.clamp(max=MOST_LOG_COUNT).exp() * target.mean
    if target.kind == "regression":
        numbers = logits * target.scale + target.mean
        if target.never_negative:
            return numbers.clamp(min=0)
        return numbers
    return logits.sigmoid()


def losses_of(target: Target, logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's loss."""
    if target.kind == "count":
        ratios = labels / target.mean
        # Beyond the limit the exponential goes on as a line, so that it still pulls the logit back.
        limited = logits.clamp(max=MOST_LOG_COUNT)
        predicted = limited.exp() * (1 + logits - limited)
        return predicted - ratios - ratios * logits + torch.xlogy(ratios, ratios)
    if target.kind == "regression":
        return 0.5 * (logits - (labels - target.mean) / target.scale).square()
    return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")


def base_logit(target: Target) -> float | None:
    """Return the logit that predicts the training rows' mean, or None if that logit is infinite."""
    if target.kind in ("regression", "count"):
        return 0.0
    if 0 < target.mean < 1:
        return math.log(target.mean / (1 - target.mean))
    return None
