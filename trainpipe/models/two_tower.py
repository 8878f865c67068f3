"""A two-tower model (Yi et al. 2019), the next-item model that also reads users' and items' columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trainpipe.models.next_item import NextItemModel, recency_bias
from trainpipe.models.tables import table_device, tables_of
from trainpipe.tables.modules import EmbeddingBags

if TYPE_CHECKING:
    from batches import ClickBatch, Schema
    from batches.eventlog.batch import SequenceBatch


class TwoTower(NextItemModel):
    """A next-item model that computes a user's and an item's vector apart, and scores their dot product.

    An item's vector comes from its id and its columns. A user's comes from the user's columns, and from three
    means of the user's items that fade with age at different rates. No table has user ids, so a new user is
    served like any other. The schemas are those of the events' `user_columns` and `item_columns`.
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
        self.user_columns = None
        if user_schema is not None:
            self.user_columns = Columns(user_schema, "user", dim, dropout)
        self.item_columns = None
        if item_schema is not None:
            self.item_columns = Columns(item_schema, "item", dim, dropout)
        self.scores_by_table = item_schema is None
        # The three means forget an event over about 1, 5 and 50 later events.
        self.register_buffer("slopes", torch.tensor([1.0, 0.2, 0.02], device="cpu"))
        width = dim * (len(self.slopes) + (user_schema is not None))
        self.item_norm = nn.LayerNorm(dim)
        self.last_norm = nn.LayerNorm(dim)
        self.drop = nn.Dropout(dropout)
        self.direct = nn.Linear(width, dim)
        self.hidden = nn.Sequential(
            nn.Linear(width, 2 * dim), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * dim, dim)
        )

    def item_vectors(self, batch: SequenceBatch) -> Tensor:
        vectors = super().item_vectors(batch)
        if self.item_columns is None:
            return vectors
        if batch.hidden_ids is not None:  # These items must be described by their features alone.
            vectors = vectors * ~batch.hidden_ids[:, None]
        return vectors + self.item_columns(batch.item_columns)

    def user_vectors(self, batch: SequenceBatch) -> Tensor | None:
        if self.user_columns is None or batch.user_columns is None:
            return None
        return self.user_columns(batch.user_columns)

    def queries(self, history: Tensor, users: Tensor, profiles: Tensor | None) -> Tensor:
        bias = recency_bias(users, self.slopes)
        # The far past is cut off, or its weights would be denormal numbers, on which a CPU is very slow.
        weights = bias.masked_fill(bias < -30, -torch.inf).softmax(3)
        means = weights @ self.drop(self.item_norm(history))[:, None]
        parts = list(means.unbind(1))
        if profiles is not None:
            parts.append(profiles)
        inputs = torch.cat(parts, dim=2)
        return self.last_norm(self.direct(inputs) + self.hidden(inputs))


class Columns(nn.Module):
    """Turns the columns of a user, or those of an item, into one vector. `side` is "user" or "item"."""

    def __init__(self, schema: Schema, side: str, dim: int, dropout: float) -> None:
        super().__init__()
        tables = tables_of(schema, dim, f"{side}_")
        self.tables = None
        if tables:
            self.tables = EmbeddingBags(tables, schema.weighted_ids, table_device())
        self.drop = nn.Dropout(dropout)
        self.linear = nn.Linear(len(schema.dense) + dim * len(tables), dim, bias=False)

    def forward(self, batch: ClickBatch) -> Tensor:
        if self.tables is None:
            vectors = batch.dense[:, :0]
        else:
            vectors = self.tables(batch.sparse).values()
        return self.combine(batch.dense, vectors)

    def combine(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        """Project the numbers and the looked-up vectors to one vector. Exported models call this too."""
        # Standardised numbers are some 20 times as large as the tables' vectors at the start.
        return self.linear(self.drop(torch.cat([numbers * 0.05, vectors], dim=1)))
