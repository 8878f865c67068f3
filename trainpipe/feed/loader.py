"""The loader thread: read, transform, copy to the device, check and route the ids."""

from __future__ import annotations

import atexit
import copy
import ctypes
import gc
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import torch

from batches import tree
from trainpipe.comm.watchdog import POLL_SECONDS
from trainpipe.feed.position import fingerprint
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange.serving import Prepared, Server


@dataclass(eq=False, slots=True)
class Item:
    """A batch that is ready to run, or the error that stands in its place."""

    index: int
    batch: Handoff[Any] | None = None
    prepared: Sequence[Prepared] = ()
    rows: int = 0
    weight: float = 0.0
    loader_state: Any = None
    error: BaseException | None = None
    weight_error: BaseException | None = None  # only training needs the weight; predicting has no labels

    def failure(self, training: bool) -> BaseException | None:
        return self.error or (self.weight_error if training else None)


@dataclass(frozen=True)
class Preparation:
    """What a feed needs. It must not hold the pipeline, or the thread would keep that alive."""

    options: Options
    streams: Streams
    stats: Stats
    server: Server | None

    def fill(self, item: Item, batch: Any) -> None:
        host = self.streams.stage(batch)
        rows = tree.count_rows(host)
        item.rows = 1 if rows is None else rows
        try:
            item.weight = self._weigh(host, item.rows)
        except Exception as error:
            item.weight_error = error
        item.batch = self.streams.upload(host, staged=True)
        if self.server is not None:
            with self.streams.on("copy"):
                item.prepared = self.server.prepare(host, item.batch.value)

    def _weigh(self, batch: Any, rows: int) -> float:
        if self.options.loss_weight is None or not rows:
            return rows
        if not 0 <= (weight := float(self.options.loss_weight(batch))) < math.inf:
            raise ValueError(f"loss_weight gave {weight}; it must be finite and not negative")
        return weight


class Feed:
    """Keeps up to `depth` batches of one iterator ready. With a depth of 0 there is no thread."""

    def __init__(
        self, iterator: Iterator[Any], stateful: Any, index: int, depth: int, preparation: Preparation
    ) -> None:
        self._iterator: Iterator[Any] | None = iterator
        self._stateful = stateful if hasattr(stateful, "state_dict") else None
        self._preparation, self._depth = preparation, depth
        self.index = index  # of the next batch to read
        self.first: list[float] | None = None
        self.reading = threading.Lock()
        self._ready: SimpleQueue[Item | None] = SimpleQueue()
        self._room: SimpleQueue[int] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._drained, self._free = False, 0

    @property
    def ended(self) -> bool:
        """Nothing more will be read, and the iterator has been let go."""
        return self._iterator is None

    def references_to(self, data: object) -> int:
        """Those that the feed is known to hold. Too few only keeps a dropped loader for longer."""
        inside = [] if self._iterator is data else gc.get_referents(self._iterator)
        return sum(each is data for each in (self._iterator, self._stateful, *inside))

    def take(self, while_waiting: Callable[[float], None]) -> Item | None:
        """The next batch, or None after the last. `while_waiting` gets the seconds waited, and may raise."""
        if self._drained:
            return None
        if self._depth:
            item = self._wait(while_waiting)
        else:
            with torch.inference_mode(False):  # as on a thread; inference tensors have no version to watch
                item = self._read()
        self._drained = item is None
        return item

    def _wait(self, while_waiting: Callable[[float], None]) -> Item | None:
        if self._thread is None:
            # The caller waits here while the first batch is read. A DataLoader draws its seeds then, so
            # they come at a fixed point among the model's random draws.
            self._room.put(self._depth)
            self._thread = threading.Thread(target=self._work, name="trainpipe loader", daemon=True)
            self._thread.start()
            _running.add(self)
        start = time.monotonic()
        while True:
            try:
                item = self._ready.get(timeout=POLL_SECONDS)
            except Empty:
                while_waiting(time.monotonic() - start)
            else:
                self._free += 1
                if 2 * self._free >= self._depth:  # waking the thread costs as much as a small batch
                    self._room.put(self._free)
                    self._free = 0
                return item

    def _work(self) -> None:
        with self._preparation.streams.enter_thread():
            while room := self._room.get():
                for _ in range(room):
                    with self.reading:
                        self._ready.put(self._read())
                    if self.ended:
                        self._ready.put(None)
                        return

    def _read(self) -> Item | None:
        item, stats, hidden = Item(self.index), self._preparation.stats, self._depth > 0
        iterator, transform = self._iterator, self._preparation.options.transform
        try:
            with stats.timed("data", item.index, hidden):
                if (batch := item if iterator is None else next(iterator, item)) is item:
                    self._iterator = self._stateful = None
                    return None
                if (stateful := self._stateful) is not None:
                    item.loader_state = copy.deepcopy(stateful.state_dict())
                if item.index == 0:
                    self.first = fingerprint(batch)
                batch = batch if transform is None else transform(batch)
            with stats.timed("copy", item.index, hidden):
                self._preparation.fill(item, batch)
        except BaseException as error:
            item.error = error
        self.index += 1
        return item

    def stop(self, patience: float) -> None:
        """A thread that is stuck in its loader is left behind: it is a daemon."""
        self._iterator = self._stateful = None
        self._room.put(0)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(patience)
        self._ready = SimpleQueue()

    def interrupt(self) -> None:
        self.stop(0.1)
        if self._thread is not None and self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            self._thread.join(_EXIT_SECONDS)


_EXIT_SECONDS = 2.0
_running: weakref.WeakSet[Feed] = weakref.WeakSet()


@atexit.register
def _interrupt_all() -> None:
    """A daemon thread that comes back from a torch operation while Python shuts down aborts the process."""
    for feed in list(_running):
        feed.interrupt()
