"""The public `shard` function, which chooses each table's optimizer, plans its place, allocates and fills it.

`table_optimizer` and `placement`, which users call on a sharded model, are here too.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainpipe.comm import ranks
from trainpipe.streams import resolve
from trainpipe.tables import allocate, assign, random
from trainpipe.tables.adapters import plain
from trainpipe.tables.adapters.collection import obstacle_to_placing, obstacle_to_serving
from trainpipe.tables.adapters.survey import find_collections, spans_ranks, table_leaves
from trainpipe.tables.adapters.torchrec.plans import planned_blocks
from trainpipe.tables.adapters.wrappers import process_group
from trainpipe.tables.allocate import Allocation
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.optim.declarations import declarations, undeclare
from trainpipe.tables.optim.kinds import NEEDS_WHOLE_ROWS, TableOptimizer, as_table_optimizer, row_optimizer
from trainpipe.tables.optim.plain import HALF
from trainpipe.tables.other_loops import TableSchedule, watch_backward
from trainpipe.tables.packing import pack
from trainpipe.tables.plan import Demand, Traffic, plan_tables, require_kind
from trainpipe.tables.state_sharing import StateOwner, carry_state
from trainpipe.tables.store.budget import Cache
from trainpipe.tables.store.placement import Placement
from trainpipe.tables.table import ShardedTable, table_of


def shard(
    model: nn.Module,
    device: torch.device | str,
    table_optimizer: Any = None,
    plan: Any = None,
    *,
    cache: Cache | None = None,
    embeddings: bool | Collection[str] | Mapping[str, Mapping[str, Any]] = False,
    batch_size: int | None = None,
    bag_lengths: Mapping[str, float] | None = None,
) -> nn.Module:
    """Move the model to `device`, spread its tables over the ranks, and return it. Its weights are rank 0's.

    `table_optimizer` is a TableOptimizer, or a dict of them by table name. A table that it leaves out keeps
    what `apply_optimizer_in_backward` declared, or else is trained by the pipeline's optimizer.

    `plan` is "table_wise", "row_wise", "column_wise" or "data_parallel", a dict of these by table name, or
    a torchrec ShardingPlan. A planner places the tables that it leaves out. It does better if it is told
    `batch_size`, the rows of one rank's batch, and `bag_lengths`, the mean number of ids by feature name.

    `cache` limits the device memory of a rank's tables. `embeddings` makes tables of the model's nn.Embedding
    and nn.EmbeddingBag modules: all, or those with these names, which become the tables' names. A dict by
    name also gives them settings, such as `{"users": {"ids": "hash", "dtype": torch.bfloat16}}`.
    """
    device = resolve(device)
    known = filter(None, map(table_of, model.modules()))
    if spans_ranks(model) or any(table.rows.cache is not None for table in known):
        raise ValueError("the model is sharded already")
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be like trainpipe.Cache(8 << 30), not {cache!r}")
    tied = _tied_parameters(model)
    plain.adopt(model, embeddings, {leaf for each in model.modules() for leaf in table_leaves(each)}, tied)
    collections = find_collections(model)
    traffic = Traffic(batch_size, bag_lengths)
    traffic.validate([table.config for collection in collections for table in collection.tables])

    # Everything is decided and checked before any table changes.
    is_spread = ranks.world_size() > 1
    allocations = []
    for collection in collections:
        must_be_served = (
            is_spread or cache is not None or not all(each.is_whole for each in collection.tables)
        )
        if (reason := obstacle_to_placing(collection, tied)) is not None and must_be_served:
            raise NotImplementedError(
                f"{collection.path} cannot be sharded, mapped or cached: {reason}; without shard(), each "
                "rank trains a copy"
            )
        for table, start in zip(collection.tables, collection.starts, strict=False):
            allocations.append(Allocation(table, collection, start, Placement.unsharded(table.rows.shape)))
    _draw_seeds(allocations)
    given = _given_optimizers(allocations, table_optimizer)
    converted = _converted_declarations(allocations, given, is_required=is_spread or cache is not None)
    for each in allocations:
        chosen = given.get(each.table) or converted.get(each.table)
        if chosen is None:
            each.rule = each.table.rule
        else:
            each.rule = row_optimizer(chosen)
    _plan(allocations, plan, traffic, device, cache)
    allocate.check(allocations, device, cache)

    for table, chosen in converted.items():
        assign.replace_declaration(table, chosen)
    for table, chosen in given.items():
        undeclare(table.parameter)
        table.set_optimizer(chosen)
    # Only the module's own forward can serve a table that is tied or wrapped, so that moves with the model.
    movable = [each for each in allocations if obstacle_to_placing(each.collection, tied) is None]
    allocate.allocate(movable, device, cache)
    _materialize(model, device)
    _finish(find_collections(model), tied)
    if is_spread:
        _start_from_rank_0(model, [each.table for each in allocations])
    return model


def _tied_parameters(model: nn.Module) -> set[Tensor]:
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _by_table(given: Any, allocations: Sequence[Allocation], argument: str) -> dict[str, Any]:
    """Return an argument of `shard` by table name. It is None, one value for all tables, or such a dict."""
    names = [each.table.name for each in allocations]
    if not isinstance(given, Mapping):
        if given is None:
            return {}
        return dict.fromkeys(names, given)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f'{argument} names "{unknown[0]}", but the tables are {names}')
    return dict(given)


def _draw_seeds(allocations: Sequence[Allocation]) -> None:
    """Give each table on the meta device a seed. All ranks take rank 0's."""
    on_meta = [each for each in allocations if each.table.parameter.is_meta]
    if not on_meta:
        return
    for each, seed in zip(on_meta, ranks.gather([random.new_seed() for _ in on_meta])[0], strict=True):
        each.seed = seed
    # A collection declares its tables' initialisation and writes to them once. An nn.Embedding declares none,
    # so a custom one may have been lost.
    if names := [
        each.table.name for each in on_meta if each.table.is_plain or each.table.parameter._version > 1
    ]:
        warnings.warn(
            f"the tables {names} are on the meta device, which keeps no values, so they start as their "
            "modules do by default; for any other start, call nn.init on their weights after shard()",
            stacklevel=3,
        )


