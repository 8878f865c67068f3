"""The torchrec engine: finds the shards, optimizer state and learning rates of sharded modules.

torchrec plans, allocates and saves them. The pipeline looks rows up and updates them in place, because
the fused kernels update inside backward(), before a window's whole gradient is known.

This is the only file that reads torchrec's private names. tests/trainpipe/tables/test_sharded.py lists them.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D

from batches import Jagged
from trainpipe.tables import outputs
from trainpipe.tables.discover.local import from_config, holder
from trainpipe.tables.modules import outputs_of
from trainpipe.tables.optimizers import (
    NEEDS_WHOLE_ROWS,
    Rate,
    declare,
    declared,
    declared_classes,
    dense_form,
    group_of,
    schedule_group,
    sparse_form,
)
from trainpipe.tables.spec import Collection, Placed, Shard

_FUSED_KINDS = {"EXACT_SGD": "sgd", "EXACT_ADAGRAD": "adagrad", "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad"}
_REFUSED = {"ManagedCollision": "managed collision", "FeatureProcessed": "feature processors"}


def process_group(module: Any) -> dist.ProcessGroup | None:
    return getattr(getattr(module, "_env", None), "process_group", None)


def collect(path: str, module: Any, owner: Any) -> Collection:
    """`owner` is the DistributedModelParallel above the module, if any.

    Raises NotImplementedError for whatever would not equal the plain loop.
    """
    if type(module) not in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
        name = type(module).__name__
        feature = next((feature for part, feature in _REFUSED.items() if part in name), "this kind of module")
        raise NotImplementedError(f"{path} is a {name}: trainpipe does not support {feature} when sharded")
    if isinstance(module._env, ShardingEnv2D):
        raise NotImplementedError(f"{path} uses 2D sharding, whose replicas drift from the plain loop")
    pooled = isinstance(module, ShardedEmbeddingBagCollection)
    settings, common = _table_settings(module), _sharder_settings(owner, pooled)
    weights, placed = module.state_dict(), []
    for name, config in module._table_name_to_config.items():
        try:
            placed.append(_place(path, module, config, weights))
            _find_optimizer(placed[-1], module, settings[name], common)
        except (ValueError, NotImplementedError) as reason:
            raise NotImplementedError(f'table "{name}" of {path or "the model"}: {reason}') from None
    tables = [table.table for table in placed]
    wrap = outputs.pooled(tables, True) if pooled else outputs.sequences(tables, True, module._need_indices)
    vars(module).setdefault("forward", functools.partial(_as_unsharded, module))
    return Collection(path, module, placed, pooled, pooled and module._is_weighted, wrap, sharded=True)


def _as_unsharded(module: Any, features: Any) -> Any:
    """Outside the pipeline torchrec looks up, and must give what the dense layers were trained on.

    Left alone it orders the output's columns by the plan, and applies weights to unweighted tables.
    """
    pooled = isinstance(module, ShardedEmbeddingBagCollection)
    if isinstance(features, Jagged):
        features = features.to_torchrec()
    if pooled and not module._is_weighted and getattr(features, "_weights", None) is not None:
        features = features.to(features.device())  # a new object on the same tensors
        features._weights = features._jt_dict = None
    result = type(module).forward(module, features)
    tables = [from_config(config) for config in module._table_name_to_config.values()]
    names = [output.name for output in outputs_of(tables)]
    if not pooled or module._embedding_names == names:
        return result
    by_name = result.wait().to_dict()
    return outputs.pooled(tables, True)(torch.cat([by_name[name] for name in names], dim=1))


def _table_settings(module: Any) -> dict[str, dict[str, Any]]:
    """The sharder's fused_params, overlaid with what was declared for each table."""
    shardings = getattr(module, "_embedding_shardings", None) or module._sharding_type_to_sharding.values()
    return {
        table.name: table.fused_params or {}
        for sharding in shardings
        for groups in sharding._grouped_embedding_configs_per_rank
        for group in groups
        for table in group.embedding_tables
    }


def _sharder_settings(owner: Any, pooled: bool) -> dict[str, Any]:
    kind = EmbeddingBagCollection if pooled else EmbeddingCollection
    sharders = [sharder for sharder in getattr(owner, "sharders", []) if sharder.module_type is kind]
    return (sharders and sharders[-1].fused_params) or {}


def _origins(module: Any) -> dict[str, Tensor]:
    """The unsharded parameters, where they are known: sharding forgets which tables were frozen."""
    groups = getattr(module, "sharding_type_to_sharding_infos", {}).values()
    known = {info.embedding_config.name: info.param for infos in groups for info in infos}
    return known | getattr(module, "_trainpipe_origins", {})


def _place(path: str, module: Any, config: Any, weights: dict[str, Any]) -> Placed:
    plan, table = module.module_sharding_plan[config.name], from_config(config)
    if config.data_type.name != "FP32":
        kind = {"FP16": "float16", "BF16": "bfloat16"}.get(config.data_type.name, config.data_type.name)
        raise ValueError(f"{kind} tables round every update; use float32")
    if plan.compute_kernel not in ("fused", "dense"):
        raise ValueError(f'the kernel "{plan.compute_kernel}" is not supported: no UVM caching, no key-value')
    key = f"{holder(module)}.{table.name}.weight"
    parameter = getattr(module, holder(module))[table.name].weight
    shards = [Shard(at[0], at[1], tensor) for at, tensor in local_blocks(weights[key]) if len(tensor)]
    origin, replicated = _origins(module).get(table.name, parameter), plan.sharding_type == "data_parallel"
    _make_freezable(parameter, origin.requires_grad)
    return Placed(table, f"{path}.{key}".lstrip("."), parameter, origin, shards, _describe(plan), replicated)


