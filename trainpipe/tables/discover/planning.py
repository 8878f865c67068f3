"""Sharding with torchrec, for `trainpipe.shard`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from trainpipe.tables.discover import filling, local, sharded
from trainpipe.tables.discover.balance import NoRoom, Placement, Traffic, memory_of, plan_together
from trainpipe.tables.discover.blocks import require_placement
from trainpipe.tables.discover.filling import Unplaced
from trainpipe.tables.held.holding import Block
from trainpipe.tables.modules import EmbeddingBags, Embeddings, Table
from trainpipe.tables.optim.declarations import Declaration, declarations, declare
from trainpipe.tables.optim.kinds import fused_form, plain_class


@contextmanager
def _quietly() -> Iterator[None]:
    """torchrec warns about how it calls itself and torch, which our caller can do nothing about."""
    logger = logging.getLogger("torchrec")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning, module="torchrec")
            yield
    finally:
        logger.setLevel(level)


@_quietly()
def distribute(
    model: nn.Module,
    tables: Sequence[Unplaced],
    device: torch.device,
    plan: Any,
    traffic: Traffic,
) -> nn.Module:
    """torchrec shards only its own collections, so each table module is first replaced by a stand-in."""
    modules = {each.path: each.module for each in tables}
    by_key = {(each.path, each.table.name): each for each in tables}
    if "" in modules:
        raise ValueError("shard() takes a model with table modules in it, not a table module alone")
    stand_ins = {path: _stand_in(path, module, by_key) for path, module in modules.items()}
    sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    if not isinstance(plan, ShardingPlan):
        plan = _plan(stand_ins, tables, sharders, device, plan, traffic)
    if missing := [path for path in stand_ins if not plan.get_plan_for_module(path)]:
        raise ValueError(
            f"the plan has nothing for the table module {missing[0]}; it covers {list(plan.plan)}"
        )
    filling.set_aside(tables, device)
    paths = {module: path for path, module in modules.items()}
    aliases = [(path, paths[m]) for path, m in model.named_modules(remove_duplicate=False) if m in paths]
    for path, first in aliases:
        model.set_submodule(path, stand_ins[first])
    # Without a static graph, DDP keeps no trace of the backward passes that the pipeline runs past it.
    wrapper = DefaultDataParallelWrapper(static_graph=False)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], enabled=not _any_meta(modules)):
        result = DistributedModelParallel(model, None, device, plan, sharders, data_parallel_wrapper=wrapper)
    for path, first in aliases:
        model.set_submodule(path, model.get_submodule(first))
    for path, module in modules.items():
        _finish(path, model.get_submodule(path), module, stand_ins[path], result, by_key)
    return result


def _any_meta(modules: dict[str, nn.Module]) -> bool:
    """Weights that will be overwritten must not cost random numbers that one process would not draw."""
    return any(weight.is_meta for module in modules.values() for weight in module.parameters())


def _stand_in(path: str, module: Any, tables: dict[tuple[str, str], Unplaced]) -> nn.Module:
    """A torchrec collection like `module`, on the meta device, with its optimizers declared."""
    meta, ours = torch.device("meta"), isinstance(module, (EmbeddingBags, Embeddings))
    if local.holder(module) == "embedding_bags":
        configs = [_config(t, True) for t in module.tables] if ours else module.embedding_bag_configs()
        stand_in = torchrec.EmbeddingBagCollection(configs, local.is_weighted(module), meta)
    else:
        configs = [_config(t, False) for t in module.tables] if ours else module.embedding_configs()
        stand_in = torchrec.EmbeddingCollection(configs, meta, not ours and module.need_indices())
    for name, original in local.weights_of(module).items():
        chosen = tables[path, name].declaration or declarations(original)[0]
        declare(local.weights_of(stand_in)[name], [_for_torchrec(chosen)], build=False)
    return stand_in


def _for_torchrec(chosen: Declaration) -> Declaration:
    """With a class that torchrec can turn into a fused optimizer, and every setting spelled out."""
    optimizer = fused_form(chosen.optimizer_class, chosen.settings)
    plain = plain_class(optimizer, torch.float32)
    known = getattr(torch.optim, plain.__name__, None) or getattr(torchrec.optim, plain.__name__)
    return Declaration(known, type(chosen.settings)(optimizer.settings))


def _config(table: Table, pooled: bool) -> Any:
    common = {
        "name": table.name,
        "num_embeddings": table.rows,
        "embedding_dim": table.dim,
        "feature_names": list(table.features),
        "weight_init_min": -table.bound,
        "weight_init_max": table.bound,
    }
    if pooled:
        return torchrec.EmbeddingBagConfig(**common, pooling=torchrec.PoolingType[table.pooling.upper()])
    return torchrec.EmbeddingConfig(**common)


def _plan(
    stand_ins: dict[str, nn.Module],
    tables: Sequence[Unplaced],
    sharders: list[Any],
    device: torch.device,
    wanted: Any,
    traffic: Traffic,
) -> ShardingPlan:
    wanted = local.by_table(wanted, [each.table.name for each in tables], "the plan")
    # The fused kernels assert on such widths.
    wanted |= {each.table.name: "data_parallel" for each in tables if each.table.dim % 4}
    plans: dict[str, Any] = {path: sharding_plan.EmbeddingModuleShardingPlan() for path in stand_ins}

    def place(each: Unplaced, kind: Any, first_rank: int) -> Placement:
        stand_in, generator = stand_ins[each.path], _generator(kind, each.table.dim, first_rank)
        sharder = next(sharder for sharder in sharders if sharder.module_type is type(stand_in))
        weight, sizes = (
            local.weights_of(stand_in)[each.table.name],
            (_local_size(device), dist.get_world_size()),
        )
        plans[each.path][each.table.name] = placed = generator(weight, *sizes, device.type, sharder)
        return Placement(placed.sharding_type, (placed.ranks or [0])[0])

    named = [each for each in tables if each.table.name in wanted]
    given = {each: place(each, wanted[each.table.name], n) for n, each in enumerate(named)}
    if len(given) < len(tables):
        try:
            chosen = plan_together(tables, given, traffic, memory_of(device, get_local_size()))
        except NoRoom as error:
            raise PlannerError(str(error)) from None
        for each in tables:
            if each not in given:
                place(each, *chosen[each])
    return ShardingPlan(plans)


def _local_size(device: torch.device) -> int:
    """torchrec puts a rank's shards on GPU number `rank % local size`. A rank may be shown only its own."""
    return 1 if device.type == "cuda" and torch.cuda.device_count() == 1 else get_local_size()


