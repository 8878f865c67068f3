"""Splitting a pytree of tensors into micro-batches, joining them again, and cutting its autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from batches import tree
from batches.jagged import is_jagged, is_keyed, jagged_rows

T = TypeVar("T")


def unique_tensors(pytree: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tree.tensors(pytree)}.values())


def map_unique(fn: Callable[[Tensor], Tensor], pytree: T) -> T:
    """As `tree.map_tensors`, but a tensor that stands twice stays one tensor, as in-place layers expect."""
    mapped: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in mapped:
            mapped[id(tensor)] = fn(tensor)
        return mapped[id(tensor)]

    return tree.map_tensors(once, pytree)


def cut(pytree: T) -> tuple[T, list[tuple[Tensor, Tensor]]]:
    """A copy that starts a graph of its own; and each tensor that needs a gradient, with its new leaf."""
    ends = []

    def restart(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            ends.append((tensor, tensor.detach().requires_grad_()))
            tensor = ends[-1][1]
        return tensor.clone()  # neither a leaf nor a slice of the batch may be written in place

    return map_unique(restart, pytree), ends


def row_counts(rows: int, parts: int) -> list[int]:
    """Nearly equal parts, the larger first. With too few rows, the last ones are empty."""
    return [rows // parts + (part < rows % parts) for part in range(parts)]


def _rows(leaf: Any) -> int | None:
    return (len(leaf) if leaf.dim() else None) if isinstance(leaf, Tensor) else jagged_rows(leaf)


def has_rows(pytree: Any, rows: int) -> bool:
    return any(_rows(leaf) == rows for leaf in tree.leaves(pytree))


def split(pytree: T, counts: Sequence[int]) -> list[T]:
    """Parts of `counts` rows each. Whatever has another number of rows than their sum goes to each, whole."""
    rows, pieces = sum(counts), {}
    for leaf in tree.leaves(pytree):
        if isinstance(leaf, Tensor) and _rows(leaf) == rows:
            pieces[id(leaf)] = leaf.split_with_sizes(list(counts))
        elif _rows(leaf) == rows:
            pieces[id(leaf)] = tuple(
                _jagged_rows(leaf, *ends) for ends in pairwise(accumulate(counts, initial=0))
            )

    def part(node: Any, index: int) -> Any:
        if isinstance(node, Tensor) or is_jagged(node):
            return pieces[id(node)][index] if id(node) in pieces else node
        return tree.map_children(lambda child: part(child, index), node)

    return [part(pytree, index) for index in range(len(counts))]


def _jagged_rows(jagged: Any, start: int, end: int) -> Any:
    lengths = jagged.lengths().reshape(-1, jagged_rows(jagged))
    chosen = torch.zeros_like(lengths, dtype=torch.bool)
    chosen[:, start:end] = True
    kept = chosen.flatten().repeat_interleave(lengths.flatten())
    weights = jagged.weights_or_none()
    parts = {
        "values": jagged.values()[kept],
        "lengths": lengths[:, start:end].flatten(),
        "weights": None if weights is None else weights[kept],
    }
    if is_keyed(jagged):
        parts["keys"] = jagged.keys()
    return type(jagged)(**parts)


def join(pytrees: Sequence[T], shares: Sequence[float]) -> T:
    """The outputs of micro-batches as one. Scalars, such as a mean, are weighted by `shares`."""
    columns = [list(tree.leaves(pytree)) for pytree in pytrees]
    if len({len(column) for column in columns}) > 1:
        raise ValueError(
            "the outputs of the micro-batches hold different numbers of tensors and cannot be joined"
        )
    joined = (_join_leaves(leaves, shares) for leaves in zip(*columns, strict=True))

    def visit(node: Any) -> Any:
        return next(joined) if isinstance(node, Tensor) or is_jagged(node) else tree.map_children(visit, node)

    return visit(pytrees[0])


def _join_leaves(leaves: Sequence[Any], shares: Sequence[float]) -> Any:
    if len(leaves) == 1:
        return leaves[0]
    if not isinstance(leaves[0], Tensor):
        raise TypeError("the last layer must return dense tensors, not jagged ones; use to_padded_dense()")
    if leaves[0].dim():
        return torch.cat(list(leaves))
    if not leaves[0].is_floating_point():  # a count
        return torch.stack(list(leaves)).sum()
    return torch.stack([leaf * share for leaf, share in zip(leaves, shares, strict=True)]).sum()
