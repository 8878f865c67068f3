"""Runs one pass over a data set, divided among the ranks and their worker threads.

Inferring a schema, splitting by time and checking a file are all such passes. Each defines a `Summary`, which
every reader fills from its own chunks, and `Readers.summarise` merges them.
"""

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
    """Collects something from chunks.

    After merging, its result must not depend on which summary saw which chunk.
    """

    def add(self, chunk: Chunk) -> None: ...

    def merge(self, other: Self) -> None: ...


S = TypeVar("S", bound=Summary)
T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Readers:
    """The threads and ranks that share a pass. With no `workers`, the caller's thread does the work.

    Threads suffice, since pyarrow and NumPy release the interpreter's lock. With `across_ranks`, all ranks of
    the process group share the pass. They must then make the same calls, and each gets the same result or the
    same error.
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
        if grouped:
            return (dist.get_rank(), dist.get_world_size())
        return (0, 1)

    def map(self, work: Callable[[Chunk], T], chunks: Iterable[Chunk]) -> Iterator[T]:
        """Yield `work(chunk)` for each chunk, in order.

        Only one chunk a worker is under way, to bound the memory.
        """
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
        """Return `work(item)` for every item.

        Each rank computes a share of them, and sends those to the others.
        """
        rank, ranks = self.place
        by_rank = self.on_every_rank(lambda: [work(item) for item in items[rank::ranks]])
        return [by_rank[index % ranks][index // ranks] for index in range(len(items))]

    def find_segments(self, source: Source) -> None:
        """Scan the source's files for their segments, which are the ranges of rows that can be read alone.

        The ranks divide the files, or each file's bytes if there are few files, so no byte is scanned twice.
        """
        ranks = self.place[1]
        for part in source.parts:
            if part.segments is None and len(source.parts) < ranks:
                shares = self.divided(partial(part.find_segments_in, shares=ranks), range(ranks))
                part.segments = joined_segments(shares)
        parts = [part for part in source.parts if part.segments is None]
        for part, segments in zip(parts, self.divided(lambda part: part.find_segments(), parts), strict=True):
            part.segments = segments

    def summarise(
        self,
        source: Source,
        columns: Sequence[str],
        new_summary: Callable[[], S],
        rows: Chooser | None = None,
    ) -> S:
        """Return the summary of the chosen `rows`, merged over all threads and ranks."""
        if self.place[1] > 1:
            self.find_segments(source)
        return _merged(self.on_every_rank(lambda: self._own_summary(source, columns, new_summary, rows)))

    def summarise_scattered(
        self,
        source: Source,
        columns: Sequence[str],
        new_summary: Callable[[], S],
        cut: Callable[[S, int], list[S]],
    ) -> S:
        """Summarise all rows, and return only this rank's piece of the result. This suits large summaries.

        `cut` divides a summary into a piece for each rank, and each rank merges the pieces that are meant for
        it.
        """
        rank, ranks = self.place
        if ranks == 1:
            return self.summarise(source, columns, new_summary)
        self.find_segments(source)
        pieces: list[S] = []
        self.on_every_rank(
            lambda: pieces.extend(cut(self._own_summary(source, columns, new_summary, rows=None), ranks))
        )
        received: list[Any] = [None] * ranks
        for owner, piece in enumerate(pieces):
            if owner == rank:
                dist.gather_object(piece, received, owner)
            else:
                dist.gather_object(piece, None, owner)
        return _merged(received)

    def _own_summary(
        self, source: Source, columns: Sequence[str], new_summary: Callable[[], S], rows: Chooser | None
    ) -> S:
        """Return the summary of this rank's rows. Each thread fills a summary that no other is using."""
        summaries = [new_summary() for _ in range(max(self.workers, 1))]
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
        """Run `work` on every rank, and return all the results.

        A DataError on one rank is raised on all, because the others would otherwise wait for it forever.
        """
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
