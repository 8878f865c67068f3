"""Modules that torchrec has sharded: their shards, their optimizer state and their learning rates.

torchrec plans, allocates and saves them. The pipeline looks rows up and updates them in place, because
the fused kernels update inside backward(), before a window's whole gradient is known.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D
from torchrec.modules.fp_embedding_modules import apply_feature_processors_to_kjt

from batches import Jagged
from trainpipe.tables import outputs, torchrec_private
from trainpipe.tables.discover import local, shard_parameters
from trainpipe.tables.discover.local import MAP_INSTEAD, TORCHREC_DTYPES, from_config, holder, hook_dicts
from trainpipe.tables.modules import outputs_of
from trainpipe.tables.optim.declarations import Declaration, declarations, declare, declared
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.optim.kinds import (
    NEEDS_WHOLE_ROWS,
    dense_form,
    is_ours,
    kind_of_fused,
    needs_whole_rows,
    row_optimizer,
    sparse_form,
)
from trainpipe.tables.spec import Collection, PlacedTable
from trainpipe.tables.store.row_store import Shard

# By parameter: where its steps are counted. torchrec's state has no place for that.
_records = WeakIdKeyDictionary()

# For a module that `shard` made: each table's parameter as it was before.
_known_origins: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def remember_origins(module: nn.Module, origins: dict[str, Tensor]) -> None:
    _known_origins[module] = origins


def _origins(module: Any) -> dict[str, Tensor]:
    """The unsharded parameters, where they are known: sharding forgets which tables were frozen."""
    by_sharding = getattr(module, "sharding_type_to_sharding_infos", {}).values()
    known = {info.embedding_config.name: info.param for infos in by_sharding for info in infos}
    return known | _known_origins.get(module, {})


def describe(path: str, module: Any, owner: Any) -> Collection:
    """`owner` is the DistributedModelParallel above the module, if any.

    Raises NotImplementedError for whatever would not equal the plain loop.
    """
    if type(module) not in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
        name = type(module).__name__
        if "ManagedCollision" in name:
            raise NotImplementedError(
                f"{path} is a {name}: sharded managed collision is not supported; {MAP_INSTEAD}"
            )
        raise NotImplementedError(
            f"{path} is a {name}: trainpipe does not support this kind of module when sharded"
        )
    if isinstance(torchrec_private.environment(module), ShardingEnv2D):
        raise NotImplementedError(f"{path} uses 2D sharding, whose replicas drift from the plain loop")
    pooled = isinstance(module, ShardedEmbeddingBagCollection)
    settings, of_sharder = torchrec_private.fused_settings(module), _sharder_settings(owner, pooled)
    weights, placed = module.state_dict(), []
    for config in torchrec_private.configs(module):
        try:
            placed.append(_place(path, module, config, weights))
            _require_untouched(placed[-1], getattr(module, holder(module))[config.name])
            _find_optimizer(placed[-1], module, settings[config.name], of_sharder)
        except (ValueError, NotImplementedError) as reason:
            raise NotImplementedError(f'table "{config.name}" of {path or "the model"}: {reason}') from None
    tables = [each.table for each in placed]
    if pooled:
        wrap = outputs.pooled(tables, torchrec=True)
    else:
        wrap = outputs.sequences(tables, torchrec=True, with_ids=torchrec_private.needs_indices(module))
    weighted, guard = torchrec_private.is_weighted(module), shard_parameters.RefusingReads()
    return Collection(path, module, placed, pooled, weighted, wrap, sharded=True, guard=guard)


def _sharder_settings(owner: Any, pooled: bool) -> dict[str, Any]:
    kind = EmbeddingBagCollection if pooled else EmbeddingCollection
    sharders = [sharder for sharder in getattr(owner, "sharders", []) if sharder.module_type is kind]
    return (sharders[-1].fused_params or {}) if sharders else {}


def _place(path: str, module: Any, config: Any, weights: dict[str, Any]) -> PlacedTable:
    plan, table = module.module_sharding_plan[config.name], from_config(config)
    if config.data_type.name not in TORCHREC_DTYPES:
        raise ValueError(f"{config.data_type.name} tables do not train; use float32, float16 or bfloat16")
    if plan.compute_kernel not in ("fused", "dense"):
        raise ValueError(
            f'the kernel "{plan.compute_kernel}" is not supported: no UVM caching, no key-value; use '
            "trainpipe.shard(model, device, cache=trainpipe.Cache(bytes))"
        )
    if plan.compute_kernel == "dense" and table.dtype != torch.float32:
        raise ValueError(
            f"torchrec's dense kernel does not round {table.dtype} stochastically; use trainpipe.shard"
        )
    key = f"{holder(module)}.{table.name}.weight"
    parameter = getattr(module, holder(module))[table.name].weight
    everyones = [] if plan.sharding_spec is None else plan.sharding_spec.shards
    return PlacedTable(
        table,
        f"{path}.{key}".lstrip("."),
        module,
        parameter,
        origin=_origins(module).get(table.name, parameter),
        shards=[Shard(at[0], at[1], tensor) for at, tensor in local_blocks(weights[key]) if len(tensor)],
        placement=_in_words(plan),
        replicated=plan.sharding_type == "data_parallel",
        on_fused_kernel=plan.compute_kernel == "fused",
        whole_rows=not any(shard.shard_offsets[1] for shard in everyones),
    )


def _require_untouched(placed: PlacedTable, table: nn.Module) -> None:
    """Lookups read the kernel's memory, and pass through neither the table's module nor its parameter."""
    parameter = placed.parameter
    if any(hook_dicts(table)) or has_gradient_hooks(parameter) or not isinstance(parameter, nn.Parameter):
        raise ValueError(
            "hooks, pruning and parametrizations do not work on a table that torchrec has sharded"
        )
    memory = range(parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes)
    if any(shard.weight.data_ptr() not in memory for shard in placed.shards):
        raise ValueError(
            "its parameter or its `.data` was replaced, which a sharded table does not follow; copy the "
            "values in with `copy_`, load_state_dict or checkpoint.scatter"
        )


def _in_words(plan: Any) -> str:
    if plan.sharding_type == "data_parallel":
        return "replicated on every rank"
    ranks = sorted(set(plan.ranks))
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{plan.sharding_type.replace('_', '-')} on {noun} {', '.join(map(str, ranks))}"


def whole_shape(value: Any) -> torch.Size:
    return value.metadata().size if hasattr(value, "local_shards") else value.shape


def local_blocks(value: Any) -> list[tuple[tuple[int, ...], Tensor]]:
    """The offsets and views of what this rank holds of a ShardedTensor, a DTensor or a plain tensor."""
    if hasattr(value, "to_local"):
        local = value.to_local()
        pairs = zip(local.local_offsets(), local.local_shards(), strict=True)
        return [(tuple(at), tensor.detach()) for at, tensor in pairs]
    if hasattr(value, "local_shards"):
        return [(tuple(s.metadata.shard_offsets), s.tensor.detach()) for s in value.local_shards()]
    return [((0, 0), value.detach())]


def _find_optimizer(
    placed: PlacedTable, module: Any, settings: dict[str, Any], of_sharder: dict[str, Any]
) -> None:
    choices = declarations(placed.origin)
    # Where the origin is unknown, a declaration shows as settings that differ from the sharder's.
    was_declared = bool(choices) or any(
        settings.get(name) != of_sharder.get(name) for name in ("optimizer", "learning_rate")
    )
    placed.by_default = any(each.is_default for each in choices)
    name = settings["optimizer"].name if "optimizer" in settings else "EXACT_SGD"
    kind = kind_of_fused(name)
    if placed.on_fused_kernel:
        # apply_optimizer_in_backward means torch's defaults; anything else means fbgemm's.
        defaults = {} if was_declared else {"learning_rate": 0.01, "eps": 1e-8}
        if settings.get("weight_decay") and not _decays(kind, settings, was_declared):
            raise ValueError(f"fbgemm's {name} ignores this weight_decay; use trainpipe.shard")
        chosen = sparse_form(kind, f"the fused optimizer {name}", defaults | settings)
        placed.sparse, placed.lr = row_optimizer(chosen), chosen.lr
        if placed.sparse.initial_accumulator_value:
            raise ValueError("torchrec's fused kernels start their sums at 0; use trainpipe.shard")
        placed.by_default |= not settings.keys() & {"optimizer", "learning_rate"}
        _find_fused_state(placed, module)
    elif was_declared:
        placed.declaration = Declaration(*dense_form(kind, name, settings))
        if (
            is_ours(placed.declaration.optimizer_class)
            and row_optimizer(sparse_form(kind, name, settings)).is_lazy
        ):
            raise ValueError(
                f"on no fused kernel, {name} with its moments or weight_decay would move every row; use "
                "trainpipe.shard"
            )
        built = declared(placed.parameter)
        placed.lr = float((built[0].defaults if built else placed.declaration.settings)["lr"])
        if placed.replicated:  # so that all replicas of one width share an update
            unbuilt = local.row_optimizer_like(placed.declaration, placed.table.dtype)
            rule = local.row_optimizer_of(placed.parameter) if built else unbuilt
            placed.sparse = None if rule is None or rule.is_lazy else rule
    elif "optimizer" in of_sharder:
        warnings.warn(
            f'table "{placed.table.name}" is on no fused kernel, so fused_params do not reach it and it is '
            "left to the dense optimizer; apply_optimizer_in_backward holds under every plan",
            stacklevel=8,
        )
    if placed.lr is not None and needs_whole_rows(kind) and not placed.whole_rows:
        raise ValueError(NEEDS_WHOLE_ROWS)


def _decays(kind: str | None, settings: dict[str, Any], was_declared: bool) -> bool:
    """torchrec's RowWiseAdagrad class means L2, though fbgemm does nothing without a mode."""
    has_mode = was_declared or getattr(settings.get("weight_decay_mode"), "name", "NONE") != "NONE"
    return kind in ("adamw", "partial_rowwise_adam") or (kind == "rowwise_adagrad" and has_mode)


