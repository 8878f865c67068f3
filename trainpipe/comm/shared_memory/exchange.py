"""The collectives among the ranks of one host. Every rank starts the same ones, in the same order.

A *link* is the socket to one other rank, and its n-th message belongs to the n-th collective. Tensors go into
a *block* of shared memory, and the message only says where they are. No thread runs in the background:
starting a collective sends its messages, and waiting for one reads the links.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.shared_memory.blocks import Blocks, Staged
from trainpipe.comm.shared_memory.link import LONGEST_MESSAGE, Link

# A row of numbers travels in the message itself. A number takes at most nine bytes, so 16 are ample.
LONGEST_ROW = LONGEST_MESSAGE // 16
_NO_BLOCK = Staged(block=0, descriptor=None, retired=0)


class Exchange:
    """One collective. It can be waited for like the work of a process group."""

    def __init__(self, transport: SharedMemory, what: str) -> None:
        self.what = what  # This says in words what the collective is for.
        self.incoming: list[Any] = [None] * (len(transport.links) + 1)  # This has what each rank has sent.
        self.missing = set(transport.links)  # These ranks' messages have not arrived yet.
        # These ranks sent a message for another collective, which is named here.
        self.out_of_step: dict[int, str] = {}
        self.error: Exception | None = None
        self._transport = transport

    def is_completed(self) -> bool:
        if self.error is not None:
            return True
        return not self.missing and not any([link.unsent for link in self._transport.links.values()])

    def wait(self, timeout: timedelta | None = None) -> None:
        self._transport.wait_for(self, None if timeout is None else timeout.total_seconds())
        if self.error is not None:
            raise RuntimeError(str(self.error)) from self.error

    def tensors(self, sizes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[list[Tensor]]:
        """After an all-to-all, return what each rank has sent, as flat tensors of these sizes."""
        by_rank = []
        for buffer, its_sizes in zip(self.incoming, sizes, strict=True):
            if buffer is not None:
                by_rank.append(list(torch.frombuffer(buffer, dtype=dtype).split_with_sizes(its_sizes)))
            elif its_sizes:
                by_rank.append(list(torch.empty(0, dtype=dtype, device="cpu").split_with_sizes(its_sizes)))
            else:
                by_rank.append([])
        return by_rank


class SharedMemory:
    """The transport among the ranks of one process group, which all share a host."""

    def __init__(self, rank: int, links: dict[int, Link]) -> None:
        self._rank = rank
        self.links = links
        self._blocks = Blocks()
        # For each other rank, this has the collectives whose message from it has not been read.
        self._expected: dict[int, deque[Exchange]] = {other: deque() for other in links}
        self._rank_of = {link.socket.fileno(): other for other, link in links.items()}

    def tell(self, what: str, rows: Sequence[Sequence[float]]) -> Exchange:
        """Start sending row r to rank r. The rows arrive as floats."""
        floats = [list(map(float, row)) for row in rows]
        exchange = self._send(what, floats, _NO_BLOCK, bounds=[0] * (len(rows) + 1))
        exchange.incoming[self._rank] = floats[self._rank]
        return exchange

    def all_to_all(self, what: str, outgoing: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> Exchange:
        """Start sending the tensors `outgoing[r]` to rank r. `Exchange.tensors` gives them there."""
        assert not outgoing[self._rank], "a rank sends nothing to itself"
        counts = [sum(map(Tensor.numel, tensors)) for tensors in outgoing]
        borrowers = len(counts) - counts.count(0)
        staged = self._blocks.stage(list(chain.from_iterable(outgoing)), sum(counts), dtype, borrowers)
        bounds = [count * dtype.itemsize for count in accumulate(counts, initial=0)]
        try:
            return self._send(what, [None] * len(outgoing), staged, bounds)
        finally:
            if staged.descriptor is not None:
                os.close(staged.descriptor)

    def _send(self, what: str, rows: Sequence[Any], staged: Staged, bounds: list[int]) -> Exchange:
        """Send each rank its message, as link.py describes it.

        Rank r's bytes in the block are those from `bounds[r]` to `bounds[r + 1]`.
        """
        exchange = Exchange(self, what)
        block, descriptor, retired = staged
        try:
            for rank, link in self.links.items():
                self._expected[rank].append(exchange)
                returned = []
                for borrowed, view in list(link.borrowed.items()):
                    if view() is None:  # No tensor here uses that rank's block any more.
                        returned.append(borrowed)
                        del link.borrowed[borrowed]
                message = pickle.dumps((what, rows[rank], block, *bounds[rank : rank + 2], retired, returned))
                if descriptor is not None or link.unsent:
                    link.queue(message, descriptor)
                    continue
                try:
                    link.socket.send(message, socket.MSG_NOSIGNAL)
                except OSError:  # The socket is full, or the other rank has ended.
                    link.queue(message, None)
        except BaseException:
            self.cut()  # An interrupt has left some ranks without their message.
            raise
        return exchange

    def wait_for(self, exchange: Exchange, seconds: float | None) -> None:
        """Sleep until the collective has completed, or raise RuntimeError after so many seconds."""
        start = time.monotonic()
        while exchange.error is None:
            poller = select.poll()
            has_unsent = False
            for rank, link in self.links.items():
                has_unsent |= bool(link.unsent)
                if events := select.POLLIN * bool(self._expected[rank]) | select.POLLOUT * bool(link.unsent):
                    poller.register(link.socket, events)
            if not (exchange.missing or has_unsent):
                return
            milliseconds = None
            if seconds is not None:
                milliseconds = 1000 * max(0, start + seconds - time.monotonic())
            if not (ready := poller.poll(milliseconds)):
                raise RuntimeError("the other ranks' messages have not arrived yet")
            try:
                self._serve(ready)
            except BaseException:
                self.cut()  # An interrupt may have lost a message, so later ones would be mismatched.
                raise

    def _serve(self, ready: list[tuple[int, int]]) -> None:
        """Send on the sockets that have room, and read a message from each that has one."""
        returned: list[int] = []
        for descriptor, events in ready:
            rank = self._rank_of[descriptor]
            link = self.links[rank]
            expected = self._expected[rank]
            if link.unsent:
                link.flush()
            if not expected or events == select.POLLOUT:
                continue
            try:
                what, content, blocks = link.receive()
            except EOFError as error:
                while expected:
                    expected.popleft().error = error
                continue
            returned += blocks
            exchange = expected.popleft()
            exchange.incoming[rank] = content
            exchange.missing.remove(rank)
            if what != exchange.what:
                exchange.out_of_step[rank] = what
        self._blocks.take_back(returned)

    def cut(self) -> None:
        """Make every collective that has not completed fail, here and on the other ranks."""
        for link in self.links.values():
            link.cut()
