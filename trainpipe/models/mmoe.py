"""A multi-gate mixture of experts (Ma et al. 2018), the model for several labels at once."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trainpipe.models.base import ClickModel, Crossing, Pair, common_dim
from trainpipe.models.deepfm import damping_for
from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches.columns.schema import Target


class MMoE(ClickModel):
    """A model in which each task has a gate that blends shared experts, and then a tower of its own.

    The first size in `hidden` is that of each expert, and the others are those of each tower. As in DeepFM,
    pairwise terms are added straight to the logits, and each task has its own weights for their dimensions.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        dense_features: int,
        experts: int = 4,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        l2: float = 0.0,
        weighted: bool = False,
        *,
        targets: Sequence[Target] = (),
        history: int = 0,
    ) -> None:
        if not hidden or experts < 1:
            raise ValueError("a mixture needs at least one expert, and one size in `hidden` for it")
        self._experts = experts
        self._tasks = max(len(targets), 1)
        crossing = _Pairs(*common_dim(tables), dense_features, l2)
        super().__init__(tables, crossing, hidden, dropout, weighted, targets=targets, history=history)

    def hidden_layers(self, crossing: Crossing, hidden: Sequence[int], dropout: float) -> list[nn.Module]:
        assert isinstance(crossing, _Pairs)
        mixture = _Mixture(crossing.width, crossing.dim, hidden[0], self._experts, self._tasks, dropout)
        towers = (_Tower(self._tasks, *sizes, dropout) for sizes in pairwise(hidden))
        return [mixture, *towers, _Logits(self._tasks, hidden[-1])]


class _Pairs(Crossing):
    """An interaction that returns the numbers, the vectors, and the summed products of all pairs."""

    def __init__(self, count: int, dim: int, dense_features: int, l2: float) -> None:
        super().__init__(l2)
        self.dim = dim
        self.damping = damping_for(count)
        self.width = dense_features + (count + 1) * dim

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, None]:
        fields = vectors.unflatten(1, (-1, self.dim))
        pairs = 0.5 * (fields.sum(1).square() - fields.square().sum(1))
        return torch.cat([numbers, vectors * self.damping**0.5, pairs * self.damping**2], dim=1), None


class _Mixture(nn.Module):
    """The experts and the gates, which return `[rows, tasks, units]`.

    Beside the hidden units, each layer passes on a `bypass`, which skips the hidden layers. It arrives with
    one term of the logit, followed by the L2 penalty. This layer replaces that term by one for each task.
    """

    def __init__(self, inputs: int, dim: int, units: int, experts: int, tasks: int, dropout: float) -> None:
        super().__init__()
        self.experts = nn.Linear(inputs, experts * units)
        self.gates = nn.Linear(inputs, tasks * experts)
        self.of_pairs = nn.Parameter(torch.ones(dim, tasks))
        self.count = experts
        self.drop = nn.Dropout(dropout)

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        experts = self.drop(self.experts(hidden).relu()).unflatten(1, (self.count, -1))
        gates = self.gates(hidden).unflatten(1, (-1, self.count)).softmax(2)
        # The last `dim` inputs are the pairs' products, which each task weighs into its term of the logit.
        direct = hidden[:, -len(self.of_pairs) :] @ self.of_pairs
        return (gates[:, :, :, None] * experts[:, None]).sum(2), torch.cat([direct, bypass[:, 1:]], dim=1)


class _ByTask(nn.Module):
    """A separate linear layer for each task, applied to `[rows, tasks, inputs]`."""

    def __init__(self, tasks: int, inputs: int, units: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear starts in the same range.
        self.weight = nn.Parameter(torch.empty(tasks, inputs, units).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(tasks, units))

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias


class _Tower(nn.Module):
    """One layer of every task's MLP."""

    def __init__(self, tasks: int, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        self.linear = _ByTask(tasks, inputs, units)
        self.drop = nn.Dropout(dropout)

    def forward(self, inputs: Pair) -> Pair:
        return self.drop(self.linear(inputs[0]).relu()), inputs[1]


class _Logits(nn.Module):
    """The last layer, which returns each row's logits and its L2 penalty."""

    def __init__(self, tasks: int, inputs: int) -> None:
        super().__init__()
        self.linear = _ByTask(tasks, inputs, 1)

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        logits = self.linear(hidden)[:, :, 0] + bypass[:, :-1]
        if logits.shape[1] == 1:
            logits = logits[:, 0]
        return logits, bypass[:, -1].contiguous()
