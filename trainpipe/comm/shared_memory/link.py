"""The connection of two ranks on one host: a socket for messages, and blocks of shared memory for tensors.

Each side allocates the blocks that it sends in. A block is lent to the receiver until the last tensor that
views it has been freed there. The receiver says so in its next message, and the sender can then use the block
again. So a sender never waits for room, and a steady run allocates nothing.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

LONGEST_MESSAGE = 1 << 16
_SMALLEST_BLOCK = 1 << 16
# A block that this many messages have had no use for is given back to the system.
_IDLE_MESSAGES = 256
_DESCRIPTOR = struct.Struct("i")


class Staged(NamedTuple):
    """A tensor that has been copied into a block, and that the other rank has yet to be told of."""

    block: int
    nbytes: int


class Link:
    """This rank's end of a connection. Messages arrive in the order in which they were sent."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unsent: deque[tuple[bytes, list[int]]] = deque()  # Messages for which the socket had no room.
        self._messages_sent = 0
        self._blocks_made = 0
        self._own_blocks: dict[int, mmap.mmap] = {}
        self._free_since: dict[int, int] = {}  # For each own block that is not lent, the message count then.
        self._new_descriptors: dict[int, int] = {}  # Those of own blocks that the other rank has not mapped.
        self._other_blocks: dict[int, mmap.mmap] = {}
        self._borrowed: dict[int, weakref.ref[memoryview]] = {}
        _links.add(self)
        weakref.finalize(self, connection.close).atexit = False

    def stage(self, pieces: Sequence[Tensor], dtype: torch.dtype) -> Staged | None:
        """Copy these tensors end to end into a block. Return None if they have no elements."""
        count = sum(map(Tensor.numel, pieces))
        if not count:
            return None
        nbytes = count * dtype.itemsize
        block = self._take_block(nbytes)
        destination = torch.frombuffer(self._own_blocks[block], dtype=dtype, count=count)
        torch.cat(list(map(Tensor.flatten, pieces)), out=destination)
        return Staged(block, nbytes)

    def _take_block(self, nbytes: int) -> int:
        """Return a free block. Sizes are powers of two, as pages that are never written cost nothing."""
        size = max(_SMALLEST_BLOCK, 1 << (nbytes - 1).bit_length())
        for block in reversed(self._free_since):  # The one freed last is likeliest to be in the CPU's cache.
            if len(self._own_blocks[block]) == size:
                del self._free_since[block]
                return block
        descriptor = os.memfd_create("trainpipe")
        os.ftruncate(descriptor, size)
        self._blocks_made += 1
        self._own_blocks[self._blocks_made] = mmap.mmap(descriptor, size)
        self._new_descriptors[self._blocks_made] = descriptor
        return self._blocks_made

    def send(self, what: str, row: Any = None, staged: Staged | None = None) -> None:
        """Send a short row of numbers, or a staged tensor. `what` says in words what it is for."""
        self._messages_sent += 1
        returned = []
        for block, view in list(self._borrowed.items()):
            if view() is None:
                returned.append(block)
                del self._borrowed[block]
        retired = 0
        longest_idle = next(iter(self._free_since), 0)
        if longest_idle and self._messages_sent - self._free_since[longest_idle] > _IDLE_MESSAGES:
            retired = longest_idle
            del self._free_since[retired], self._own_blocks[retired]
        block, nbytes = staged or (0, 0)
        descriptors = [self._new_descriptors.pop(block)] if block in self._new_descriptors else []
        self.unsent.append((pickle.dumps((what, row, block, nbytes, returned, retired)), descriptors))
        self.flush()

    def flush(self) -> None:
        """Send as many of the unsent messages as the socket has room for."""
        while self.unsent:
            message, descriptors = self.unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(each)) for each in descriptors]
            try:
                self.socket.sendmsg([message], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                pass  # The other rank has ended. That is an error only if this one waits for it.
            self.unsent.popleft()
            for descriptor in descriptors:
                os.close(descriptor)

    def receive(self) -> tuple[str, Any] | None:
        """Return what the next message is for, and its row or the bytes of its tensor.

        Returns None if no message is there. Raises EOFError once the other rank has ended, and all
        that it sent has been read.
        """
        try:
            room = socket.CMSG_SPACE(_DESCRIPTOR.size)
            message, rights, flags, _ = self.socket.recvmsg(LONGEST_MESSAGE, room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # The other rank ended with messages unread. Its own are still there.
            return self.receive()
        if not message:
            raise EOFError("the other rank has closed its connection")
        if flags & socket.MSG_CTRUNC:
            raise OSError(
                "this process may open no more files, and so cannot map shared memory; see ulimit -n"
            )
        what, row, block, nbytes, returned, retired = pickle.loads(message)
        for each in returned:
            self._free_since[each] = self._messages_sent
        self._other_blocks.pop(retired, None)
        for _, _, data in rights:
            (descriptor,) = _DESCRIPTOR.unpack(data)
            self._other_blocks[block] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        if not block:
            return what, row
        # A tensor keeps the object that it was made from alive, so this one lives as long as any view does.
        view = memoryview(self._other_blocks[block])[:nbytes]
        self._borrowed[block] = weakref.ref(view)
        return what, view

    def cut(self) -> None:
        """End the connection, so that waits on both sides fail. Any thread may call this."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_in_child() -> None:
    """A DataLoader's worker must not keep a socket open, or the other ranks would miss its parent's death."""
    for link in list(_links):
        link.socket.close()


os.register_at_fork(after_in_child=_close_in_child)
