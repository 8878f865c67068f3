"""The softmax loss of next-item models over many items, computed a block of queries at a time.

The logits of all queries and items would take much memory and leave the CPU's cache, so they never exist at
once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_LOGITS_AT_A_TIME = {"cpu": 2**18}  # This many logits fit in a core's cache.
_LOGITS_ON_A_DEVICE = 2**25


class Seen(NamedTuple):
    """Says which negatives each query's softmax leaves out: those that its user has had by then."""

    first: Tensor  # [users, negatives]: the position at which each user first has each negative
    users: Tensor  # [queries]: each query's user
    positions: Tensor  # [queries]: the position of each query's last target


def softmax_loss(
    queries: Tensor, exact: Tensor, weights: Tensor, negatives: Tensor, log_q: Tensor, seen: Seen
) -> Tensor:
    """Return the weighted sum of each query's cross-entropy of its `exact` logit against the negatives.

    `log_q` is the log of each negative's chance to be there. Taking it off the logit makes their sum an
    unbiased estimate of the whole catalogue's. The exact logit is always there, and so is not corrected.
    """
    return _SoftmaxLoss.apply(queries, exact, weights, negatives, log_q, seen)


class _SoftmaxLoss(torch.autograd.Function):
    """Computes the loss and its gradients together in the forward, while each block of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        right: Tensor,
        weights: Tensor,
        negatives: Tensor,
        log_q: Tensor,
        seen: Seen,
    ) -> Tensor:
        losses = torch.empty_like(right)
        of_queries = torch.empty_like(queries)
        of_negatives = torch.zeros_like(negatives)
        bias = -log_q
        size = max(_LOGITS_AT_A_TIME.get(queries.device.type, _LOGITS_ON_A_DEVICE) // len(negatives), 64)
        for start in range(0, len(queries), size):
            part = slice(start, start + size)
            logits = torch.addmm(bias, queries[part], negatives.T)
            # Seen items are masked after the exponential, because that is many times slower on -inf.
            largest = torch.maximum(logits.amax(1), right[part])
            odds = logits.sub_(largest[:, None]).clamp_(min=-80.0).exp_()
            unseen = (
                seen.first.index_select(0, seen.users[part]).sub_(seen.positions[part, None]).clamp_(0, 1)
            )
            total = odds.mul_(unseen).sum(1) + (right[part] - largest).clamp_(min=-80.0).exp()
            losses[part] = total.log() + largest - right[part]
            scale = (weights[part] / total)[:, None]
            of_queries[part] = odds @ negatives * scale
            of_negatives.addmm_(odds.T, queries[part] * scale)
        ctx.save_for_backward(of_queries, torch.expm1(-losses) * weights, of_negatives)
        return (losses * weights).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_queries, of_right, of_negatives = (each * gradient for each in ctx.saved_tensors)
        return of_queries, of_right, None, of_negatives, None, None
