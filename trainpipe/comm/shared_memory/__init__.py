"""The transport between ranks that share a host: `Peers` uses it in place of gloo.

    joining.py    finds out whether all ranks share a host, and joins each pair of them by a Unix socket
    blocks.py     is the shared memory that a rank copies its tensors into
    link.py       is one pair's socket, on which a short message says where those tensors are
    exchange.py   is one collective, which is a message from every rank to every other

A tensor is copied once, by its sender, and the receiver reads it in place. A waiting rank sleeps on the
sockets, so it leaves its core to others, and it learns at once of a rank that has died.

The memory has no name (`memfd_create`). So the size of /dev/shm does not limit it, and it is freed when the
last process that maps it ends, even by `kill -9`.
"""

from trainpipe.comm.shared_memory.exchange import LONGEST_ROW, Exchange, SharedMemory
from trainpipe.comm.shared_memory.joining import SWITCH, connect

__all__ = ["LONGEST_ROW", "SWITCH", "Exchange", "SharedMemory", "connect"]
