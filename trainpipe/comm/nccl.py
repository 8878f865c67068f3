"""Watches the collectives on NCCL, as the training thread never waits for them itself.

On NCCL, `wait()` only makes a stream wait, and the host blocks at its next read from the device, wherever
that is. NCCL does not report a dead peer on the same host either. So only a thread that aborts the groups can
free the rank. This thread reports to the watchdog (watchdog.py), which finds the cause and stops all ranks.
"""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_POLL_SECONDS = 0.5
_SUCCESS = 0  # This is the value of torch's WorkResult.SUCCESS.


def has_finished(work: Any) -> bool:
    """Return whether NCCL's work has finished, and raise RuntimeError if it has failed.

    `is_completed()` alone is true for both, and the loss of a rank on another host is such a failure.
    """
    if not work.is_completed():
        return False
    # A failure is recorded here at once. A success is recorded later, by a thread of torch's.
    result = work.get_future_result()
    if result.done() and result.value() != _SUCCESS:
        raise RuntimeError("NCCL has reported that a collective failed")
    return True


class Issued(NamedTuple):
    """Work on the device that may not have finished."""

    is_done: Callable[[], bool]  # It raises RuntimeError if the work has failed.
    number: int  # The watchdog has given the collective this number, which is the same on every rank.
    timeout: float
    since: float  # This is the time at which it was issued.


class NcclWatcher:
    """A thread that watches the oldest work that has not finished.

    It calls `on_delay(number, waited, timeout)` while that drags on, and `on_error(error)` if it has failed.
    """

    def __init__(
        self, on_delay: Callable[[int, float, float], None], on_error: Callable[[Exception], None]
    ) -> None:
        # Strong references would let the thread keep the groups alive.
        self._on_delay = weakref.WeakMethod(on_delay)
        self._on_error = weakref.WeakMethod(on_error)
        self._error: RuntimeError | None = None
        self._issued: deque[Issued] = deque()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="trainpipe watchdog", daemon=True)
        self._thread.start()
        _running.add(self)

    def watch(self, is_done: Callable[[], bool], number: int, timeout: float) -> None:
        """Watch the collective of this number until `is_done` returns True."""
        self._issued.append(Issued(is_done, number, timeout, time.monotonic()))
        # Finished work still holds its buffers, and many steps pass between two of the thread's checks.
        self._drop_finished()

    def _drop_finished(self) -> Issued | None:
        """Forget the work that has finished, and return the oldest that is left. Failed work is left."""
        with self._lock:
            try:
                while self._issued and self._issued[0].is_done():
                    self._issued.popleft()
            except RuntimeError as error:
                self._error = error.with_traceback(None)
            if self._issued:
                return self._issued[0]
            return None

    def _work(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS) and self._look():
            pass

    def _look(self) -> bool:
        """Check the oldest unfinished work once. Return False if the watchdog no longer exists."""
        on_delay = self._on_delay()
        on_error = self._on_error()
        if on_delay is None or on_error is None:
            return False
        oldest = self._drop_finished()
        if self._error is not None:
            on_error(self._error)
        elif oldest is not None:
            _, number, timeout, since = oldest
            if (waited := time.monotonic() - since) > _POLL_SECONDS:
                on_delay(number, waited, timeout)
        return True

    def is_busy(self) -> bool:
        """Return whether any watched work has not finished."""
        return self._drop_finished() is not None

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            self._issued.clear()

    def join(self) -> None:
        self._thread.join(2 * _POLL_SECONDS)


def abort_together(groups: Sequence[dist.ProcessGroup]) -> None:
    """Abort these NCCL groups at once. One by one, each abort could wait for a collective of the next."""
    backend: Any = groups[0]._get_backend(torch.device("cuda"))
    backend._group_start()
    try:
        for group in groups:
            group.abort()
    finally:
        backend._group_end()


_running: weakref.WeakSet[NcclWatcher] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """Stop all watchers at exit, as a daemon thread that returns from torch then would abort the process."""
    for watcher in list(_running):
        watcher.stop()
        watcher.join()
