"""Starts collectives for `Peers`, and waits for them in a way that cannot hang.

Every wait goes through the watchdog (watchdog.py), which raises RankError if another rank fails, dies or does
not come. It numbers the collectives, and notes `what` each is for, so that it can tell which rank is behind
or is doing something else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch.distributed as dist

from trainpipe.comm import nccl, shared_memory, shutdown
from trainpipe.comm.connection import Connection
from trainpipe.comm.watchdog import Deadline, out_of_step
from trainpipe.errors import RankError


class WatchedCollectives:
    """The collectives of one pipeline. `backend` is that of its device, and `timeout` limits each wait."""

    def __init__(self, connection: Connection, backend: str, timeout: float) -> None:
        self._watchdog = connection.watchdog
        self._gloo_group = connection.control
        self._backend = backend
        self._timeout_seconds = timeout

    def start(
        self,
        what: str,
        collective: Callable[..., Any],
        group: dist.ProcessGroup,
        *args: Any,
        numbered: bool = True,
        on_done: Callable[[float, float], None] | None = None,
    ) -> Callable[..., None]:
        """Start one of torch.distributed's collectives, and return the function that waits for it.

        Only a collective of all ranks is `numbered`, because only those have the same order on every rank. On
        gloo, `on_done` gets the times at which it began and ended.
        """
        number = self.next_number(what, numbered)
        start = perf_counter()
        work = collective(*args, group=group, async_op=True)
        if group is not self._gloo_group and self._backend == "nccl":
            self._watchdog.watch(functools.partial(nccl.has_finished, work), number, self._timeout_seconds)
            # This makes the stream wait, while the host goes on.
            return work.wait  # type: ignore[no-any-return]
        if on_done is not None:
            work.get_future().add_done_callback(lambda _: on_done(start, perf_counter()))
        return self.waiter(work, number)

    def next_number(self, what: str, numbered: bool = True) -> int:
        """Return the next collective's number, or raise RankError if a rank is known to have failed."""
        if self._watchdog.failure is not None:
            self._watchdog.check()
        if numbered:
            return self._watchdog.issuing(what)
        return 0

    def waiter(self, work: Any, number: int) -> Callable[..., None]:
        """Return a function that waits for work on gloo. A `deadline` given to it shortens the timeout."""
        shutdown.note_start(work)

        def wait(deadline: Deadline | None = None) -> None:
            self._watchdog.wait(work, number, self._timeout_seconds, deadline)
            shutdown.note_end(work)

        return wait

    def wait_in_shared_memory(
        self, exchange: shared_memory.Exchange, number: int, deadline: Deadline | None = None
    ) -> None:
        """Wait for a collective in shared memory. Stop all ranks if one has sent a message for another."""
        self._watchdog.wait(exchange, number, self._timeout_seconds, deadline)
        if exchange.out_of_step:
            doing = dict.fromkeys(range(self._gloo_group.size()), exchange.what) | exchange.out_of_step
            raise RankError(self._watchdog.fail(out_of_step(doing)))
