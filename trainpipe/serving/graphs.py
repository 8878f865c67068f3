"""Wraps trained models to take padded tensors in place of batches, so that they can be traced and exported.

A wrapper copies the model's dense layers and shares its tables, unless it quantises them. Only the lookup is
written anew here.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from batches import Schema
from batches.eventlog.repeats import FADING, MEMORY, USUAL_LENGTH, usual_popularity
from trainpipe.models import ClickModel, TwoTower
from trainpipe.models.heads import Head
from trainpipe.models.next_item import NextItemModel
from trainpipe.serving.description import input_dtypes
from trainpipe.tables.modules import EmbeddingBags, Embeddings

_QUANTISED_ROWS = 2**16  # Quantising this many rows at a time avoids a float32 copy of the whole table.


class Rows(nn.Module):
    """An embedding table.

    With `int8`, each row is stored as integers from -127 to 127 and a float32 scale.
    """

    weight: Tensor
    scales: Tensor | None

    def __init__(self, weight: Tensor, int8: bool) -> None:
        super().__init__()
        weight = weight.detach()
        scales = None
        if int8:
            parts = [_quantised(part.float()) for part in weight.split(_QUANTISED_ROWS)]
            weight, scales = map(torch.cat, zip(*parts, strict=True))
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)

    def take(self, ids: Tensor) -> Tensor:
        """Return the rows of these ids in float32."""
        rows = torch.embedding(self.weight, ids)
        if self.scales is not None:
            return rows.float() * torch.embedding(self.scales, ids)
        if rows.dtype == torch.float32:
            return rows
        return rows.float()

    def score(self, queries: Tensor) -> Tensor:
        """Return the dot product of each query with every row."""
        scores = queries @ self.weight.float().T
        if self.scales is None:
            return scores
        return scores * self.scales.T


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows as int8, and each one's scale. The floor keeps a row of zeros from dividing by 0."""
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return (rows / scales).round().to(torch.int8), scales


def tables_in(module: nn.Module) -> dict[str, Tensor]:
    """Return the weight of each of the module's tables, by the table's name."""
    # A table's key in the state dict ends in `embeddings.NAME.weight` or `embedding_bags.NAME.weight`.
    paths = ((name.split("."), weight) for name, weight in module.state_dict().items())
    return {path[-2]: weight for path, weight in paths if {"embeddings", "embedding_bags"} & set(path[-3:-2])}


class Features(nn.Module):
    """Looks up the named inputs, and returns what the model's own embedding layer, `models.base.Front`, does.

    That is the dense numbers, all features' vectors side by side, and then each history's vectors and mask. A
    history is a list of past items, which reads the table of the candidate item. `prefix` begins the tables'
    names.
    """

    def __init__(self, schema: Schema, tables: Mapping[str, Tensor], int8: bool, prefix: str = "") -> None:
        super().__init__()
        histories = schema.histories
        with_table = [feature for feature in schema.features if feature.key not in histories]
        singles = [feature.key for feature in with_table if not feature.multi]
        # The candidate items' vectors come last, as they do in the model.
        with_table.sort(key=lambda feature: feature.key in histories.values())
        self.tables = nn.ModuleList(Rows(tables[prefix + feature.key], int8) for feature in with_table)
        # For each table, this has its feature's key and its column in `ids`, which is None for a list.
        columns = {key: column for column, key in enumerate(singles)}
        self.lookups = [(feature.key, columns.get(feature.key)) for feature in with_table]
        # For each history, this has its key and the index of the table that it reads.
        self.histories = [
            (key, table_index)
            for table_index, feature in enumerate(with_table)
            for key in histories
            if histories[key] == feature.key
        ]

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        if "ids" in inputs:
            ids = inputs["ids"].unbind(1)
        else:
            ids = ()
        tables = cast(list[Rows], list(self.tables))
        vectors = []
        for rows, (key, column) in zip(tables, self.lookups, strict=True):
            if column is None:
                vectors.append(_pooled(rows, inputs[key], inputs.get(f"{key}_weights")))
            else:
                vectors.append(rows.take(ids[column]))
        if vectors:
            joined = torch.cat(vectors, dim=1)
        else:
            joined = inputs["dense"][:, :0]
        outputs = [inputs.get("dense", joined[:, :0]), joined]
        for key, table_index in self.histories:
            outputs += [tables[table_index].take(inputs[key].clamp(min=0)), inputs[key] >= 0]
        return tuple(outputs)


def _pooled(rows: Rows, ids: Tensor, weights: Tensor | None) -> Tensor:
    """Return the weighted sum of each list's vectors, or their mean if there are no weights.

    -1 is padding.
    """
    filled = (ids >= 0).float()
    if weights is None:
        coefficients = filled / filled.sum(1, keepdim=True).clamp(min=1)
    else:
        coefficients = filled * weights
    return (rows.take(ids.clamp(min=0)) * coefficients[:, :, None]).sum(1)


