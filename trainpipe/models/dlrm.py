"""DLRM (Naumov et al. 2019), a click model of a bottom MLP, pairwise dot products and a top MLP."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trainpipe.models.base import ClickModel, Crossing, common_dim
from trainpipe.models.interaction import DotInteraction
from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches.columns.schema import Target


class DLRM(ClickModel):
    """A click model with the architecture of torchrec's DLRM.

    It equals that one with `dense_arch_layer_sizes=[*bottom, dim]` and `over_arch_layer_sizes=[*hidden, 1]`.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        dense_features: int,
        bottom: Sequence[int] = (128,),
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
            _Dots(*common_dim(tables), dense_features, bottom, l2),
            hidden,
            dropout,
            weighted,
            targets=targets,
            history=history,
        )


class _Dots(Crossing):
    """An interaction that returns the bottom MLP's vector, and the dot products among all vectors."""

    def __init__(self, count: int, dim: int, dense_features: int, bottom: Sequence[int], l2: float) -> None:
        super().__init__(l2)
        self.shape = (count, dim)
        sizes = pairwise([max(dense_features, 1), *bottom, dim])
        self.bottom = nn.Sequential(
            *(part for pair in sizes for part in (nn.Linear(*pair), nn.ReLU(inplace=True)))
        )
        self.interaction = DotInteraction(count + 1)
        self.width = dim + len(self.interaction.pairs)

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, None]:
        # With no numbers the bottom MLP yields one learned vector, whose products are first-order terms.
        if not numbers.shape[1]:
            numbers = numbers.new_ones(numbers.shape[0], 1)
        embedded = self.bottom(numbers)
        stacked = torch.cat([embedded.unsqueeze(1), vectors.unflatten(1, self.shape)], dim=1)
        return torch.cat([embedded, self.interaction(stacked)], dim=1), None