class _Freezable(TableBatchedEmbeddingSlice):
    """torchrec's parameters are views, whose flag torch does not let anyone change."""

    __slots__ = ()
    _trainpipe_trains: bool

    @property
    def requires_grad(self) -> bool:
        return self._trainpipe_trains

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        self.__dict__["_trainpipe_trains"] = trains

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self


def _make_freezable(parameter: Any, trains: bool) -> None:
    if "_trainpipe_trains" not in vars(parameter):
        vars(parameter)["_trainpipe_trains"] = trains
        if type(parameter) is TableBatchedEmbeddingSlice:
            parameter.__class__ = _Freezable
        parameter.requires_grad_(trains)


def _describe(plan: Any) -> str:
    if plan.sharding_type == "data_parallel":
        return "replicated on every rank"
    ranks = sorted(set(plan.ranks))
    return (
        f"{plan.sharding_type.replace('_', '-')} on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    )


def whole_shape(value: Any) -> torch.Size:
    return value.metadata().size if hasattr(value, "local_shards") else value.shape


def local_blocks(value: Any) -> list[tuple[tuple[int, ...], Tensor]]:
    """The offsets and views of what this rank holds of a ShardedTensor, a DTensor or a plain tensor."""
    if hasattr(value, "to_local"):
        local = value.to_local()
        return [
            (tuple(at), t.detach()) for at, t in zip(local.local_offsets(), local.local_shards(), strict=True)
        ]
    if hasattr(value, "local_shards"):
        return [(tuple(s.metadata.shard_offsets), s.tensor.detach()) for s in value.local_shards()]
    return [((0, 0), value.detach())]


def _find_optimizer(placed: Placed, module: Any, settings: dict[str, Any], common: dict[str, Any]) -> None:
    plan = module.module_sharding_plan[placed.table.name]
    chosen = bool(declared_classes(placed.origin)) or any(
        settings.get(name) != common.get(name) for name in ("optimizer", "learning_rate")
    )
    name = settings["optimizer"].name if "optimizer" in settings else "EXACT_SGD"
    kind = _FUSED_KINDS.get(name)
    if plan.compute_kernel == "fused":
        # apply_optimizer_in_backward means torch's defaults; anything else means fbgemm's.
        defaults = {} if chosen else {"learning_rate": 0.01, "eps": 1e-8}
        placed.sparse = sparse_form(kind, f"the fused optimizer {name}", defaults | settings)
        placed.unconfigured = not settings.keys() & {"optimizer", "learning_rate"}
        _bind_fused(placed, module, placed.sparse.lr)
    elif chosen:
        _bind_dense(placed, module, *dense_form(kind, name, settings))
    elif "optimizer" in common:
        warnings.warn(
            f'table "{placed.table.name}" is on no fused kernel, so fused_params do not reach it and it is '
            "left to the dense optimizer; apply_optimizer_in_backward holds under every plan",
            stacklevel=8,
        )
    placed.whole_rows = plan.sharding_spec is None or not any(
        s.shard_offsets[1] for s in plan.sharding_spec.shards
    )
    if (placed.sparse or chosen) and kind == "rowwise_adagrad" and not placed.whole_rows:
        raise ValueError(NEEDS_WHOLE_ROWS)


def _bind_fused(placed: Placed, module: Any, lr: float) -> None:
    own = schedule_group(module, placed.table.name, lr)
    placed.rate = Rate(lr, [lambda: own])
    key = f"{holder(module)}.{placed.table.name}.weight"
    sums: dict[tuple[int, int], Tensor] = {}
    for _, optimizer in module.fused_optimizer.optimizers:
        if key in optimizer.params:
            placed.fused_group = optimizer.param_groups[0]
            placed.rate.follow(group_of(optimizer))
            state = optimizer.state[optimizer.params[key]].get(f"{placed.table.name}.momentum1")
            for at, tensor in [] if state is None else local_blocks(state):
                sums[at[0], at[1] if len(at) > 1 else 0] = tensor if tensor.dim() == 2 else tensor[:, None]
    for optimizer in declared(placed.parameter) + declared(placed.origin):
        if optimizer.param_groups:
            placed.rate.follow(group_of(optimizer))
    for shard in placed.shards:
        shard.state = sums.get((shard.row, shard.column))


def _bind_dense(placed: Placed, module: Any, optimizer_class: Any, arguments: dict[str, Any]) -> None:
    """torchrec drops the declared optimizer of a replicated or dense-kernel table. This puts it back."""
    if not placed.shards:  # an empty parameter stands in for it here
        optimizer = optimizer_class([nn.Parameter(torch.empty(0, 1))], **arguments)
    else:
        if not declared(placed.parameter):
            declare(placed.parameter, optimizer_class, arguments)
        optimizer = declared(placed.parameter)[0]
    lr = float(optimizer.defaults["lr"])
    own = schedule_group(module, placed.table.name, lr)
    placed.rate = Rate(lr, [lambda: own, *map(group_of, [optimizer, *declared(placed.origin)])])
