"""Unsharded table modules, ours or torchrec's: what they hold, and whether the pipeline can serve them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.tables import outputs
from trainpipe.tables.modules import EmbeddingBags, Embeddings, Table
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import Declaration, declarations, declared
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.optim.kinds import kind_of, row_optimizer, sparse_form
from trainpipe.tables.spec import Collection, DenseTable, PlacedTable, Shard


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
    if holder(module) == "embedding_bags":
        return module.embedding_bag_configs()
    return module.embedding_configs()


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {name: table.weight for name, table in getattr(module, holder(module)).items()}


def by_table(given: Any, names: list[str], argument: str) -> dict[str, Any]:
    """An argument of `shard` by table name. It is None, one value for all tables, or such a dict already."""
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f'{argument} names "{unknown[0]}", but the tables are {names}')
    return dict(given)


def is_weighted(module: Any) -> bool:
    return module.is_weighted() if hasattr(module, "is_weighted") else getattr(module, "weighted", False)


def hook_dicts(module: nn.Module) -> list[Any]:
    """Those of the hooks that run when the module is called."""
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]


def obstacle(module: nn.Module, tied: set[Tensor]) -> str | None:
    """Why the module must run its own forward, as part of the dense network. That is exact too."""
    if type(module).forward is not _base_class(module).forward or "forward" in vars(module):
        return "it has a forward of its own"
    for name, table in getattr(module, holder(module)).items():
        if any(hook_dicts(table)) or type(table) not in (nn.EmbeddingBag, nn.Embedding):
            return f'table "{name}" is wrapped or has hooks'
        if has_gradient_hooks(table.weight):
            return f'table "{name}" has a gradient hook'
        if not table.weight.is_contiguous():
            return f'table "{name}" is not contiguous'
        if table.sparse or table.scale_grad_by_freq or (table.padding_idx, table.max_norm) != (None, None):
            return f'table "{name}" has options of its own'
        if table.weight.dtype != torch.float32:
            return f'table "{name}" is {table.weight.dtype}'
        if table.weight in tied:
            return f'table "{name}" shares its weights with another module'
    return None


def describe(path: str, module: Any, replicated: bool) -> Collection:
    tables, weights, inner = tables_of(module), weights_of(module), holder(module)
    placed = []
    for table in tables:
        name = f"{path}.{inner}.{table.name}.weight".lstrip(".")
        placed.append(_place(table, name, weights[table.name], replicated))
    pooled, torchrec = inner == "embedding_bags", not isinstance(module, (EmbeddingBags, Embeddings))
    if pooled:
        wrap = outputs.pooled(tables, torchrec)
    else:
        wrap = outputs.sequences(tables, torchrec, with_ids=torchrec and module.need_indices())
    return Collection(path, module, placed, pooled, is_weighted(module), wrap)


def effective_declarations(weight: Tensor) -> list[Declaration]:
    """Those that have an instance; failing that, the first, as a class that can be built."""
    found = declarations(weight)
    return [each for each in found if each.instance is not None] or [each.plain() for each in found[:1]]


def _place(table: Table, name: str, weight: nn.Parameter, replicated: bool) -> PlacedTable:
    where = "replicated on every rank" if replicated else "local"
    placed = PlacedTable(table, name, weight, weight, [Shard(0, 0, weight.detach())], where, replicated)
    if (chosen := _only_declaration(weight)) is not None:
        placed.lr, placed.by_default = _first_rate(chosen), chosen.is_default
        # A replica's gradient is summed over the ranks, and so is dense anyway.
        placed.sparse = None if replicated else _row_optimizer(chosen)
    return placed


def describe_unserved(path: str, module: Any) -> list[DenseTable]:
    """Its tables that are one parameter each. Pruning or a parametrization gives that another name."""
    found = []
    for table in tables_of(module):
        inner = f"{holder(module)}.{table.name}"
        if (
            len(named := list(module.get_submodule(inner).named_parameters(f"{path}.{inner}".lstrip("."))))
            == 1
        ):
            name, parameter = named[0]
            chosen = _only_declaration(parameter)
            found.append(DenseTable(table, name, module, parameter, chosen and _first_rate(chosen)))
    return found


def _only_declaration(weight: Tensor) -> Declaration | None:
    """With the settings that its instance has now."""
    if len(found := effective_declarations(weight)) != 1:
        return None
    if (instance := found[0].instance) is None:
        return found[0]
    return found[0]._replace(settings=type(found[0].settings)(instance.param_groups[0]))


def _first_rate(chosen: Declaration) -> float:
    """A scheduler may have moved it already."""
    return float(chosen.settings.get("initial_lr", chosen.settings["lr"]))


def _row_optimizer(chosen: Declaration) -> RowOptimizer | None:
    """None for Adam and the like, or with step hooks: those get a dense gradient, and step by themselves."""
    instance = chosen.instance
    if instance is not None and (instance._optimizer_step_pre_hooks or instance._optimizer_step_post_hooks):
        return None
    settings = chosen.settings | {"initial_accumulator_value": 0}  # the optimizer's sums have that in them
    with suppress(ValueError):
        return row_optimizer(sparse_form(kind_of(chosen.optimizer_class), "", settings))
    return None


def take_over(collection: Collection) -> None:
    """The rows step on the declared optimizer's own state, so that its `state_dict` stays true."""
    for placed in collection.tables:
        if placed.sparse is not None and placed.sparse.state:
            state = declared(placed.parameter)[0].state[placed.parameter]
            placed.shards[0].state = {each.name: state[each.name] for each in placed.sparse.state}
