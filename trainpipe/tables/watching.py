"""Detects what a model's forward, or a script, does to a table without going through a lookup.

Until the optimizer step, the tables' gradients are kept with the lookups and not in `.grad`. So
`autograd.grad` cannot reach a table, and `zero_grad()` has nothing to clear. engine/guard.py uses this file
to notice such calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.derived import flat_arguments
from trainpipe.tables.operators import refuse_reading
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.uncompiled import uncompiled
from trainpipe.tables.whole_reads import running_batch

# These say nothing about a tensor's values.
_HARMLESS = {
    *("device", "dtype", "layout", "shape", "size", "dim", "ndim", "numel", "element_size", "data_ptr"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "__hash__", "__len__", "__repr__"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "requires_grad_", "_version"),
}
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_watched: dict[int, ShardedTable] = {}  # The keys are the ids of the tables' parameters.


@functools.lru_cache(256)
def _is_harmless(function: Callable[..., Any]) -> bool:
    name = function.__name__
    if name in ("__get__", "__set__"):  # It belongs to a property.
        name = function.__self__.__name__  # type: ignore[attr-defined]
    return function not in _AUTOGRAD and (name in _HARMLESS or name.startswith("is_"))


@uncompiled
def _check_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Tell the running batch of each function that it applies to a table's parameter, and run that."""
    kwargs = kwargs or {}
    with torch._C.DisableTorchFunctionSubclass():
        if _is_harmless(function) or (batch := running_batch()) is None:
            return function(*args, **kwargs)
        tables = [_watched[id(each)] for each in flat_arguments(args, kwargs) if id(each) in _watched]
        for table in tables:
            _require_possible(table, function)
            needs_gradient = torch.is_grad_enabled() and function is not Tensor.detach
            batch.note_use(table, table.parameter, needs_gradient and table.parameter.requires_grad)
        if (total := batch.total(function, args, kwargs)) is not None:
            return total
        result = function(*args, **kwargs)
        if function == _GET_DATA and tables:
            batch.note_use(tables[0], result, needs_gradient=False)
        return result


def _require_possible(table: ShardedTable, function: Any) -> None:
    if function in _AUTOGRAD:
        raise NotImplementedError(
            f'the model asks autograd for the gradient of table "{table.name}", but the graph is cut at the '
            "lookup; ask for that of the table module's output instead"
        )
    is_torchrecs_shard = table.is_external and table.rows.placement.is_sharded
    if is_torchrecs_shard or table.rows.is_mapped:
        refuse_reading(table.rows)


@functools.cache
def _watching(kind: type) -> type:
    """Return a subclass of this tensor class, of the same name, whose functions go through `_check_use`."""
    return type(kind)(
        kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(_check_use)}
    )


class WatchedParameters:
    """Inside a `with` block, the tables' parameters have a class that sees every function of them.

    Outside it they are untouched, so that an ordinary parameter stays one for optimizers and pickles.
    """

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self._tables = {id(table.parameter): table for table in tables}
        self._classes = [(table.parameter, type(table.parameter)) for table in tables]
        self._watching = [(parameter, _watching(kind)) for parameter, kind in self._classes]

    def __enter__(self) -> None:
        _watched.update(self._tables)
        for parameter, kind in self._watching:
            parameter.__class__ = kind

    def __exit__(self, *error: object) -> None:
        for parameter, kind in self._classes:
            parameter.__class__ = kind
        _watched.clear()


class GradientMarkers:
    """Puts an empty sparse tensor into the tables' `.grad`, so that clearing that leaves a trace."""

    def __init__(self, tables: Sequence[ShardedTable]) -> None:
        self._leaves = [table.parameter for table in tables if table.parameter.is_leaf]
        self._markers: dict[Tensor, Tensor] = {}
        self._placed: list[tuple[Tensor, Tensor, int]] = []  # Each is a parameter, a marker and its version.
        self.backward_ran = False  # A backward has reached a lookup since this was last reset.
        self.has_gradient = False  # A backward has reached a lookup since the last optimizer step.
        self.is_in_forward = False
        self.discards = False  # The backward that is running is to leave the tables as they are.

    def on_backward(self) -> bool:
        """Note that a backward has reached a lookup, and say whether its gradient is to be kept."""
        if self.discards:
            return False
        self.backward_ran = True
        self.has_gradient = True
        if self.is_in_forward:  # The model may clear the gradients again.
            self.place()
        return True

    def place(self) -> None:
        """Put a marker into each `.grad` that is empty."""
        for parameter in self._leaves:
            if parameter.grad is None and parameter.requires_grad:
                if parameter not in self._markers:
                    self._markers[parameter] = _no_gradient(parameter)
                parameter.grad = marker = self._markers[parameter]
                self._placed.append((parameter, marker, marker._version))

    def were_cleared(self) -> bool:
        """Say whether anyone has replaced or zeroed a marker since `place`."""
        return any(p.grad is not marker or marker._version != version for p, marker, version in self._placed)

    def remove(self) -> None:
        for parameter, marker, version in self._placed:
            if marker._version != version:
                del self._markers[parameter]
            if parameter.grad is marker:
                parameter.grad = None
        self._placed = []


def _no_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros(
        parameter.shape, dtype=parameter.dtype, device=parameter.device, layout=torch.sparse_coo
    )
