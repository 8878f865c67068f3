"""What the click models share: tables in front, a row of dense layers, and a loss.

    front    batch -> (numbers [rows, dense], vectors [rows, features * dim])
    layers   the model's own crossing of features, then hidden layers, then one logit for each label
    loss     (the last layer's result, batch) -> (loss, output)

Between layers travels a pair: the hidden units, and `[rows, 2]` of things that bypass them (a term of the
logit, and the penalty on the row's vectors). So the layers can be cut into stages anywhere.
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
    """A click model's logits, with what metrics need from the batch."""

    logits: Tensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None

    @property
    def scores(self) -> Tensor:
        return self.logits.float().sigmoid()


class Front(nn.Module):
    """The tables. With `weighted`, each id counts by its weight in the batch.

    With a `history` length, a table of several features has a candidate in the first and histories in the
    others. The candidates' vectors then come last, and each history follows the pair, latest first.
    """

    history = 0  # also of a model that was pickled before there were any

    def __init__(self, tables: Sequence[Table], weighted: bool = False, history: int = 0) -> None:
        super().__init__()
        self.history = history
        self.shared = [table for table in tables if history and len(table.features) > 1]
        pooled = [table for table in tables if table not in self.shared]
        self.tables = EmbeddingBags(pooled, weighted, table_device()) if pooled or not self.shared else None
        if self.shared:
            self.sequences = Embeddings(self.shared, table_device())

    def forward(self, batch: ClickBatch) -> tuple[Tensor, ...]:
        vectors = [] if self.tables is None else [self.tables(batch.sparse).values()]
        if not self.history:
            return batch.dense, vectors[0]
        found = self.sequences(batch.sparse)
        vectors += [found[table.features[0]].values() for table in self.shared]
        histories = (
            latest_first(found[key], self.history) for table in self.shared for key in table.features[1:]
        )
        return batch.dense, torch.cat(vectors, dim=1), *chain.from_iterable(histories)

    def attention(self) -> list[nn.Module]:
        """The layer that takes the histories, if there are any."""
        if not self.history:
            return []
        first = (
            0 if self.tables is None else sum(each.dim * len(each.features) for each in self.tables.tables)
        )
        candidates, dims = [], []
        for table in self.shared:
            candidates += [first] * len(table.features[1:])
            dims += [table.dim] * len(table.features[1:])
            first += table.dim
        return [HistoryAttention(candidates, dims, self.history)]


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
        rows = vectors.shape[0]  # len() would fix the number in an exported model
        hidden, direct = self.cross(numbers, vectors)
        if direct is None and not self.l2:
            return hidden, vectors.new_zeros(rows, 2)
        zeros = vectors.new_zeros(rows)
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
        if self.dropout and self.training:
            hidden = nn.functional.dropout(hidden, self.dropout)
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
    """`forward(batch)` gives `(loss, ClickOutput)`; the loss is None for a batch without labels.

    With other `targets` than one yes or no, `loss` and `loss_weight` are a Head's, which gives a TaskOutput.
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
        if len(targets) > self.get_parameter(f"layers.{len(self.layers) - 1}.linear.bias").numel():
            raise ValueError(f"{type(self).__name__} predicts one label; for {len(targets)}, use MMoE")
        if [target.kind for target in targets] not in ([], ["binary"]):
            head = Head(targets)
            vars(self).update(loss=head.loss, loss_weight=head.loss_weight)

    def hidden_layers(self, crossing: Crossing, hidden: Sequence[int], dropout: float) -> list[nn.Module]:
        """All that follow the crossing. The last has a `linear`, with a bias for each label."""
        widths = [crossing.width, *hidden]
        return [*(Hidden(*sizes, dropout) for sizes in pairwise(widths)), Logit(widths[-1])]

    @classmethod
    def from_schema(cls, schema: Schema, dim: int = 16, **options: Any) -> Self:
        """A table of `dim` numbers a row for each feature. `options` go to the constructor."""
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
        """The weighted mean of log loss and penalty. Give the pipeline `loss_weight` to match."""
        logits, penalty = result[0].float(), result[1]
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
        return float(len(batch.dense) if batch.weights is None else batch.weights.sum())


def common_dim(tables: Sequence[Table]) -> tuple[int, int]:
    """The number of vectors a row gets, and their one size."""
    if len(dims := {table.dim for table in tables}) != 1:
        raise ValueError(
            f"this model multiplies vectors in pairs, so its tables need one dim, not {sorted(dims)}"
        )
    return sum(len(table.features) for table in tables), dims.pop()
