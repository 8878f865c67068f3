"""Allocates an *arena*: one block of memory in which each of several growing tables has a range of rows.

A kernel sees the entire arena as one table. A table sees only its own range, which ends in spare rows.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.store.memory import on_huge_pages
from trainpipe.tables.store.row_store import Column

# The first write to a huge page allocates all of it, which stalls that step. So only the part of a range
# beyond this many bytes gets huge pages.
_SMALL_BYTES = 1 << 24
_MAP_NORESERVE = 0x4000  # Without this flag, Linux refuses a block whose spare rows exceed its memory.


class ArenaColumn(NamedTuple):
    """The weights of an arena, or one tensor of their optimizer state, and each table's range of it."""

    all_rows: Tensor
    ranges: list[Tensor]


def allocate(column: Column, capacities: Sequence[int], device: torch.device) -> ArenaColumn:
    """Allocate a range of so many rows for each table. Its values are undefined."""
    rows = sum(capacities)
    if device.type == "cpu" and rows > 0:
        return _on_the_host(column, capacities)
    all_rows = torch.empty(rows, column.width, dtype=column.dtype, device=device)
    return ArenaColumn(all_rows, list(all_rows.split_with_sizes(capacities)))


def _on_the_host(column: Column, capacities: Sequence[int]) -> ArenaColumn:
    """Allocate pages that cost nothing until they are written, and that are freed range by range.

    So when tables move to a larger arena one after the other, only one of them is in memory twice.
    """
    row_bytes = column.width * column.dtype.itemsize
    flags = mmap.MAP_PRIVATE
    if sys.platform == "linux":
        flags |= _MAP_NORESERVE
    pages = mmap.mmap(-1, sum(capacities) * row_bytes, flags)
    ranges = []
    start = 0
    for capacity in capacities:
        end = start + capacity * row_bytes
        its_bytes = memoryview(pages)[start:end]
        # This runs once no tensor views the range any more.
        weakref.finalize(its_bytes, _free_pages, pages, start, end).atexit = False  # type: ignore[misc]
        rows = _as_rows(its_bytes, column)
        on_huge_pages(rows[_SMALL_BYTES // row_bytes :])
        ranges.append(rows)
        start = end
    return ArenaColumn(_as_rows(memoryview(pages), column), ranges)


def _as_rows(memory: memoryview, column: Column) -> Tensor:
    if not memory.nbytes:
        return torch.empty(0, column.width, dtype=column.dtype, device="cpu")
    return torch.frombuffer(memory, dtype=column.dtype).view(-1, column.width)


def _free_pages(pages: mmap.mmap, start: int, end: int) -> None:
    """Give back the pages that lie wholly between these two bytes. The others are a neighbour's too."""
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    if start < end:
        pages.madvise(mmap.MADV_DONTNEED, start, end - start)
