"""Makes the pipeline's own process groups, with a deadline.

`dist.new_group` waits for the other ranks for as long as the group's collectives may take, and it does not
say which rank is missing. So the ranks first meet in the rendezvous store, and only then make the group.
Once it exists, the watchdog of watchdog.py ends any wait on it that takes too long.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from trainpipe.comm.deadlines import BoundedStore, within
from trainpipe.comm.watchdog import SILENT_STORE, rank_names
from trainpipe.errors import RankError

T = TypeVar("T")

OWN_GROUPS = "trainpipe"  # This is the description of the process groups that are made here.

# Connecting many ranks may take this long, however short the user's timeout is.
_LEAST_SECONDS_TO_CONNECT = 20.0
_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

# How often the ranks of each of the user's groups have met, so that each meeting has keys of its own.
_meetings: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def meet(parent: dist.ProcessGroup, timeout: float) -> None:
    """Wait until every rank of `parent` has called this, or raise RankError and name those that have not."""
    store = BoundedStore(parent.get_group_store())
    number = _meetings.get(parent, 0)
    missing = {rank: f"trainpipe meeting {number}/{rank}" for rank in range(parent.size())}
    own_key = missing[parent.rank()]
    start = time.monotonic()
    while True:
        if parent.rank() in missing:
            store.write(own_key, "here")
        values = store.read_all(list(missing.values()))
        missing = {
            rank: key for (rank, key), value in zip(missing.items(), values, strict=True) if value is None
        }
        waited = time.monotonic() - start
        if not missing:
            break
        if waited > timeout:
            if store.is_silent or parent.rank() in missing:
                raise RankError(SILENT_STORE)
            late = rank_names(list(missing))
            raise RankError(f"{late} did not build a pipeline within the timeout of {timeout:g} s")
        # The pause grows with the wait, so that a short wait ends soon and a long one spares the store.
        time.sleep(min(0.5, 0.001 + waited / 10))
    _meetings[parent] = number + 1


def new_group(ranks: list[int], backend: str, timeout: float, every_rank_calls: bool) -> dist.ProcessGroup:
    """Return a group of these global ranks, whose waits the caller has to watch.

    Unless `every_rank_calls`, the ranks outside of the group take no part.
    """

    def make() -> dist.ProcessGroup:
        group: dist.ProcessGroup = dist.new_group(
            ranks,
            backend=backend,
            timeout=timedelta(days=1),  # The watchdog applies the user's timeout, so this one never ends.
            group_desc=OWN_GROUPS,
            use_local_synchronization=not every_rank_calls,
        )
        return group

    return connect_watched(make, timeout)


def connect_watched(make: Callable[[], T], timeout: float) -> T:
    """Do as `connect` does, for groups that the watchdog aborts when a rank fails."""
    with _without_torchs_error_handling():
        return connect(make, timeout)


def connect(make: Callable[[], T], timeout: float) -> T:
    """Return the process groups that `make` makes, or raise RankError if that takes too long."""
    seconds = max(timeout, _LEAST_SECONDS_TO_CONNECT)
    try:
        return within(seconds, make)
    except TimeoutError:
        raise RankError(
            f"the ranks could not connect to each other within {seconds:g} s. A rank or the host of the "
            "rendezvous store has stopped, the ranks have made different process groups before, or gloo "
            "uses the wrong network interface (set GLOO_SOCKET_IFNAME)"
        ) from None


@contextmanager
def _without_torchs_error_handling() -> Iterator[None]:
    """Keep torch from aborting the NCCL groups that are made in this block, as the watchdog does that.

    A group reads the variable as it is made, so the user's groups keep their setting.
    """
    before = os.environ.get(_NCCL_ERROR_HANDLING)
    os.environ[_NCCL_ERROR_HANDLING] = "0"
    try:
        yield
    finally:
        del os.environ[_NCCL_ERROR_HANDLING]
        if before is not None:
            os.environ[_NCCL_ERROR_HANDLING] = before
