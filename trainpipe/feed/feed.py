"""Supplies the training loop (engine/) with data: it finds a loader's open epoch, or starts one.

It also saves and loads the position in the data that was trained on last, which is what checkpoints store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from trainpipe.feed import position
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.position import Position
from trainpipe.feed.preparation import Preparation
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams


class Feed:
    """Keeps an open epoch for each iterator or loader, so that one can be evaluated in another's middle.

    An epoch is one pass over the data. It is open from its first batch until it ends or is released.
    """

    def __init__(self, options: Options, streams: Streams, stats: Stats) -> None:
        self._preparation = Preparation(options, streams, stats)
        self._open_epochs: dict[tuple[int, bool], Epoch] = {}
        # This is the epoch that was trained on last, for as long as it is open.
        self._training_epoch: Epoch | None = None
        # While there is no such epoch, this is the position at which the last one closed, or the one loaded.
        self._last_position: Position | None = None
        # A position has been loaded, and no training data has taken it up yet.
        self._resuming = False
        # This is the random state that was loaded. It is kept until any data is started.
        self._loaded_random: dict[str, Any] | None = None

    @property
    def position(self) -> Position | None:
        """The position in the data that was trained on last."""
        if self._training_epoch is None:
            return self._last_position
        return self._training_epoch.position

    def prepare_with(
        self, prepare: Callable[[Any], Any] | None, prepare_window: Callable[[list[Any]], Any] | None = None
    ) -> None:
        """Set what the loader thread does to each batch, and to all the batches of each optimizer step.

        The functions apply to every batch that has not run yet.
        """
        self._preparation.prepare = prepare
        self._preparation.prepare_window = prepare_window

    def epoch_of(self, data: Iterable[Any], training: bool) -> Epoch:
        """Return the pass over `data` that is under way, or else start a new one."""
        key = _key(data, training)
        if key not in self._open_epochs:
            self._close_where(Epoch.abandoned)
            resume_at = self._resume(data) if training and self._resuming else None
            self._open_epochs[key] = Epoch(data, self._preparation, resume_at)
            self._loaded_random = None
        epoch = self._open_epochs[key]
        if training:
            self._training_epoch = epoch
            self._resuming = False
        return epoch

    def finish(self, epoch: Epoch) -> None:
        """Close an epoch in which every rank has run out. Its loader starts anew when it is next used."""
        if self._training_epoch is epoch:
            self._training_epoch = None
            self._last_position = position.between_epochs(epoch.data)
        self._close_where(lambda other: other is epoch)

    def release(self, data: Iterable[Any], training: bool | None = None) -> None:
        """Close the pass over `data` for training or for evaluation, or both if `training` is None."""
        modes = (True, False) if training is None else (training,)
        released = [self._open_epochs.get(_key(data, mode)) for mode in modes]
        self._close_where(lambda epoch: epoch in released)

    def close(self) -> None:
        """Close all epochs."""
        self._close_where(lambda _: True)

    def _close_where(self, condition: Callable[[Epoch], bool]) -> None:
        keys = [key for key, epoch in self._open_epochs.items() if condition(epoch)]
        for key in keys:
            epoch = self._open_epochs.pop(key)
            if self._training_epoch is epoch:
                self._training_epoch = None
                self._last_position = epoch.position
            epoch.close()

    def state_dict(self, at: Position | None = None, random: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the position and the random state. `at` and `random` give those of an earlier moment."""
        at = at or self.position
        return {
            "position": None if at is None else at._asdict(),
            "random": random or position.random_state(self._preparation.streams),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the random state, and make the next data that is trained on go on from the saved position."""
        self._close_where(lambda epoch: epoch is self._training_epoch)
        self._last_position = position.from_state(state)
        self._resuming = True
        self._loaded_random = state["random"]
        position.set_random_state(self._preparation.streams, state["random"])

    def _resume(self, data: Iterable[Any]) -> Position | None:
        """Return the loaded position for `data` to go on from, or None if it starts a new epoch."""
        loaded = self._last_position
        if loaded is None:
            return None
        if position.is_between_epochs(loaded):
            position.next_epoch(data, loaded, self._preparation.streams)
            return None
        if self._loaded_random is not None and isinstance(data, Iterator):
            # The run that was saved had its iterator already, and making this one may have drawn a seed.
            position.set_random_state(self._preparation.streams, self._loaded_random)
        return loaded


def _key(data: Iterable[Any], training: bool) -> tuple[int, bool]:
    """Identify a pass. As in nested for loops, a loader has one for each mode, and an iterator only one."""
    return id(data), training or isinstance(data, Iterator)
