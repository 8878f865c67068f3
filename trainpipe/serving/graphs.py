"""Trained models with padded tensors in place of batches, so that they can be traced and exported.

They copy the model's dense layers and, unless quantised, share its tables. Only the lookup is written anew.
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

_QUANTISED_ROWS = 2**16  # at a time


class Rows(nn.Module):
    """A table. With `int8`, each row is whole numbers from -127 to 127 and one float32 scale."""

    weight: Tensor
    scales: Tensor | None

    def __init__(self, weight: Tensor, int8: bool) -> None:
        super().__init__()
        weight, scales = weight.detach(), None
        if int8:
            parts = [_quantised(part.float()) for part in weight.split(_QUANTISED_ROWS)]
            weight, scales = map(torch.cat, zip(*parts, strict=True))
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)

    def take(self, ids: Tensor) -> Tensor:
        rows = torch.embedding(self.weight, ids)
        if self.scales is not None:
            return rows.float() * torch.embedding(self.scales, ids)
        return rows if rows.dtype == torch.float32 else rows.float()

    def score(self, queries: Tensor) -> Tensor:
        scores = queries @ self.weight.float().T
        return scores if self.scales is None else scores * self.scales.T


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return (rows / scales).round().to(torch.int8), scales


def tables_in(module: nn.Module) -> dict[str, Tensor]:
    """By the table's name."""
    paths = ((name.split("."), weight) for name, weight in module.state_dict().items())
    return {path[-2]: weight for path, weight in paths if {"embeddings", "embedding_bags"} & set(path[-3:-2])}


class Features(nn.Module):
    """From the named inputs to what a model's Front gives. `prefix` is that of the tables' names."""

    def __init__(self, schema: Schema, tables: Mapping[str, Tensor], int8: bool, prefix: str = "") -> None:
        super().__init__()
        histories = schema.histories
        own = [feature for feature in schema.features if feature.key not in histories]
        singles = [feature.key for feature in own if not feature.multi]
        own.sort(key=lambda feature: feature.key in histories.values())  # candidates last, as in Front
        self.tables = nn.ModuleList(Rows(tables[prefix + feature.key], int8) for feature in own)
        # For each table its feature's key, and its column in `ids` unless it is a list.
        self.reads = [(feature.key, None if feature.multi else singles.index(feature.key)) for feature in own]
        self.histories = [
            (key, place)
            for place, feature in enumerate(own)
            for key in histories
            if histories[key] == feature.key
        ]

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        ids = inputs["ids"].unbind(1) if "ids" in inputs else ()
        tables, vectors = cast(list[Rows], list(self.tables)), []
        for rows, (key, column) in zip(tables, self.reads, strict=True):
            if column is None:
                vectors.append(_pooled(rows, inputs[key], inputs.get(f"{key}_weights")))
            else:
                vectors.append(rows.take(ids[column]))
        joined = torch.cat(vectors, dim=1) if vectors else inputs["dense"][:, :0]
        found = [inputs["dense"] if "dense" in inputs else joined[:, :0], joined]
        for key, place in self.histories:
            found += [tables[place].take(inputs[key].clamp(min=0)), inputs[key] >= 0]
        return tuple(found)


def _pooled(rows: Rows, ids: Tensor, weights: Tensor | None) -> Tensor:
    """The weighted sum, or else the mean, of the ids that are no padding."""
    filled = (ids >= 0).float()
    shares = filled / filled.sum(1, keepdim=True).clamp(min=1) if weights is None else filled * weights
    return (rows.take(ids.clamp(min=0)) * shares[:, :, None]).sum(1)


class ScoringGraph(nn.Module):
    """The inputs, in the order of `inputs`, to scores: `[rows]`, or `[rows, labels]` for several."""

    outputs = ("scores",)

    def __init__(self, model: ClickModel, schema: Schema, int8: bool = False) -> None:
        super().__init__()
        self.inputs, self.head = input_dtypes(schema), Head(schema.targets)
        self.features, self.layers = Features(schema, tables_in(model), int8), copy.deepcopy(model.layers)
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        logits, _ = self.layers(self.features(dict(zip(self.inputs, tensors, strict=True))))
        return self.head.scores(logits) if logits.dim() == 2 else self.head.scores(logits[:, None])[:, 0]


class RankingGraph(nn.Module):
    """`history`, latest first, and any columns of the user, to all items' `scores` and the user's `vector`.

    With an empty history the scores are the items' popularity. A model that recommends repeats reads the
    latest `length` events for the vector, and scores the items of a longer history as repeats.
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
        self.items, self.features = Rows(items, int8), Features(user_schema, tables_in(model), int8, "user_")
        self.register_buffer("popularity", popularity.float())
        self.dense = _without_tables(model)
        self.length = length
        self.usual_popularity = usual_popularity(popularity.cpu().numpy())
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        history, profiles = inputs["history"], None
        if self.dense.repeats is not None:
            history = _first_columns(history, self.length)
        history = history.flip(1)
        if isinstance(self.dense, TwoTower) and self.dense.user_columns is not None:
            profiles = self.dense.user_columns.combine(*self.features(inputs))
            profiles = profiles[:, None].expand(-1, history.shape[1], -1)
        # As users, 0 is the one whose history it is, and -1 the padding before it.
        vector = self.dense.queries(self.items.take(history.clamp(min=0)), history.clamp(max=0), profiles)[
            :, -1
        ]
        scores = self.items.score(vector)
        if self.dense.repeats is not None:
            scores = self._with_repeats(scores, vector, _first_columns(inputs["history"], MEMORY))
        return torch.where(history[:, -1:] >= 0, scores, self.popularity), vector

    def _with_repeats(self, scores: Tensor, vector: Tensor, history: Tensor) -> Tensor:
        """Replace the scores of the items in `history`. The features are those of `repeats_of`."""
        scorer = self.dense.repeats
        assert scorer is not None
        filled = (history >= 0).float()
        same = (history[:, :, None] == history[:, None, :]).float() * filled[:, None, :]
        ages = torch.arange(MEMORY, device=history.device)[:, None]
        counts = same @ torch.exp(-ages / torch.tensor(FADING, device=history.device))
        distinct = (filled / counts[:, :, -1].clamp(min=1)).sum(1)
        totals = torch.stack([filled.sum(1), distinct], dim=1)[:, None].expand(-1, MEMORY, -1)
        popularity = self.popularity[history.clamp(min=0)] / self.usual_popularity
        features = torch.cat([counts, popularity[:, :, None], totals / USUAL_LENGTH], dim=2).log1p()

        products = (self.items.take(history.clamp(min=0)) * scorer.query(vector)[:, None]).sum(2)
        own = products + scorer.eagerness(vector)[:, None] + scorer.habit(features)
        # Padding writes to one more column, which is then dropped.
        places = torch.where(history >= 0, history, scores.shape[1])
        return nn.functional.pad(scores, (0, 1)).scatter(1, places, own)[:, :-1]


def _first_columns(history: Tensor, count: int) -> Tensor:
    """Return exactly `count` columns, so that no shape in the graph depends on which is the longer."""
    padded = nn.functional.pad(history, (0, count), value=-1)
    return padded.index_select(1, torch.arange(count, device=history.device))


def _without_tables(model: NextItemModel) -> NextItemModel:
    """A copy, or the export would hold every table twice."""
    tables = [module for module in model.modules() if isinstance(module, (EmbeddingBags, Embeddings))]
    return copy.deepcopy(model, {id(module): None for module in tables})
