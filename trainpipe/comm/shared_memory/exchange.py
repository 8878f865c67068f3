"""Collectives over the links of one host. Every rank starts the same ones, in the same order.

So the n-th message on a link belongs to the n-th collective. No thread runs in the background: starting a
collective sends its messages, and waiting for one reads the links.
"""

from __future__ import annotations

import select
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.shared_memory.link import LONGEST_MESSAGE, Link

# A row travels in the message itself, where a number takes at most nine bytes.
LONGEST_ROW = LONGEST_MESSAGE // 16


class Exchange:
    """One collective. It can be waited for like the work of a process group."""

    def __init__(self, transport: SharedMemory, what: str) -> None:
        self.what = what
        self.incoming: list[Any] = [None] * (len(transport.links) + 1)  # What each rank has sent.
        self.missing = set(transport.links)
        self.out_of_step: dict[int, str] = {}  # What a rank has sent a message for instead.
        self.error: Exception | None = None
        self._transport = transport

    def is_completed(self) -> bool:
        if self.error is not None:
            return True
        return not self.missing and not any(link.unsent for link in self._transport.links.values())

    def wait(self, timeout: timedelta | None = None) -> None:
        self._transport.wait_for(self, None if timeout is None else timeout.total_seconds())
        if self.error is not None:
            raise RuntimeError(str(self.error)) from self.error

    def tensors(self, sizes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[list[Tensor]]:
        """After an all-to-all, return what each rank has sent, as flat tensors of these sizes."""
        by_rank = []
        for buffer, own_sizes in zip(self.incoming, sizes, strict=True):
            if buffer is not None:
                by_rank.append(list(torch.frombuffer(buffer, dtype=dtype).split_with_sizes(own_sizes)))
            elif own_sizes:
                by_rank.append(list(torch.empty(0, dtype=dtype, device="cpu").split_with_sizes(own_sizes)))
            else:
                by_rank.append([])
        return by_rank


class SharedMemory:
    """The transport among the ranks of one process group, which all share a host."""

    def __init__(self, rank: int, links: dict[int, Link]) -> None:
        self._rank = rank
        self.links = links
        # For each other rank, the collectives whose message from it has not been read.
        self._expected: dict[int, deque[Exchange]] = {other: deque() for other in links}

    def tell(self, what: str, rows: Sequence[Sequence[float]]) -> Exchange:
        """Start sending row r to rank r. The rows arrive as floats."""
        exchange = Exchange(self, what)
        exchange.incoming[self._rank] = list(map(float, rows[self._rank]))
        try:
            for rank, link in self.links.items():
                self._expected[rank].append(exchange)
                link.send(what, list(map(float, rows[rank])))
        except BaseException:
            self.cut()
            raise
        return exchange

    def all_to_all(self, what: str, outgoing: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> Exchange:
        """Start sending the tensors `outgoing[r]` to rank r. `Exchange.tensors` gives them there."""
        assert not outgoing[self._rank], "a rank sends nothing to itself"
        with torch.no_grad():
            staged = {rank: link.stage(outgoing[rank], dtype) for rank, link in self.links.items()}
        exchange = Exchange(self, what)
        try:
            for rank, link in self.links.items():
                self._expected[rank].append(exchange)
                link.send(what, None, staged[rank])
        except BaseException:
            self.cut()
            raise
        return exchange

    def wait_for(self, exchange: Exchange, seconds: float | None) -> None:
        """Sleep until the collective has completed, or raise RuntimeError after so many seconds."""
        start = time.monotonic()
        while not self._advance(exchange):
            left = None if seconds is None else seconds - (time.monotonic() - start)
            if left is not None and left <= 0:
                raise RuntimeError("the other ranks' messages have not arrived yet")
            poller = select.poll()
            for rank, link in self.links.items():
                events = select.POLLIN * bool(self._expected[rank]) | select.POLLOUT * bool(link.unsent)
                if events:
                    poller.register(link.socket, events)
            poller.poll(None if left is None else 1000 * left)

    def _advance(self, exchange: Exchange) -> bool:
        """Send and read what is possible without waiting. Return whether the wait for `exchange` is over."""
        all_sent = True
        try:
            for rank, link in self.links.items():
                if link.unsent:
                    link.flush()
                    all_sent &= not link.unsent
                if self._expected[rank]:
                    self._read(rank, link)
        except BaseException:
            # An interrupt may have lost a message, after which all others would reach the wrong collective.
            self.cut()
            raise
        return exchange.error is not None or (all_sent and not exchange.missing)

    def _read(self, rank: int, link: Link) -> None:
        expected = self._expected[rank]
        try:
            while expected and (message := link.receive()) is not None:
                exchange = expected.popleft()
                what, exchange.incoming[rank] = message
                exchange.missing.remove(rank)
                if what != exchange.what:
                    exchange.out_of_step[rank] = what
        except EOFError as error:
            while expected:
                expected.popleft().error = error

    def cut(self) -> None:
        """Make every collective that has not completed fail, here and on the other ranks."""
        for link in self.links.values():
            link.cut()
