"""Lets one of torch's own optimizers step the shards of a table as ordinary tensors.

A sharded table's `weight` works with any optimizer, but each operator on it costs a detour through Python. An
optimizer that is known to work element by element gives the same result on the shards themselves, so for the
length of its step it holds those in place of the tables.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.weight import local_tensors

_ELEMENT_WISE = (
    *(torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.RMSprop),
    *(torch.optim.Adadelta, torch.optim.Adamax, torch.optim.RAdam),
)


def works_on_shards(optimizer: Any) -> bool:
    """Return whether this optimizer is known to work element by element.

    A subclass may do anything, so it does not count. The known ones keep only a step count and tensors shaped
    like the parameter.
    """
    return type(optimizer) in _ELEMENT_WISE


@contextmanager
def stepping_shards(optimizer: Any, tables: Container[Tensor]) -> Iterator[None]:
    """Return the context for one step of the optimizer. `tables` are the sharded tables' parameters."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        # The user's step hooks expect to find the tables in the optimizer, and not their shards.
        yield
        return
    original_lists = [group["params"] for group in optimizer.param_groups]
    stand_ins: list[Tensor] = []
    try:
        for group in optimizer.param_groups:
            stepped = []
            for parameter in group["params"]:
                # The first step runs on the table itself, so that the state is created as a sharded tensor.
                if parameter in tables and parameter.grad is not None and optimizer.state.get(parameter):
                    shards = _as_parameters(optimizer, parameter)
                    stand_ins += shards
                    stepped += shards
                else:
                    stepped.append(parameter)
            group["params"] = stepped
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, original_lists, strict=True):
            group["params"] = parameters
        for shard in stand_ins:
            del optimizer.state[shard]


def _as_parameters(optimizer: Any, parameter: Tensor) -> list[Tensor]:
    """Return the table's shards, each with its part of the gradient and of the optimizer's state."""
    state = optimizer.state[parameter]
    shards = [shard.detach() for shard in local_tensors(parameter)]
    gradients = local_tensors(parameter.grad)  # type: ignore[arg-type]
    for number, (shard, gradient) in enumerate(zip(shards, gradients, strict=True)):
        shard.grad = gradient
        shard_state = optimizer.state[shard] = {}
        for name, value in state.items():
            if name == "step":
                # Each shard's step adds one to its counter, so only the first may share the table's.
                if number:
                    shard_state[name] = value.clone()
                else:
                    shard_state[name] = value
            else:
                shard_state[name] = local_tensors(value)[number]
    if not shards and "step" in state:  # A rank with no shard must count the step too.
        state["step"] += 1
    return shards