def _generator(kind: Any, dim: int, first_rank: int) -> Any:
    """A name, or one of torchrec's own generators, such as `table_wise(rank=0)`."""
    world = dist.get_world_size()
    if callable(kind):
        return kind
    require_placement(kind)
    if kind == "table_wise":
        return sharding_plan.table_wise(first_rank % world, compute_kernel="fused")
    if kind == "column_wise":  # fbgemm wants widths that divide by 4
        parts = max(n for n in range(1, world + 1) if n == 1 or dim % (4 * n) == 0)
        return sharding_plan.column_wise(
            [(first_rank + n) % world for n in range(parts)], compute_kernel="fused"
        )
    if kind == "row_wise":
        return sharding_plan.row_wise(compute_kernel="fused")
    return sharding_plan.data_parallel()


def _finish(
    path: str,
    module: Any,
    original: nn.Module,
    stand_in: nn.Module,
    owner: nn.Module,
    tables: dict[tuple[str, str], Unplaced],
) -> None:
    """Bring over what torchrec drops: the hooks, the initial weights, and which tables are frozen."""
    for name, value in vars(original).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            vars(module)[name] = value  # the very dicts, so that the user's handles still remove their hooks
    originals = local.weights_of(original)
    origins = local.weights_of(stand_in)
    for name, weight in origins.items():
        weight.requires_grad_(originals[name].requires_grad)
    sharded.remember_origins(module, origins)
    collection = sharded.describe(path, module, owner)
    sharded.take_over(collection)
    for placed in collection.tables:
        each = tables[path, placed.table.name]
        if not (each.leaf.weight.is_meta and callable(each.start)):  # torchrec has called that function
            filling.fill(placed.shards, each, each.leaf.weight.detach(), shared=True)


def blocks_of(each: Unplaced, wanted: Any, device: torch.device) -> list[Block]:
    """Where a ShardingPlan, or one of torchrec's generators, puts a table."""
    if isinstance(wanted, ShardingPlan):
        if (placed := (wanted.get_plan_for_module(each.path) or {}).get(each.table.name)) is None:
            raise ValueError(f'the plan has nothing for table "{each.table.name}" of {each.path}')
    else:
        weight = nn.Parameter(torch.empty(each.table.rows, each.table.dim, device="meta"))
        sizes = _local_size(device), dist.get_world_size()
        placed = wanted(weight, *sizes, device.type, EmbeddingBagCollectionSharder())
    blocks = []
    for shard in [] if placed.sharding_spec is None else placed.sharding_spec.shards:
        rows, columns = (
            range(at, at + n) for at, n in zip(shard.shard_offsets, shard.shard_sizes, strict=True)
        )
        blocks += [Block(shard.placement.rank(), rows, columns)] * bool(rows)
    return blocks