def _find_fused_state(placed: PlacedTable, module: Any) -> None:
    """The rows step on torchrec's own state, so that its optimizer's `state_dict` stays true."""
    assert placed.sparse is not None
    key = f"{holder(module)}.{placed.table.name}.weight"
    placed.record = _records.setdefault(placed.parameter, {})
    for _, optimizer in module.fused_optimizer.optimizers:
        if key not in optimizer.params:
            continue
        placed.fused_optimizer = optimizer
        state = optimizer.state[optimizer.params[key]]
        for each in placed.sparse.state:
            whole = state[f"{placed.table.name}.{each.fused_name}"]
            # torchrec keeps row-wise state as a vector.
            blocks = {(*at, 0)[:2]: t if t.dim() == 2 else t[:, None] for at, t in local_blocks(whole)}
            for shard in placed.shards:
                if (shard.row, shard.column) in blocks:
                    shard.state[each.name] = blocks[shard.row, shard.column]


def take_over(collection: Collection) -> None:
    """Put back what torchrec drops, so that the module trains and predicts as the unsharded one would."""
    for placed in collection.tables:
        spread = not placed.replicated and torchrec_private.environment(collection.module).world_size > 1
        shard_parameters.adopt(placed.parameter, placed.table.name, placed.origin.requires_grad, spread)
        # It drops the declared optimizer of a replicated or dense-kernel table.
        if placed.declaration is not None and placed.shards and not declared(placed.parameter):
            declare(placed.parameter, [placed.declaration])
    vars(collection.module).setdefault("forward", functools.partial(_as_unsharded, collection.module))


