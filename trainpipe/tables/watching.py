"""Noticing what a model's forward, or a script, does to a table in a way that would miss its rows.

Until a window closes, the tables' gradients are with its lookups and not in `.grad`. So `autograd.grad` finds
no way to a table, and `zero_grad()` nothing to clear.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainpipe.tables.operators import refuse_reading
from trainpipe.tables.table import ShardedTable

# These say nothing about a tensor's values.
_HARMLESS = {
    *("device", "dtype", "layout", "shape", "size", "dim", "ndim", "numel", "element_size", "data_ptr"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "__hash__", "__len__", "__repr__"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "requires_grad_"),
}
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_watched: dict[int, ShardedTable] = {}  # The keys are the ids of the tables' parameters.


@functools.lru_cache(256)
def _is_harmless(function: Callable[..., Any]) -> bool:
    name = function.__name__
    if name in ("__get__", "__set__"):  # It belongs to a property.
        name = function.__self__.__name__  # type: ignore[attr-defined]
    return name in _HARMLESS or name.startswith("is_")


def _check_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        asks_autograd = function in _AUTOGRAD
        used = tree_leaves((args, kwargs)) if asks_autograd or not _is_harmless(function) else []
        for table in (_watched[id(each)] for each in used if id(each) in _watched):
            if asks_autograd:
                raise NotImplementedError(
                    f'the model asks autograd for the gradient of table "{table.name}", but the graph is cut '
                    "at the lookup; ask for that of the table module's output instead"
                )
            is_all_here = table.is_whole or (table.is_external and not table.rows.placement.is_sharded)
            if not is_all_here:
                refuse_reading(table.rows)
        return function(*args, **(kwargs or {}))


@functools.cache
def _watching(kind: type) -> type:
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
        self.has_gradient = False  # One has reached a lookup of the open window.
        self.is_in_forward = False

    def on_backward(self) -> None:
        """A backward has reached a lookup. If it runs inside the forward, the model may clear it again."""
        self.backward_ran = True
        self.has_gradient = True
        if self.is_in_forward:
            self.place()

    def place(self) -> None:
        for parameter in self._leaves:
            if parameter.grad is None and parameter.requires_grad:
                if parameter not in self._markers:
                    self._markers[parameter] = _no_gradient(parameter)
                parameter.grad = marker = self._markers[parameter]
                self._placed.append((parameter, marker, marker._version))

    def were_cleared(self) -> bool:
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
