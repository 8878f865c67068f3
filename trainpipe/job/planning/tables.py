"""Chooses the kinds of a job's tables, their optimizer and their placement, from its settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import trainpipe
from batches import Schema
from trainpipe.job.planning.settings import Settings, size_in_bytes
from trainpipe.models.tables import Declared

# Adagrad's first step on a row is a full learning rate however small the gradient, unless eps damps it.
_EPS = 3e-3
_NEXT_ITEM_EPS = 1e-4
_LARGE_BYTES = 1 << 28  # From this size on, a rank builds only its own part of the tables.


def declared(schema: Schema, settings: Settings) -> Declared:
    """Return what all the tables have in common.

    Whether they start on the meta device decides their first values, so it must not depend on the ranks.
    """
    rows = sum(feature.rows for feature in schema.features if not schema[feature.column].mapped)
    rows += sum(column.distinct for column in schema.columns if column.kind == "item")
    device = None
    if 4 * rows * settings.dim > _LARGE_BYTES:
        device = "meta"
    return Declared(getattr(torch, settings.table_dtype), settings.min_count, device, settings.table_ttl)


def _collections(model: nn.Module) -> Iterator[Any]:
    return (
        each for each in model.modules() if isinstance(each, trainpipe.EmbeddingBags | trainpipe.Embeddings)
    )


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the model's parameters that belong to no table. Call this before `shard`."""
    in_tables = {parameter for module in _collections(model) for parameter in module.parameters()}
    return [parameter for parameter in model.parameters() if parameter not in in_tables]


def shard(model: nn.Module, schema: Schema, settings: Settings, device: torch.device) -> nn.Module:
    """Place the model's tables on the ranks, and give them their optimizer."""
    eps = _EPS
    if settings.next_item:
        eps = _NEXT_ITEM_EPS
    assert settings.table_lr is not None  # The plan has filled it in.
    optimizer = trainpipe.TableOptimizer(
        settings.table_optimizer, settings.table_lr, eps, weight_decay=settings.table_weight_decay
    )
    cache = None
    if settings.cache is not None:
        cache = trainpipe.Cache(size_in_bytes(settings.cache), settings.cache_folder)
    read = {key for module in _collections(model) for table in module.tables for key in table.features}
    lengths = {
        f.key: float(schema[f.column].mean_length) for f in schema.features if f.multi and f.key in read
    }
    # Given the rows, the planner replicates small tables. Later stages would hold theirs in vain.
    rows = None
    if settings.stages == 1:
        rows = max(1, settings.batch_size // settings.ranks)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)  # The tables on the meta device draw from it.
        return trainpipe.shard(model, device, optimizer, cache=cache, batch_size=rows, bag_lengths=lengths)


def as_vocabularies(schema: Schema, weights: dict[str, Tensor]) -> None:
    """Turn a finished run's mapped tables into ordinary ones, whose ids are their columns' vocabularies.

    So whatever scores or exports a model knows one kind. The file has a row of zeros first, for unknown ids.
    """
    keys = {feature.column: feature.key for feature in reversed(schema.features)}
    for column in schema.inputs:
        if column.mapped and not column.history_of:
            prefix = next(n.removesuffix("ids") for n in weights if n.endswith(f".{keys[column.name]}.ids"))
            ids = weights[f"{prefix}ids"].numpy().view(np.uint64)
            for name in [name for name in weights if name.startswith(prefix) and name != f"{prefix}weight"]:
                del weights[name]
            order = ids.argsort()
            column.vocabulary = ids[order]
            column.vocabulary_rows = (order + 1).astype(np.int32)
            column.mapped = False
            column.hashed_rows = 0
    schema.share_vocabularies()