def _given_optimizers(allocations: Sequence[Allocation], argument: Any) -> dict[ShardedTable, TableOptimizer]:
    by_name = _by_table(argument, allocations, "table_optimizer")
    named = [each.table for each in allocations if each.table.name in by_name]
    return {table: as_table_optimizer(by_name[table.name]) for table in named}


def _converted_declarations(
    allocations: Sequence[Allocation], given: Mapping[ShardedTable, Any], is_required: bool
) -> dict[ShardedTable, TableOptimizer]:
    """Return what replaces each optimizer of `apply_optimizer_in_backward` that cannot step its table.

    `is_required` says that none can, because the tables will be sharded or cached.
    """
    converted = {}
    for table in (each.table for each in allocations):
        if table in given or not declarations(table.parameter):
            continue
        if is_required or (table.parameter.is_meta and table.rule is not None):
            converted[table] = assign.as_fused(table)
        elif table.config.dtype in HALF and table.rule is None:  # Small steps would be lost to rounding.
            with suppress(NotImplementedError):
                converted[table] = assign.as_fused(table)
    return converted


def _plan(
    allocations: Sequence[Allocation], plan: Any, traffic: Traffic, device: torch.device, cache: Cache | None
) -> None:
    """Set each table's placement. In one process every table stays unsharded, whatever the plan."""
    size = ranks.world_size()
    by_name = _by_table(plan, allocations, "the plan")
    for kind in (each for each in by_name.values() if isinstance(each, str)):
        require_kind(kind)
    if size == 1:
        return
    demands = []
    for each in allocations:
        wanted = by_name.get(each.table.name)
        if not isinstance(wanted, str | None):
            wanted = planned_blocks(wanted, each.collection.path, each.table.config, size)
        is_plain = each.table.is_plain and cache is None
        demands.append(Demand(each.table.config, each.rule, given=wanted, is_plain_embedding=is_plain))
    for each, blocks in zip(
        allocations, plan_tables(demands, traffic, device, cache is not None), strict=True
    ):
        each.is_replica = not blocks
        if blocks:
            each.placement = Placement.of(blocks, ranks.rank(), size)
        if each.rule is not None and each.rule.needs_whole_rows() and not each.placement.has_whole_rows:
            raise NotImplementedError(f'table "{each.table.name}": {NEEDS_WHOLE_ROWS}')


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Move the model, and give real weights to whatever else was built on the meta device."""
    for module in model.modules():
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
    model.to(device)


def _finish(collections: Sequence[Any], tied: set[Tensor]) -> None:
    """Give the tables their optimizer state, and make them ready for a backward outside a pipeline."""
    plain_ones = []
    for collection in collections:
        for table in collection.tables:
            watch_backward(table)
            # Through the module's own forward, a dense gradient would step every row, or be rounded.
            is_half = table.parameter.dtype in HALF
            if table.optimizer is not None and (table.rule.moves_on_zero_gradient or is_half):
                # torch has no sparse gradient for "max".
                table.module.sparse = getattr(table.module, "mode", None) != "max"
        if obstacle_to_serving(collection, tied) is not None:
            continue
        if collection.plain:
            plain_ones += collection.tables
        else:
            pack(collection.tables)
    pack(plain_ones)


def _start_from_rank_0(model: nn.Module, tables: Sequence[ShardedTable]) -> None:
    """Give every rank the same dense weights, and have a DDP wrapper leave the shards alone."""
    placed = {table.parameter for table in tables}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in placed and not (is_lazy(tensor) or is_dtensor(tensor)) and tensor.numel():
            tensor.detach().copy_(ranks.broadcast(tensor.detach(), 0, dist.group.WORLD))  # type: ignore[arg-type]
    sharded = {table.parameter for table in tables if not table.is_whole}
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if each in sharded]
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    vars(model)["_ddp_params_and_buffers_to_ignore"] = [*ignored, *names]


def table_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Return an optimizer with one group for each table that has an optimizer of its own, on every rank.

    Put it under a scheduler, or set a group's "lr"; a group's "name" is its table's. Its state dict has the
    tables' optimizer state. Outside a pipeline, its `step` steps the tables by their gradients.
    """
    keys: dict[ShardedTable, str] = {}
    for collection in find_collections(model):
        keys.update(zip(collection.tables, collection.keys, strict=True))
    # A table with a `lender` takes its rate from the user's own optimizer.
    tables = [table for table in keys if table.rate is not None and table.lender is None]
    if not tables:
        raise ValueError("no table of the model has an optimizer of its own; see trainpipe.shard")
    for table in tables:
        watch_backward(table)
    schedule = TableSchedule(tables)
    owners = (StateOwner.of(keys[table], table.parameter, table) for table in tables)
    carry_state(schedule, [owner for owner in owners if owner is not None])
    return schedule


def placement(model: nn.Module) -> dict[str, str]:
    """Return a description of where each table is, by table name."""
    group = process_group(model)
    tables = [table for collection in find_collections(model) for table in collection.tables]
    return {table.name: table.describe_placement(1 if group is None else group.size()) for table in tables}
