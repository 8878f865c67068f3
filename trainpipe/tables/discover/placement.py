"""Putting a model's tables where they will live, and choosing their optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainpipe.streams import resolve
from trainpipe.tables.discover import local, survey
from trainpipe.tables.optimizers import (
    CLASSES,
    TableOptimizer,
    as_table_optimizer,
    declare,
    declared_classes,
    schedule_group,
)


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
    if any(survey.is_sharded(module) for module in model.modules()):
        raise ValueError("the model is sharded already")
    modules = {path: module for path, module in model.named_modules() if local.is_local(module)}
    optimizers = _choose_optimizers(modules, table_optimizer)
    if dist.is_available() and dist.is_initialized() and (dist.get_world_size() > 1 or plan is not None):
        return _planning().distribute(model, modules, optimizers, device, plan)
    _materialize(model, modules, device)
    for (path, name), optimizer in optimizers.items():
        chosen = optimizer or TableOptimizer()
        weight = local.weights_of(modules[path])[name]
        declare(weight, CLASSES[chosen.kind], chosen.settings)
        weight._trainpipe_by_default = optimizer is None
        vars(modules[path]).pop("_trainpipe_groups", None)  # the rates of an earlier optimizer
    return model


def _planning() -> Any:
    try:
        from trainpipe.tables.discover import planning
    except (ImportError, OSError) as error:
        raise ImportError(
            f"sharded tables need torchrec, which did not load ({error}); run `trainpipe setup`"
        ) from error
    return planning


def _choose_optimizers(
    modules: dict[str, nn.Module], given: Any
) -> dict[tuple[str, str], TableOptimizer | None]:
    """For each table that is to get one; None stands for the default."""
    weights = {
        (path, name): w for path, module in modules.items() for name, w in local.weights_of(module).items()
    }
    names = [name for _, name in weights]
    by_name = (
        given if isinstance(given, Mapping) else dict.fromkeys(names if given is not None else (), given)
    )
    if unknown := [name for name in by_name if name not in names]:
        raise ValueError(f'table_optimizer names "{unknown[0]}", but the tables are {names}')
    return {
        key: as_table_optimizer(by_name[key[1]]) if key[1] in by_name else None
        for key, weight in weights.items()
        if key[1] in by_name or not declared_classes(weight)
    }


def _materialize(model: nn.Module, modules: dict[str, nn.Module], device: torch.device) -> None:
    """Move the model, and give real weights to whatever was built on the meta device."""
    for module in modules.values():
        for table, initialise in zip(
            getattr(module, local.holder(module)).values(), local.initialisers(module), strict=True
        ):
            if (old := table.weight).is_meta:
                table.weight = nn.Parameter(torch.empty_like(old, device=device), old.requires_grad)
                initialise(table.weight.detach())
                if classes := declared_classes(old):
                    declare(table.weight, classes[0], old._optimizer_kwargs[0])
    for module in model.modules():
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device=device, recurse=False).reset_parameters()  # type: ignore[operator]
    model.to(device)


class _TableSchedule(torch.optim.Optimizer):
    """Holds learning rates only: the pipeline does the stepping."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__([{"params": []}], {})
        self.param_groups = groups

    def step(self, closure: Any = None) -> Any:
        pass

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)  # in place: the tables read these very groups


def table_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """An optimizer with one group for each table that has an optimizer of its own, on every rank.

    Put it under a scheduler, or set a group's "lr"; a group's "name" is its table's.
    """
    groups = [
        schedule_group(collection.module, placed.table.name, placed.rate.declared)
        for collection in _survey(model).collections
        for placed in collection.tables
        if placed.rate is not None
    ]
    if not groups:
        raise ValueError("no table of the model has an optimizer of its own; see trainpipe.shard")
    return _TableSchedule(groups)


def placement(model: nn.Module) -> dict[str, str]:
    """For each table, in words, where it lives."""
    return {placed.table.name: placed.placement for placed in _survey(model).tables}


def _survey(model: nn.Module) -> survey.Survey:
    group = survey.process_group(model)
    return survey.survey(model, 1 if group is None else group.size())