class ScoringGraph(nn.Module):
    """A click or rating model that takes the tensors named in `inputs`, in that order, and returns scores.

    The scores have the shape `[rows]`, or `[rows, labels]` for several labels.
    """

    outputs = ("scores",)

    def __init__(self, model: ClickModel, schema: Schema, int8: bool = False) -> None:
        super().__init__()
        self.inputs = input_dtypes(schema)
        self.head = Head(schema.targets)
        self.features = Features(schema, tables_in(model), int8)
        self.layers = copy.deepcopy(model.layers)
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        logits, _ = self.layers(self.features(dict(zip(self.inputs, tensors, strict=True))))
        if logits.dim() == 2:
            return self.head.scores(logits)
        return self.head.scores(logits[:, None])[:, 0]


class RankingGraph(nn.Module):
    """A next-item model that returns the `scores` of all items and the user's `vector`.

    It takes `history`, latest first, and any columns of the user. With an empty history the scores are the
    items' popularity. A model may also recommend *repeats*, which are items that the user has had before. It
    then computes the vector from the latest `length` events, and finds repeats among the latest `MEMORY`.
    """

    outputs = ("scores", "vector")
    popularity: Tensor

    def __init__(
        self,
        model: NextItemModel,
        user_schema: Schema,
        items: Tensor,
        popularity: Tensor,
        int8: bool = False,
        length: int = 100,
    ) -> None:
        super().__init__()
        self.inputs = {"history": "int64"} | input_dtypes(user_schema)
        self.items = Rows(items, int8)
        self.features = Features(user_schema, tables_in(model), int8, prefix="user_")
        self.register_buffer("popularity", popularity.float())
        self.dense = _without_tables(model)
        self.length = length
        self.usual_popularity = usual_popularity(popularity.cpu().numpy())
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        history = inputs["history"]
        profiles = None
        if self.dense.repeats is not None:
            history = _first_columns(history, self.length)
        history = history.flip(1)  # The model takes the oldest event first.
        if isinstance(self.dense, TwoTower) and self.dense.user_columns is not None:
            profiles = self.dense.user_columns.combine(*self.features(inputs))
            profiles = profiles[:, None].expand(-1, history.shape[1], -1)
        # In training one sequence may hold several users, so the model takes a user's number for each event.
        # Here all events get 0, and the padding keeps its -1.
        users = history.clamp(max=0)
        queries = self.dense.queries(self.items.take(history.clamp(min=0)), users, profiles)
        vector = queries[:, -1]
        scores = self.items.score(vector)
        if self.dense.repeats is not None:
            scores = self._with_repeats(scores, vector, _first_columns(inputs["history"], MEMORY))
        return torch.where(history[:, -1:] >= 0, scores, self.popularity), vector

    def _with_repeats(self, scores: Tensor, vector: Tensor, history: Tensor) -> Tensor:
        """Replace the scores of the items in `history` with their scores as repeats.

        This computes in torch the features that `batches.eventlog.repeats.repeats_of` does in NumPy.
        """
        scorer = self.dense.repeats
        assert scorer is not None
        filled = (history >= 0).float()
        same_item = (history[:, :, None] == history[:, None, :]).float() * filled[:, None, :]
        ages = torch.arange(MEMORY, device=history.device)[:, None]
        counts = same_item @ torch.exp(-ages / torch.tensor(FADING, device=history.device))
        # The last count never fades, so the n events of one item each add 1/n.
        distinct = (filled / counts[:, :, -1].clamp(min=1)).sum(1)
        totals = torch.stack([filled.sum(1), distinct], dim=1)[:, None].expand(-1, MEMORY, -1)
        popularity = self.popularity[history.clamp(min=0)] / self.usual_popularity
        features = torch.cat([counts, popularity[:, :, None], totals / USUAL_LENGTH], dim=2).log1p()

        products = (self.items.take(history.clamp(min=0)) * scorer.query(vector)[:, None]).sum(2)
        repeat_scores = products + scorer.eagerness(vector)[:, None] + scorer.habit(features)
        # Padding writes to one more column, which is then dropped.
        places = torch.where(history >= 0, history, scores.shape[1])
        return nn.functional.pad(scores, (0, 1)).scatter(1, places, repeat_scores)[:, :-1]


def _first_columns(history: Tensor, count: int) -> Tensor:
    """Cut or pad the history to `count` columns, with no branch on its length, which tracing would fix."""
    padded = nn.functional.pad(history, (0, count), value=-1)
    return padded.index_select(1, torch.arange(count, device=history.device))


def _without_tables(model: NextItemModel) -> NextItemModel:
    """Return a copy of the model without its tables, which the export would otherwise store twice."""
    tables = [module for module in model.modules() if isinstance(module, (EmbeddingBags, Embeddings))]
    return copy.deepcopy(model, {id(module): None for module in tables})
