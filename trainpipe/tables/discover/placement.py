"""Putting a model's tables where they will live, and choosing their optimizer."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainpipe.streams import resolve
from trainpipe.tables.discover import local
from trainpipe.tables.discover.survey import Survey, survey
from trainpipe.tables.discover.wrappers import is_sharded, process_group, walk
from trainpipe.tables.optim.declarations import Declaration, DefaultSettings, declarations, declare
from trainpipe.tables.optim.in_backward import step_in_backward
from trainpipe.tables.optim.kinds import KINDS, TableOptimizer, as_table_optimizer
from trainpipe.tables.optim.rates import TableSchedule, forget_schedule, schedule_group


def shard(
    model: nn.Module, device: torch.device | str, table_optimizer: Any = None, plan: Any = None
) -> nn.Module:
    """The model on `device`, with its tables spread over the ranks. Its weights are rank 0's.

    One process gets the model itself back, on local tables. Several ranks, or one with a `plan` and a
    process group, get torchrec's DistributedModelParallel.

    `table_optimizer` is a TableOptimizer, or a dict of them by table name. Tables that it leaves out keep
    what `apply_optimizer_in_backward` declared, or else train by SGD at 0.01, as in torchrec.

    `plan` is "table_wise", "row_wise", "column_wise" or "data_parallel", a dict of these by table name, or
    a torchrec ShardingPlan. torchrec's planner places the tables that it leaves out.
    """
    device = resolve(device)
    if any(is_sharded(module) for module in model.modules()):
        raise ValueError("the model is sharded already")
    modules = {path: module for path, module in model.named_modules() if local.is_local(module)}
    optimizers = _choose_optimizers(modules, table_optimizer)
    if dist.is_available() and dist.is_initialized() and (dist.get_world_size() > 1 or plan is not None):
        return _planning().distribute(model, modules, optimizers, device, plan)
    _materialize(model, modules, device)
    for (path, name), declaration in optimizers.items():
        weight = local.weights_of(modules[path])[name]
        declare(weight, [declaration])
        if not declaration.is_default and weight.is_leaf:
            step_in_backward(weight)
        forget_schedule(modules[path])  # the rates of an earlier optimizer
    return model


def _planning() -> Any:
    try:
        from trainpipe.tables.discover import planning
    except (ImportError, OSError) as error:
        raise ImportError(
            f"sharded tables need torchrec, which did not load ({error}); run `trainpipe setup`"
        ) from error
    return planning


def _choose_optimizers(modules: dict[str, nn.Module], given: Any) -> dict[tuple[str, str], Declaration]:
    """By module path and table name, for each table that does not keep the one that it has."""
    weights = {
        (path, name): w for path, module in modules.items() for name, w in local.weights_of(module).items()
    }
    by_name = local.by_table(given, [name for _, name in weights], "table_optimizer")
    chosen = {}
    for (path, name), weight in weights.items():
        if name in by_name:
            optimizer = as_table_optimizer(by_name[name])
            chosen[path, name] = Declaration(KINDS[optimizer.kind].plain, optimizer.settings)
        elif not declarations(weight):
            optimizer = TableOptimizer()
            chosen[path, name] = Declaration(KINDS[optimizer.kind].plain, DefaultSettings(optimizer.settings))
    return chosen


def _materialize(model: nn.Module, modules: dict[str, nn.Module], device: torch.device) -> None:
    """Move the model, and give real weights to whatever was built on the meta device."""
    for module in modules.values():
        tables = getattr(module, local.holder(module)).values()
        for table, initialise in zip(tables, local.initialisers(module), strict=True):
            if (old := table.weight).is_meta:
                table.weight = nn.Parameter(torch.empty_like(old, device=device), old.requires_grad)
                initialise(table.weight.detach())
                if chosen := declarations(old):  # its instance holds the old parameter
                    declare(table.weight, [chosen[0]._replace(instance=None)])
    for module in model.modules():
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
    model.to(device)


def table_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """An optimizer with one group for each table that has an optimizer of its own, on every rank.

    Put it under a scheduler, or set a group's "lr"; a group's "name" is its table's.
    """
    found = _survey(model)
    tables = [
        (each.module, placed.table.name, placed.lr) for each in found.collections for placed in each.tables
    ]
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
