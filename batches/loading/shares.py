"""Divides a data set's rows among its readers, which are the ranks and their DataLoader workers.

A reader's rows are its *share*. They follow the files' *segments*, which are the runs of rows that can be
read by themselves, such as Parquet's row groups. So a reader parses little more than its own rows.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch.distributed as dist

from batches.files.chunk import Chunk
from batches.files.source import Source

# A chooser selects rows. It takes their numbers, and returns a mask.
Chooser = Callable[[np.ndarray], np.ndarray]

# With fewer rows, the readers take them in turn. Parsing all costs little then, and gives each the same mix.
FEWEST_TO_DIVIDE = 2**15
_SLICE = 2**18  # This many row numbers are in memory at a time.


def place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size.

    One that is None is taken from the process group, if there is one.
    """
    grouped = dist.is_available() and dist.is_initialized()
    if rank is None:
        if grouped:
            rank = dist.get_rank()
        else:
            rank = 0
    if world_size is None:
        if grouped:
            world_size = dist.get_world_size()
        else:
            world_size = 1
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
    """Yield one reader's share of the chosen `rows`, after skipping the first `skip` of them.

    The readers' shares differ by one row at most. With `in_turn`, a reader gets every `readers`-th row, and
    so has to parse all of them.
    """
    share = wanted = None
    if readers > 1 and not in_turn and sum(map(len, segments := source.segments())) >= FEWEST_TO_DIVIDE:
        share = Share(divide(segments, rows, readers)[reader])
        wanted = share.overlaps
    chosen_before = 0
    for chunk in source.chunks(columns, wanted):
        keep = _chosen(rows, chunk.rows)
        if share is None:
            turn = chosen_before + np.cumsum(keep) - 1
            chosen_before += int(keep.sum())
            keep = keep & (turn % readers == reader)
        else:
            keep = keep & share.contains(chunk.rows)
        skipped = np.flatnonzero(keep)[:skip]
        keep[skipped] = False
        skip -= len(skipped)
        if keep.any():
            yield chunk.take(keep)


class Share:
    """One reader's rows, as ascending ranges of row numbers."""

    def __init__(self, ranges: list[range]) -> None:
        # Starts and stops alternate, so a row is in the share if an odd number of bounds are at or below it.
        self._bounds = [bound for rows in ranges for bound in (rows.start, rows.stop)]
        self._array = np.array(self._bounds, np.int64)

    def overlaps(self, rows: range) -> bool:
        """Return whether any of these rows is in the share."""
        place = bisect_right(self._bounds, rows.start)
        inside = place % 2 == 1
        return inside or (place < len(self._bounds) and self._bounds[place] < rows.stop)

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of these rows is in the share."""
        return np.searchsorted(self._array, rows, side="right") % 2 == 1


def divide(segments: list[range], rows: Chooser | None, readers: int) -> list[list[range]]:
    """Return each reader's ranges of rows, with equal numbers of chosen rows.

    Each segment goes to the reader with the most room, and is cut only where that reader is full. So every
    reader has rows from all over the data, and few segments are parsed twice.
    """
    counts = [sum(int(_chosen(rows, part).sum()) for part in _slices(segment)) for segment in segments]
    quota, remainder = divmod(sum(counts), readers)
    # This is a min-heap, so the room is negated. The first `remainder` readers take one more row.
    by_room = [(-(quota + (reader < remainder)), reader) for reader in range(readers)]
    shares: list[list[range]] = [[] for _ in range(readers)]
    for segment, count in zip(segments, counts, strict=True):
        while count:
            negated_room, reader = by_room[0]
            taken = min(count, -negated_room)
            if taken == count:
                cut = segment.stop
            else:
                cut = _after(segment, rows, taken)
            shares[reader].append(range(segment.start, cut))
            heapq.heapreplace(by_room, (negated_room + taken, reader))
            segment = range(cut, segment.stop)
            count -= taken
    return shares


def _chosen(rows: Chooser | None, numbers: np.ndarray) -> np.ndarray:
    if rows is None:
        return np.ones(len(numbers), bool)
    return np.asarray(rows(numbers), bool)


def _slices(segment: range) -> Iterator[np.ndarray]:
    for first in segment[::_SLICE]:
        yield np.arange(first, min(first + _SLICE, segment.stop))


def _after(segment: range, rows: Chooser | None, count: int) -> int:
    """Return the number of the row that follows the segment's `count`-th chosen row."""
    for numbers in _slices(segment):
        chosen = numbers[_chosen(rows, numbers)]
        if count <= len(chosen):
            return int(chosen[count - 1]) + 1
        count -= len(chosen)
    raise ValueError("rows= must choose the same rows every time that it is called")
