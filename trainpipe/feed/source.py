"""One iterator's batches on their way through the pipeline. What is read ahead stays with its iterator."""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainpipe.feed import position
from trainpipe.feed.loader import Feed, Item, Preparation
from trainpipe.feed.position import Position
from trainpipe.tables.exchange.lookup import Lookup

_STOP_SECONDS = 0.5


@dataclass(eq=False)
class Group:
    """This rank's batches for `size` turns, which share one lookup. A turn is one `progress` call."""

    items: deque[Item]
    size: int
    training: bool
    lookup: Lookup
    # This rank's figures at first, then those that the ranks agreed:
    turns: int  # fewer than `size` at the end of the data
    weight: float
    failing: int | None  # the turn for which some rank's loader raised
    # How far it has come:
    turn: int = 0
    version: int | None = None  # of the weights that the lookup is good for


class Source:
    def __init__(self, data: Any, preparation: Preparation, resume_at: Position | None) -> None:
        self.data, self._total = data, operator.length_hint(data) or None
        self._at = resume_at or Position(0, None, position.random_state(preparation.streams, data), None)
        depth = preparation.options.prefetch * preparation.options.window
        iterator = iter(data) if resume_at is None else position.resume(data, resume_at, preparation.streams)
        stateful = iterator if isinstance(data, Iterator) else data
        self._feed = Feed(iterator, stateful, self._at.batches, depth, preparation)
        self._waiting: deque[Item] = deque()
        self.groups: deque[Group] = deque()

    @property
    def position(self) -> Position:
        return self._at

    @property
    def next_index(self) -> int:
        return self._at.batches

    def passed(self, item: Item) -> None:
        self._at = Position(
            item.index + 1, item.loader_state, self._at.start, self._at.first or self._feed.first
        )

    def put_back(self, item: Item) -> None:
        self._waiting.appendleft(item)

    def take(self, size: int, training: bool, while_waiting: Callable[[float], None]) -> deque[Item]:
        """Up to `size` batches, ending early at the end of the data or after an error."""
        count = 0
        while count < size and not (count and self._waiting[count - 1].failure(training)):
            if count == len(self._waiting):
                if (item := self._feed.take(while_waiting)) is None:
                    break
                self._waiting.append(item)  # kept here meanwhile, so that Ctrl-C loses none
            count += 1
        return deque(self._waiting.popleft() for _ in range(count))

    def front(self, size: int, training: bool, version: int) -> Group | None:
        """The group to run next, unless the weights, the mode or the window have changed under it."""
        if not self.groups:
            return None
        group = self.groups[0]
        if (group.size - group.turn, group.training) == (size, training) and group.version in (None, version):
            return group
        self.rewind()
        return None

    def advance(self) -> None:
        group = self.groups[0]
        group.turn += 1
        if group.turn == group.turns:
            if group.turns < group.size:  # the end; under uneven="stop" some ranks have batches left
                self.rewind()
            else:
                self.groups.popleft()

    def rewind(self) -> None:
        """Keep the batches, and forget what was agreed and looked up for them."""
        while self.groups:
            self._waiting.extendleft(reversed(self.groups.pop().items))

    def left(self) -> tuple[int, bool]:
        """How many batches have not run, and whether that is all of them or only those read ahead."""
        total = self._feed.index if self._feed.ended else self._total
        return (self._feed.index if total is None else total) - self.next_index, total is not None

    def abandoned(self) -> bool:
        """Whether nobody else holds the data any more. Many iterators take no weak reference."""
        if not self._feed.reading.acquire(blocking=False):
            return False
        try:
            ours = 1 + self._feed.references_to(self.data)
            return sys.getrefcount(self.data) - 1 <= ours
        finally:
            self._feed.reading.release()

    def close(self, patience: float = _STOP_SECONDS) -> None:
        self._feed.stop(patience)
        self._waiting.clear()
        self.groups.clear()
        self.data = None
