"""Operations on all tensors of a batch, whatever its structure: move, pin, copy, and count the rows.

A batch is a *pytree*: a nest of dicts, lists, tuples, dataclasses and objects with a `to` method, such as
torchrec's Pipelineable. Its *leaves* are tensors and jagged tensors. Anything else in it is a plain value,
and is passed along as it is. The pipeline runs these functions on every batch, so they test for the most
common types first.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from batches.containers.jagged import is_jagged, is_keyed, jagged_rows, jagged_tensors, map_jagged

__all__ = ["count_rows", "leaves", "map_tensors", "pin", "record_stream", "snapshot", "tensors", "to_device"]

T = TypeVar("T")
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.Size})


def _attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of an object that may contain tensors. For any other, the dict is empty."""
    container = dataclasses.is_dataclass(node) or isinstance(node, SimpleNamespace) or hasattr(node, "to")
    if not container or isinstance(node, (type, torch.nn.Module)):
        return {}
    state = object.__getstate__(node)
    if isinstance(state, tuple):
        instance_dict, slots = state
        return {**(instance_dict or {}), **slots}
    if isinstance(state, dict):
        return state
    return {}


def map_children(fn: Callable[[Any], Any], node: Any) -> Any:
    """Return a container of the same type, with `fn` applied to each thing directly in it."""
    kind = type(node)
    if kind in _PLAIN:
        return node
    if kind is dict:
        return {key: fn(value) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        children = [fn(child) for child in node]
        is_named_tuple = hasattr(node, "_fields")
        if is_named_tuple:
            return kind._make(children)
        return kind(children)
    if isinstance(node, Mapping):
        if isinstance(node, MutableMapping):
            mapping = copy.copy(node)
        else:
            mapping = {}
        for key, value in node.items():
            mapping[key] = fn(value)
        return mapping
    attributes = _attributes(node)
    if not attributes:
        return node
    # __init__ is bypassed, so that frozen classes, init=False fields and a __post_init__ that edits fields
    # all work.
    rebuilt = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(rebuilt, name, fn(value))
    return rebuilt


def leaves(nest: Any) -> Iterator[Any]:
    """Yield the tensors and jagged tensors of a pytree, in order."""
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
    if isinstance(node, Mapping):
        return node.values()
    return _attributes(node).values()


def pipelineables(nest: Any) -> Iterator[Any]:
    """Yield the user's objects with their own `to` and `record_stream`. `leaves` may miss their tensors."""
    if type(nest) in _PLAIN or isinstance(nest, Tensor) or is_jagged(nest):
        return
    method = getattr(type(nest), "record_stream", None)
    # DataclassBatch's own method only walks the fields, as this function does.
    if method is not None and hasattr(nest, "to") and not method.__module__.startswith(f"{__package__}."):
        yield nest
        return
    for child in _children(nest):
        yield from pipelineables(child)


def tensors(nest: Any) -> Iterator[Tensor]:
    """Yield every tensor of a pytree, also those inside jagged tensors."""
    for leaf in leaves(nest):
        if isinstance(leaf, Tensor):
            yield leaf
        else:
            yield from jagged_tensors(leaf)


def map_tensors(fn: Callable[[Tensor], Tensor], nest: T) -> T:
    """Return a pytree of the same shape, with `fn` applied to every tensor."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return fn(node)
        if is_jagged(node):
            return map_jagged(fn, node)
        return map_children(visit, node)

    return visit(nest)


def to_device(nest: T, device: torch.device | str, non_blocking: bool = False) -> T:
    """Return the pytree on a device. An object with a `to` method of its own is moved by that."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=non_blocking)

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return move(node)
        if is_jagged(node):
            return map_jagged(move, node)
        if hasattr(node, "to") and hasattr(node, "record_stream"):
            moved = node.to(device, non_blocking=non_blocking)
            # Some batches move in place, and return nothing.
            if moved is None:
                return node
            return moved
        return map_children(visit, node)

    return visit(nest)


def pin(nest: T) -> T:
    """Return the pytree with its host tensors in pinned memory."""

    def pinned(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.pin_memory()
        return tensor

    return map_tensors(pinned, nest)


def record_stream(nest: Any, stream: torch.Stream) -> None:
    """Keep the allocator from reusing the pytree's device memory while `stream` may still read it."""
    for tensor in tensors(nest):
        if not tensor.is_cpu:
            for part in _dense_parts(tensor):
                part.record_stream(stream)


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the dense tensors that a tensor is made of. Sparse and nested ones have no `record_stream`."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout == torch.jagged:
        return [tensor.values(), tensor.offsets()]  # type: ignore[attr-defined]
    if tensor.is_nested:
        return [tensor.values()]
    return [tensor]


def snapshot(nest: T, copy_tensor: Callable[[Tensor], Tensor] = Tensor.clone) -> T:
    """Copy the containers, tensors and NumPy arrays, so that later writes to the original change nothing."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return copy_tensor(node)
        if type(node) in _PLAIN:
            return node
        if is_jagged(node):
            return map_jagged(copy_tensor, node)
        if type(node).__name__ == "ndarray":  # Going by name spares importing NumPy.
            return node.copy()
        return map_children(visit, node)

    return visit(nest)


def count_rows(nest: Any) -> int | None:
    """Return the batch's own `batch_size` if it has one, and else what `infer_rows` finds."""
    if isinstance(nest, dict):
        size = nest.get("batch_size")
    else:
        size = getattr(nest, "batch_size", None)
    if callable(size):
        size = size()
    if isinstance(size, torch.Size):
        if size:
            size = size[0]
        else:
            size = None
    if size is None:
        return infer_rows(nest)
    return int(size)


def infer_rows(nest: Any) -> int | None:
    """Return the rows of the first jagged tensor, or else the length of the first tensor, or else None."""
    all_leaves = list(leaves(nest))
    for leaf in all_leaves:
        # A keyed jagged tensor without any key cannot tell how many rows there are.
        if not isinstance(leaf, Tensor) and (not is_keyed(leaf) or leaf.keys()):
            return jagged_rows(leaf)
    for leaf in all_leaves:
        if isinstance(leaf, Tensor) and leaf.dim():
            return leaf.shape[0]
    return None
