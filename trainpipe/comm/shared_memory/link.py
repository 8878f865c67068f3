"""This rank's end of the socket to another rank on its host, and that rank's blocks as they are mapped here.

A *block* is a piece of shared memory into which a rank has copied the tensors that it sends. For each
collective, a rank sends one message to each other rank. It is a pickled tuple of:

    what                 the words that say what the collective is for
    row                  a short row of numbers, or None
    block, start, end    the sender's block, and the range of its bytes that is for this receiver
    retired              one of the sender's blocks that it has freed, or 0
    returned             the receiver's blocks that the sender has finished with
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

LONGEST_MESSAGE = 1 << 16
# A new block's file descriptor travels beside the message, as the socket's ancillary data (SCM_RIGHTS).
_DESCRIPTOR = struct.Struct("i")
_ROOM_FOR_A_DESCRIPTOR = 64
_LOST_DESCRIPTOR = int(socket.MSG_CTRUNC)


class Link:
    """The connection to one other rank. Messages arrive in the order of sending, and no method waits."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unsent: deque[tuple[bytes, int | None]] = deque()  # Each is a message and a file descriptor.
        self.borrowed: dict[int, weakref.ref[memoryview]] = {}  # Tensors here still view these blocks.
        self._mapped: dict[int, mmap.mmap] = {}
        _links.add(self)
        weakref.finalize(self, connection.close).atexit = False

    def queue(self, message: bytes, descriptor: int | None) -> None:
        """Send a message that has a file descriptor, or that has to wait for room in the socket."""
        self.unsent.append((message, None if descriptor is None else os.dup(descriptor)))
        self.flush()

    def flush(self) -> None:
        """Send as many of the queued messages as the socket has room for."""
        while self.unsent:
            message, descriptor = self.unsent[0]
            rights = []
            if descriptor is not None:
                rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor)))
            try:
                self.socket.sendmsg([message], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                pass  # The other rank has ended. That is an error only if this one waits for it.
            self.unsent.popleft()
            if descriptor is not None:
                os.close(descriptor)

    def receive(self) -> tuple[str, Any, list[int]]:
        """Return the next message's `what`, its row or the bytes of its tensors, and its `returned`.

        Call it when the socket is readable. It raises EOFError once the other rank has ended, and all that it
        sent has been read.
        """
        try:
            raw, rights, flags, _ = self.socket.recvmsg(
                LONGEST_MESSAGE, _ROOM_FOR_A_DESCRIPTOR, socket.MSG_CMSG_CLOEXEC
            )
        except ConnectionResetError:  # The other rank ended with messages unread. Its own are still there.
            return self.receive()
        if not raw:
            raise EOFError("the other rank has closed its connection")
        if flags & _LOST_DESCRIPTOR:
            raise OSError("this process may open no more files, as shared memory needs; see ulimit -n")
        what, row, block, start, end, retired, returned = pickle.loads(raw)
        self._mapped.pop(retired, None)
        for _, _, data in rights:
            (descriptor,) = _DESCRIPTOR.unpack(data)
            self._mapped[block] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        if start == end:
            return what, row, returned
        # A tensor keeps the object that it was made from alive, so this one lives as long as any view does.
        view = memoryview(self._mapped[block])[start:end]
        self.borrowed[block] = weakref.ref(view)
        return what, view, returned

    def cut(self) -> None:
        """End the connection, so that waits on both sides fail. Any thread may call this."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _close_in_child() -> None:
    """Close the sockets in a forked child, such as a DataLoader's worker.

    If it kept one open, the other ranks would miss its parent's death.
    """
    for link in list(_links):
        link.socket.close()


os.register_at_fork(after_in_child=_close_in_child)
