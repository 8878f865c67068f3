"""Saves and loads optimizer state by parameter name, in one form for any table, plan and world size.

{name: {"kind": "adagrad", "settings": {"lr": 0.1, ...}, "state": {"sum": tensor or blocks}}}
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.checkpoint import matrices
from trainpipe.checkpoint.tensor_file import OnDisk
from trainpipe.errors import CheckpointError
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.optim.declarations import declared, groups_of, parts
from trainpipe.tables.optim.kinds import kind_of
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.state_sharing import CARRIED
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.table import ShardedTable

# These say how a step is computed, not what it gives, and belong to the machine. CARRIED is the key
# under which trainpipe puts the tables' state into a group, and that state is saved with the tables.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", CARRIED}


class Trained(NamedTuple):
    """A parameter and what trains it: an `optimizer` and its group, or else its `table`'s `rule`.

    A rule is trainpipe's sparse optimizer, which steps only the rows that were looked up.
    """

    parameter: Tensor
    optimizer: Any
    group: dict[str, Any]
    table: ShardedTable | None

    @property
    def rate(self) -> Rate | None:
        return None if self.table is None else self.table.rate

    @property
    def kind(self) -> str:
        if self.table is not None and self.table.rule is not None:
            return self.table.rule.kind
        return kind_of(type(self.optimizer)) or type(self.optimizer).__name__


def find(
    optimizer: Any, names: Mapping[Tensor, str], tables: Mapping[ShardedTable, str]
) -> dict[str, Trained]:
    """Return each parameter that something trains on this rank, by name.

    If `apply_optimizer_in_backward` gave a parameter a second optimizer, that entry's name ends in "+".
    """
    table_of = {table.parameter: table for table in tables}
    table_names = {table.parameter: key for table, key in tables.items() if table.parameter not in names}
    names = table_names | dict(names)
    groups = {
        parameter: (part, part.param_groups[n]) for parameter, (part, n) in groups_of(optimizer).items()
    }
    unnamed = [parameter for parameter in groups if parameter not in names]
    names.update({parameter: f"<parameter {n} outside the model>" for n, parameter in enumerate(unnamed)})
    for part in parts(optimizer):  # One may have a parameter of its own, as torchrec's WarmupOptimizer has.
        for key, parameter in getattr(part, "params", {}).items():
            if isinstance(parameter, torch.nn.Parameter) and parameter not in names:
                names[parameter] = f"<{key}>"
                groups[parameter] = (part, {})
    found = {}
    for parameter, name in names.items():
        table = table_of.get(parameter)
        if table is not None and table.is_external and not table.rows.placement.own:
            continue  # torchrec has sharded this table, and put none of it on this rank.
        if table is not None and table.rule is not None:
            group: dict[str, Any] = {}
            if table.lender is not None:  # The rule stands in for the user's optimizer, and has its settings.
                _, group = groups[parameter]
            found[name] = Trained(parameter, optimizer=None, group=group, table=table)
        elif declared(parameter):  # It has optimizers from apply_optimizer_in_backward.
            for number, in_backward in enumerate(declared(parameter)):
                found[name + "+" * number] = Trained(
                    parameter, in_backward, in_backward.param_groups[0], table
                )
        elif parameter in groups:
            found[name] = Trained(parameter, *groups[parameter], table)
    return found


def refuse_partitioned(optimizer: Any) -> None:
    """Raise if the optimizer spreads its state over the ranks, where a checkpoint would miss it."""
    for part in parts(optimizer):
        if type(part).__name__ == "ZeroRedundancyOptimizer" and any(part.optim.state.values()):
            raise CheckpointError(
                "ZeroRedundancyOptimizer keeps each parameter's state on one rank, and it would be lost; "
                "use the optimizer that it wraps, or save its consolidated state_dict yourself"
            )


def collect(trained: Trained) -> dict[str, Any]:
    """Return the parameter's entry in the state dict. Its tensors are views of the live ones."""
    settings = {name: value for name, value in trained.group.items() if name not in _NOT_SAVED}
    if trained.rate is not None:
        settings["lr"] = trained.rate()
    state = {name: matrices.stored(value) for name, value in live_state(trained).items()}
    if trained.table is not None and trained.table.counts_steps:
        state["step"] = torch.tensor(float(trained.table.steps), dtype=torch.float64, device="cpu")
    return {"kind": trained.kind, "settings": settings, "state": state}


