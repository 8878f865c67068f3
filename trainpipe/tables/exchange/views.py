"""Finds which part of a batch's tensor another tensor is a view of, such as one of its columns.

guesses.py uses this to take the same part of later batches.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Ranges = tuple[tuple[int, int, int], ...]


class Cutout(NamedTuple):
    """A part of the batch's tensor of that `number`, described so that it fits any batch size.

    `ranges` has a start, an end and a step for each dimension. An end counts from the back unless it is
    positive.
    """

    number: int
    ranges: Ranges

    def of(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """Return this part of a batch's tensors, in memory order and in as few dimensions as possible."""
        if self.number >= len(tensors) or (base := tensors[self.number]).dim() != len(self.ranges):
            return None
        sizes, strides, offset = _box(self.ranges, base.shape, base.stride())
        return base.as_strided(sizes, strides, base.storage_offset() + offset)


@functools.lru_cache(maxsize=4096)
def _box(
    ranges: Ranges, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Return the sizes, the strides and the offset of the part `ranges` of a tensor with this layout."""
    taken = [
        range(size)[start : end or None : step]
        for size, (start, end, step) in zip(shape, ranges, strict=True)
    ]
    if not all(taken):
        return (0,), (1,), 0
    steps = tuple(each.step * stride for each, stride in zip(taken, strides, strict=True))
    offset = sum(each.start * stride for each, stride in zip(taken, strides, strict=True))
    runs = geometry(tuple(map(len, taken)), steps).runs or ((1, 1),)  # A single element has no runs.
    return tuple(size for size, _ in runs), tuple(step for _, step in runs), offset


class Geometry(NamedTuple):
    """The elements that a tensor covers in memory, whatever its shape."""

    # These are sizes and strides, outermost first, merged where they can be.
    runs: tuple[tuple[int, int], ...]
    # This has the dimensions, outermost first, or is None if they are already in that order.
    order: tuple[int, ...] | None


@functools.lru_cache(maxsize=4096)
def geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    long = [dim for dim in order if shape[dim] != 1]
    runs: list[tuple[int, int]] = []
    for dim in long:
        continues = runs and runs[-1][1] == shape[dim] * strides[dim]
        runs.append((shape[dim] * (runs.pop()[0] if continues else 1), strides[dim]))
    return Geometry(tuple(runs), None if long == sorted(long) else tuple(order))


def elements(tensor: Tensor) -> object:
    """Return a key that is equal for two tensors only if they cover the same memory in the same way."""
    return tensor.data_ptr(), tensor.dtype, geometry(tensor.shape, tensor.stride()).runs


def find(view: Tensor, tensors: Sequence[Tensor]) -> Cutout | None:
    """Return the cutout that `view` is of one of the tensors, or None if it is not a box within one."""
    for number, base in enumerate(tensors):
        if base.untyped_storage().data_ptr() == view.untyped_storage().data_ptr() and base.numel():
            cutout = Cutout(number, _ranges(view, base))
            if (box := cutout.of(tensors)) is not None and elements(box) == elements(view):
                return cutout
    return None


def _ranges(view: Tensor, base: Tensor) -> Ranges:
    steps = [stride for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    first = int(view.storage_offset()) - int(base.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    ranges = [(0, 0, 1)] * base.dim()
    for dim in sorted(range(base.dim()), key=lambda dim: -base.stride()[dim]):
        size = base.shape[dim]
        stride = base.stride(dim)
        if size > 1 and stride:
            start, first = divmod(first, stride)
            end, last = divmod(last, stride)
            step = min((each // stride for each in steps if stride <= each < stride * size), default=1)
            if start == end:
                ranges[dim] = (start, start + 1, 1)
            else:
                ranges[dim] = (start, min(0, end + step - size), step)
    return tuple(ranges)
