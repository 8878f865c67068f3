"""One pass over the data, divided among ranks and their worker threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Protocol, Self, TypeVar

import torch.distributed as dist

from batches.errors import DataError
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.shares import Chooser, own_chunks


class Summary(Protocol):
    """What a pass gathers. Its result must not depend on which of several summaries saw which chunk."""

    def add(self, chunk: Chunk) -> None: ...

    def merge(self, other: Self) -> None: ...


S = TypeVar("S", bound=Summary)
T = TypeVar("T")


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
    def _place(self) -> tuple[int, int]:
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

    def find_segments(self, source: Source) -> None:
        """Each file is scanned by one rank, which tells the others."""
        rank, ranks = self._place
        parts = [part for part in source.parts if part.segments is None]
        found = self._on_every_rank(lambda: [part.find_segments() for part in parts[rank::ranks]])
        for index, part in enumerate(parts):
            part.segments = found[index % ranks][index // ranks]

    def summarise(
        self, source: Source, columns: Sequence[str], start: Callable[[], S], rows: Chooser | None = None
    ) -> S:
        """The merged summaries of the chosen `rows`. `start` makes an empty one."""
        if self._place[1] > 1:
            self.find_segments(source)
        summaries = self._on_every_rank(lambda: self._own_summary(source, columns, start, rows))
        return _merged(summaries)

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

        for _ in self.map(add, own_chunks(source, columns, rows, *self._place)):
            pass
        return _merged(summaries)

    def _on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """A rank that raised alone would leave the others waiting for it."""
        if (ranks := self._place[1]) == 1:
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
