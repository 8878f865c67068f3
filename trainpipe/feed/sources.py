"""The iterators that a pipeline is reading, and its position in the one that it trains on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainpipe.feed import position
from trainpipe.feed.loader import Preparation
from trainpipe.feed.position import Position
from trainpipe.feed.source import Source


class Sources:
    def __init__(self, preparation: Preparation) -> None:
        self._preparation = preparation
        self._open: dict[tuple[int, bool], Source] = {}
        self._trained: Source | None = None
        self._idle_at: Position | None = None  # the position while no training epoch is under way
        self._loaded = False  # it comes from a checkpoint
        self._loaded_random: dict[str, Any] | None = None

    @property
    def position(self) -> Position | None:
        return self._idle_at if self._trained is None else self._trained.position

    def get(self, data: Iterable[Any], training: bool) -> Source:
        if (source := self._open.get(_key(data, training))) is None:
            self._drop(Source.abandoned)
            resume_at = self._resume(data) if training and self._loaded else None
            source = self._open[_key(data, training)] = Source(data, self._preparation, resume_at)
            self._loaded_random = None
        if training:
            self._trained, self._loaded = source, False
        return source

    def finish(self, source: Source) -> None:
        if self._trained is source:
            self._trained, self._idle_at = None, position.between_epochs(source.data)
        self._drop(lambda other: other is source)

    def release(self, data: Iterable[Any], training: bool | None = None) -> None:
        """In one mode, or in both."""
        for mode in (True, False) if training is None else (training,):
            if (source := self._open.pop(_key(data, mode), None)) is not None:
                source.close()

    def _drop(self, condition: Callable[[Source], bool]) -> None:
        for key in [key for key, source in self._open.items() if condition(source)]:
            self._open.pop(key).close()

    def close(self) -> None:
        self._drop(lambda _: True)

    def resume_at(self, at: Position | None, random: dict[str, Any]) -> None:
        """The next data to be trained on goes on from `at`."""
        self._drop(lambda source: source is self._trained)
        self._trained, self._idle_at, self._loaded, self._loaded_random = None, at, True, random
        position.set_random_state(self._preparation.streams, random)

    def _resume(self, data: Iterable[Any]) -> Position | None:
        if (at := self._idle_at) is None:
            return None
        if position.is_between_epochs(at):
            position.next_epoch(data, at)
            return None
        if self._loaded_random is not None and isinstance(data, Iterator):
            # The run that was saved had its iterator already; making this one may have drawn a seed.
            position.set_random_state(self._preparation.streams, self._loaded_random)
        return at


def _key(data: Iterable[Any], training: bool) -> tuple[int, bool]:
    """Evaluating on the training loader is a pass of its own, as in a nested for loop."""
    return id(data), training or isinstance(data, Iterator)
