"""Unsharded table modules, ours or torchrec's: what they hold, and whether the pipeline can serve them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.ranks import world_size
from trainpipe.tables import outputs
from trainpipe.tables.discover.blocks import in_words
from trainpipe.tables.held.holding import Holding
from trainpipe.tables.held.modules import Held, HeldEmbedding, HeldEmbeddingBag, holding_of
from trainpipe.tables.held.parameters import RefusingReads
from trainpipe.tables.modules import DTYPES, EmbeddingBags, Embeddings, Table
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import Declaration, declarations, declared
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.optim.kinds import is_ours, kind_of, row_optimizer, sparse_form
from trainpipe.tables.optim.plain import HALF
from trainpipe.tables.random import Bounds
from trainpipe.tables.spec import Collection, DenseTable, PlacedTable
from trainpipe.tables.store.row_store import Column, Shard

TORCHREC_DTYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
MAP_INSTEAD = 'use trainpipe.Table(name, rows, dim, ids="map") in trainpipe.EmbeddingBags or Embeddings'
_LEAVES = (nn.Embedding, nn.EmbeddingBag, HeldEmbedding, HeldEmbeddingBag)


def _base_class(module: nn.Module) -> Any:
    classes = [EmbeddingBags, Embeddings]
    if torchrec := sys.modules.get("torchrec.modules.embedding_modules"):
        classes += [torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection]
    return next((base for base in classes if isinstance(module, base)), None)


def is_plain(module: nn.Module) -> bool:
    """Whether it is an nn.Embedding or nn.EmbeddingBag that `shard` has made a table."""
    return isinstance(module, Held) and module.holding.on_its_own


def is_local(module: nn.Module) -> bool:
    return _base_class(module) is not None or is_plain(module)


def holder(module: Any) -> str:
    """The attribute under which a collection keeps one submodule a table."""
    return "embedding_bags" if hasattr(module, "embedding_bags") else "embeddings"


def leaves(module: Any) -> Mapping[str, Any]:
    """By table name, the modules that have the weights."""
    return {module.holding.name: module} if is_plain(module) else getattr(module, holder(module))


def leaf_path(path: str, module: Any, table: str) -> str:
    return path if is_plain(module) else f"{path}.{holder(module)}.{table}".lstrip(".")


def tables_of(module: Any) -> list[Table]:
    if isinstance(module, (EmbeddingBags, Embeddings)):
        return list(module.tables)
    if is_plain(module):
        dtype = next(module.parameters()).dtype
        sizes = module.num_embeddings, module.embedding_dim
        return [Table(module.holding.name, *sizes, dtype=dtype if dtype in DTYPES else torch.float32)]
    return [from_config(config) for config in _configs(module)]


def from_config(config: Any) -> Table:
    pooling = "mean" if hasattr(config, "pooling") and config.pooling.name == "MEAN" else "sum"
    sizes, dtype = (config.num_embeddings, config.embedding_dim), TORCHREC_DTYPES.get(config.data_type.name)
    return Table(config.name, *sizes, tuple(config.feature_names), pooling, dtype=dtype or torch.float32)


def starts(module: Any) -> list[Bounds | Callable[[Tensor], Any]]:
    """How each table's weights start: by a distribution that we know, or by the user's function."""
    if isinstance(module, (EmbeddingBags, Embeddings)):
        return [(-table.bound, table.bound) for table in module.tables]
    if is_plain(module):
        return [None]
    found = []
    for function in (config.init_fn for config in _configs(module)):
        uniform = isinstance(function, functools.partial) and function.func is nn.init.uniform_
        found.append(
            (function.keywords.get("a", 0.0), function.keywords.get("b", 1.0)) if uniform else function
        )
    return found


def _configs(module: Any) -> list[Any]:
    if holder(module) == "embedding_bags":
        return module.embedding_bag_configs()
    return module.embedding_configs()


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {name: table.weight for name, table in leaves(module).items()}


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


def obstacle(module: nn.Module, tied: set[Tensor], declared_yet: bool = True) -> str | None:
    """Why the module must run its own forward, as part of the dense network. That is exact too."""
    plain = is_plain(module)
    if "forward" in vars(module) or not (plain or type(module).forward is _base_class(module).forward):
        return "it has a forward of its own"
    for table, (name, leaf) in zip(tables_of(module), leaves(module).items(), strict=True):
        wrapped = type(leaf) not in _LEAVES or "weight" not in leaf._parameters
        if wrapped or (any(hook_dicts(leaf)) and not plain):  # a plain one is called, hooks and all
            return f'table "{name}" is wrapped or has hooks'
        if has_gradient_hooks(leaf.weight):
            return f'table "{name}" has a gradient hook'
        if not leaf.weight.is_contiguous():
            return f'table "{name}" is not contiguous'
        sparse = not declared_yet or row_optimizer_of(leaf.weight) is not None
        if (
            leaf.scale_grad_by_freq
            or leaf.max_norm is not None
            or (leaf.padding_idx is not None and not plain)
        ):
            return f'table "{name}" has options of its own'
        if leaf.sparse and not sparse:
            return f'table "{name}" has options of its own: its optimizer expects a sparse gradient'
        dtype, half = leaf.weight.dtype, leaf.weight.dtype in HALF and table.dtype in HALF
        if (dtype != table.dtype and not (half and not declared_yet)) or (
            half and not sparse and not _keyed(leaf)
        ):
            return f'table "{name}" is {dtype}'
        if leaf.weight in tied:
            return f'table "{name}" shares its weights with another module'
    return None


def _keyed(leaf: nn.Module) -> bool:
    return isinstance(leaf, Held) and leaf.holding.keyed is not None


def describe(path: str, module: Any, ranks: int) -> Collection:
    tables, found = tables_of(module), leaves(module)
    placed = [
        _place(table, f"{leaf_path(path, module, table.name)}.weight", module, found[table.name], ranks)
        for table in tables
    ]
    guard = None if all(each.holding is None or each.holding.is_whole for each in placed) else RefusingReads()
    if is_plain(module):
        return Collection(path, module, placed, False, False, list, guard=guard, plain=True)
    pooled, torchrec = holder(module) == "embedding_bags", not isinstance(module, (EmbeddingBags, Embeddings))
    if pooled:
        wrap = outputs.pooled(tables, torchrec)
    else:
        wrap = outputs.sequences(tables, torchrec, with_ids=torchrec and module.need_indices())
    return Collection(path, module, placed, pooled, is_weighted(module), wrap, guard=guard)


def effective_declarations(weight: Tensor) -> list[Declaration]:
    """Those that have an instance; failing that, the first, as a class that can be built."""
    found = declarations(weight)
    return [each for each in found if each.instance is not None] or [each.plain() for each in found[:1]]


def _place(table: Table, name: str, module: nn.Module, leaf: Any, ranks: int) -> PlacedTable:
    weight, holding = leaf.weight, holding_of(leaf)
    shards, where = [Shard(0, 0, weight.detach())], "replicated on every rank" if ranks > 1 else "local"
    placed = PlacedTable(table, name, module, weight, weight, shards, where, ranks > 1, holding=holding)
    if (chosen := _only_declaration(weight)) is not None:
        placed.lr, placed.by_default = _first_rate(chosen), chosen.is_default
        placed.sparse = row_optimizer_of(weight)
    if holding is not None and holding.blocks:
        own, placed.placement, placed.replicated = holding.own, in_words(holding.blocks), False
        placed.shards = [] if own is None else [Shard(own.rows.start, own.columns.start, weight.detach())]
        placed.whole_rows = not any(block.columns.start for block in holding.blocks)
    if holding is not None and not holding.is_whole:
        _require_as_it_was_housed(placed, holding, ranks)
    return placed


def _require_as_it_was_housed(placed: PlacedTable, holding: Holding, ranks: int) -> None:
    own, weight, reason = holding.own, placed.parameter, None
    if placed.replicated or (holding.blocks and ranks != world_size()):
        reason = "it has not been sharded over the ranks that are to train it; see trainpipe.shard"
    elif placed.sparse is None and declarations(weight):
        reason = "it is sharded, mapped or cached, and so needs one table optimizer, without step hooks"
    elif (holding.cache is not None and weight.data_ptr() != holding.cache.home.slots.weight.data_ptr()) or (
        len(weight) != (0 if holding.keyed is not None else len(own.rows) if own else len(weight))
    ):
        reason = "its parameter or its `.data` was replaced; copy values in with `copy_` or load_state_dict"
    if reason is not None:
        raise NotImplementedError(f'table "{placed.table.name}": {reason}')


def describe_unserved(path: str, module: Any) -> list[DenseTable]:
    """Its tables that are one parameter each. Pruning or a parametrization gives that another name."""
    found = []
    for table in tables_of(module):
        named = list(leaves(module)[table.name].named_parameters(leaf_path(path, module, table.name)))
        if len(named) == 1:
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


def row_optimizer_of(weight: Tensor) -> RowOptimizer | None:
    """The one that gives what the declared optimizer would.

    None for torch's Adam and the like, or with step hooks: those get a dense gradient, and step by
    themselves.
    """
    chosen = _only_declaration(weight)
    return None if chosen is None else row_optimizer_like(chosen, weight.dtype)


def row_optimizer_like(chosen: Declaration, dtype: torch.dtype) -> RowOptimizer | None:
    """The same, for a declaration that is not on its parameter yet."""
    instance, ours = chosen.instance, is_ours(chosen.optimizer_class)
    if instance is not None and (instance._optimizer_step_pre_hooks or instance._optimizer_step_post_hooks):
        return None
    with suppress(ValueError):
        rule = row_optimizer(sparse_form(kind_of(chosen.optimizer_class), "", chosen.settings))
        if ours or not (rule.weight_decay or dtype in HALF):
            return rule
    return None


def state_columns(rule: RowOptimizer, width: int) -> dict[str, Column]:
    first_value = rule.initial_accumulator_value
    return {
        each.name: Column(1 if each.row_wise else width, torch.float32, first_value) for each in rule.state
    }


def take_state(tables: Iterable[PlacedTable]) -> None:
    """The rows step on the declared optimizer's own state, so that its `state_dict` stays true."""
    for placed in tables:
        if placed.sparse is None or placed.on_fused_kernel:
            continue
        weight, keyed, holding = placed.parameter, placed.keyed, placed.holding
        placed.record = state = declared(weight)[0].state[weight]
        columns = state_columns(placed.sparse, weight.shape[1])
        for name, column in columns.items():
            shape = len(weight), column.width
            if name not in state:  # torch's SparseAdam makes its state at its first step
                state[name] = weight.new_zeros(shape, dtype=torch.float32)
            if state[name].shape != shape:
                raise ValueError(
                    f'the optimizer\'s {name} of table "{placed.table.name}" has shape '
                    f"{list(state[name].shape)}, but {list(shape)} is needed"
                )
            state[name] = state[name].float().contiguous()  # as the kernels take it, whatever was loaded
        if placed.counts_steps:
            state.setdefault("step", 0)
        if keyed is not None:
            keyed.keep_state(columns)
            continue
        if holding is not None and holding.cache is not None:  # `load_state_dict` gives it other tensors
            for name, home in holding.cache.home.slots.state.items():
                state[name] = home if home.data_ptr() == state[name].data_ptr() else home.copy_(state[name])
        for shard in placed.shards:
            shard.state = {name: state[name] for name in columns}
