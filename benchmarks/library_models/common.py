"""The synthetic batches that all models share, and the form in which a model is handed to the comparison."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

ROWS = 32  # A batch has so many.
VOCABULARY = 40
DIM = 8
HISTORY = 5
Batch = dict[str, Tensor]


def make_batch(seed: int) -> Batch:
    """A history is padded with zeros, and has at least two items."""
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape: int) -> Tensor:
        return torch.randint(1, VOCABULARY, shape, generator=generator)

    lengths = torch.randint(2, HISTORY + 1, (ROWS,), generator=generator)
    lengths[0] = HISTORY
    is_present = torch.arange(HISTORY) < lengths[:, None]
    batch = {name: ids(ROWS) for name in ("user", "item", "shop", "other")}
    batch |= {name: ids(ROWS, HISTORY) * is_present for name in ("seq", "pos", "neg")}
    return batch | {
        "length": lengths,
        "price": torch.rand(ROWS, generator=generator) + 0.1,
        "label": torch.randint(2, (ROWS,), generator=generator).float(),
        "seed": torch.tensor(seed).expand(ROWS),
    }


class Trainable(nn.Module):
    """A library's model, with the function that gives its loss for a batch."""

    def __init__(self, model: nn.Module, loss_of: Callable[[Any, Batch], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._loss_of = loss_of

    def forward(self, batch: Batch) -> tuple[Tensor, None]:
        torch.manual_seed(int(batch["seed"][0]))  # So a batch gets the same dropout on whichever rank.
        return self._loss_of(self.model, batch).sum(), None


def fit_labels(predictions: Tensor, batch: Batch) -> Tensor:
    """Return a loss that suits predictions of any shape, and reaches all of them."""
    return (predictions.reshape(ROWS, -1) - batch["label"][:, None]).square().mean()
