"""Joins every pair of ranks by a Unix socket, if they all share a host.

The sockets have abstract addresses, which leave no file behind. Such an address can be reached only from the
same network namespace of the same machine, so trying to connect is also the test for a common host. Any
process there can connect, so a rank proves itself by a secret that it has been sent over the process group.
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from trainpipe.comm.shared_memory.exchange import SharedMemory
from trainpipe.comm.shared_memory.link import Link

# Set this variable to 0 to send everything over gloo, as a simulated link between ranks needs.
SWITCH = "TRAINPIPE_SHARED_MEMORY"
# A rank has about ten files open for each other rank, and a process may often open only 1,024.
MOST_RANKS = 64

_SECRET_BYTES = 16
# A greeting has the secret of the rank that listens, and the caller's rank.
_GREETING = struct.Struct(f"{_SECRET_BYTES}si")


class _Invitation(NamedTuple):
    """The address at which a rank listens, and the secret by which it knows the other ranks."""

    address: bytes
    secret: bytes


def connect(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> SharedMemory | str:
    """Return the transport, or else the reason why there is none. All ranks get the same kind of result.

    `gather` gives every rank's value. Nothing else here waits: a connection is queued until it is accepted.
    """
    if size > MOST_RANKS:
        return f"there are more than {MOST_RANKS} ranks"
    with ExitStack() as cleanup:
        listener = _listen(size)
        invitation = None
        if isinstance(listener, socket.socket):
            cleanup.enter_context(listener)
            invitation = _Invitation(listener.getsockname(), secrets.token_bytes(_SECRET_BYTES))
        invitations = gather(invitation or listener)
        if reason := next((each for each in invitations if isinstance(each, str)), None):
            return reason

        assert isinstance(listener, socket.socket) and invitation is not None
        sockets: dict[int, socket.socket] = {}
        with suppress(OSError):
            for other in range(rank):
                sockets[other] = _call(invitations[other], rank)
        if all(gather(len(sockets) == rank)):
            sockets |= _accept(listener, invitation.secret)
        if all(gather(len(sockets) == size - 1)):
            return SharedMemory(rank, {other: Link(sockets[other]) for other in sorted(sockets)})
        for each in sockets.values():
            each.close()
        return "the ranks are not all on one host"


def _listen(size: int) -> socket.socket | str:
    """Return a listening socket, or the reason why this rank cannot share memory."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH} is 0"
    try:
        os.close(os.memfd_create("trainpipe"))
        listener = _new_socket()
        listener.bind(f"\0trainpipe-{secrets.token_hex(16)}")
        listener.listen(size)
    except (AttributeError, OSError) as error:  # Only Linux has these calls, and a sandbox may refuse them.
        return f"this system cannot share memory: {error}"
    return listener


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _call(invitation: _Invitation, rank: int) -> socket.socket:
    connection = _new_socket()
    try:
        connection.connect(invitation.address)
        connection.send(_GREETING.pack(invitation.secret, rank))
    except OSError:
        connection.close()
        raise
    return connection


def _accept(listener: socket.socket, secret: bytes) -> dict[int, socket.socket]:
    """Return the queued connections that know the secret, by their rank."""
    accepted: dict[int, socket.socket] = {}
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:  # No connection is left in the queue.
            return accepted
        connection.setblocking(False)
        with suppress(OSError, struct.error):
            given, rank = _GREETING.unpack(connection.recv(_GREETING.size))
            if secrets.compare_digest(given, secret):
                accepted[rank] = connection
                continue
        connection.close()