def take_over_processors(module: Any) -> None:
    """torchrec runs them on the owning rank, inside its own lookup. We run them before, as unsharded."""
    vars(module).setdefault("forward", functools.partial(_process_and_look_up, module))


def _process_and_look_up(module: Any, features: Any) -> Any:
    processors, collection = torchrec_private.processors_and_collection(module)
    features = features.to_torchrec() if isinstance(features, Jagged) else features
    if isinstance(processors, nn.ModuleDict):
        return collection(apply_feature_processors_to_kjt(features, processors))
    return collection(processors(features))


def _as_unsharded(module: Any, features: Any) -> Any:
    """Outside the pipeline torchrec looks up, and must give what the dense layers were trained on.

    Left alone it orders the output's columns by the plan, and applies weights to unweighted tables.
    """
    if isinstance(features, Jagged):
        features = features.to_torchrec()
    if not isinstance(module, ShardedEmbeddingBagCollection):
        return type(module).forward(module, features)
    if not torchrec_private.is_weighted(module) and features.weights_or_none() is not None:
        features = torchrec_private.without_weights(features)
    result = type(module).forward(module, features)
    tables = [from_config(config) for config in torchrec_private.configs(module)]
    names = [output.name for output in outputs_of(tables)]
    if torchrec_private.output_names(module) == names:
        return result
    by_name = result.wait().to_dict()
    return outputs.pooled(tables, torchrec=True)(torch.cat([by_name[name] for name in names], dim=1))
