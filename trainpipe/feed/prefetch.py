"""The loader thread, which reads, transforms and prepares the batches of one iterator ahead of their use.

A loader may draw from a global random generator or issue a collective. In the plain loop these happen at
fixed points of the program, between one step and the next. To keep them at fixed points, the thread waits for
its turn first: it goes on only once the training thread has asked for that very batch and is waiting for it.
The order of all draws and collectives is then the same as with no thread. All other reading overlaps
training. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

import atexit
import copy
import ctypes
import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

import torch

from trainpipe.feed import intercept
from trainpipe.feed.draws import BatchDraws, LoaderDraws
from trainpipe.feed.position import fingerprint
from trainpipe.feed.preparation import LoadedBatch, Preparation

_POLL_SECONDS = 0.5  # A wait for the loader checks this often whether it should give up.
_EXIT_SECONDS = 2.0  # Python's exit waits this long for a thread that it has interrupted.
_END = object()


class _Turns:
    """Lets the loader thread wait until the training thread is waiting for a certain batch."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._asked_for = -1
        self._closed = False

    def ask_for(self, index: int) -> None:
        with self._changed:
            self._asked_for = index
            self._changed.notify()

    def wait_for(self, index: int) -> bool:
        """Wait until this batch is asked for. Return False if it never will be."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._asked_for >= index)
            return not self._closed

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()


class Prefetcher:
    """Keeps up to `depth` batches of one iterator ready. With a depth of 0 there is no thread.

    Args:
        iterator: The source of the batches.
        stateful: The loader or the iterator. If it has a `state_dict`, that is noted with each batch.
        index: The number, within its epoch, of the iterator's next batch.
        depth: The most batches to read ahead.
        preparation: What is done to each batch.
        draws: The record of the loader's random draws.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        stateful: Any,
        index: int,
        depth: int,
        preparation: Preparation,
        draws: LoaderDraws,
    ) -> None:
        self._iterator: Iterator[Any] | None = iterator
        self._stateful = stateful if hasattr(stateful, "state_dict") else None
        self._has_given_state = False  # Its `state_dict` has worked at least once.
        self._depth = depth
        self._preparation = preparation
        self._draws = draws

        self.index = index  # This is the next batch to read.
        # A fingerprint is a checksum of a batch's tensors, by which a resumed run recognises its data.
        self.first_fingerprint: list[float] | None = None
        # This is the index at which a window begins, and its size, as the training loop last asked for them.
        # If later windows turn out otherwise, as after a flush(), `_add_to_window` has worked in vain.
        self.expected_window = (index, 1)
        self._in_window: list[LoadedBatch] = []

        self._thread: threading.Thread | None = None
        self.iterator_lock = threading.Lock()  # The thread holds it while it is inside the iterator.
        self._turns = _Turns()
        self._ready: SimpleQueue[tuple[LoadedBatch | None, BatchDraws]] = SimpleQueue()
        # Each number in this queue lets the thread read that many more batches, and 0 ends it.
        self._permits: SimpleQueue[int] = SimpleQueue()
        self._taken_since_permit = 0
        self._next_to_take = index
        self._drained = False  # `take` has reached the end of the data.

    @property
    def ended(self) -> bool:
        """Whether the iterator is exhausted or stopped, so that nothing more will be read."""
        return self._iterator is None

    def references_to(self, data: object) -> int:
        """Count this object's known references to `data`.

        `Epoch.abandoned` subtracts them from all references, to find out whether the user has dropped the
        loader. Too low a count does no harm, except that such a loader is kept for longer.
        """
        inside_iterator = [] if self._iterator is data else gc.get_referents(self._iterator)
        return sum(each is data for each in (self._iterator, self._stateful, *inside_iterator))

    def take(self, next_to_run: int, while_waiting: Callable[[float], None]) -> LoadedBatch | None:
        """Return the next batch, or None after the last.

        `next_to_run` is the index of the first batch that has not run. `while_waiting` is called now and then
        with the seconds waited so far, and may raise.
        """
        if self._drained:
            return None
        if self._depth:
            loaded, batch_draws = self._wait_for_thread(while_waiting)
        else:
            # A tensor made in inference mode has no `_version`, by which the pipeline notices a forward that
            # writes to the batch's ids. A loader thread would not be in that mode either.
            with torch.inference_mode(False):
                batch_draws = self._draws.begin(self.index, training_waits=True)
                loaded = self._read(batch_draws)
        self._next_to_take += 1
        self._draws.taken(batch_draws, next_to_run)
        self._drained = loaded is None
        return loaded

    def _wait_for_thread(
        self, while_waiting: Callable[[float], None]
    ) -> tuple[LoadedBatch | None, BatchDraws]:
        if self._thread is None:
            self._start_thread()
        if self._ready.empty():
            self._turns.ask_for(self._next_to_take)
        start = time.monotonic()
        while True:
            try:
                result = self._ready.get(timeout=_POLL_SECONDS)
            except Empty:
                while_waiting(time.monotonic() - start)
            else:
                self._taken_since_permit += 1
                if self._ready.empty():  # The thread is not ahead, so it cannot wait for a better moment.
                    self.read_more()
                return result

    def _start_thread(self) -> None:
        intercept.register_kernels()
        self._permits.put(self._depth)
        self._thread = threading.Thread(target=self._work, name="trainpipe loader", daemon=True)
        self._thread.start()
        _running.add(self)

    def read_more(self) -> None:
        """Let the thread replace the batches that were taken, once they are half of the depth.

        It is not woken for each batch, as waking it costs as much as reading a small one.
        """
        if self._depth and 2 * self._taken_since_permit >= self._depth:
            self._permits.put(self._taken_since_permit)
            self._taken_since_permit = 0

    def _work(self) -> None:
        with self._preparation.streams.enter_thread():
            while permitted := self._permits.get():
                for _ in range(permitted):
                    if not self._read_into_queue():
                        return

    def _read_into_queue(self) -> bool:
        """Read one batch on the loader thread. Return whether there may be another."""
        # A batch that is likely to draw is read on demand: only while the training thread is waiting for it.
        on_demand = self._draws.is_on_demand(self.index)
        if on_demand and not self._turns.wait_for(self.index):
            return False
        with self.iterator_lock:
            batch_draws = self._draws.begin(self.index, training_waits=on_demand)
            intercept.before_draw_or_collective(functools.partial(self._wait_for_turn, batch_draws))
            loaded = self._read(batch_draws)
            self._ready.put((loaded, batch_draws))
        return loaded is not None

    def _wait_for_turn(self, batch_draws: BatchDraws) -> None:
        """Hold the loader back in the middle of a batch. It is about to draw, or to issue a collective."""
        if not self._turns.wait_for(batch_draws.index):
            # This is no Exception, so that a loader which retries after errors does not catch it.
            raise SystemExit("the pipeline has stopped reading this iterator")
        self._draws.got_its_turn(batch_draws)

    def _read(self, batch_draws: BatchDraws) -> LoadedBatch | None:
        """Read and prepare the next batch. An error travels in its place, to be raised in its turn."""
        loaded = LoadedBatch(self.index)
        stats = self._preparation.stats
        overlapped = self._depth > 0
        try:
            with stats.timed("data", loaded.index, overlapped):
                batch = self._next_batch(loaded, batch_draws)
            if batch is _END:
                return None
            with stats.timed("copy", loaded.index, overlapped):
                self._preparation.fill(loaded, batch)
                self._add_to_window(loaded)
        except BaseException as error:
            loaded.error = error
        finally:
            self._draws.end(batch_draws)
        self.index += 1
        return loaded

    def _next_batch(self, loaded: LoadedBatch, batch_draws: BatchDraws) -> Any:
        """Return the iterator's next batch after the user's transform, or `_END`."""
        # `stop` may clear these two attributes from another thread at any moment.
        iterator = self._iterator
        stateful = self._stateful
        batch = _END if iterator is None else next(iterator, _END)
        if batch is _END:
            self._iterator = self._stateful = None
            return _END
        if stateful is not None:
            loaded.loader_state = self._state_of(stateful)
        if loaded.index == 0:
            self.first_fingerprint = fingerprint(batch)
        elif self._draws.is_likely_to_draw(batch_draws):
            batch_draws.fingerprint = fingerprint(batch)
        transform = self._preparation.options.transform
        return batch if transform is None else transform(batch)

    def _add_to_window(self, loaded: LoadedBatch) -> None:
        """Collect the batches of a window, and prepare them together once its last has been read."""
        preparation = self._preparation
        prepare_window = preparation.prepare_window
        if prepare_window is None:
            return
        self._in_window.append(loaded)
        window_start, window_size = self.expected_window
        if (loaded.index + 1 - window_start) % window_size:
            return
        window = self._in_window[-window_size:]
        self._in_window = []
        if all(each.prepared_by is preparation.prepare for each in window):
            with preparation.streams.on("copy"):
                loaded.prepared_window = prepare_window([each.prepared for each in window])

    def _state_of(self, stateful: Any) -> Any:
        try:
            state = copy.deepcopy(stateful.state_dict())
        except AttributeError:
            if self._has_given_state:
                raise
            # Accelerate's loaders have the method even when the loader that they wrap does not.
            self._stateful = None
            return None
        self._has_given_state = True
        return state

    def stop(self, patience: float) -> None:
        """End the thread, and drop what it has read. One that is stuck in its loader is left behind.

        `patience` is how many seconds to wait for it.
        """
        self._iterator = self._stateful = None
        self._permits.put(0)
        self._turns.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(patience)
        self._ready = SimpleQueue()
        self._in_window = []

    def interrupt(self) -> None:
        """End the thread even if it is inside the user's iterator.

        That code checks no flag of ours, so only an exception raised into the thread can end it, and Python
        offers that through its C API alone. It is used at exit and nowhere else.
        """
        self.stop(patience=0.1)
        if self._thread is not None and self._thread.is_alive():
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
            self._thread.join(_EXIT_SECONDS)


_running: weakref.WeakSet[Prefetcher] = weakref.WeakSet()


@atexit.register
def _interrupt_all() -> None:
    """End all loader threads. One that returns from a torch operation as Python exits aborts the process."""
    for prefetcher in list(_running):
        prefetcher.interrupt()
