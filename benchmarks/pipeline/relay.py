"""Relays loopback TCP connections, late by a fixed delay and at a limited rate. link.py runs it as a process.

All connections and both directions share the rate, as they would under `tc` on the loopback interface.
It prints the port on which it takes requests, and ends with its standard input. A request is a line:

    a port     it listens on one close by, relays that to the port, and answers with its number
    "bytes"    it answers with the bytes that it has relayed so far
"""

from __future__ import annotations

import asyncio
import functools
import os
import selectors
import sys
from asyncio import StreamReader, StreamWriter


class Relay:
    """The relay's server. `delay` is in seconds each way, and `rate` is in bytes a second."""

    def __init__(self, delay: float, rate: float) -> None:
        self._delay = delay
        self._rate = rate
        self._bytes = 0
        self._free_at = 0.0
        self._servers: list[asyncio.Server] = []

    async def _pump(self, reader: StreamReader, writer: StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while data := await reader.read(1 << 22):
            self._bytes += len(data)
            self._free_at = max(self._free_at, loop.time()) + len(data) / self._rate
            loop.call_at(self._free_at + self._delay, writer.write, data)
        loop.call_at(max(self._free_at, loop.time()) + self._delay + 0.001, writer.close)

    async def _connect(self, port: int, reader: StreamReader, writer: StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
        await asyncio.gather(
            self._pump(reader, far_writer), self._pump(far_reader, writer), return_exceptions=True
        )

    async def _listen_near(self, port: int) -> int:
        # gloo compares two ranks' ports to decide which one dials, so the relay's must sort alike.
        for near in range(port + 1, port + 20):
            try:
                relay = functools.partial(self._connect, port)
                self._servers.append(await asyncio.start_server(relay, "127.0.0.1", near, limit=1 << 24))
            except OSError:
                continue
            return near
        raise OSError(f"no port is free near {port}")

    async def answer(self, reader: StreamReader, writer: StreamWriter) -> None:
        while request := (await reader.readline()).strip():
            writer.write(
                b"%d\n" % (self._bytes if request == b"bytes" else await self._listen_near(int(request)))
            )


async def main(delay: float, rate: float) -> None:
    server = await asyncio.start_server(Relay(delay, rate).answer, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)  # This exits at once, although connections are still open.


if __name__ == "__main__":
    # select() times to the microsecond, where epoll rounds up to a millisecond.
    asyncio.SelectorEventLoop(selectors.SelectSelector()).run_until_complete(main(*map(float, sys.argv[1:])))
