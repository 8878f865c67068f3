"""Putting a model's tables where they will live, and choosing their optimizer."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainpipe.comm import ranks
from trainpipe.streams import resolve
from trainpipe.tables import random
from trainpipe.tables.discover import housing, local
from trainpipe.tables.discover.balance import Traffic, with_the_rest_planned
from trainpipe.tables.discover.blocks import plan_blocks
from trainpipe.tables.discover.embeddings import adopt_embeddings
from trainpipe.tables.discover.filling import Unplaced
from trainpipe.tables.discover.survey import Survey, survey
from trainpipe.tables.discover.wrappers import is_sharded, process_group, walk
from trainpipe.tables.held.holding import Block
from trainpipe.tables.held.modules import holding_of
from trainpipe.tables.optim.declarations import Declaration, DefaultSettings, declarations, declare, declared
from trainpipe.tables.optim.in_backward import step_in_backward
from trainpipe.tables.optim.kinds import (
    TableOptimizer,
    as_table_optimizer,
    fused_form,
    plain_class,
    row_optimizer,
)
from trainpipe.tables.optim.plain import HALF
from trainpipe.tables.optim.rates import TableSchedule, forget_schedule, schedule_group
from trainpipe.tables.store.budget import Cache

_IN_TORCHREC = ("sgd", "adagrad", "rowwise_adagrad")  # on every device, with lr and eps


def shard(
    model: nn.Module,
    device: torch.device | str,
    table_optimizer: Any = None,
    plan: Any = None,
    *,
    cache: Cache | None = None,
    embeddings: bool | Collection[str] = False,
    batch_size: int | None = None,
    bag_lengths: Mapping[str, float] | None = None,
) -> nn.Module:
    """The model on `device`, with its tables spread over the ranks. Its weights are rank 0's.

    One process gets the model itself back, on local tables. Several ranks, or one with a `plan` and a
    process group, get torchrec's DistributedModelParallel; or the model itself, if any table is of a kind
    that torchrec lacks.

    `table_optimizer` is a TableOptimizer, or a dict of them by table name. Tables that it leaves out keep
    what `apply_optimizer_in_backward` declared, or else train by SGD at 0.01, as in torchrec.

    `plan` is "table_wise", "row_wise", "column_wise" or "data_parallel", a dict of these by table name, or
    a torchrec ShardingPlan. A planner places the tables that it leaves out. It does better if it is told
    `batch_size`, the rows of one rank's batch, and `bag_lengths`, the mean number of ids by feature name.

    `cache` limits the device memory of a rank's tables. `embeddings` makes tables of the model's nn.Embedding
    and nn.EmbeddingBag modules: all, or those with these names, which become the tables' names.
    """
    device = resolve(device)
    if any(map(_is_placed, model.modules())):
        raise ValueError("the model is sharded already")
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be like trainpipe.Cache(8 << 30), not {cache!r}")
    tied = _tied_parameters(model)
    adopt_embeddings(model, embeddings, tied)
    tables = _find_tables(model)
    traffic = Traffic(batch_size, bag_lengths)
    traffic.require_sense([each.table for each in tables])
    _choose_optimizers(tables, table_optimizer)
    spread = dist.is_available() and dist.is_initialized() and (dist.get_world_size() > 1 or plan is not None)
    housed = [each for each in tables if spread or cache is not None or each.table.ids == "map"]
    for each in housed:
        if reason := local.obstacle(each.module, tied, declared_yet=False):
            raise NotImplementedError(
                f"{each.path} cannot be sharded, mapped or cached: {reason}; without shard(), each rank "
                "trains a copy"
            )
    superseded = {each: _make_sparse(each, each in housed) for each in tables}
    if spread and cache is None and all(map(_torchrec_has, tables)):
        for each in tables:
            housing.refuse_to_copy_a_file(each)
        return _planning().distribute(model, tables, device, plan, traffic)

    blocks = _blocks(housed, plan, device, traffic, cache) if spread else [[] for _ in housed]
    housing.house(housed, blocks, device, cache)
    for each in tables:
        if each not in housed:
            housing.house_whole(each, device)
    _materialize(model, device)
    for each in tables:
        _finish(each, superseded[each], declares=each not in housed)
    if spread:
        _start_from_rank_0(model, but_for={each.leaf.weight for each in tables})
    return model


def _planning() -> Any:
    try:
        from trainpipe.tables.discover import planning
    except (ImportError, OSError) as error:
        raise ImportError(
            f"sharded tables need torchrec, which did not load ({error}); run `trainpipe setup`"
        ) from error
    return planning


def _is_placed(module: nn.Module) -> bool:
    if (holding := holding_of(module)) is None:
        return is_sharded(module)
    return bool(holding.blocks) or holding.any_cache is not None


def _tied_parameters(model: nn.Module) -> set[Tensor]:
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _find_tables(model: nn.Module) -> list[Unplaced]:
    tables = [
        Unplaced(path, module, table, local.leaves(module)[table.name], start)
        for path, module in model.named_modules()
        if local.is_local(module)
        for table, start in zip(local.tables_of(module), local.starts(module), strict=True)
    ]
    if unborn := [each for each in tables if each.leaf.weight.is_meta and each.table.ids != "map"]:
        for each, seed in zip(unborn, ranks.gather([random.new_seed() for _ in unborn])[0], strict=True):
            each.seed = seed
    return tables


def _declaration(each: Unplaced, chosen: TableOptimizer, settings: Any = dict) -> Declaration:
    half = each.table.dtype in HALF or each.leaf.weight.dtype in HALF
    return Declaration(
        plain_class(chosen, torch.float16 if half else torch.float32), settings(chosen.settings)
    )


def _choose_optimizers(tables: Sequence[Unplaced], given: Any) -> None:
    by_name = local.by_table(given, [each.table.name for each in tables], "table_optimizer")
    for each in tables:
        if each.table.name in by_name:
            each.declaration = _declaration(each, as_table_optimizer(by_name[each.table.name]))
        elif not declarations(each.leaf.weight):
            each.declaration = _declaration(each, TableOptimizer(), DefaultSettings)


def _make_sparse(each: Unplaced, must: bool) -> list[Any]:
    """Replace a declared optimizer that would step every row, or in half precision. Returns its instances."""
    weight = each.leaf.weight
    if each.declaration is not None or local.row_optimizer_of(weight) is not None:
        return []
    if not (must or each.table.dtype in HALF):
        return []
    declaration = declarations(weight)[0]
    try:
        chosen = fused_form(declaration.optimizer_class, declaration.settings)
    except ValueError as reason:
        if not must:
            return []
        raise NotImplementedError(f'table "{each.table.name}" cannot be sharded: {reason}') from None
    if row_optimizer(chosen).is_lazy:
        warnings.warn(
            f"{declaration.optimizer_class.__name__} steps only the rows that were looked up here, as "
            "fbgemm's does, but every row of an ordinary table in one process; for the same weights "
            f'everywhere, pass table_optimizer=TableOptimizer("{chosen.kind}", ...)',
            stacklevel=4,
        )
    each.declaration = _declaration(each, chosen)
    return declared(weight)


def _torchrec_has(each: Unplaced) -> bool:
    declaration = each.declaration or declarations(each.leaf.weight)[0]
    chosen = fused_form(declaration.optimizer_class, declaration.settings)
    usual = (each.table.ids, each.table.dtype) == ("index", torch.float32) and not local.is_plain(each.module)
    return usual and chosen.kind in _IN_TORCHREC and chosen.settings.keys() <= {"lr", "eps"}


def _blocks(
    tables: Sequence[Unplaced], plan: Any, device: torch.device, traffic: Traffic, cache: Cache | None
) -> list[list[Block]]:
    names = [each.table.name for each in tables]
    is_torchrecs = not isinstance(plan, str | Mapping | None) and not callable(plan)
    by_name = dict.fromkeys(names, plan) if is_torchrecs else local.by_table(plan, names, "the plan")
    wanted = {
        n: kind if isinstance(kind, str) else _planning().blocks_of(each, kind, device)
        for n, each in enumerate(tables)
        if (kind := by_name.get(each.table.name)) is not None
    }
    if traffic != Traffic():
        wanted = with_the_rest_planned(tables, wanted, traffic, device, cached=cache is not None)
    return plan_blocks([each.table for each in tables], wanted, dist.get_world_size())


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Move the model, and give real weights to whatever was built on the meta device."""
    for module in model.modules():
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
    model.to(device)


