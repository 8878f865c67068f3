"""Short rows of numbers from every rank to every other, in one trip over the network.

A collective on gloo takes two: nothing is sent until the receiver has said that it is ready, which it does
only as it enters the collective. Here each rank has the receives for the next rows posted at all times.
"""

from __future__ import annotations

import queue
import threading
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# A receive is posted before the length of its row is known, so all messages have room for this many numbers.
LONGEST_ROW = 127
# Each rank costs four calls from Python. Among more of them, those outweigh the trip that is saved.
MOST_RANKS = 16
_TAG = 0


class _Posted(NamedTuple):
    """Receives that are waiting for a message from each other rank."""

    messages: Tensor  # a row's length, and then the row
    works: list[Any]


class Delivery:
    """The rows on their way. It can be waited for like the work of a collective."""

    def __init__(self, messages: Tensor, works: list[Any]) -> None:
        self._messages, self._works = messages, works
        self._error: RuntimeError | None = None
        self._done = threading.Event()

    def complete(self) -> None:
        """Blocks until all has been sent and received, or a connection has been cut."""
        try:
            while self._works:
                self._works.pop().wait()
        except RuntimeError as error:
            self._error, self._works = error, []
        self._done.set()

    def is_completed(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: timedelta | None = None) -> None:
        if not self._done.wait(None if timeout is None else timeout.total_seconds()):
            raise RuntimeError("the rows have not arrived yet")
        if self._error is not None:
            raise self._error

    def rows(self) -> list[list[float]]:
        """After `wait`: that of each rank."""
        return [row[: int(length)] for length, *row in self._messages.tolist()]


class Mailbox:
    """For one gloo group, which has no other sends and receives. Every rank makes the same calls.

    A thread waits for the messages. On gloo such a wait cannot be interrupted, and a timeout would close the
    connections; but the training thread has to stay free for the watchdog and for Ctrl-C.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank, self._size = group, group.rank(), group.size()
        self._others = [rank for rank in range(self._size) if rank != self._rank]
        self._posted: _Posted | None = None
        self._deliveries: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        threading.Thread(
            target=_complete_all, args=[self._deliveries], name="trainpipe mailbox", daemon=True
        ).start()
        weakref.finalize(self, self._deliveries.put, None).atexit = False

    def exchange(self, rows: list[list[float]]) -> Delivery:
        """Start sending row r to rank r. Raises RuntimeError if a connection has been cut."""
        outgoing = torch.zeros(self._size, 1 + LONGEST_ROW, dtype=torch.float64, device="cpu")
        outgoing[:, : 1 + len(rows[0])] = outgoing.new_tensor([[len(row), *row] for row in rows])
        # The next receives go first. Once a rank has our row, it may be done, and close its connections.
        (incoming, receives), self._posted = self._posted or self._post(), self._post()
        sends = [self._group.send([outgoing[rank]], rank, _TAG) for rank in self._others]
        incoming[self._rank] = outgoing[self._rank]
        self._deliveries.put(delivery := Delivery(incoming, receives + sends))
        return delivery

    def _post(self) -> _Posted:
        with torch.inference_mode(False):  # they may be written to outside it
            messages = torch.empty(self._size, 1 + LONGEST_ROW, dtype=torch.float64, device="cpu")
        return _Posted(messages, [self._group.recv([messages[rank]], rank, _TAG) for rank in self._others])


def _complete_all(deliveries: queue.SimpleQueue[Delivery | None]) -> None:
    for delivery in iter(deliveries.get, None):
        delivery.complete()
