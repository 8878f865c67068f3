"""DCNv2 (Wang et al. 2021) in its stacked form, a click model of a low-rank cross network and an MLP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trainpipe.models.base import ClickModel, Crossing
from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches.columns.schema import Target


class DCNv2(ClickModel):
    """A click model in which `cross_layers` layers each multiply the features by a low-rank projection."""

    def __init__(
        self,
        tables: Sequence[Table],
        dense_features: int,
        cross_layers: int = 2,
        cross_rank: int = 64,
        hidden: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        l2: float = 0.0,
        weighted: bool = False,
        *,
        targets: Sequence[Target] = (),
        history: int = 0,
    ) -> None:
        width = dense_features + sum(table.dim * len(table.features) for table in tables)
        super().__init__(
            tables,
            _CrossNetwork(width, cross_layers, cross_rank, l2),
            hidden,
            dropout,
            weighted,
            targets=targets,
            history=history,
        )


class _CrossNetwork(Crossing):
    """An interaction whose layers each turn x into `x0 * (U V x + b) + x`, where x0 is the first input."""

    def __init__(self, width: int, layers: int, rank: int, l2: float) -> None:
        super().__init__(l2)
        self.width = width
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width)) for _ in range(layers)
        )

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, None]:
        crossed = first = torch.cat([numbers, vectors], dim=1)
        for layer in self.crosses:
            crossed = first * layer(crossed) + crossed
        return crossed, None
