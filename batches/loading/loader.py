"""`ClickLoader`, which turns files and tables into batches for the models that predict a label.

The loader takes this rank's share of the rows (`shares.py`), encodes them (`encode.py`), shuffles them and
cuts them into batches. A *window* here is a set of rows that fits in memory and is shuffled together. The
order depends only on the seed and the epoch, so a saved position is just a count of batches.
"""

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
from batches.values.ids import Salt, row_keys

_VERSION = 2
# A position that was taken over from other ranks has a version of its own. A release that reads up to version
# 2 would overlook that, and repeat rows.
_TAKEN_OVER_VERSION = 3

# A reader is a rank, or one of its DataLoader workers. This is its number, and the count over all ranks.
Reader = tuple[int, int]


class ClickLoader(IterableDataset[ClickBatch]):
    """Yields one epoch of ClickBatches each time it is iterated. `data` is anything that Source takes.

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
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self._rows = rows
        self._buffer_bytes = buffer_bytes
        self._streaming = streaming
        self._encoder = Encoder(self.schema, labelled)
        self._epoch = self._yielded = self._resume_at = 0
        # Later epochs reuse a reader's encoded rows, from memory or from a spool, which is a temporary file.
        self._encoded_rows: dict[Reader, Rows | Spool] = {}
        # In an epoch that another number of ranks began, this has their position, and how many of the rows
        # that they left have been used since.
        self._taken_over: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_encoded_rows": {}}  # A spool's open file cannot be sent to another process.

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, which sets the order of the rows.

        The loader moves on by itself after each epoch, except behind DataLoader workers, which iterate over
        copies.
        """
        if epoch != self._epoch:
            self._epoch = epoch
            self._yielded = 0
            self._resume_at = 0
            self._taken_over = None

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded."""
        position: dict[str, Any] = {"epoch": self._epoch, "batches": self._yielded}
        if self._taken_over is not None:
            return self._state(_TAKEN_OVER_VERSION, position | {"taken_over": self._taken_over})
        return self._state(_VERSION, position)

    def _state(self, version: int, position: dict[str, Any]) -> dict[str, Any]:
        return {"version": version, **position, "order": self._order(), "streaming": self._streaming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, in the order that it was saved in, with or without `streaming`.

        A position of version 1 always goes on with `streaming`, as that release had no other order.
        """
        self._adopt(state, may_differ=())
        self._yielded = self._resume_at = state["batches"]
        self._taken_over = state.get("taken_over")

    def take_over(self, states: Sequence[dict[str, Any]]) -> None:
        """Go on from the `state_dict`s of all the ranks of a run with another world size or batch size.

        The new ranks take turns at the rows that the old ones had left, so for that one epoch each of them
        parses all rows.
        """
        # A rank whose share is a row shorter may have run out a batch before the others.
        state = max(states, key=lambda each: each["batches"])
        self._adopt(state, may_differ=("world_size", "batch_size"))
        self._yielded = self._resume_at = 0
        order = state["order"]
        batches = state["batches"]
        if (earlier := state.get("taken_over")) is None:
            self._taken_over = {"order": order, "batches": batches, "rows": 0}
        else:
            rows = earlier["rows"] + batches * order["batch_size"] * order["world_size"]
            self._taken_over = earlier | {"rows": rows}

    def _adopt(self, state: dict[str, Any], may_differ: Sequence[str]) -> None:
        """Take a saved position's epoch and its `streaming`.

        Refuse it if one of the settings that decide the order has changed, except for those in `may_differ`.
        """
        if (version := state.get("version")) not in (1, _VERSION, _TAKEN_OVER_VERSION):
            raise DataError(
                f"the position has version {version}; this release reads up to {_TAKEN_OVER_VERSION}"
            )
        differing = {name: was for name, was in state["order"].items() if self._order()[name] != was}
        if changed := [f"{name} was {was}" for name, was in differing.items() if name not in may_differ]:
            raise DataError(f"the position belongs to another order of the rows: {', '.join(changed)}")
        if (streaming := state.get("streaming", True)) != self._streaming:
            self._streaming = streaming
            self._encoded_rows = {}
        self._epoch = state["epoch"]

    def _order(self) -> dict[str, int]:
        """Return the settings that decide the order of the rows."""
        return {
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "world_size": self.world_size,
            "buffer_bytes": self._buffer_bytes,
        }

    def __length_hint__(self) -> int:
        """Estimate an epoch's batches for progress bars, from the rows that the schema was fitted on."""
        return -(-self.schema.fitted_rows // (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[ClickBatch]:
        self._yielded = self._resume_at
        self._resume_at = 0
        return self._batches(self._epoch, self._yielded)

    def _batches(self, epoch: int, done: int) -> Iterator[ClickBatch]:
        """Yield an epoch's batches, after the first `done` of them."""
        worker = get_worker_info()
        if worker:
            worker_id = worker.id
            workers = worker.num_workers
        else:
            worker_id = 0
            workers = 1
        reader = (worker_id * self.world_size + self.rank, workers * self.world_size)
        if self._taken_over is None:
            ordered = self._in_order(self._windows(reader, epoch, done * self.batch_size), epoch)
        else:
            ordered = self._rows_left_by_old_ranks(self._taken_over, reader, epoch, done)
        for rows in _regrouped(ordered, self.batch_size):
            batch = self._encoder.batch(rows)
            self._yielded = done = done + 1
            yield batch
        if self._epoch == epoch:
            self._epoch = epoch + 1
            self._yielded = 0
            self._taken_over = None

    def _rows_left_by_old_ranks(
        self, saved: dict[str, Any], reader: Reader, epoch: int, done: int
    ) -> Iterator[Rows]:
        """Yield this reader's turns among the rows that the earlier ranks had left.

        Those rows form one sequence, one rank's after another's. The rows used so far are always the start of
        it, so yet another number of ranks can take over later.
        """
        number, readers = reader
        order = saved["order"]
        # The count starts below 0, so that the rows already used have negative turns and are dropped.
        turn = -saved["rows"] - done * self.batch_size * readers
        for rank in range(order["world_size"]):
            old_loader = copy.copy(self)  # By __getstate__, the copy has none of the kept rows.
            old_loader.batch_size = order["batch_size"]
            windows = old_loader._windows(
                (rank, order["world_size"]), epoch, saved["batches"] * old_loader.batch_size
            )
            for rows in old_loader._in_order(windows, epoch):
                turns = turn + np.arange(len(rows))
                turn += len(rows)
                yield rows.take(np.flatnonzero((turns >= 0) & (turns % readers == number)))

    def _in_order(self, windows: Iterator[tuple[Rows, int]], epoch: int) -> Iterator[Rows]:
        """Yield copies of the windows' rows, a batch at a time.

        A batch that spans two windows comes in two pieces.
        """
        yielded = 0
        for window, start in windows:
            order = np.arange(len(window))
            if self.shuffle:
                # The keys depend on the row's number, so any number of ranks sees nearly the same global
                # batches.
                order = np.argsort(row_keys(window.fields["rows"], self.seed, epoch, Salt.ORDER_IN_WINDOW))
            while start < len(window):
                index = order[start : start + self.batch_size - yielded % self.batch_size]
                start += len(index)
                yielded += len(index)
                yield window.take(index)
            del window  # Otherwise this window would stay in memory while the next one fills.

    def _windows(self, reader: Reader, epoch: int, skip: int) -> Iterator[tuple[Rows, int]]:
        """Yield each window, with the number of its rows to pass over so that `skip` are skipped in all."""
        if reader not in self._encoded_rows:
            # A window is a whole number of batches, so a position tells which windows need not be read.
            batches = max(1, int(self._buffer_bytes / self._encoder.row_bytes) // self.batch_size)
            size = batches * self.batch_size
            if self.shuffle and not self._streaming:
                self._keep_all(reader, size)
            else:
                yield from self._streamed(reader, size, skip)
                return
        kept = self._encoded_rows.get(reader)
        if isinstance(kept, Rows):
            yield kept, skip
        elif kept is not None:
            sizes = kept.window_sizes()
            for index in np.argsort(row_keys(np.arange(len(sizes)), self.seed, epoch, Salt.ORDER_OF_WINDOWS)):
                if skip < sizes[index]:
                    yield kept.window(index), skip
                skip = max(skip - sizes[index], 0)

    def _streamed(self, reader: Reader, size: int, skip: int) -> Iterator[tuple[Rows, int]]:
        """Yield windows of `size` consecutive rows as they are read, as `_windows` describes."""
        unread = skip - skip % size
        start = skip % size
        first = not unread
        for window in _regrouped(self._encoded(reader, unread), size):
            if first and len(window) < size:  # All the rows fit in one window, so later epochs can reuse it.
                self._encoded_rows[reader] = window
            yield window, start
            first = False
            start = 0
            del window

    def _keep_all(self, reader: Reader, size: int) -> None:
        """Encode all the reader's rows, and keep them in memory or, beyond `size` rows, in a spool."""
        runs = _regrouped(self._encoded(reader, 0), size)
        if (first := next(runs, None)) is None:
            return
        if len(first) < size:
            self._encoded_rows[reader] = first
            return
        spool = Spool(self.seed)
        runs = chain(iter([first]), runs)
        del first
        for run in runs:
            spool.add(run)
            del run
        self._encoded_rows[reader] = spool

    def _encoded(self, reader: Reader, skip: int) -> Iterator[Rows]:
        columns = self._encoder.columns
        chunks = own_chunks(self.source, columns, self._rows, *reader, in_turn=self._streaming, skip=skip)
        return self._readers.map(self._encoder.encode, chunks)


def _regrouped(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Yield the same rows in groups of `size`, of which the last may be smaller."""
    pending: list[Rows] = []
    room = size
    for rows in pieces:
        start = 0
        while start < len(rows):
            stop = min(start + room, len(rows))
            if stop - start == len(rows):
                pending.append(rows)
            else:
                pending.append(rows.take(np.arange(start, stop)))
            room -= stop - start
            start = stop
            if not room:
                yield _drain(pending)
                room = size
    if pending:
        yield _drain(pending)


def _drain(parts: list[Rows]) -> Rows:
    """Join the parts and empty their list, so that their memory is freed while the result is in use."""
    if len(parts) == 1:
        joined = parts[0]
    else:
        joined = Rows.join(parts)
    parts.clear()
    return joined
