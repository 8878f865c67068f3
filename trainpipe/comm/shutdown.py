"""Lets gloo's threads finish before Python shuts down.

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

_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.005

# This is the work that nobody has waited for, such as the next batches' ids when a loop ends early.
_not_waited_for: set[Any] = set()
os.register_at_fork(after_in_child=_not_waited_for.clear)  # A child process has none of the threads.


def note_start(work: Any) -> None:
    """Remember a collective that has started, so that the exit can wait for it."""
    _not_waited_for.difference_update([each for each in _not_waited_for if each.is_completed()])
    _not_waited_for.add(work)


def note_end(work: Any) -> None:
    """Forget a collective that has been waited for, so that its buffers can be freed."""
    _not_waited_for.discard(work)


def _a_thread_is_awake() -> bool:
    """Return whether one of gloo's threads is running. This can be seen only on Linux.

    Reading the files releases the GIL, which wakes a thread that waits for it.
    """
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has ended meanwhile.
            name, _, fields = path.read_text(errors="replace").rpartition(") ")
            # The first field is the thread's state, which is "S" while it sleeps.
            if "pt_gloo" in name and not fields.startswith("S"):
                return True
    return False


@atexit.register
def _wait_for_gloo() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    quiet_polls = 0
    # It must be quiet twice in a row, because one thread may wake another that was looked at already.
    while quiet_polls < 2 and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        is_busy = not all(work.is_completed() for work in _not_waited_for) or _a_thread_is_awake()
        if is_busy:
            quiet_polls = 0
        else:
            quiet_polls += 1
