"""Letting gloo's threads finish before Python shuts down.

The thread that ran a collective frees its tensors a moment after the caller has got the result, and takes the
GIL for that. If Python is shutting down by then, it ends the thread inside a C++ destructor, which aborts the
process: a job that had finished would count as failed. So at exit we wait until those threads are asleep.
"""

from __future__ import annotations

import atexit
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS, _POLL_SECONDS = 5.0, 0.005

# Such as the next window's ids, when the user's loop ends in the middle of an epoch.
_not_waited_for: set[Any] = set()
os.register_at_fork(after_in_child=_not_waited_for.clear)  # a child has none of the threads


def note_start(work: Any) -> None:
    _not_waited_for.difference_update([each for each in _not_waited_for if each.is_completed()])
    _not_waited_for.add(work)


def note_end(work: Any) -> None:
    """Holding it any longer would hold its buffers."""
    _not_waited_for.discard(work)


def _a_thread_is_awake() -> bool:
    """Only Linux tells. Reading the files releases the GIL, which wakes a thread that waits for it."""
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # the thread has ended
            name, _, fields = path.read_text(errors="replace").rpartition(") ")
            if "pt_gloo" in name and not fields.startswith("S"):
                return True
    return False


@atexit.register
def _wait_for_gloo() -> None:
    deadline, quiet_polls = time.monotonic() + _PATIENCE_SECONDS, 0
    # Twice in a row, as one thread may wake another that has been looked at already.
    while quiet_polls < 2 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        is_busy = not all(work.is_completed() for work in _not_waited_for) or _a_thread_is_awake()
        quiet_polls = 0 if is_busy else quiet_polls + 1
