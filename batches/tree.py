"""Operations on any pytree of tensors and jagged tensors.

A pytree is made of dicts, lists, tuples, dataclasses and objects with a `to` method, such as torchrec's
Pipelineable. Anything else in it is a plain value and is passed along as it is. The public
functions call their argument `nest`, as they were released.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from batches.jagged import is_jagged, is_keyed, jagged_rows, jagged_tensors, map_jagged

__all__ = ["count_rows", "leaves", "map_tensors", "pin", "record_stream", "snapshot", "tensors", "to_device"]

T = TypeVar("T")
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.Size})


def _attributes(node: Any) -> dict[str, Any]:
    """What an object holds, if it is a container; else nothing."""
    container = dataclasses.is_dataclass(node) or isinstance(node, SimpleNamespace) or hasattr(node, "to")
    if not container or isinstance(node, (type, torch.nn.Module)):
        return {}
    state = object.__getstate__(node)
    if isinstance(state, tuple):  # (the instance's dict, its slots)
        return {**(state[0] or {}), **state[1]}
    return state if isinstance(state, dict) else {}


def map_children(fn: Callable[[Any], Any], node: Any) -> Any:
    """A container of the same type, with `fn` applied to each thing directly in it."""
    kind = type(node)
    if kind in _PLAIN:
        return node
    if kind is dict:
        return {key: fn(value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        children = [fn(child) for child in node]
        return kind._make(children) if hasattr(node, "_fields") else kind(children)
    if isinstance(node, Mapping):
        mapping = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, value in node.items():
            mapping[key] = fn(value)
        return mapping
    if not (attributes := _attributes(node)):
        return node
    # No __init__: frozen classes, init=False fields and a __post_init__ that edits fields all survive.
    rebuilt = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(rebuilt, name, fn(value))
    return rebuilt


def leaves(nest: Any) -> Iterator[Any]:
    """The tensors and jagged tensors of a pytree, in order."""
    if type(nest) in _PLAIN:
        return
    if isinstance(nest, Tensor) or is_jagged(nest):
        yield nest
        return
    for child in _children(nest):
        yield from leaves(child)


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, (list, tuple)):
        return node
    return (node if isinstance(node, Mapping) else _attributes(node)).values()


def pipelineables(nest: Any) -> Iterator[Any]:
    """The objects with `to` and `record_stream` methods of their own. They may hide tensors from `leaves`."""
    if type(nest) in _PLAIN or isinstance(nest, Tensor) or is_jagged(nest):
        return
    method = getattr(type(nest), "record_stream", None)
    if method is not None and hasattr(nest, "to") and not method.__module__.startswith(f"{__package__}."):
        yield nest
        return
    for child in _children(nest):
        yield from pipelineables(child)


def tensors(nest: Any) -> Iterator[Tensor]:
    """Every tensor of a pytree, those inside jagged tensors too."""
    for leaf in leaves(nest):
        yield from (leaf,) if isinstance(leaf, Tensor) else jagged_tensors(leaf)


def map_tensors(fn: Callable[[Tensor], Tensor], nest: T) -> T:
    """A pytree of the same shape, with `fn` applied to every tensor."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return fn(node)
        return map_jagged(fn, node) if is_jagged(node) else map_children(visit, node)

    return visit(nest)


def to_device(nest: T, device: torch.device | str, non_blocking: bool = False) -> T:
    """The pytree on a device. An object with a `to` method of its own is moved by that."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=non_blocking)

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return move(node)
        if is_jagged(node):
            return map_jagged(move, node)
        if hasattr(node, "to") and hasattr(node, "record_stream"):
            moved = node.to(device, non_blocking=non_blocking)
            return node if moved is None else moved
        return map_children(visit, node)

    return visit(nest)


def pin(nest: T) -> T:
    """The pytree with its host tensors in pinned memory."""
    return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, nest)


def record_stream(nest: Any, stream: torch.Stream) -> None:
    """Keep the allocator from reusing the pytree's device memory while `stream` may still read it."""
    for tensor in tensors(nest):
        if not tensor.is_cpu:
            for part in _dense_parts(tensor):
                part.record_stream(stream)


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """torch has no `record_stream` for a sparse or a nested tensor, but has for those that it is made of."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout == torch.jagged:
        return [tensor.values(), tensor.offsets()]  # type: ignore[attr-defined]
    return [tensor.values() if tensor.is_nested else tensor]


def snapshot(nest: T, copy_tensor: Callable[[Tensor], Tensor] = Tensor.clone) -> T:
    """A copy of the containers, tensors and NumPy arrays: later writes to the original do not reach it."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return copy_tensor(node)
        if type(node) in _PLAIN:
            return node
        if is_jagged(node):
            return map_jagged(copy_tensor, node)
        return node.copy() if type(node).__name__ == "ndarray" else map_children(visit, node)

    return visit(nest)


def count_rows(nest: Any) -> int | None:
    """The batch's own `batch_size`, else what `infer_rows` finds."""
    size = nest.get("batch_size") if isinstance(nest, dict) else getattr(nest, "batch_size", None)
    if callable(size):
        size = size()
    if isinstance(size, torch.Size):
        size = size[0] if size else None
    return infer_rows(nest) if size is None else int(size)


def infer_rows(nest: Any) -> int | None:
    """The first jagged tensor's stride, else the first tensor's length, else None."""
    found = list(leaves(nest))
    for leaf in found:
        if not isinstance(leaf, Tensor) and (not is_keyed(leaf) or leaf.keys()):
            return jagged_rows(leaf)
    return next((leaf.shape[0] for leaf in found if isinstance(leaf, Tensor) and leaf.dim()), None)
