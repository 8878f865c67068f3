"""Dividing a data set's rows among readers, so that each parses little more than its own."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch.distributed as dist

from batches.files.chunk import Chunk
from batches.files.source import Source

Chooser = Callable[[np.ndarray], np.ndarray]  # row numbers -> a mask

# So few rows cost nothing to parse again, and taking them in turn gives every reader the same mix.
FEWEST_TO_DIVIDE = 2**15
_SLICE = 2**18  # row numbers held at a time


def place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given is the process group's."""
    grouped = dist.is_available() and dist.is_initialized()
    if rank is None:
        rank = dist.get_rank() if grouped else 0
    if world_size is None:
        world_size = dist.get_world_size() if grouped else 1
    if not 0 <= rank < world_size:
        raise ValueError(f"there is no rank {rank} among {world_size}")
    return rank, world_size


def own_chunks(
    source: Source,
    columns: Sequence[str],
    rows: Chooser | None,
    reader: int,
    readers: int,
    *,
    in_turn: bool = False,
    skip: int = 0,
) -> Iterator[Chunk]:
    """One reader's part of the chosen `rows`, after the first `skip` of them. Parts differ by a row at most.

    `in_turn` gives every `readers`-th row, for which each reader must parse all of them.
    """
    share = None
    if readers > 1 and not in_turn and sum(map(len, segments := source.segments())) >= FEWEST_TO_DIVIDE:
        share = Share(divide(segments, rows, readers)[reader])
    chosen_before = 0
    for chunk in source.chunks(columns, None if share is None else share.overlaps):
        keep = _chosen(rows, chunk.rows)
        if share is None:
            turn = chosen_before + np.cumsum(keep) - 1
            chosen_before += int(keep.sum())
            keep = keep & (turn % readers == reader)
        else:
            keep = keep & share.holds(chunk.rows)
        skipped = np.flatnonzero(keep)[:skip]
        keep[skipped] = False
        skip -= len(skipped)
        if keep.any():
            yield chunk.take(keep)


class Share:
    """Some ranges of row numbers, in order."""

    def __init__(self, ranges: list[range]) -> None:
        self._bounds = [bound for rows in ranges for bound in (rows.start, rows.stop)]
        self._array = np.array(self._bounds, np.int64)

    def overlaps(self, rows: range) -> bool:
        place = bisect_right(self._bounds, rows.start)
        inside = place % 2 == 1
        return inside or (place < len(self._bounds) and self._bounds[place] < rows.stop)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._array, rows, side="right") % 2 == 1


def divide(segments: list[range], rows: Chooser | None, readers: int) -> list[list[range]]:
    """Each segment goes to the reader with the most room, and is cut only where that reader is full.

    So every reader has rows from all over the data, and few segments are parsed twice.
    """
    counts = [sum(int(_chosen(rows, part).sum()) for part in _slices(segment)) for segment in segments]
    quota, extra = divmod(sum(counts), readers)
    by_room = [(-(quota + (reader < extra)), reader) for reader in range(readers)]
    shares: list[list[range]] = [[] for _ in range(readers)]
    for segment, count in zip(segments, counts, strict=True):
        while count:
            negated_room, reader = by_room[0]
            taken = min(count, -negated_room)
            cut = segment.stop if taken == count else _after(segment, rows, taken)
            shares[reader].append(range(segment.start, cut))
            heapq.heapreplace(by_room, (negated_room + taken, reader))
            segment, count = range(cut, segment.stop), count - taken
    return shares


def _chosen(rows: Chooser | None, numbers: np.ndarray) -> np.ndarray:
    return np.ones(len(numbers), bool) if rows is None else np.asarray(rows(numbers), bool)


def _slices(segment: range) -> Iterator[np.ndarray]:
    for first in segment[::_SLICE]:
        yield np.arange(first, min(first + _SLICE, segment.stop))


def _after(segment: range, rows: Chooser | None, count: int) -> int:
    """The number after that of the segment's `count`-th chosen row."""
    for numbers in _slices(segment):
        chosen = numbers[_chosen(rows, numbers)]
        if count <= len(chosen):
            return int(chosen[count - 1]) + 1
        count -= len(chosen)
    raise ValueError("rows= must choose the same rows every time that it is called")