def live_state(trained: Trained) -> dict[str, Any]:
    """Return the optimizer's state for the parameter. A table's matrices have the whole table's shape."""
    table = trained.table
    if table is not None and table.rule is not None:
        return {name: table.view(name) for name in table.state_columns}
    state = trained.optimizer.state.get(trained.parameter, {})
    return {name: _with_whole_shape(trained, value) for name, value in state.items()}


def _with_whole_shape(trained: Trained, value: Any) -> Any:
    """Return a view of the whole table's shape, if the value is laid out like a table's parameter."""
    has_a_row_each = isinstance(value, Tensor) and value.dim() == 2 and len(value) == len(trained.parameter)
    return trained.table.view_of(value) if trained.table is not None and has_a_row_each else value


def problems(name: str, trained: Trained, saved: Mapping[str, Any] | None) -> list[str]:
    """Return each reason why the saved entry cannot be loaded for the parameter of this name."""
    if saved is None:
        return [f"{name} has no saved optimizer state"]
    if {"SparseAdam": "adam"}.get(saved["kind"], saved["kind"]) != trained.kind:  # Version 1 had that name.
        return [f"{name} was trained by {saved['kind']}, and now by {trained.kind}"]
    found = []
    for key, live in live_state(trained).items():
        is_saved_tensor = isinstance(live, Tensor) and matrices.is_array(saved["state"].get(key))
        if is_saved_tensor and (reason := matrices.mismatch(live, saved["state"][key])):
            found.append(f"the optimizer's {key} of {name} {reason}")
    return found


def restore(trained: Trained, saved: Mapping[str, Any]) -> None:
    """Load the settings and the state of an entry that has no `problems`."""
    if trained.group:
        trained.group.update(saved["settings"])
    if trained.rate is not None:
        trained.rate.set(saved["settings"]["lr"])
    if trained.optimizer is None:
        _restore_rows(trained, saved["state"])
        return
    old = trained.optimizer.state.get(trained.parameter, {})
    # The sparse Adagrad update counts no steps, and torch's needs the entry.
    kept = {"step": old["step"]} if trained.kind.endswith("adagrad") and "step" in old else {}
    state = kept | {
        key: _as_live_state(trained, value, old.get(key)) for key, value in saved["state"].items()
    }
    old.clear()  # The dict stays the same object, as the user's optimizer may share it.
    if state:
        trained.optimizer.state.setdefault(trained.parameter, old).update(state)


def _restore_rows(trained: Trained, saved: Mapping[str, Any]) -> None:
    table = trained.table
    assert table is not None
    for name, column in table.state_columns.items():
        if name in saved:
            matrices.fill(table.view(name), saved[name])
        else:  # An optimizer may have no state before its first step.
            table.rows.reset(name, Initializer.constant(column.first_value))
    if table.counts_steps:
        table.steps = int(saved.get("step", 0))


def _as_live_state(trained: Trained, value: Any, old: Any) -> Any:
    """Return a saved value as the optimizer keeps it. A table's state goes into the `old` tensor."""
    parameter = trained.parameter
    if not matrices.is_array(value):
        return value
    shape = matrices.shape_of(value)
    table = trained.table
    if is_dtensor(parameter) and shape == parameter.shape:
        tensor = old if is_dtensor(old) else torch.zeros_like(parameter.detach())
        matrices.fill(tensor, value)
        return tensor
    if isinstance(value, dict) or (table is not None and len(shape) == 2 and shape[0] == table.rows.shape[0]):
        if table is not None and shape != table.rows.shape:  # It is narrower, as row-wise Adagrad's sums are.
            fresh = functools.partial(parameter.new_zeros, len(parameter), shape[1])
        else:
            fresh = functools.partial(torch.zeros_like, parameter.detach())
        tensor = old if isinstance(old, Tensor) and old.dim() == 2 and not old.is_sparse else fresh()
        matrices.fill(_with_whole_shape(trained, tensor), value)
        return tensor
    is_fresh_from_disk = isinstance(value, OnDisk)
    value = value.whole() if is_fresh_from_disk else value
    # torch keeps a scalar, such as the step count, on the CPU unless the optimizer is capturable or fused.
    on_device = shape or trained.group.get("capturable") or trained.group.get("fused")
    return value.to(parameter.device if on_device else "cpu", copy=not is_fresh_from_disk)
