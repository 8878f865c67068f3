"""Makes a script's own optimizer save and load the state of the tables' optimizers too.

A script saves the optimizer that it built. It knows nothing of one that `shard` chose, or that
`apply_optimizer_in_backward` attached to (*declared* on) a parameter, which is the state's real *owner*.

If the script's optimizer holds the parameter, it is given the owner's state dict for it, as the same object.
It never steps that parameter, and only saves and loads the dict. The state of any other table is *carried* as
an extra entry of the optimizer's state dict.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.optim.declarations import declared, groups_of, parts
from trainpipe.tables.table import ShardedTable

CARRIED = "table_states"


class StateOwner:
    """A parameter whose optimizer state is in a table, or else in the one optimizer declared on it."""

    def __init__(self, key: str, parameter: Tensor, table: ShardedTable | None) -> None:
        self.key = key
        self.parameter = parameter
        self.table = table

    @classmethod
    def of(cls, key: str, parameter: Tensor, table: ShardedTable | None) -> StateOwner | None:
        """Return the owner of the parameter's optimizer state, or None if there is no state to share."""
        if table is not None and table.rule is not None:
            # torchrec's optimizer has the state.
            is_elsewhere = table.is_external and not table.rule.counts_steps
            keeps_state = table.rule.state or table.counts_steps
            if keeps_state and not is_elsewhere:
                return cls(key, parameter, table)
            return None
        if len(attached := declared(parameter)) != 1 or not attached[0].param_groups:
            return None
        is_plain_sgd = type(attached[0]) is torch.optim.SGD and not attached[0].param_groups[0]["momentum"]
        if is_plain_sgd:
            return None
        return cls(key, parameter, None)

    @property
    def state(self) -> dict[str, Any]:
        if self.table is None:
            return declared(self.parameter)[0].state[self.parameter]
        return self.table.state

    def load(self, saved: Mapping[str, Any]) -> None:
        if self.table is not None:
            self.table.load_state(saved)
        elif saved is not self.state:
            for name, value in saved.items():
                if isinstance(value, Tensor) and value.dim():
                    self.state[name] = value.to(self.parameter.device, copy=True)
                else:
                    self.state[name] = copy.deepcopy(value)

    def could_have_saved(self, holders_state: Mapping[str, Any], holder: Any) -> bool:
        """Say whether the state that is in the optimizer `holder` could have come from this owner.

        Otherwise it is the holder's own fresh state, or that of another kind of optimizer.
        """
        # SGD counts no steps, but has a momentum buffer once it has stepped.
        if not holders_state.get("step", "momentum_buffer" in holders_state):
            return False
        if self.table is not None:
            return all(name in holders_state for name in self.table.state)
        if not self.state:  # The declared optimizer makes its state at its first step.
            return type(declared(self.parameter)[0]) is type(holder) or "momentum_buffer" in holders_state
        return all(name in holders_state for name in self.state)


def share_state(optimizer: Any, owners: Sequence[StateOwner], even_if_empty: bool = False) -> None:
    """Take whatever the optimizer has loaded for these parameters, and have it save their state from now on.

    An optimizer that has no state yet is left so until its first step. Loaders such as torch's
    `get_state_dict` take any state for all of it, and would then load none for the other parameters.
    """
    if optimizer is None:
        return
    groups = groups_of(optimizer)
    has_state = {holder: bool(holder.state) for holder, _ in groups.values()}
    carried = []
    for owner in owners:
        holder = groups.get(owner.parameter, (None,))[0]
        if holder is not None and (holders_state := holder.state.get(owner.parameter, {})) is not owner.state:
            if owner.could_have_saved(holders_state, holder):
                owner.load(holders_state)
            holder.state.pop(owner.parameter, None)
        # torch's `load_state_dict` would round a parameter's state to its dtype, and small sums to zero.
        if holder is None or owner.parameter.dtype.itemsize == 2:
            carried.append(owner)
        elif even_if_empty or has_state[holder]:
            holder.state[owner.parameter] = owner.state
    # A script saves each optimizer of a list, and the first one carries the tables' state.
    carry_state(next(part for part in parts(optimizer) if hasattr(part, "state_dict")), carried)


def carry_state(optimizer: Any, owners: Sequence[StateOwner]) -> None:
    """Have the optimizer's state dict hold the state of these parameters too."""
    for group in list(optimizer.param_groups)[:1]:  # It may have been loaded before it met the model.
        _load_carried(owners, group.pop(CARRIED, {}))
    if owners or "state_dict" in vars(optimizer):
        vars(optimizer)["state_dict"] = functools.partial(_state_dict, optimizer, owners)
        vars(optimizer)["load_state_dict"] = functools.partial(_load_state_dict, optimizer, owners)


def _carrier(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the dict within `saved` that carries the tables' state, after replacing it with a copy.

    For torch's optimizers that is the first parameter group, whose extra entries survive a load until the
    next pipeline takes them. torchrec's optimizers save no groups, so for them it is `saved["state"]`.
    """
    if hasattr(optimizer, "save_param_groups"):
        saved["state"] = dict(saved["state"])
        return saved["state"]
    if not saved.get("param_groups"):
        return saved
    saved["param_groups"] = [dict(group) for group in saved["param_groups"]]
    return saved["param_groups"][0]


def _state_dict(optimizer: Any, owners: Sequence[StateOwner]) -> dict[str, Any]:
    saved = type(optimizer).state_dict(optimizer)
    if owners:
        _carrier(optimizer, saved)[CARRIED] = {owner.key: dict(owner.state) for owner in owners}
    return saved


def _load_state_dict(optimizer: Any, owners: Sequence[StateOwner], state_dict: Mapping[str, Any]) -> None:
    saved = dict(state_dict)
    carried = _carrier(optimizer, saved).pop(CARRIED, {})
    type(optimizer).load_state_dict(optimizer, saved)
    _load_carried(owners, carried)


def _load_carried(owners: Sequence[StateOwner], carried: Mapping[str, Any]) -> None:
    for owner in owners:
        if owner.key in carried:
            owner.load(carried[owner.key])
