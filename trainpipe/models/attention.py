"""Attention from a candidate item to a user's history, as in DIN (Zhou et al. 2018).

A click model gets this layer when its data has a column of past items, which `--history` names.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_UNITS = 32  # This is the width of the hidden layer that scores an event.
# A table's vectors start near 0.03, so without this factor their products would be too small to learn from.
_GAIN = 10.0


def latest_first(history: Any, length: int) -> tuple[Tensor, Tensor]:
    """Return jagged vectors padded to `[rows, length, dim]`, latest first, and a mask of real ones."""
    values = history.values()
    lengths = history.lengths()
    ages = torch.arange(length, device=values.device)
    filled = ages < lengths[:, None]
    # Places beyond a history's end point at a vector of zeros, which is appended to the values.
    index = (lengths.cumsum(0)[:, None] - 1 - ages).where(filled, len(values))
    return nn.functional.embedding(index, nn.functional.pad(values, (0, 0, 0, 1))), filled


class HistoryAttention(nn.Module):
    """A layer that pools each history into one vector, and appends it to the other features' vectors.

    It is the first layer of a model with histories, and takes `(numbers, vectors, history, filled, history,
    filled, ...)`. Each `filled` is the mask of its history's real events. `candidates` has, for each history,
    the first column of its candidate item's vector among `vectors`.
    """

    def __init__(self, candidates: Sequence[int], dims: Sequence[int], length: int) -> None:
        super().__init__()
        self.candidates = tuple(candidates)
        self.histories = nn.ModuleList(_Attention(dim, length) for dim in dims)

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        numbers, vectors, *rest = inputs
        attended = [
            attend(vectors[:, first : first + history.shape[2]], history, filled)
            for attend, first, history, filled in zip(
                self.histories, self.candidates, rest[::2], rest[1::2], strict=True
            )
        ]
        return numbers, torch.cat([vectors, *attended], dim=1)


class _Attention(nn.Module):
    """Pools one history, weighing each event by its match with the candidate and by its age."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.of_event = nn.Linear(2 * dim, _UNITS)
        self.of_candidate = nn.Linear(dim, _UNITS, bias=False)
        self.score = nn.Linear(_UNITS, 1, bias=False)
        # A mean of many vectors is short, and the table's rows cannot grow to make up for that, because the
        # candidate shares them. So a learned projection rescales it. That starts as the identity, under which
        # an event that is the candidate itself stands out at once.
        self.project = nn.Parameter(torch.eye(dim) / _GAIN)
        self.of_age = nn.Parameter(torch.zeros(length, _UNITS))
        # An event's weight falls as a power of its age. The exponent is learned, and starts at 0.5.
        self.fading = nn.Parameter(torch.full((), 0.5 / _GAIN))

    def forward(self, candidate: Tensor, history: Tensor, filled: Tensor) -> Tensor:
        ages = torch.arange(history.shape[1], device=history.device).clamp(max=len(self.of_age) - 1)
        events = history * _GAIN
        candidate = candidate[:, None] * _GAIN
        products = events * candidate
        hidden = self.of_event(torch.cat([events, products], dim=2)) + self.of_candidate(candidate)
        scores = self.score((hidden + self.of_age[ages]).relu())[:, :, 0] + products.mean(2)
        scores = scores - self.fading * _GAIN * (ages + 1.0).log()
        # Masking with -inf would make an empty history NaN. This way it becomes a vector of zeros.
        weights = scores.float().masked_fill(~filled, -1e4).softmax(1) * filled
        return (weights[:, :, None] * events).sum(1) @ self.project
