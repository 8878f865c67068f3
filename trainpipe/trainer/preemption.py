"""SIGTERM, which a scheduler sends some time before it kills a job."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EXIT_CODE = 128 + signal.SIGTERM  # as if the signal had ended the process: the job is not done


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Runs `action` in place of dying. Only the main thread can ask for that, and a user's handler stays."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
