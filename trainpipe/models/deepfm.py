"""DeepFM (Guo et al. 2017): a factorisation machine and an MLP on the same vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainpipe.models.base import ClickModel, Crossing, common_dim
from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches.columns.schema import Target

_UNDAMPED_FEATURES = 8


class DeepFM(ClickModel):
    """The first number of each vector is the id's first-order weight: one lookup serves both orders."""

    def __init__(
        self,
        tables: Sequence[Table],
        dense_features: int,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        l2: float = 0.0,
        weighted: bool = False,
        *,
        targets: Sequence[Target] = (),
        history: int = 0,
    ) -> None:
        super().__init__(
            tables,
            Factorisation(*common_dim(tables), dense_features, l2),
            hidden,
            dropout,
            weighted,
            targets=targets,
            history=history,
        )


def damping_for(features: int) -> float:
    """An update moves every feature's vector at once. Undamped, the logit of a wide log would swing with
    the number of features and of their pairs, and no one learning rate would suit all logs."""
    return min(1.0, _UNDAMPED_FEATURES / features)


class Factorisation(Crossing):
    """First-order and pairwise terms, which go straight into the logit."""

    def __init__(self, count: int, dim: int, dense_features: int, l2: float) -> None:
        super().__init__(l2)
        self.shape = (count, dim)
        self.damping = damping_for(count)
        self.width = dense_features + count * dim

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        fields = vectors.unflatten(1, self.shape)
        total = fields.sum(1)
        # All pairs' dot products in linear time: half of (the square of the sum less the sum of squares).
        pairs = 0.5 * (total.square() - fields.square().sum(1))
        single = self.damping**0.5
        direct = total[:, 0] * single + pairs[:, 1:].sum(1) * self.damping**2
        return torch.cat([numbers, vectors * single], dim=1), direct
