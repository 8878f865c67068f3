"""Decides which optimizer trains a table. The first of these that applies counts:

1. An optimizer that was *declared* on its parameter: attached to it, as by `apply_optimizer_in_backward`.
2. The table optimizer that `shard` was given.
3. The pipeline's optimizer, if that holds the parameter.

A *rule* (a RowOptimizer) is the sparse form of an optimizer, by which the kernels update only the rows that
were looked up. A table gets a rule if that gives the same weights as its optimizer would. Any other optimizer
gets a dense gradient. So does the pipeline's optimizer for a *whole* table, one that is an ordinary parameter
on this rank's device, so that its `.grad` is what it would be in a plain PyTorch loop.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables import torchrec_private
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import declarations, declare, declared, groups_of, parts, undeclare
from trainpipe.tables.optim.kinds import (
    TableOptimizer,
    fused_form,
    is_ours,
    kind_of,
    row_optimizer,
    sparse_form,
)
from trainpipe.tables.optim.plain import HALF
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.weight import Weight


def exact_rule(optimizer_class: type, group: dict[str, Any], dtype: torch.dtype) -> RowOptimizer | None:
    """Return the sparse update rule that gives the same weights as this optimizer, or None if none does.

    torch's Adam has none, for example, because its momentum also moves rows that were not looked up.
    """
    with suppress(ValueError):
        rule = row_optimizer(sparse_form(kind_of(optimizer_class), name="", settings=group))
        # torch's own classes would decay every row, and would not round half precision stochastically.
        if is_ours(optimizer_class) or not (rule.weight_decay or dtype in HALF):
            return rule
    return None


def _first_rate(group: dict[str, Any]) -> float:
    """Return the group's initial learning rate, which a scheduler may have changed since."""
    return float(group.get("initial_lr", group["lr"]))


def follow_declarations(table: ShardedTable) -> None:
    """Have the table train by the optimizers that are declared on its parameter, if there are any."""
    weight = table.parameter
    if not (attached := declarations(weight)):
        return
    if isinstance(weight, Weight):
        replace_declaration(table, as_fused(table))
        return
    # torchrec's optimizer classes are placeholders that cannot step, so a real one takes their place.
    if not declared(weight):
        declare(weight, [attached[0].plain()])
    if table.optimizer is not None:
        table.set_rule(None)
        table.rate = None
    instance, *others = declared(weight)
    if others:  # No one rule can stand for several optimizers.
        table.set_rule(None)
        table.rate = None
        return
    group = instance.param_groups[0]
    table.rate = table.rate or Rate(table.name, _first_rate(group))
    table.rate.follow(instance)
    has_hooks = instance._optimizer_step_pre_hooks or instance._optimizer_step_post_hooks
    table.set_rule(
        None if has_hooks or not table.is_whole else exact_rule(type(instance), group, weight.dtype)
    )
    if table.rule is not None and instance.state[weight] is not table.state:
        table.state.update(instance.state[weight])  # `load_state` copies these into the table's own tensors.
        instance.state[weight] = table.state


def as_fused(table: ShardedTable) -> TableOptimizer:
    """Return the TableOptimizer, which updates only looked-up rows, that matches the declared optimizer.

    Raise NotImplementedError if there is none, and warn if it would give other weights than a dense update.
    """
    declaration = declarations(table.parameter)[0]
    settings = declaration.settings
    if declaration.instance is not None:
        group = declaration.instance.param_groups[0]
        settings = settings | group | {"lr": _first_rate(group)}
    try:
        chosen = fused_form(declaration.optimizer_class, settings)
    except ValueError as reason:
        raise NotImplementedError(f'table "{table.name}" cannot be sharded: {reason}') from None
    is_exact = exact_rule(declaration.optimizer_class, settings, torch.float32) is not None
    if row_optimizer(chosen).moves_on_zero_gradient and not is_exact:
        warnings.warn(
            f"{declaration.optimizer_class.__name__} steps only the rows that were looked up here, as "
            "fbgemm's does, but every row of an ordinary table in one process; for the same weights "
            f'everywhere, pass table_optimizer=TableOptimizer("{chosen.kind}", ...)',
            stacklevel=4,
        )
    return chosen


def replace_declaration(table: ShardedTable, chosen: TableOptimizer) -> None:
    """Train the table by `chosen`, which takes over the declared optimizer's state and learning rate."""
    instances = declared(table.parameter)[:1]
    if instances:
        state = instances[0].state.pop(table.parameter, {})
    else:
        state = {}
    undeclare(table.parameter)
    table.set_optimizer(chosen)
    table.state.update(state)
    assert table.rate is not None
    for instance in instances:
        table.rate.follow(instance)


def borrow_rule(table: ShardedTable, optimizer: Any) -> None:
    """Have the kernels update a sharded, mapped or cached table in place of the pipeline's optimizer.

    This happens only if the table has no table optimizer, and a sparse update gives the same weights. The
    pipeline's optimizer becomes the table's `lender`: it still supplies the learning rate, and the table's
    state appears in its `state`.
    """
    if not isinstance(table.parameter, Weight) or table.optimizer is not None:
        return
    holder, number = groups_of(optimizer).get(table.parameter, (None, 0))
    rule = None
    if holder is not None and not any(map(torchrec_private.clips, parts(optimizer))):
        rule = exact_rule(type(holder), holder.param_groups[number], table.parameter.dtype)
    if rule is None or holder is not table.lender:
        table.set_rule(None)
        table.rate = None
    if holder is None or rule is None:
        return
    state = holder.state.get(table.parameter, {})
    table.set_rule(rule)
    table.lender = holder
    table.rate = table.rate or Rate(table.name, _first_rate(holder.param_groups[number]))
    table.rate.follow(holder, number)
    if state and state is not table.state:
        table.state.update(state)
        holder.state[table.parameter] = table.state


def place_dense_state(table: ShardedTable, optimizer: Any) -> None:
    """Shard and place the pipeline optimizer's state like the table, if that optimizer steps the table.

    An optimizer that was built before `shard`, or loaded from an unsharded model's optimizer, has state
    tensors of the full size, which may be on another device.
    """
    parameter = table.parameter
    holder, number = groups_of(optimizer).get(parameter, (None, 0))
    if holder is None or table.rate is not None or table.is_external or table.finds_slots_on_host:
        return
    state = holder.state.get(parameter, {})
    for name, value in state.items():
        if type(value) is not Tensor or value.shape != parameter.shape:
            continue
        if table.is_whole and value.device == parameter.device:
            continue
        # Adagrad is the one that makes its state before its first step, and so perhaps on the meta device.
        first_value = holder.param_groups[number].get("initial_accumulator_value", 0.0)
        state[name] = torch.full_like(parameter, first_value, dtype=value.dtype)
        if not value.is_meta:
            state[name].copy_(value)
