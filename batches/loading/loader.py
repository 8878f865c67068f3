"""Batches from files and tables: streamed, shuffled, divided among ranks and workers, and resumable."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from batches.columns.infer import infer_schema
from batches.columns.schema import Schema
from batches.containers.clicks import ClickBatch
from batches.errors import DataError
from batches.files.source import as_source
from batches.loading.encode import Encoder
from batches.loading.readers import Readers
from batches.loading.rows import Rows
from batches.loading.shares import own_chunks, place_among_ranks
from batches.loading.spool import Spool
from batches.values.ids import row_keys

_VERSION = 2
_TAKEN_OVER_VERSION = 3  # a release that reads up to 2 would overlook the field, and repeat rows

Reader = tuple[int, int]  # its number, and how many there are over all ranks


class ClickLoader(IterableDataset[ClickBatch]):
    """Each iteration is one epoch of ClickBatches from `data` (whatever Source takes).

    The chosen `rows` are divided among the ranks (by default, those of the process group) and their
    DataLoader workers; `batch_size` is per rank. `workers` threads parse and encode, and change no batch.
    With `labelled=False` the label, weight and group columns need not exist.

    `shuffle` mixes all of a rank's rows, in an order set by `seed` and the epoch. They are read once, and
    kept encoded: in memory up to `buffer_bytes`, and beyond that in a temporary file. `streaming` needs no
    such file: it mixes only a buffer's rows at a time, and the ranks take rows in turn, so each parses all.
    """

    def __init__(
        self,
        data: Any,
        schema: Schema | None = None,
        batch_size: int = 256,
        *,
        rows: Callable[[np.ndarray], np.ndarray] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        labelled: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int = 32 * 2**20,
        workers: int = 0,
        streaming: bool = False,
    ) -> None:
        self.rank, self.world_size = place_among_ranks(rank, world_size)
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._readers = Readers(workers)
        self.source = as_source(data)
        self.schema = schema or infer_schema(self.source, rows=rows, workers=workers)
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        self._rows, self._buffer_bytes, self._streaming = rows, buffer_bytes, streaming
        self._encoder = Encoder(self.schema, labelled)
        self._epoch = self._given = self._resume_at = 0
        self._kept: dict[Reader, Rows | Spool] = {}
        # In an epoch that other ranks began: their position, and how many of the rows they left have run.
        self._taken_over: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": {}}  # an open file cannot travel to another process

    def set_epoch(self, epoch: int) -> None:
        """A finished epoch moves on by itself, except in DataLoader workers, which iterate over copies."""
        if epoch != self._epoch:
            self._epoch, self._given, self._resume_at, self._taken_over = epoch, 0, 0, None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out."""
        position: dict[str, Any] = {"epoch": self._epoch, "batches": self._given}
        if self._taken_over is not None:
            return self._state(_TAKEN_OVER_VERSION, position | {"taken_over": self._taken_over})
        return self._state(_VERSION, position)

    def _state(self, version: int, position: dict[str, Any]) -> dict[str, Any]:
        return {"version": version, **position, "order": self._order(), "streaming": self._streaming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loader goes on in the saved order, `streaming` or not. In version 1 all loaders streamed."""
        self._adopt(state, free=())
        self._given = self._resume_at = state["batches"]
        self._taken_over = state.get("taken_over")

    def take_over(self, states: Sequence[dict[str, Any]]) -> None:
        """Go on from the `state_dict`s of all of another number of ranks, with any batch size.

        The ranks here take in turn the rows that those had left, so for that one epoch each parses all.
        """
        # A rank whose share is a row shorter may have run out a batch before the others.
        state = max(states, key=lambda each: each["batches"])
        self._adopt(state, free=("world_size", "batch_size"))
        self._given = self._resume_at = 0
        order, batches = state["order"], state["batches"]
        if (earlier := state.get("taken_over")) is None:
            self._taken_over = {"order": order, "batches": batches, "rows": 0}
        else:
            rows = earlier["rows"] + batches * order["batch_size"] * order["world_size"]
            self._taken_over = earlier | {"rows": rows}

    def _adopt(self, state: dict[str, Any], free: Sequence[str]) -> None:
        if (version := state.get("version")) not in (1, _VERSION, _TAKEN_OVER_VERSION):
            raise DataError(
                f"the position has version {version}; this release reads up to {_TAKEN_OVER_VERSION}"
            )
        differing = {name: was for name, was in state["order"].items() if self._order()[name] != was}
        if changed := [f"{name} was {was}" for name, was in differing.items() if name not in free]:
            raise DataError(f"the position belongs to another order of the rows: {', '.join(changed)}")
        if (streaming := state.get("streaming", True)) != self._streaming:
            self._streaming, self._kept = streaming, {}
        self._epoch = state["epoch"]

    def _order(self) -> dict[str, int]:
        return {
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "world_size": self.world_size,
            "buffer_bytes": self._buffer_bytes,
        }

    def __length_hint__(self) -> int:
        """For progress bars: the batches in an epoch, if these are the rows that the schema was fitted on."""
        return -(-self.schema.fitted_rows // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[ClickBatch]:
        self._given, self._resume_at = self._resume_at, 0
        return self._batches(self._epoch, self._given)

    def _batches(self, epoch: int, done: int) -> Iterator[ClickBatch]:
        worker = get_worker_info()
        place, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        reader = (place * self.world_size + self.rank, workers * self.world_size)
        if self._taken_over is None:
            ordered = self._in_order(self._windows(reader, epoch, done * self.batch_size), epoch)
        else:
            ordered = self._left_over(self._taken_over, reader, epoch, done)
        for rows in _regrouped(ordered, self.batch_size):
            batch = self._encoder.batch(rows)
            self._given = done = done + 1
            yield batch
        if self._epoch == epoch:
            self._epoch, self._given, self._taken_over = epoch + 1, 0, None

    def _left_over(self, saved: dict[str, Any], reader: Reader, epoch: int, done: int) -> Iterator[Rows]:
        """This reader's turns among the rows that the earlier ranks had left, one rank's after another's.

        So what has run is always the start of that one sequence, and a third number of ranks can go on too.
        """
        number, readers = reader
        order, turn = saved["order"], -saved["rows"] - done * self.batch_size * readers
        for rank in range(order["world_size"]):
            earlier = copy.copy(self)  # which keeps no rows
            earlier.batch_size = order["batch_size"]
            windows = earlier._windows(
                (rank, order["world_size"]), epoch, saved["batches"] * earlier.batch_size
            )
            for rows in earlier._in_order(windows, epoch):
                turns = turn + np.arange(len(rows))
                turn += len(rows)
                yield rows.take(np.flatnonzero((turns >= 0) & (turns % readers == number)))

    def _in_order(self, windows: Iterator[tuple[Rows, int]], epoch: int) -> Iterator[Rows]:
        """Copies of the windows' rows, cut into batches. A batch across two windows comes in two pieces."""
        given = 0
        for window, start in windows:
            order = np.arange(len(window))
            if self.shuffle:
                # Keyed by row number, so any number of ranks sees nearly the same global batches.
                order = np.argsort(row_keys(window.fields["rows"], self.seed, epoch, 3))
            while start < len(window):
                index = order[start : start + self.batch_size - given % self.batch_size]
                start, given = start + len(index), given + len(index)
                yield window.take(index)
            del window  # or two windows would be held while the next one fills

    def _windows(self, reader: Reader, epoch: int, skip: int) -> Iterator[tuple[Rows, int]]:
        """The rows that are shuffled together, each time with how many of them `skip` still passes over."""
        if reader not in self._kept:
            # A whole number of batches, so that a position tells which windows to pass over unread.
            batches = max(1, int(self._buffer_bytes / self._encoder.row_bytes) // self.batch_size)
            size = batches * self.batch_size
            if self.shuffle and not self._streaming:
                self._keep_all(reader, size)
            else:
                yield from self._streamed(reader, size, skip)
                return
        kept = self._kept.get(reader)
        if isinstance(kept, Rows):
            yield kept, skip
        elif kept is not None:
            sizes = kept.window_sizes()
            for index in np.argsort(row_keys(np.arange(len(sizes)), self.seed, epoch, 5)):
                if skip < sizes[index]:
                    yield kept.window(index), skip
                skip = max(skip - sizes[index], 0)

    def _streamed(self, reader: Reader, size: int, skip: int) -> Iterator[tuple[Rows, int]]:
        unread, start = skip - skip % size, skip % size
        first = not unread
        for window in _regrouped(self._encoded(reader, unread), size):
            if first and len(window) < size:  # then it is the only one
                self._kept[reader] = window
            yield window, start
            first, start = False, 0
            del window

    def _keep_all(self, reader: Reader, size: int) -> None:
        runs = _regrouped(self._encoded(reader, 0), size)
        if (first := next(runs, None)) is None:
            return
        if len(first) < size:
            self._kept[reader] = first
            return
        spool = Spool(self.seed)
        runs = chain(iter([first]), runs)
        del first
        for run in runs:
            spool.add(run)
            del run
        self._kept[reader] = spool

    def _encoded(self, reader: Reader, skip: int) -> Iterator[Rows]:
        columns = self._encoder.columns
        chunks = own_chunks(self.source, columns, self._rows, *reader, in_turn=self._streaming, skip=skip)
        return self._readers.map(self._encoder.encode, chunks)


def _regrouped(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows, `size` at a time, and last those that are left."""
    held: list[Rows] = []
    room = size
    for rows in pieces:
        start = 0
        while start < len(rows):
            stop = min(start + room, len(rows))
            held.append(rows if stop - start == len(rows) else rows.take(np.arange(start, stop)))
            start, room = stop, room - (stop - start)
            if not room:
                yield _drain(held)
                room = size
    if held:
        yield _drain(held)


def _drain(parts: list[Rows]) -> Rows:
    joined = parts[0] if len(parts) == 1 else Rows.join(parts)
    parts.clear()
    return joined
