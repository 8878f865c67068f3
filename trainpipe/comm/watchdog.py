"""Waiting for other ranks without ever hanging, and finding out which of them is to blame.

A wait that drags on talks to the other ranks through the rendezvous store, which works when the
collectives do not. The first rank to know of a failure posts it there and cuts its connections, so that
every collective in flight fails at once, on every rank, and they all report the same cause.
"""

from __future__ import annotations

import json
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainpipe.errors import RankError

POLL_SECONDS = 0.5
_POLL = timedelta(seconds=POLL_SECONDS)
_ROLL_CALL_SECONDS = 2.0


class Watch:
    def __init__(self, control: dist.ProcessGroup) -> None:
        self._rank, self._size = control.rank(), control.size()
        self._store = control.get_group_store()
        self.groups = [control]
        self.failure: str | None = None
        self._count = 0
        self._issued: deque[tuple[int, str]] = deque(maxlen=16)

    def issuing(self, what: str) -> int:
        """Number a collective. Ranks that give one number to different things have parted ways."""
        self._count += 1
        self._issued.append((self._count, what))
        return self._count

    def wait(self, work: Any, number: int, timeout: float, limit: tuple[float, str] | None = None) -> None:
        """`limit` is for a rank that has failed: after so many seconds, stop every rank for this cause."""
        start = time.monotonic()
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            self.check()
            if limit is not None and time.monotonic() - start > min(limit[0], timeout):
                self._stop(limit[1])
            others = self._compare_notes()
            if time.monotonic() - start > timeout:
                late = [rank for rank, issued in others.items() if max(issued, default=0) < number]
                self._stop(
                    f"{_names(late or list(others))} did not arrive within the timeout of {timeout:g} s: "
                    "stuck in the loader or the model, or no longer calling progress()"
                )
        try:
            work.wait()
        except RuntimeError as error:
            self.blame(error)

    def check(self) -> None:
        """Raise if any rank has posted a failure."""
        if (failure := self.failure or self._read("failure")) is not None:
            self._stop(failure)

    def blame(self, error: BaseException) -> NoReturn:
        """A connection broke. The ranks that still answer are not the cause."""
        self._write(f"alive/{self._rank}", "")
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            self.check()
            silent = [r for r in self._others() if self._read(f"alive/{r}") is None]
            if not silent or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if self._read(f"alive/{self._rank}") is None and self._rank != 0:
            silent = [0]  # the store went with it
        self._stop(f"{_names(silent)} died or exited" if silent else f"a connection broke: {error}", error)

    def fail(self, cause: str) -> str:
        """Stop every rank. Returns the cause that they report, which is the first one posted."""
        if self.failure is None:
            self.failure = cause
            with suppress(RuntimeError):
                self.failure = self._store.compare_set("failure", "", cause).decode()
            self._write(f"informed/{self._rank}", "")
            for group in self.groups:
                _cut(group)
            if self._rank == 0:
                self._linger()
        return self.failure

    def stop_others(self, cause: str, error: BaseException) -> None:
        """This rank has raised `error`. Raises RankError if that only followed from another rank's end."""
        if self.failure is not None:
            return
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            self.blame(error)
        if self.fail(cause) != cause and isinstance(error, RuntimeError):
            self._stop(cause, error)

    def _stop(self, cause: str, error: BaseException | None = None) -> NoReturn:
        raise RankError(self.fail(cause)) from error

    def _linger(self) -> None:
        """The store may live in this process: let the others read the cause before it can exit."""
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < deadline and any(
            self._read(f"informed/{r}") is None for r in self._others()
        ):
            time.sleep(0.05)

    def _compare_notes(self) -> dict[int, dict[int, str]]:
        self._write(f"issued/{self._rank}", json.dumps(list(self._issued)))
        others = {rank: dict(json.loads(self._read(f"issued/{rank}") or "[]")) for rank in self._others()}
        for rank, theirs in others.items():
            for number, what in self._issued:
                if theirs.get(number, what) != what:
                    self._stop(out_of_step({self._rank: what, rank: theirs[number]}))
        return others

    def _others(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def _read(self, key: str) -> str | None:
        with suppress(RuntimeError):
            return self._store.get(key).decode() if self._store.check([key]) else None
        return None

    def _write(self, key: str, value: str) -> None:
        with suppress(RuntimeError):
            self._store.set(key, value)


def out_of_step(doing: dict[int, str]) -> str:
    states = "; ".join(f"rank {rank} is {what}" for rank, what in sorted(doing.items()))
    return f"the ranks are out of step: {states}. Every rank must make the same calls, in the same mode"


def _names(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks[:8]) + " and more" * (len(ranks) > 8)


def _cut(group: dist.ProcessGroup) -> None:
    if "nccl" in dist.get_backend(group):
        group.abort()
        return
    # gloo's abort() does nothing, but a receive that times out closes the group's connections.
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 2**30).wait(timedelta(milliseconds=1))
