"""The adapter for a model's own nn.Embedding and nn.EmbeddingBag modules."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.config import DTYPES, Table
from trainpipe.tables.leaves import TableLeaf, as_table_leaf
from trainpipe.tables.table import table_for


def is_plain(module: nn.Module) -> bool:
    """Say whether it is an nn.Embedding or nn.EmbeddingBag that `shard` has made a table."""
    return isinstance(module, TableLeaf) and module.sharded_table.is_plain


def _config(name: str, module: Any) -> Table:
    dtype = next(module.parameters()).dtype
    dtype = dtype if dtype in DTYPES else torch.float32
    return Table(name, module.num_embeddings, module.embedding_dim, dtype=dtype)


def describe(path: str, module: Any) -> Collection:
    collection = Collection(path, module, starts=[None], plain=True)
    if "forward" in vars(module):
        collection.obstacle = "it has a forward of its own"
    collection.add(_config(module.sharded_table.name, module), module, path)
    return collection


def adopt(
    model: nn.Module, wanted: bool | Iterable[str], taken: Container[nn.Module], tied: set[Tensor]
) -> None:
    """Make tables of the model's embeddings, but for those that are `taken` by a collection.

    `wanted` is True for all that can be, or else the names of embeddings, or of modules that hold some.
    """
    every = {
        path: each for path, each in model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    }
    if isinstance(wanted, bool):
        chosen = every if wanted else {}
    else:
        chosen = _named(every, [wanted] if isinstance(wanted, str) else wanted)
    reasons = {path: _obstacle(module, tied) for path, module in chosen.items() if module not in taken}
    for path, reason in reasons.items():
        if reason is not None and wanted is not True:
            raise NotImplementedError(f"{path} cannot be a table: {reason}")
    for path, reason in reasons.items():
        if reason is None:
            table_for(chosen[path], _config(path or "model", chosen[path])).is_plain = True
            as_table_leaf(chosen[path])
        else:
            warnings.warn(f"{path} stays a dense layer, for your optimizer to train: {reason}", stacklevel=3)


def _named(every: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    chosen = {}
    for name in names:
        found = {path: module for path, module in every.items() if f"{path}.".startswith(f"{name}.")}
        if not found:
            raise ValueError(f'embeddings names "{name}", but the model\'s embeddings are {list(every)}')
        chosen.update(found)
    return chosen


def _obstacle(module: nn.Embedding | nn.EmbeddingBag, tied: set[Tensor]) -> str | None:
    if type(module) not in (nn.Embedding, nn.EmbeddingBag) or "weight" not in module._parameters:
        return "it is a subclass, or its weights are computed"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    if module.weight in tied:
        return "it shares its weights with another module"
    return None if module.weight.dtype in DTYPES else f"it is {module.weight.dtype}"
