"""A multi-gate mixture of experts (Ma et al. 2018): each task has its own blend of shared experts."""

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
    """The first of `hidden` is the size of each expert, and the others are each task's tower.

    As in DeepFM, pairwise terms go straight into the logits; each task weighs their dimensions its own way.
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
        self._experts, self._tasks = experts, max(len(targets), 1)
        crossing = _Pairs(*common_dim(tables), dense_features, l2)
        super().__init__(tables, crossing, hidden, dropout, weighted, targets=targets, history=history)

    def hidden_layers(self, crossing: Crossing, hidden: Sequence[int], dropout: float) -> list[nn.Module]:
        assert isinstance(crossing, _Pairs)
        mixture = _Mixture(crossing.width, crossing.dim, hidden[0], self._experts, self._tasks, dropout)
        towers = (_Tower(self._tasks, *sizes, dropout) for sizes in pairwise(hidden))
        return [mixture, *towers, _Logits(self._tasks, hidden[-1])]


class _Pairs(Crossing):
    """The numbers, the vectors, and last the products of all pairs of vectors, summed by dimension."""

    def __init__(self, count: int, dim: int, dense_features: int, l2: float) -> None:
        super().__init__(l2)
        self.dim, self.damping, self.width = dim, damping_for(count), dense_features + (count + 1) * dim

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, None]:
        fields = vectors.unflatten(1, (-1, self.dim))
        pairs = 0.5 * (fields.sum(1).square() - fields.square().sum(1))
        return torch.cat([numbers, vectors * self.damping**0.5, pairs * self.damping**2], dim=1), None


class _Mixture(nn.Module):
    """Gives `[rows, tasks, units]`. From here on, the bypass has each task's term, then the penalty."""

    def __init__(self, inputs: int, dim: int, units: int, experts: int, tasks: int, dropout: float) -> None:
        super().__init__()
        self.experts, self.gates = nn.Linear(inputs, experts * units), nn.Linear(inputs, tasks * experts)
        self.of_pairs = nn.Parameter(torch.ones(dim, tasks))
        self.count, self.drop = experts, nn.Dropout(dropout)

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        experts = self.drop(self.experts(hidden).relu()).unflatten(1, (self.count, -1))
        gates = self.gates(hidden).unflatten(1, (-1, self.count)).softmax(2)
        direct = hidden[:, -len(self.of_pairs) :] @ self.of_pairs
        return (gates[:, :, :, None] * experts[:, None]).sum(2), torch.cat([direct, bypass[:, 1:]], dim=1)


class _ByTask(nn.Module):
    """A linear layer for each task, on `[rows, tasks, inputs]`."""

    def __init__(self, tasks: int, inputs: int, units: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(tasks, inputs, units).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(tasks, units))

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias


class _Tower(nn.Module):
    """One layer of every task's MLP."""

    def __init__(self, tasks: int, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        self.linear, self.drop = _ByTask(tasks, inputs, units), nn.Dropout(dropout)

    def forward(self, inputs: Pair) -> Pair:
        return self.drop(self.linear(inputs[0]).relu()), inputs[1]


class _Logits(nn.Module):
    """The last layer: each row's logits, and its penalty."""

    def __init__(self, tasks: int, inputs: int) -> None:
        super().__init__()
        self.linear = _ByTask(tasks, inputs, 1)

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        logits = self.linear(hidden)[:, :, 0] + bypass[:, :-1]
        return logits if logits.shape[1] > 1 else logits[:, 0], bypass[:, -1].contiguous()
