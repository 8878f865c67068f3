"""Sends short rows of numbers from every rank to every other in one trip over gloo.

The status that the ranks exchange at every batch travels this way, unless they can share memory.

A collective on gloo takes two trips, because nothing is sent until the receiver has said that it is ready,
which it does only as it enters the collective. Here each rank always has the receives for the next rows
posted.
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
# Beyond this many ranks a collective is cheaper, as the mailbox makes four calls from Python for each rank.
MOST_RANKS = 16
_TAG = 0


class Delivery:
    """One exchange of rows that is under way. It can be waited for like the work of a collective."""

    def __init__(self, outgoing: list[list[float]]) -> None:
        self.outgoing = outgoing
        self.incoming: list[list[float]] = []  # After `wait`, this has the row that each rank sent.
        self.error: Exception | None = None
        self.done = threading.Event()

    def is_completed(self) -> bool:
        return self.done.is_set()

    def wait(self, timeout: timedelta | None = None) -> None:
        seconds = None
        if timeout is not None:
            seconds = timeout.total_seconds()
        if not self.done.wait(seconds):
            raise RuntimeError("the rows have not arrived yet")
        if self.error is not None:
            raise self.error


class Mailbox:
    """Exchanges rows over a gloo group that has no other sends and receives. Every rank makes the same calls.

    A thread does the work, in the order of the calls. The training thread cannot, because it must stay able
    to notice Ctrl-C or another rank's failure: on gloo, the wait for a receive cannot be interrupted, and its
    timeout closes the connections.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._deliveries: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        work = _Courier(group).deliver_all
        threading.Thread(target=work, args=[self._deliveries], name="trainpipe mailbox", daemon=True).start()
        # None ends the thread, once the mailbox has been freed.
        weakref.finalize(self, self._deliveries.put, None).atexit = False

    def exchange(self, rows: list[list[float]]) -> Delivery:
        """Start sending row r to rank r."""
        self._deliveries.put(delivery := Delivery(rows))
        return delivery


class _Posted(NamedTuple):
    """Receives that are waiting for a message from each other rank."""

    messages: Tensor  # Each rank's message is the length of its row, followed by the row.
    works: list[Any]


class _Courier:
    """Does the mailbox's work on its thread. It has no reference to the mailbox, so that can be collected."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._rank = group.rank()
        self._others = [rank for rank in range(group.size()) if rank != self._rank]
        self._posted: _Posted | None = None

    def deliver_all(self, deliveries: queue.SimpleQueue[Delivery | None]) -> None:
        for delivery in iter(deliveries.get, None):
            try:
                delivery.incoming = self._exchange(delivery.outgoing)
            except Exception as error:  # A connection has been cut, for example.
                delivery.error = error
            delivery.done.set()

    def _exchange(self, rows: list[list[float]]) -> list[list[float]]:
        outgoing = self._empty_messages()
        outgoing[:, : 1 + len(rows[0])] = outgoing.new_tensor([[len(row), *row] for row in rows])
        # The next receives go first. Once a rank has our row, it may be done, and close its connections.
        (incoming, receives) = self._posted or self._post()
        self._posted = self._post()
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
