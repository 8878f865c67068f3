"""The softmax loss of next-item models over many items, computed a block of queries at a time.

The logits of all queries and items would take much memory and leave the CPU's cache, so they never exist at
once. A *query* is the vector of a user's history, and the *negatives* are the items that it is scored against
besides its targets: a sample of the catalogue, or all of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK_LOGITS = {"cpu": 2**18}  # This many logits fit in a core's cache.
_BLOCK_LOGITS_ELSEWHERE = 2**25
_FEWEST_BLOCK_QUERIES = 64
_LEAST_EXPONENT = -80.0  # Below about -87, exp gives denormal numbers, on which a CPU is very slow.


class Seen(NamedTuple):
    """Says which negatives each query's softmax leaves out: those that its user has had by then."""

    first: Tensor  # [users, negatives]: the position at which each user first has each negative
    users: Tensor  # [queries]: each query's user
    positions: Tensor  # [queries]: the position of each query's last target


def softmax_loss(
    queries: Tensor, exact: Tensor, weights: Tensor, negatives: Tensor, log_q: Tensor, seen: Seen
) -> Tensor:
    """Return the weighted sum of each query's cross-entropy of its `exact` logit against the negatives.

    `exact` is the logit of the query's targets. `log_q` is the log of each negative's chance to be sampled.
    Taking it off the logits makes the sum of their exponentials an unbiased estimate of the whole
    catalogue's. The targets are not sampled, and so their logit is not corrected.
    """
    return _SoftmaxLoss.apply(queries, exact, weights, negatives, log_q, seen)


class _SoftmaxLoss(torch.autograd.Function):
    """Computes the loss and its gradients together in the forward, while each block of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        exact: Tensor,
        weights: Tensor,
        negatives: Tensor,
        log_q: Tensor,
        seen: Seen,
    ) -> Tensor:
        losses = torch.empty_like(exact)
        query_grads = torch.empty_like(queries)
        negative_grads = torch.zeros_like(negatives)
        bias = -log_q
        block_logits = _BLOCK_LOGITS.get(queries.device.type, _BLOCK_LOGITS_ELSEWHERE)
        size = max(block_logits // len(negatives), _FEWEST_BLOCK_QUERIES)
        for start in range(0, len(queries), size):
            block = slice(start, start + size)
            logits = torch.addmm(bias, queries[block], negatives.T)
            # Seen items are masked after the exponential, because that is many times slower on -inf.
            largest = torch.maximum(logits.amax(1), exact[block])
            odds = logits.sub_(largest[:, None]).clamp_(min=_LEAST_EXPONENT).exp_()
            # Positions are whole numbers, so this is 1 if the user first has the negative later, and else 0.
            unseen = (
                seen.first.index_select(0, seen.users[block]).sub_(seen.positions[block, None]).clamp_(0, 1)
            )
            total = odds.mul_(unseen).sum(1) + (exact[block] - largest).clamp_(min=_LEAST_EXPONENT).exp()
            losses[block] = total.log() + largest - exact[block]
            scale = (weights[block] / total)[:, None]
            query_grads[block] = odds @ negatives * scale
            negative_grads.addmm_(odds.T, queries[block] * scale)
        ctx.save_for_backward(query_grads, torch.expm1(-losses) * weights, negative_grads)
        return (losses * weights).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query_grads, exact_grads, negative_grads = (each * gradient for each in ctx.saved_tensors)
        return query_grads, exact_grads, None, negative_grads, None, None
