"""Handles a backward() outside a pipeline, for a table that has an optimizer of its own.

As in a plain model, it leaves the gradient in `.grad` and steps nothing. The table steps with
`trainpipe.table_optimizer(model)`, or with any optimizer that holds its parameter. A loop that steps neither
would leave the table as it is without a word, so its next backward raises.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from trainpipe.tables.optim.declarations import declared
from trainpipe.tables.optim.in_backward import DeferredGradients, register_own_hook
from trainpipe.tables.table import ShardedTable

# These tables have had a gradient outside a pipeline. The value says whether an optimizer has stepped since.
_awaiting_a_step: weakref.WeakKeyDictionary[ShardedTable, bool] = weakref.WeakKeyDictionary()


def only_in_a_pipeline(table: str) -> NotImplementedError:
    return NotImplementedError(
        f'table "{table}" is sharded, mapped or cached, and trains only in a pipeline; to take gradients of '
        "the rest of the model elsewhere, freeze it"
    )


def watch_backward(table: ShardedTable) -> None:
    """Hook the table's parameter, so that a backward() outside a pipeline is noticed."""
    if table.parameter.is_leaf and not table.is_external and (table.rate is not None or not table.is_whole):
        hook = functools.partial(_before_accumulating, weakref.ref(table))
        register_own_hook(table.parameter, unserializable_hook(hook))


def _before_accumulating(reference: weakref.ref[ShardedTable], _: Tensor) -> None:
    if (table := reference()) is None or DeferredGradients.blocks_entered:
        return
    if not table.is_whole:
        raise only_in_a_pipeline(table.name)
    if table.optimizer is None:
        # The user has declared an optimizer that steps inside backward(). It takes the table's latest rate.
        for optimizer in declared(table.parameter) if table.rate is not None else ():
            optimizer.param_groups[0]["lr"] = table.rate()  # type: ignore[misc]
        return
    if _awaiting_a_step.get(table) and table.parameter.grad is not None:
        raise NotImplementedError(
            f'an optimizer has stepped, but table "{table.name}" still has the gradient of the backward '
            "before; outside a pipeline, also call trainpipe.table_optimizer(model).step(), or freeze "
            "the table"
        )
    _watch_optimizers()
    _awaiting_a_step[table] = False


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_a_step)


def _before_a_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Step the tables that this optimizer holds, and note for the others that it has passed them over."""
    if not _awaiting_a_step:
        return
    its_own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for table in list(_awaiting_a_step):
        if table.parameter in its_own or table.parameter.grad is None:
            _step(table)
        elif table in _awaiting_a_step:
            _awaiting_a_step[table] = True


def _step(table: ShardedTable) -> None:
    if _awaiting_a_step.pop(table, None) is not None and table.parameter.grad is not None:
        table.step_on_gradient()


class TableSchedule(torch.optim.Optimizer):
    """An optimizer with a group for each of these tables. In a pipeline it only carries their rates."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        super().__init__([{"params": []}], {})
        self._tables = tables
        self.param_groups = [table.rate.group for table in tables if table.rate is not None]

    def step(self, closure: Any = None) -> Any:
        """Step the tables that a backward() outside a pipeline has given a gradient."""
        for table in self._tables:
            _step(table)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables:
            table.parameter.grad = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(saved)  # The tables read these very groups.
