"""The adapter for a model's own nn.Embedding and nn.EmbeddingBag modules."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.config import DTYPES, Table
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.leaves import TableLeaf, as_table_leaf
from trainpipe.tables.modules import mapped_weight
from trainpipe.tables.table import table_for

_SETTINGS = ("ids", "dtype", "min_count", "ttl")  # These are fields of Table.


def is_plain(module: nn.Module) -> bool:
    """Say whether it is an nn.Embedding or nn.EmbeddingBag that `shard` has made a table."""
    return isinstance(module, TableLeaf) and module.sharded_table.is_plain


def _as_it_is_now(config: Table, module: Any) -> Table:
    """Update the config from the module, which the user may have given another weight or dtype."""
    dtype = next(module.parameters()).dtype
    if dtype not in DTYPES:
        dtype = torch.float32
    return dataclasses.replace(config, rows=module.num_embeddings, dim=module.embedding_dim, dtype=dtype)


def describe(path: str, module: Any) -> Collection:
    # Without bounds, a table starts from the standard normal distribution, as torch's embeddings do.
    collection = Collection(path, module, starts=[None], plain=True)
    if "forward" in vars(module):
        collection.obstacle = "it has a forward of its own"
    collection.add(_as_it_is_now(module.sharded_table.config, module), module, path)
    return collection


def adopt(model: nn.Module, wanted: Any, taken: Container[nn.Module], tied: set[Tensor]) -> None:
    """Make tables of the model's embeddings, except for those that are `taken` by a collection.

    `wanted` is the `embeddings` of `shard`. A name stands for an embedding, or for all those in a module.
    """
    every = {
        path: each for path, each in model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    }
    settings: dict[str, dict[str, Any]] = {}
    named = set()
    # The settings of a module override those of the modules around it.
    for name, given in sorted(_by_name(wanted).items(), key=lambda item: len(item[0])):
        paths = [path for path in every if not name or f"{path}.".startswith(f"{name}.")]
        if name and not paths:
            raise ValueError(f'embeddings names "{name}", but the model\'s embeddings are {list(every)}')
        for path in paths:
            settings[path] = settings.get(path, {}) | _checked(name, given)
        if name or given:
            named.update(paths)

    configs = {}
    for path, module in every.items():
        if path not in settings or module in taken:
            continue
        if (reason := _obstacle(module, tied)) is None:
            fields: dict[str, Any] = {"dtype": module.weight.dtype} | settings[path]
            configs[module] = Table(path or "model", module.num_embeddings, module.embedding_dim, **fields)
        elif path in named:
            raise NotImplementedError(f"{path} cannot be a table: {reason}")
        else:
            warnings.warn(f"{path} stays a dense layer, for your optimizer to train: {reason}", stacklevel=3)
    for module, config in configs.items():
        _make_table(module, config)


def _by_name(wanted: Any) -> Mapping[str, Any]:
    """Return the settings by module name, where the empty name is the whole model's."""
    if isinstance(wanted, bool):
        if wanted:
            return {"": {}}
        return {}
    if isinstance(wanted, Mapping):
        return wanted
    names: Iterable[str] = [wanted] if isinstance(wanted, str) else wanted
    return {name: {} for name in names}


def _checked(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not set(given) <= set(_SETTINGS):
        raise ValueError(
            f'embeddings gives {given!r} for "{name}"; it takes a dict with any of {", ".join(_SETTINGS)}'
        )
    return dict(given)


def _make_table(module: Any, config: Table) -> None:
    """Turn an embedding module into a table.

    Its parameter stays the same object, because the model or an optimizer may refer to it.
    """
    weight = module.weight
    if config.dtype != weight.dtype:
        module.result_dtype = weight.dtype
        weight.data = weight.data.to(config.dtype)
    table = table_for(module, config)
    table.is_plain = True
    as_table_leaf(module)
    if config.ids == "map":
        # New ids are initialised with the mean and the deviation of the module's present rows.
        mean = 0.0
        deviation = 1.0
        if not weight.is_meta:
            mean = weight.detach().float().mean().item()
            deviation = weight.detach().float().std(correction=0).item()
        mapped = mapped_weight(config, weight.device)
        mapped.normal_(mean, deviation)
        table.replace_rows(mapped.rows, is_whole=False)


def _obstacle(module: nn.Embedding | nn.EmbeddingBag, tied: set[Tensor]) -> str | None:
    if type(module) not in (nn.Embedding, nn.EmbeddingBag) or "weight" not in module._parameters:
        return "it is a subclass, or its weights are computed"
    if module.max_norm is not None or module.scale_grad_by_freq:
        return "it has max_norm or scale_grad_by_freq"
    if is_dtensor(module.weight):
        return "it is under fully_shard; list its weight in the `ignored_params` of that"
    if module.weight in tied:
        return "it shares its weights with another module"
    if module.weight.dtype in DTYPES:
        return None
    return f"it is {module.weight.dtype}"
