"""One pass over an iterator or a loader, with the batches that were read ahead and have not run yet.

The training loop (engine/) looks at coming batches with `peek`, to send their ids early, and calls `consume`
once one has run.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from trainpipe.feed import position
from trainpipe.feed.draws import LoaderDraws
from trainpipe.feed.position import Position
from trainpipe.feed.prefetch import Prefetcher
from trainpipe.feed.preparation import LoadedBatch, Preparation

_STOP_SECONDS = 0.5  # Closing an epoch waits this long for its loader thread to end.


class Epoch:
    """The batches of one pass that have not run yet, and the position before the first of them.

    Looking at batches removes none: only `consume` does. So no batch is lost to an error, to Ctrl-C, or to
    ids that were sent early and have to be sent again.

    `resume_at` is the position that a checkpoint has stored, or None to start at the first batch.
    """

    def __init__(self, data: Any, preparation: Preparation, resume_at: Position | None) -> None:
        self.data = data
        self._preparation = preparation
        self._length = operator.length_hint(data) or None
        streams = preparation.streams
        if resume_at is None:
            start = Position(batches=0, loader=None, start=position.random_state(streams, data), first=None)
            iterator = iter(data)
        else:
            start = resume_at
            iterator = position.resume(data, resume_at, streams)
        self._start = start
        self.next_index = start.batches
        self._loader_state = start.loader

        # The thread reads this many batches ahead: `prefetch` times the batches of one optimizer step.
        depth = preparation.options.prefetch * preparation.options.window
        # At batch 0 the generators were set back to the epoch's start, so all draws are simply made again.
        saved_draws = start.draws if start.batches else None
        self._draws = LoaderDraws(streams, start.batches, depth, saved_draws)
        stateful = iterator if isinstance(data, Iterator) else data
        self._prefetcher = Prefetcher(iterator, stateful, start.batches, depth, preparation, self._draws)
        self._ahead: deque[LoadedBatch] = deque()

    @property
    def position(self) -> Position:
        """The position after the last batch that has run."""
        # A checksum of the epoch's first batch lets a resumed run check that it has the same data.
        first = self._start.first or self._prefetcher.first_fingerprint
        draws = self._draws.state_dict()
        return Position(
            batches=self.next_index,
            loader=self._loader_state,
            start=self._start.start,
            first=first,
            draws=draws,
        )

    def peek(
        self, skip: int, count: int, training: bool, while_waiting: Callable[[float], None]
    ) -> list[LoadedBatch]:
        """Return the `count` batches after the next `skip`, or fewer if the data ends or one has failed."""
        batches = []
        self._prefetcher.expected_window = (self.next_index + skip, count)
        for offset in range(skip, skip + count):
            if offset == len(self._ahead):
                loaded = self._prefetcher.take(self.next_index, while_waiting)
                if loaded is None:
                    break
                self._ahead.append(loaded)
            batch = self._ahead[offset]
            self._preparation.refresh(batch)
            batches.append(batch)
            if batch.failure(training):
                break
        return batches

    def read_more(self) -> None:
        """Let the loader thread replace the batches that were taken from it."""
        self._prefetcher.read_more()

    def consume(self, batch: LoadedBatch) -> None:
        """Move past the next batch, which has run or failed. A second call for it changes nothing."""
        self._loader_state = batch.loader_state
        self.next_index = batch.index + 1
        if self._ahead and self._ahead[0] is batch:
            self._ahead.popleft()

    def batches_left(self) -> tuple[int, bool]:
        """Return how many batches have not run, and whether that count is exact or only a lower bound."""
        if self._prefetcher.ended or self._length is None:
            return self._prefetcher.index - self.next_index, self._prefetcher.ended
        return self._length - self.next_index, True

    def abandoned(self) -> bool:
        """Return whether the user has dropped the data, so that nobody can ask for its next batch.

        A weak reference cannot tell: reading ahead needs a strong one, and a list or its iterator takes
        no weak one anyway. So the references are counted, less those that are known to be ours.
        """
        if not self._prefetcher.iterator_lock.acquire(blocking=False):
            return False  # The thread's frames hold an unknown number of references just now.
        try:
            # Two of ours are `self.data` and the argument of `getrefcount`.
            ours = 2 + self._prefetcher.references_to(self.data)
            return sys.getrefcount(self.data) <= ours
        finally:
            self._prefetcher.iterator_lock.release()

    def close(self) -> None:
        """Stop the loader thread, and drop the batches that were read ahead."""
        self._prefetcher.stop(_STOP_SECONDS)
        self._ahead.clear()
        self.data = None
