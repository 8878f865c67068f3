"""What the click models share: tables in front, a row of dense layers, and a loss.

    front    batch -> (numbers [rows, dense], vectors [rows, features * dim])
    layers   the model's own crossing of features, then hidden layers, then one logit
    loss     (the last layer's result, batch) -> (loss, output)

Between layers travels a pair: the hidden units, and `[rows, 2]` of things that bypass them (a term of the
logit, and the penalty on the row's vectors). So the layers can be cut into stages anywhere.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from batches import ClickBatch
from trainpipe.tables.modules import EmbeddingBags, Table

if TYPE_CHECKING:
    from batches import Schema

Pair = tuple[Tensor, Tensor]


class ClickOutput(NamedTuple):
    """A click model's logits, with what metrics need from the batch."""

    logits: Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None

    @property
    def scores(self) -> Tensor:
        return self.logits.float().sigmoid()


class Front(nn.Module):
    """The tables. With `weighted`, each id counts by its weight in the batch."""

    def __init__(self, tables: Sequence[Table], weighted: bool = False) -> None:
        super().__init__()
        self.tables = EmbeddingBags(tables, weighted)

    def forward(self, batch: ClickBatch) -> Pair:
        return batch.dense, self.tables(batch.sparse).values()


class Crossing(nn.Module):
    """A model's first layer. Subclasses give `cross` and `width`, the number of units it makes."""

    width: int

    def __init__(self, l2: float) -> None:
        super().__init__()
        self.l2 = l2

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        """The hidden units, and any term that goes straight into the logit."""
        raise NotImplementedError

    def forward(self, inputs: Pair) -> Pair:
        numbers, vectors = inputs
        hidden, direct = self.cross(numbers, vectors)
        if direct is None and not self.l2:
            return hidden, vectors.new_zeros(len(vectors), 2)
        zeros = vectors.new_zeros(len(vectors))
        # Weight decay would touch every row of a table; a penalty on the looked-up vectors stays sparse.
        penalty = self.l2 * vectors.square().sum(1) if self.l2 and self.training else zeros
        return hidden, torch.stack([zeros if direct is None else direct, penalty], dim=1)


class Hidden(nn.Module):
    """One layer of the MLP."""

    def __init__(self, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, units)
        self.dropout = dropout

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        hidden = self.linear(hidden).relu_()
        if self.dropout:
            hidden = nn.functional.dropout(hidden, self.dropout, self.training)
        return hidden, bypass


class Logit(nn.Module):
    """The last layer: it gives each row's logit and its penalty."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 1)

    def forward(self, inputs: Pair) -> Pair:
        direct, penalty = inputs[1].unbind(1)
        return self.linear(inputs[0]).squeeze(1) + direct, penalty.contiguous()


class ClickModel(nn.Module):
    """`forward(batch)` gives `(loss, ClickOutput)`; the loss is None for a batch without labels."""

    def __init__(
        self,
        tables: Sequence[Table],
        crossing: Crossing,
        hidden: Sequence[int],
        dropout: float,
        weighted: bool = False,
    ) -> None:
        super().__init__()
        widths = [crossing.width, *hidden]
        self.front = Front(tables, weighted)
        self.layers = nn.Sequential(
            crossing, *(Hidden(*sizes, dropout) for sizes in pairwise(widths)), Logit(widths[-1])
        )

    @classmethod
    def from_schema(cls, schema: Schema, dim: int = 16, **options: Any) -> Self:
        """A table of `dim` numbers a row for each feature. `options` go to the constructor."""
        if not (features := schema.features):
            raise ValueError(
                "the schema has no feature for a table; give it an id column or bucket its numbers"
            )
        if schema.weighted_ids:
            options["weighted"] = True
        tables = []
        for feature in features:
            # Weighted tables only sum; the loader's weights then make the mean of a plain list.
            pooling = "mean" if feature.multi and not schema.weighted_ids else "sum"
            # Not torchrec's rows ** -0.5, under which a small table's vectors start far larger than the rest.
            tables.append(Table(feature.key, feature.rows, dim, pooling=pooling, init_range=0.05))
        model = cls(tables, len(schema.dense), **options)  # type: ignore[arg-type]
        if schema.positive_rate is not None and 0 < schema.positive_rate < 1:
            # Start at the base rate, or the first updates push every vector the same way to learn it.
            odds = schema.positive_rate / (1 - schema.positive_rate)
            bias = model.get_parameter(f"layers.{len(model.layers) - 1}.linear.bias")
            nn.init.constant_(bias, math.log(odds))
        return model

    def forward(self, batch: ClickBatch) -> tuple[Tensor | None, ClickOutput]:
        return self.loss(self.layers(self.front(batch)), batch)

    @staticmethod
    def loss(result: Pair, batch: ClickBatch) -> tuple[Tensor | None, ClickOutput]:
        """The weighted mean of log loss and penalty. Give the pipeline `loss_weight` to match."""
        logits, penalty = result[0].float(), result[1]
        output = ClickOutput(logits.detach(), batch.labels, batch.weights, batch.groups)
        if batch.labels is None:
            return None, output
        log_losses = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        losses = log_losses + penalty
        if batch.weights is None:
            return losses.mean(), output
        return (losses * batch.weights).sum() / batch.weights.sum().clamp_min(1e-30), output

    @staticmethod
    def loss_weight(batch: ClickBatch) -> float:
        return float(len(batch.dense) if batch.weights is None else batch.weights.sum())


def common_dim(tables: Sequence[Table]) -> tuple[int, int]:
    """The number of vectors a row gets, and their one size."""
    if len(dims := {table.dim for table in tables}) != 1:
        raise ValueError(
            f"this model multiplies vectors in pairs, so its tables need one dim, not {sorted(dims)}"
        )
    return sum(len(table.features) for table in tables), dims.pop()
