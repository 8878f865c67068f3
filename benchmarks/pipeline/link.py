"""A simulated link between ranks on one machine: gloo's TCP connections pass through a relay.

gloo publishes the address that it listens on in the rendezvous store. The store here publishes the relay's
instead, so every byte of every collective, torchrec's or ours, is delayed, limited and counted alike.
"""

from __future__ import annotations

import functools
import math
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainpipe.comm.shared_memory import SWITCH

# This matches the port of a loopback sockaddr_in.
_LOOPBACK = re.compile(rb"(?<=\x02\x00)..(?=\x7f\x00\x00\x01\x00{8})", re.DOTALL)
_stores: list[dist.Store] = []  # The stores are kept here, because torch keeps only their C++ half alive.


class Link(NamedTuple):
    """The delay and the bandwidth of a simulated link."""

    delay: float = 0.0  # This is in seconds, each way.
    bits_a_second: float = math.inf  # All connections share this rate.


class RelayingStore(dist.Store):
    """A rendezvous store that publishes the relay's addresses. Rank 0 starts the relay for all ranks."""

    def __init__(self, store: dist.Store, link: Link, rank: int) -> None:
        super().__init__()
        if rank == 0:
            script = Path(__file__).with_name("relay.py")
            pipe = subprocess.PIPE
            command = [sys.executable, str(script), str(link.delay), str(link.bits_a_second / 8)]
            self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe)
            store.set("relay", self._process.stdout.readline())
        self._relay = socket.create_connection(("127.0.0.1", int(store.get("relay")))).makefile("rwb", 0)
        self._store = store
        self._relayed = functools.cache(self._open_relay)

    def _ask(self, request: object) -> int:
        self._relay.write(f"{request}\n".encode())
        return int(self._relay.readline())

    def _open_relay(self, port: bytes) -> bytes:
        return self._ask(int.from_bytes(port)).to_bytes(2)

    def bytes_so_far(self) -> int:
        """Return the number of bytes that all ranks have sent."""
        return self._ask("bytes")

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, _LOOPBACK.sub(lambda port: self._relayed(port.group()), value))

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        return self._store.compare_set(key, expected, desired)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._store.wait(keys, *timeout)


def connect_over(link: Link) -> RelayingStore:
    """Replace the default group by one over the link, and keep the pipeline from going round it."""
    os.environ[SWITCH] = "0"
    rank = dist.get_rank()
    size = dist.get_world_size()
    store = dist.group.WORLD.get_group_store()
    dist.barrier()
    dist.destroy_process_group()
    _stores.append(relaying := RelayingStore(dist.PrefixStore("link", store), link, rank))
    dist.init_process_group("gloo", store=relaying, rank=rank, world_size=size)
    dist.barrier()
    if not relaying.bytes_so_far():
        raise RuntimeError("this build of gloo does not pass through the simulated link")
    return relaying


def seconds_an_all_to_all(floats_a_rank: int, times: int) -> float:
    """Return the median time of an all-to-all that sends each rank this many floats."""
    sent = torch.zeros(dist.get_world_size() * floats_a_rank)
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        dist.all_to_all_single(torch.empty_like(sent), sent)
        taken.append(time.perf_counter() - start)
    return sorted(taken)[times // 2]
