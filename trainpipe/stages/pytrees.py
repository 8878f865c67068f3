"""Splits a batch into micro-batches, joins their outputs again, and cuts a value from its autograd graph.

A batch, and the value between two layers, may be any pytree of tensors that batches/containers/tree.py knows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from batches.containers import tree
from batches.containers.jagged import is_jagged, is_keyed, jagged_rows

T = TypeVar("T")


def unique_tensors(pytree: Any) -> list[Tensor]:
    """Return the pytree's tensors, each once even if it stands in several places."""
    return list({id(tensor): tensor for tensor in tree.tensors(pytree)}.values())


def map_unique(fn: Callable[[Tensor], Tensor], pytree: T) -> T:
    """Apply `fn` to each tensor. One that stands twice stays one tensor, as in-place layers expect."""
    mapped: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in mapped:
            mapped[id(tensor)] = fn(tensor)
        return mapped[id(tensor)]

    return tree.map_tensors(once, pytree)


def cut(pytree: T) -> tuple[T, list[tuple[Tensor, Tensor]]]:
    """Return a copy that starts an autograd graph of its own, and the cuts that were made for that.

    Each cut is a tensor that needs a gradient, paired with the new leaf in which that gradient will arrive.
    """
    cuts = []

    def restart(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            leaf = tensor.detach().requires_grad_()
            cuts.append((tensor, leaf))
            tensor = leaf
        # A layer may work in place, which neither a leaf nor a slice of the batch allows.
        return tensor.clone()

    return map_unique(restart, pytree), cuts


def row_counts(rows: int, parts: int) -> list[int]:
    """Divide rows into nearly equal parts, the larger first. With too few rows, the last are empty."""
    return [rows // parts + (part < rows % parts) for part in range(parts)]


def _rows(leaf: Any) -> int | None:
    if not isinstance(leaf, Tensor):
        return jagged_rows(leaf)
    return len(leaf) if leaf.dim() else None


def has_rows(pytree: Any, rows: int) -> bool:
    """Return whether some tensor of the pytree has exactly this many rows."""
    return any(_rows(leaf) == rows for leaf in tree.leaves(pytree))


def split(pytree: T, counts: Sequence[int]) -> list[T]:
    """Split a pytree into parts of `counts` rows. What has another number of rows goes whole to each."""
    rows = sum(counts)
    pieces: dict[int, Sequence[Any]] = {}
    for leaf in tree.leaves(pytree):
        if _rows(leaf) != rows:
            continue
        if isinstance(leaf, Tensor):
            pieces[id(leaf)] = leaf.split_with_sizes(list(counts))
        else:
            bounds = pairwise(accumulate(counts, initial=0))
            pieces[id(leaf)] = [_jagged_rows(leaf, start, end) for start, end in bounds]

    def part(node: Any, index: int) -> Any:
        if isinstance(node, Tensor) or is_jagged(node):
            return pieces[id(node)][index] if id(node) in pieces else node
        return tree.map_children(lambda child: part(child, index), node)

    return [part(pytree, index) for index in range(len(counts))]


def _jagged_rows(jagged: Any, start: int, end: int) -> Any:
    """Return the rows from `start` up to `end` of a jagged tensor, for all of its keys."""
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


def join(pytrees: Sequence[T], row_fractions: Sequence[float]) -> T:
    """Join the outputs of micro-batches by rows. Scalars, such as a mean, are weighted by `row_fractions`."""
    leaves_by_part = [list(tree.leaves(pytree)) for pytree in pytrees]
    if len({len(leaves) for leaves in leaves_by_part}) > 1:
        raise ValueError(
            "the outputs of the micro-batches hold different numbers of tensors and cannot be joined"
        )
    joined = (_join_leaves(leaves, row_fractions) for leaves in zip(*leaves_by_part, strict=True))

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor) or is_jagged(node):
            return next(joined)
        return tree.map_children(visit, node)

    return visit(pytrees[0])


def _join_leaves(leaves: Sequence[Any], row_fractions: Sequence[float]) -> Any:
    if len(leaves) == 1:
        return leaves[0]
    if not isinstance(leaves[0], Tensor):
        raise TypeError("the last layer must return dense tensors, not jagged ones; use to_padded_dense()")
    if leaves[0].dim():
        return torch.cat(list(leaves))
    if not leaves[0].is_floating_point():  # An integer scalar is taken for a count.
        return torch.stack(list(leaves)).sum()
    return torch.stack([leaf * fraction for leaf, fraction in zip(leaves, row_fractions, strict=True)]).sum()
