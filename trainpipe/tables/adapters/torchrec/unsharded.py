"""The adapter for torchrec's unsharded EmbeddingBagCollection and EmbeddingCollection, and their outputs.

torchrec is imported only once a model has been found to use it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.tables.adapters.collection import Collection, Start, add_tables
from trainpipe.tables.config import Table, outputs_of

DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
MAP_INSTEAD = 'use trainpipe.Table(name, rows, dim, ids="map") in trainpipe.EmbeddingBags or Embeddings'


def _classes() -> tuple[Any, ...]:
    modules = sys.modules.get("torchrec.modules.embedding_modules")
    if modules is None:
        return ()
    return modules.EmbeddingBagCollection, modules.EmbeddingCollection


def is_collection(module: nn.Module) -> bool:
    return isinstance(module, _classes())


def describe(path: str, module: Any) -> Collection:
    pooled = isinstance(module, _classes()[0])
    if pooled:
        configs = module.embedding_bag_configs()
    else:
        configs = module.embedding_configs()
    tables = [from_config(config) for config in configs]
    collection = Collection(path, module, pooled, starts=[_start(config.init_fn) for config in configs])
    collection.weighted = pooled and module.is_weighted()
    if pooled:
        collection.make_output = pooled_output(tables)
    else:
        collection.make_output = sequence_output(tables, module.need_indices())
    if "forward" in vars(module) or type(module).forward not in [each.forward for each in _classes()]:
        collection.obstacle = "it has a forward of its own"
    add_tables(collection, tables)
    return collection


def from_config(config: Any) -> Table:
    if hasattr(config, "pooling") and config.pooling.name == "MEAN":
        pooling = "mean"
    else:
        pooling = "sum"
    dtype = DTYPES.get(config.data_type.name, torch.float32)
    features = tuple(config.feature_names)
    return Table(config.name, config.num_embeddings, config.embedding_dim, features, pooling, dtype=dtype)


def _start(function: Any) -> Start:
    if isinstance(function, functools.partial) and function.func is nn.init.uniform_:
        return function.keywords.get("a", 0.0), function.keywords.get("b", 1.0)
    return function


def refuse_other_tables(path: str, module: nn.Module, ranks: int) -> None:
    kind = type(module).__name__
    if ranks > 1 and kind == "ManagedCollisionCollection":
        raise NotImplementedError(
            f"{path} uses managed collision: each rank would map ids its own way; {MAP_INSTEAD}"
        )
    if kind.startswith(("FusedEmbedding", "SplitTableBatchedEmbeddingBagsCodegen")):
        raise NotImplementedError(
            f"{path} is a {kind}, which updates inside backward(); use a plain "
            "collection, with trainpipe.shard or apply_optimizer_in_backward"
        )


class _Ready:
    """A mixin that gives an output `wait`, because some models expect a sharded module's awaitable."""

    def wait(self) -> Any:
        return self


class _ReadyDict(_Ready, dict):
    """The output of a sequence collection, as a dict that also has `wait`."""


@functools.cache
def _ready_keyed_tensor() -> type:
    from torchrec import KeyedTensor

    return type(KeyedTensor)("KeyedTensor", (_Ready, KeyedTensor), {"__reduce__": _as_plain_keyed_tensor})


def _as_plain_keyed_tensor(keyed: Any) -> Any:
    return type(keyed).__bases__[1], (keyed.keys(), keyed.length_per_key(), keyed.values())


def pooled_output(tables: Sequence[Table]) -> Callable[[Tensor], Any]:
    outputs = outputs_of(tables)
    names = [output.name for output in outputs]
    dims = [output.table.dim for output in outputs]
    # type.__call__ passes over KeyedTensor's metaclass, which only looks for an FX trace, and warns about it.
    return functools.partial(type.__call__, _ready_keyed_tensor(), names, dims)


def sequence_output(tables: Sequence[Table], with_ids: bool) -> Callable[..., Any]:
    """Return the function that builds an EmbeddingCollection's output.

    It takes each output's vectors, each one's bag lengths, and a function that gives the ids.
    """
    from torchrec import JaggedTensor

    names = [output.name for output in outputs_of(tables)]

    def wrap(vectors: Sequence[Tensor], lengths: Sequence[Tensor], ids: Callable[[], list[Tensor]]) -> Any:
        weights: Sequence[Tensor | None]
        if with_ids:
            weights = ids()
        else:
            weights = [None] * len(names)
        return _ReadyDict(
            {name: JaggedTensor(vectors[n], weights[n], lengths[n]) for n, name in enumerate(names)}
        )

    return wrap
