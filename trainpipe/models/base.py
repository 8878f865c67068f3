"""`ClickModel`, the base class of the models that predict a label, and the layers that they share.

A model has three parts:

    front    the embedding lookup: batch -> (numbers [rows, dense], vectors [rows, features * dim])
    layers   the model's own feature interaction, then hidden layers, then one logit for each label
    loss     (the last layer's result, batch) -> (loss, output)

Each layer hands a pair of tensors to the next. The first is the hidden units. The second is the bypass, of
shape `[rows, 2]`, which carries a term of the logit and the L2 penalty past the hidden layers. As nothing
else skips a layer, the layers can be cut into pipeline stages anywhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from batches import ClickBatch
from trainpipe.models.attention import HistoryAttention, latest_first
from trainpipe.models.heads import Head, base_logit, weighted_mean
from trainpipe.models.tables import table_device, tables_of
from trainpipe.tables.modules import EmbeddingBags, Embeddings, Table

if TYPE_CHECKING:
    from batches import Schema
    from batches.columns.schema import Target

Pair = tuple[Tensor, Tensor]


class ClickOutput(NamedTuple):
    """A click model's logits, together with the fields of the batch that the metrics need."""

    logits: Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None

    @property
    def scores(self) -> Tensor:
        """The probability of a click for each row."""
        return self.logits.float().sigmoid()


class Front(nn.Module):
    """The embedding tables of a model, which turn a batch into its numbers and its looked-up vectors.

    With `weighted`, each id counts by its weight in the batch.

    With a `history` length, a table that several features read is an item's table: its first feature is the
    candidate item, and the others are histories, which list a user's past items. The candidates' vectors then
    come last among the vectors. After the numbers and the vectors, `forward` returns each history's vectors,
    latest first, and its mask.
    """

    history = 0  # A model that was pickled before histories existed gets this value.

    def __init__(self, tables: Sequence[Table], weighted: bool = False, history: int = 0) -> None:
        super().__init__()
        self.history = history
        # A candidate and its histories share these tables, whose vectors are looked up without pooling.
        self.shared = [table for table in tables if history and len(table.features) > 1]
        pooled = [table for table in tables if table not in self.shared]
        self.tables = None
        if pooled or not self.shared:
            self.tables = EmbeddingBags(pooled, weighted, table_device())
        if self.shared:
            self.sequences = Embeddings(self.shared, table_device())

    def forward(self, batch: ClickBatch) -> tuple[Tensor, ...]:
        vectors = []
        if self.tables is not None:
            vectors.append(self.tables(batch.sparse).values())
        if not self.history:
            return batch.dense, vectors[0]
        unpooled = self.sequences(batch.sparse)
        vectors += [unpooled[table.features[0]].values() for table in self.shared]
        histories = (
            latest_first(unpooled[key], self.history) for table in self.shared for key in table.features[1:]
        )
        return batch.dense, torch.cat(vectors, dim=1), *chain.from_iterable(histories)

    def attention(self) -> list[nn.Module]:
        """Return a list of the layer that attends to the histories, or an empty one if there are none."""
        if not self.history:
            return []
        first_column = 0
        if self.tables is not None:
            first_column = sum(each.dim * len(each.features) for each in self.tables.tables)
        candidates = []
        dims = []
        for table in self.shared:
            candidates += [first_column] * len(table.features[1:])
            dims += [table.dim] * len(table.features[1:])
            first_column += table.dim
        return [HistoryAttention(candidates, dims, self.history)]


