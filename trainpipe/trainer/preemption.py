"""Catches SIGTERM, which a cluster's scheduler sends before it kills a job, so that a fit can save."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# This is the code of a process that the signal has ended. It tells the scheduler that the job is not done.
EXIT_CODE = 128 + signal.SIGTERM


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Within the block, make SIGTERM call `action` and not end the process.

    This does nothing if the user has a handler, or outside the main thread, where Python allows no handler.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
