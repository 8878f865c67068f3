"""A two-tower model (Yi et al. 2019): users and items meet only in one dot product."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trainpipe.models.next_item import NextItemModel, recency_bias
from trainpipe.models.tables import table_device, tables_of
from trainpipe.tables.modules import EmbeddingBags

if TYPE_CHECKING:
    from batches import ClickBatch, Schema
    from batches.eventlog.sequences import SequenceBatch


class TwoTower(NextItemModel):
    """An item is its id and its columns. A user is its columns, and means of its items that fade with age.

    No table holds user ids, so a new user is served like any other. The schemas are those of the events'
    `user_columns` and `item_columns`.
    """

    slopes: Tensor

    def __init__(
        self,
        items: int,
        dim: int = 64,
        user_schema: Schema | None = None,
        item_schema: Schema | None = None,
        dropout: float = 0.2,
        repeats: bool = False,
    ) -> None:
        super().__init__(items, dim, repeats)
        self.user_columns = None if user_schema is None else Columns(user_schema, "user", dim, dropout)
        self.item_columns = None if item_schema is None else Columns(item_schema, "item", dim, dropout)
        self.scores_by_table = item_schema is None
        self.register_buffer("slopes", torch.tensor([1.0, 0.2, 0.02], device="cpu"))
        width = dim * (len(self.slopes) + (user_schema is not None))
        self.item_norm, self.last_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.drop, self.direct = nn.Dropout(dropout), nn.Linear(width, dim)
        self.hidden = nn.Sequential(
            nn.Linear(width, 2 * dim), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * dim, dim)
        )

    def item_vectors(self, batch: SequenceBatch) -> Tensor:
        vectors = super().item_vectors(batch)
        if self.item_columns is None:
            return vectors
        if batch.hidden_ids is not None:
            vectors = vectors * ~batch.hidden_ids[:, None]
        return vectors + self.item_columns(batch.item_columns)

    def user_vectors(self, batch: SequenceBatch) -> Tensor | None:
        if self.user_columns is None or batch.user_columns is None:
            return None
        return self.user_columns(batch.user_columns)

    def queries(self, history: Tensor, users: Tensor, profiles: Tensor | None) -> Tensor:
        # The floor keeps the far past from becoming denormal numbers, on which a CPU is very slow.
        bias = recency_bias(users, self.slopes)
        shares = bias.masked_fill(bias < -30, -torch.inf).softmax(3)
        means = shares @ self.drop(self.item_norm(history))[:, None]
        inputs = torch.cat([*means.unbind(1), *([] if profiles is None else [profiles])], dim=2)
        return self.last_norm(self.direct(inputs) + self.hidden(inputs))


class Columns(nn.Module):
    """One side's columns, as one vector."""

    def __init__(self, schema: Schema, side: str, dim: int, dropout: float) -> None:
        super().__init__()
        tables = tables_of(schema, dim, f"{side}_")
        self.tables = EmbeddingBags(tables, schema.weighted_ids, table_device()) if tables else None
        self.drop = nn.Dropout(dropout)
        self.linear = nn.Linear(len(schema.dense) + dim * len(tables), dim, bias=False)

    def forward(self, batch: ClickBatch) -> Tensor:
        vectors = batch.dense[:, :0] if self.tables is None else self.tables(batch.sparse).values()
        return self.combine(batch.dense, vectors)

    def combine(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        # Standardised numbers are some 20 times as large as the tables' vectors at the start.
        return self.linear(self.drop(torch.cat([numbers * 0.05, vectors], dim=1)))
