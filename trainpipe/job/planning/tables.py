"""Chooses the kinds of a job's embedding tables, their optimizer and their placement, from its settings."""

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
    """Return the options that all the model's tables are built with.

    Large tables are built on the meta device, where they take no memory until they are sharded. That changes
    their first values, so the choice must not depend on the number of ranks.
    """
    rows = sum(feature.rows for feature in schema.features if not schema[feature.column].mapped)
    rows += sum(column.distinct for column in schema.columns if column.kind == "item")
    device = None
    if torch.float32.itemsize * rows * settings.dim > _LARGE_BYTES:
        device = "meta"
    return Declared(getattr(torch, settings.table_dtype), settings.min_count, device, settings.table_ttl)


def _table_modules(model: nn.Module) -> Iterator[Any]:
    return (
        each for each in model.modules() if isinstance(each, trainpipe.EmbeddingBags | trainpipe.Embeddings)
    )


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the model's parameters that belong to no table. Call this before `shard`."""
    in_tables = {parameter for module in _table_modules(model) for parameter in module.parameters()}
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
    used_keys = {key for module in _table_modules(model) for table in module.tables for key in table.features}
    bag_lengths = {
        f.key: float(schema[f.column].mean_length) for f in schema.features if f.multi and f.key in used_keys
    }
    # Given a batch size, the planner replicates small tables on every rank. With --stages only the first
    # stage looks rows up, so the copies on the other ranks would be wasted.
    rank_batch_size = None
    if settings.stages == 1:
        rank_batch_size = max(1, settings.batch_size // settings.ranks)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)  # The tables on the meta device draw from it.
        return trainpipe.shard(
            model, device, optimizer, cache=cache, batch_size=rank_batch_size, bag_lengths=bag_lengths
        )


def as_vocabularies(schema: Schema, weights: dict[str, Tensor]) -> None:
    """Turn the tables with `ids="map"`, which gained a row for each new id in training, into ordinary ones.

    Each one's ids move from `weights` into the schema, as its column's vocabulary. So the code that scores or
    exports a model needs to know only one kind of table. Row 0 of each weight is zeros, for unknown ids.
    """
    # If a column has several features, the reversal makes its first one win.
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
