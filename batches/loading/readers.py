"""One pass over the data, divided among ranks and their worker threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, Self, TypeVar

import torch.distributed as dist

from batches.errors import DataError
from batches.files.chunk import Chunk
from batches.files.part import joined_segments
from batches.files.source import Source
from batches.loading.shares import Chooser, own_chunks


class Summary(Protocol):
    """What a pass gathers. Its result must not depend on which of several summaries saw which chunk."""

    def add(self, chunk: Chunk) -> None: ...

    def merge(self, other: Self) -> None: ...


S = TypeVar("S", bound=Summary)
T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Readers:
    """Who shares a pass: `workers` threads (0: the caller's), on this rank or on all of the process group.

    Threads suffice, since pyarrow and NumPy work without the interpreter's lock. With `across_ranks`
    every rank must make the same calls, and each gets the same result or the same error.
    """

    workers: int = 0
    across_ranks: bool = False

    def __post_init__(self) -> None:
        if self.workers < 0:
            raise ValueError(f"workers must not be negative, not {self.workers}")

    @property
    def place(self) -> tuple[int, int]:
        """This rank, and the number of ranks that share the work."""
        grouped = self.across_ranks and dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)

    def map(self, work: Callable[[Chunk], T], chunks: Iterable[Chunk]) -> Iterator[T]:
        """In order, with at most a chunk a worker under way, so that memory stays flat."""
        if not self.workers:
            yield from map(work, chunks)
            return
        with ThreadPoolExecutor(self.workers, "batches worker") as pool:
            pending: deque[Future[T]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(work, chunk))
                if len(pending) > self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def divided(self, work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """`work` on every item. Each rank does a share of them, and tells the others."""
        rank, ranks = self.place
        found = self.on_every_rank(lambda: [work(item) for item in items[rank::ranks]])
        return [found[index % ranks][index // ranks] for index in range(len(items))]

    def find_segments(self, source: Source) -> None:
        """No byte is scanned by two ranks: they divide the files, or if those are few, each file's bytes."""
        ranks = self.place[1]
        for part in source.parts if len(source.parts) < ranks else []:
            if part.segments is None:
                shares = self.divided(partial(part.find_segments_in, shares=ranks), range(ranks))
                part.segments = joined_segments(shares)
        parts = [part for part in source.parts if part.segments is None]
        for part, segments in zip(parts, self.divided(lambda part: part.find_segments(), parts), strict=True):
            part.segments = segments

    def summarise(
        self, source: Source, columns: Sequence[str], start: Callable[[], S], rows: Chooser | None = None
    ) -> S:
        """The merged summaries of the chosen `rows`. `start` makes an empty one."""
        if self.place[1] > 1:
            self.find_segments(source)
        return _merged(self.on_every_rank(lambda: self._own_summary(source, columns, start, rows)))

    def summarise_scattered(
        self, source: Source, columns: Sequence[str], start: Callable[[], S], cut: Callable[[S, int], list[S]]
    ) -> S:
        """For large summaries: `cut` makes a piece for each rank, and a rank merges only those for itself."""
        rank, ranks = self.place
        if ranks == 1:
            return self.summarise(source, columns, start)
        self.find_segments(source)
        pieces: list[S] = []
        self.on_every_rank(lambda: pieces.extend(cut(self._own_summary(source, columns, start, None), ranks)))
        received: list[Any] = [None] * ranks
        for owner, piece in enumerate(pieces):
            dist.gather_object(piece, received if owner == rank else None, owner)
        return _merged(received)

    def _own_summary(
        self, source: Source, columns: Sequence[str], start: Callable[[], S], rows: Chooser | None
    ) -> S:
        summaries = [start() for _ in range(max(self.workers, 1))]
        idle: SimpleQueue[S] = SimpleQueue()
        for summary in summaries:
            idle.put(summary)

        def add(chunk: Chunk) -> None:
            summary = idle.get()
            try:
                summary.add(chunk)
            finally:
                idle.put(summary)

        for _ in self.map(add, own_chunks(source, columns, rows, *self.place)):
            pass
        return _merged(summaries)

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. An error is shared too: raised alone, it would leave the others waiting."""
        if (ranks := self.place[1]) == 1:
            return [work()]
        outcome: T | DataError
        try:
            outcome = work()
        except DataError as error:
            outcome = error
        outcomes: list[Any] = [None] * ranks
        dist.all_gather_object(outcomes, outcome)
        for each in outcomes:
            if isinstance(each, DataError):
                raise each
        return outcomes


def _merged(summaries: list[S]) -> S:
    for other in summaries[1:]:
        summaries[0].merge(other)
    return summaries[0]
