"""DeepFM (Guo et al. 2017), the default click model: a factorisation machine and an MLP on shared vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainpipe.models.base import ClickModel, Crossing, common_dim
from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches.columns.schema import Target

_UNDAMPED_FEATURES = 8  # Up to this many features, `damping_for` scales nothing down.


class DeepFM(ClickModel):
    """A click model whose logit adds a factorisation machine's terms to the output of an MLP.

    The first element of each id's vector is its first-order weight, so one lookup serves both orders.
    """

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
    """Return the factor that scales down the interaction of a model with this many features.

    An update moves every feature's vector at once. Without damping, the logit would move further the more
    features and pairs there are, and no one learning rate would suit all logs.
    """
    return min(1.0, _UNDAMPED_FEATURES / features)


class Factorisation(Crossing):
    """DeepFM's interaction, which adds first-order and pairwise terms straight to the logit."""

    def __init__(self, count: int, dim: int, dense_features: int, l2: float) -> None:
        super().__init__(l2)
        self.shape = (count, dim)
        self.damping = damping_for(count)
        self.width = dense_features + count * dim

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        fields = vectors.unflatten(1, self.shape)
        total = fields.sum(1)
        # Half of the squared sum less the sum of squares is the sum over all pairs, and takes linear time.
        pairs = 0.5 * (total.square() - fields.square().sum(1))
        first_order_damping = self.damping**0.5
        # Element 0 of the vectors gives the first-order terms, and the other elements the pairwise ones.
        logit_term = total[:, 0] * first_order_damping + pairs[:, 1:].sum(1) * self.damping**2
        return torch.cat([numbers, vectors * first_order_damping], dim=1), logit_term