def _finish(each: Unplaced, superseded: list[Any], declares: bool) -> None:
    if each.declaration is None:
        return
    weight, chosen = each.leaf.weight, each.declaration.plain()
    if declares:
        declare(weight, [chosen])
    if not chosen.is_default and weight.is_leaf:
        step_in_backward(weight)
    forget_schedule(each.module)  # the rates of an earlier optimizer
    if superseded:
        housing.holding_for(each).superseded = superseded
    # Under another loop, a dense gradient would step every row, and be summed in half precision.
    if (rule := local.row_optimizer_of(weight)) is not None and (rule.is_lazy or weight.dtype in HALF):
        each.leaf.sparse = getattr(each.leaf, "mode", None) != "max"  # for which torch has no sparse one


def _start_from_rank_0(model: nn.Module, but_for: set[Tensor]) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in but_for and not is_lazy(tensor) and tensor.numel():
            tensor.detach().copy_(ranks.broadcast(tensor.detach(), 0, dist.group.WORLD))  # type: ignore[arg-type]


def table_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """An optimizer with one group for each table that has an optimizer of its own, on every rank.

    Put it under a scheduler, or set a group's "lr"; a group's "name" is its table's.
    """
    found = _survey(model)
    tables = [(placed.module, placed.table.name, placed.lr) for placed in found.tables]
    tables += [(dense.module, dense.table.name, dense.lr) for dense in found.dense_tables]
    order = {each.module: n for n, each in enumerate(walk(model))}
    tables.sort(key=lambda table: order[table[0]])
    groups = [schedule_group(module, name, lr) for module, name, lr in tables if lr is not None]
    if not groups:
        raise ValueError("no table of the model has an optimizer of its own; see trainpipe.shard")
    return TableSchedule(groups)


def placement(model: nn.Module) -> dict[str, str]:
    """For each table, in words, where it lives."""
    return {placed.table.name: placed.placement for placed in _survey(model).tables}


def _survey(model: nn.Module) -> Survey:
    group = process_group(model)
    return survey(model, 1 if group is None else group.size())
