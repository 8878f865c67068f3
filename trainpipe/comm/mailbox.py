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
# Each rank costs four calls from Python, where a collective takes one for all of them.
MOST_RANKS = 16
_TAG = 0


class Delivery:
    """The rows on their way. It can be waited for like the work of a collective."""

    def __init__(self, outgoing: list[list[float]]) -> None:
        self.outgoing = outgoing
        self.incoming: list[list[float]] = []  # after `wait`, the row of each rank
        self.error: Exception | None = None
        self.done = threading.Event()

    def is_completed(self) -> bool:
        return self.done.is_set()

    def wait(self, timeout: timedelta | None = None) -> None:
        if not self.done.wait(None if timeout is None else timeout.total_seconds()):
            raise RuntimeError("the rows have not arrived yet")
        if self.error is not None:
            raise self.error


class Mailbox:
    """For one gloo group, which has no other sends and receives. Every rank makes the same calls.

    A thread does the work, in the order of the calls. On gloo, the wait for a receive cannot be interrupted,
    and its timeout closes the connections; but the training thread has to heed the watchdog and Ctrl-C.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._deliveries: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        work = _Courier(group).deliver_all
        threading.Thread(target=work, args=[self._deliveries], name="trainpipe mailbox", daemon=True).start()
        weakref.finalize(self, self._deliveries.put, None).atexit = False

    def exchange(self, rows: list[list[float]]) -> Delivery:
        """Start sending row r to rank r."""
        self._deliveries.put(delivery := Delivery(rows))
        return delivery


class _Posted(NamedTuple):
    """Receives that are waiting for a message from each other rank."""

    messages: Tensor  # for each rank: the length of its row, and then the row
    works: list[Any]


class _Courier:
    """The thread's side. It does not refer to the mailbox, so that it ends when that is no longer used."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._rank = group, group.rank()
        self._others = [rank for rank in range(group.size()) if rank != self._rank]
        self._posted: _Posted | None = None

    def deliver_all(self, deliveries: queue.SimpleQueue[Delivery | None]) -> None:
        for delivery in iter(deliveries.get, None):
            try:
                delivery.incoming = self._exchange(delivery.outgoing)
            except Exception as error:  # as when a connection has been cut
                delivery.error = error
            delivery.done.set()

    def _exchange(self, rows: list[list[float]]) -> list[list[float]]:
        outgoing = self._empty_messages()
        outgoing[:, : 1 + len(rows[0])] = outgoing.new_tensor([[len(row), *row] for row in rows])
        # The next receives go first. Once a rank has our row, it may be done, and close its connections.
        (incoming, receives), self._posted = self._posted or self._post(), self._post()
        sends = [self._group.send([outgoing[rank]], rank, _TAG) for rank in self._others]
        incoming[self._rank] = outgoing[self._rank]
        for work in receives + sends:
            work.wait()
        return [row[: int(length)] for length, *row in incoming.tolist()]

    def _post(self) -> _Posted:
        messages = self._empty_messages()
        return _Posted(messages, [self._group.recv([messages[rank]], rank, _TAG) for rank in self._others])

    def _empty_messages(self) -> Tensor:
        return torch.zeros(self._group.size(), 1 + LONGEST_ROW, dtype=torch.float64, device="cpu")
