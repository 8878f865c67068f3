"""The local engine: unsharded table modules, ours or torchrec's, served from plain tensors."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.tables import outputs
from trainpipe.tables.modules import EmbeddingBags, Embeddings, Table
from trainpipe.tables.optimizers import (
    Rate,
    TableOptimizer,
    declared,
    group_of,
    kind_of,
    schedule_group,
    sparse_form,
)
from trainpipe.tables.spec import Collection, Placed, Shard
from trainpipe.tables.store.memory import end_to_end, on_huge_pages


def _base_class(module: nn.Module) -> Any:
    classes = [EmbeddingBags, Embeddings]
    if torchrec := sys.modules.get("torchrec.modules.embedding_modules"):
        classes += [torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection]
    return next((base for base in classes if isinstance(module, base)), None)


def is_local(module: nn.Module) -> bool:
    return _base_class(module) is not None


def holder(module: Any) -> str:
    """The attribute under which a table module keeps one submodule a table."""
    return "embedding_bags" if hasattr(module, "embedding_bags") else "embeddings"


def tables_of(module: Any) -> list[Table]:
    if isinstance(module, (EmbeddingBags, Embeddings)):
        return list(module.tables)
    return [from_config(config) for config in _configs(module)]


def from_config(config: Any) -> Table:
    mean = hasattr(config, "pooling") and config.pooling.name == "MEAN"
    features = tuple(config.feature_names)
    return Table(
        config.name, config.num_embeddings, config.embedding_dim, features, "mean" if mean else "sum"
    )


def initialisers(module: Any) -> list[Callable[[Tensor], Any]]:
    if isinstance(module, (EmbeddingBags, Embeddings)):
        return [functools.partial(nn.init.uniform_, a=-table.bound, b=table.bound) for table in module.tables]
    return [config.init_fn for config in _configs(module)]


def _configs(module: Any) -> list[Any]:
    return (
        module.embedding_bag_configs() if holder(module) == "embedding_bags" else module.embedding_configs()
    )


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {name: table.weight for name, table in getattr(module, holder(module)).items()}


def is_weighted(module: Any) -> bool:
    return module.is_weighted() if hasattr(module, "is_weighted") else getattr(module, "weighted", False)


def obstacle(module: nn.Module, tied: set[Tensor]) -> str | None:
    """Why the module must run its own forward, as part of the dense network. That is exact too."""
    if type(module).forward is not _base_class(module).forward or "forward" in vars(module):
        return "it has a forward of its own"
    for name, table in getattr(module, holder(module)).items():
        if (
            type(table) not in (nn.EmbeddingBag, nn.Embedding)
            or table._forward_hooks
            or table._forward_pre_hooks
        ):
            return f'table "{name}" is wrapped or has hooks'
        if table.sparse or table.scale_grad_by_freq or (table.padding_idx, table.max_norm) != (None, None):
            return f'table "{name}" has options of its own'
        if table.weight.dtype != torch.float32:
            return f'table "{name}" is {table.weight.dtype}'
        if table.weight in tied:
            return f'table "{name}" shares its weights with another module'
    return None


def collect(path: str, module: nn.Module, replicated: bool) -> Collection:
    tables, weights, inner = tables_of(module), weights_of(module), holder(module)
    placed = [
        _place(
            module, table, f"{path}.{inner}.{table.name}.weight".lstrip("."), weights[table.name], replicated
        )
        for table in tables
    ]
    _pack(placed)
    torchrec = not isinstance(module, (EmbeddingBags, Embeddings))
    if pooled := inner == "embedding_bags":
        wrap = outputs.pooled(tables, torchrec)
    else:
        wrap = outputs.sequences(tables, torchrec, torchrec and module.need_indices())  # type: ignore[operator]
    return Collection(path, module, placed, pooled, is_weighted(module), wrap, refresh=_Keeper(placed))


def _place(module: nn.Module, table: Table, name: str, weight: nn.Parameter, replicated: bool) -> Placed:
    where = "replicated on every rank" if replicated else "local"
    placed = Placed(table, name, weight, weight, [Shard(0, 0, weight.detach())], where, replicated)
    if len(optimizers := declared(weight)) == 1:
        optimizer = optimizers[0]
        lr = float(optimizer.param_groups[0].get("initial_lr", optimizer.param_groups[0]["lr"]))
        own = schedule_group(module, table.name, lr)
        placed.rate = Rate(lr, [lambda: own, group_of(optimizer)])
        placed.sparse = None if replicated else _sparse_form(optimizer)
        if placed.sparse is not None and placed.sparse.kind != "sgd":
            placed.shards[0].state = optimizer.state[weight]["sum"]
    return placed


def _sparse_form(optimizer: torch.optim.Optimizer) -> TableOptimizer | None:
    """None for Adam and the like: those get the table's dense gradient and step by themselves."""
    settings = optimizer.param_groups[0] | {"initial_accumulator_value": 0}  # its sums have that in them
    with suppress(ValueError):
        return sparse_form(kind_of(type(optimizer)), "", settings)
    return None


def _pack(tables: list[Placed]) -> None:
    """Put tables that can share a lookup and an update end to end in memory."""
    alike = defaultdict(list)
    for placed in tables:
        rule = placed.sparse and (placed.sparse.kind, placed.sparse.eps)
        alike[placed.table.dim, rule, placed.parameter.requires_grad].append(placed)
    for group in alike.values():
        for attribute in ("weight", "state"):
            old = [getattr(placed.shards[0], attribute) for placed in group]
            if old[0] is None or end_to_end(old):
                continue
            rows = [len(tensor) for tensor in old]
            flat = on_huge_pages(old[0].new_empty(sum(rows), old[0].shape[1]))
            del old  # each old table is freed as soon as it has been copied
            for placed, view in zip(group, flat.split(rows), strict=True):
                setattr(placed.shards[0], attribute, view)
                _adopt(placed)


def _adopt(placed: Placed) -> None:
    """Make the module's weights and its optimizer's sums the shard's memory, keeping their values."""
    shard, weight = placed.shards[0], placed.parameter
    if weight.data_ptr() != shard.weight.data_ptr():
        weight.data = shard.weight.copy_(weight.detach())
    if shard.state is not None and (state := declared(weight)[0].state[weight])["sum"] is not shard.state:
        state["sum"] = shard.state.copy_(state["sum"])


class _Keeper:
    """Notices when the user has replaced a table's memory, or loaded its optimizer, and adopts it again."""

    def __init__(self, tables: list[Placed]) -> None:
        self._tables, self._weights = tables, [placed.parameter for placed in tables]
        self._addresses = [placed.shards[0].weight.data_ptr() for placed in tables]
        self._optimizers = [declared(p.parameter)[0] for p in tables if p.shards[0].state is not None]
        self._states = [optimizer.state for optimizer in self._optimizers]

    def __call__(self) -> None:
        states = [optimizer.state for optimizer in self._optimizers]
        if list(map(Tensor.data_ptr, self._weights)) != self._addresses or any(
            map(is_not, states, self._states)
        ):
            self._states = states
            for placed in self._tables:
                _adopt(placed)
