"""Watching collectives on NCCL, for which the training thread never waits itself.

There `wait()` makes a stream wait, and the host blocks only at its next read from the device, wherever that
is. NCCL reports no dead peer on the same host either. Only a thread that aborts the groups can free the rank.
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


class Issued(NamedTuple):
    """Work on the device that may not have finished."""

    is_done: Callable[[], bool]
    number: int
    timeout: float
    since: float


class NcclWatcher:
    """A thread that calls `on_delay(number, waited, timeout)` while the oldest unfinished work drags on."""

    def __init__(self, on_delay: Callable[[int, float, float], None]) -> None:
        self._on_delay = weakref.WeakMethod(on_delay)  # or the thread would keep the groups alive
        self._issued: deque[Issued] = deque()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="trainpipe watchdog", daemon=True)
        self._thread.start()
        _running.add(self)

    def watch(self, is_done: Callable[[], bool], number: int, timeout: float) -> None:
        self._issued.append(Issued(is_done, number, timeout, time.monotonic()))
        # Work holds its buffers, and many windows pass between two of the thread's looks.
        self._drop_finished()

    def _drop_finished(self) -> Issued | None:
        """Returns the oldest that is left."""
        with self._lock:
            while self._issued and self._issued[0].is_done():
                self._issued.popleft()
            return self._issued[0] if self._issued else None

    def _work(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS) and self._look():
            pass

    def _look(self) -> bool:
        """False once there is nothing more to watch over."""
        if (on_delay := self._on_delay()) is None:
            return False
        if (oldest := self._drop_finished()) is not None:
            _, number, timeout, since = oldest
            if (waited := time.monotonic() - since) > _POLL_SECONDS:
                on_delay(number, waited, timeout)
        return True

    def is_busy(self) -> bool:
        return self._drop_finished() is not None

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            self._issued.clear()

    def join(self) -> None:
        self._thread.join(2 * _POLL_SECONDS)


def abort_together(groups: Sequence[dist.ProcessGroup]) -> None:
    """One after the other, each abort could wait for a collective of the next group."""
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
    """A daemon thread that comes back from torch while Python shuts down aborts the process."""
    for watcher in list(_running):
        watcher.stop()
        watcher.join()