class Crossing(nn.Module):
    """The base class of a model's feature interaction, which is its first dense layer.

    A subclass defines `cross`, and sets `width` to the number of hidden units that it returns.
    """

    width: int

    def __init__(self, l2: float) -> None:
        super().__init__()
        self.l2 = l2

    def cross(self, numbers: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the hidden units, and a term that is added straight to the logit, or None."""
        raise NotImplementedError

    def forward(self, inputs: Pair) -> Pair:
        numbers, vectors = inputs
        rows = vectors.shape[0]  # With len(), an exported model would take only this number of rows.
        hidden, direct = self.cross(numbers, vectors)
        if direct is None and not self.l2:
            return hidden, vectors.new_zeros(rows, 2)
        zeros = vectors.new_zeros(rows)
        # Weight decay would touch every row of a table; a penalty on the looked-up vectors stays sparse.
        penalty = zeros
        if self.l2 and self.training:
            penalty = self.l2 * vectors.square().sum(1)
        if direct is None:
            direct = zeros
        return hidden, torch.stack([direct, penalty], dim=1)


class Hidden(nn.Module):
    """One layer of the MLP. It passes the bypass on unchanged."""

    def __init__(self, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, units)
        self.dropout = dropout

    def forward(self, inputs: Pair) -> Pair:
        hidden, bypass = inputs
        hidden = self.linear(hidden).relu_()
        if self.dropout and self.training:
            hidden = nn.functional.dropout(hidden, self.dropout)
        return hidden, bypass


class Logit(nn.Module):
    """The last layer, which returns each row's logit and its L2 penalty."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 1)

    def forward(self, inputs: Pair) -> Pair:
        direct, penalty = inputs[1].unbind(1)
        return self.linear(inputs[0]).squeeze(1) + direct, penalty.contiguous()


class ClickModel(nn.Module):
    """The base class of the models that predict a label for each row.

    `forward(batch)` returns `(loss, ClickOutput)`, and the loss is None for a batch without labels. If
    `targets` is anything but one yes-or-no label, a `Head` supplies `loss` and `loss_weight`, and the output
    is a TaskOutput.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        crossing: Crossing,
        hidden: Sequence[int],
        dropout: float,
        weighted: bool = False,
        *,
        targets: Sequence[Target] = (),
        history: int = 0,
    ) -> None:
        super().__init__()
        self.front = Front(tables, weighted, history)
        self.layers = nn.Sequential(
            *self.front.attention(), crossing, *self.hidden_layers(crossing, hidden, dropout)
        )
        # The last layer has a bias for each label that the model can predict.
        if len(targets) > self.get_parameter(f"layers.{len(self.layers) - 1}.linear.bias").numel():
            raise ValueError(f"{type(self).__name__} predicts one label; for {len(targets)}, use MMoE")
        if [target.kind for target in targets] not in ([], ["binary"]):
            head = Head(targets)
            # On this instance, the head's two methods replace the static ones below.
            vars(self).update(loss=head.loss, loss_weight=head.loss_weight)

    def hidden_layers(self, crossing: Crossing, hidden: Sequence[int], dropout: float) -> list[nn.Module]:
        """Return the layers after the interaction.

        The last must have a `linear` with a bias for each label.
        """
        widths = [crossing.width, *hidden]
        return [*(Hidden(*sizes, dropout) for sizes in pairwise(widths)), Logit(widths[-1])]

    @classmethod
    def from_schema(cls, schema: Schema, dim: int = 16, **options: Any) -> Self:
        """Build the model with a table of width `dim` for each feature. `options` go to the constructor."""
        if not schema.features:
            raise ValueError(
                "the schema has no feature for a table; give it an id column or bucket its numbers"
            )
        if schema.weighted_ids:
            options["weighted"] = True
        if schema.histories:
            options["history"] = max(column.history_length for column in schema.inputs)
        if schema.targets and not schema.one_binary_label:
            options["targets"] = schema.targets
        model = cls(tables_of(schema, dim), len(schema.dense), **options)  # type: ignore[arg-type]
        # Start at the base rate, or the first updates push every vector the same way to learn it.
        bias = model.get_parameter(f"layers.{len(model.layers) - 1}.linear.bias").detach().view(-1)
        for index, target in enumerate(schema.targets):
            if (logit := base_logit(target)) is not None:
                bias[index] = logit
        return model

    def forward(self, batch: ClickBatch) -> tuple[Tensor | None, ClickOutput]:
        return self.loss(self.layers(self.front(batch)), batch)

    @staticmethod
    def loss(result: Pair, batch: ClickBatch) -> tuple[Tensor | None, ClickOutput]:
        """Return the weighted mean of the rows' log loss and L2 penalty, and the output.

        If the rows have weights, give the pipeline `loss_weight` too, so that it averages over ranks in the
        same way.
        """
        logits = result[0].float()
        penalty = result[1]
        output = ClickOutput(logits.detach(), batch.labels, batch.weights, batch.groups)
        if batch.labels is None:
            return None, output
        log_losses = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        losses = log_losses + penalty
        if batch.weights is None:
            return losses.mean(), output
        return weighted_mean(losses, batch.weights), output

    @staticmethod
    def loss_weight(batch: ClickBatch) -> float:
        """Return the total weight of the batch's rows, over which `loss` is a mean."""
        if batch.weights is None:
            return float(len(batch.dense))
        return float(batch.weights.sum())


def common_dim(tables: Sequence[Table]) -> tuple[int, int]:
    """Return the number of vectors that each row looks up, and their width, which must be the same."""
    if len(dims := {table.dim for table in tables}) != 1:
        raise ValueError(
            f"this model multiplies vectors in pairs, so its tables need one dim, not {sorted(dims)}"
        )
    return sum(len(table.features) for table in tables), dims.pop()
