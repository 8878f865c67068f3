"""`Watchdog`, which keeps a wait for other ranks from ever hanging, and finds out which rank is to blame.

A wait that drags on talks to the other ranks through the rendezvous store, which works when the
collectives do not. The first rank to know of a failure posts it there and cuts its connections, so that
every collective in flight fails at once, on every rank, and they all report the same cause.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from trainpipe.comm.deadlines import BoundedStore
from trainpipe.comm.nccl import NcclWatcher, abort_together
from trainpipe.errors import RankError

_POLL = timedelta(seconds=0.5)
# In a roll call, each rank that is alive says so in the store. It lasts longer if several ranks are silent.
_ROLL_CALL_SECONDS = 2.0
_LONG_ROLL_CALL_SECONDS = 15.0
_MOST_NAMED_RANKS = 8  # A message lists this many.
_UNUSED_TAG = 2**30  # Nothing is ever sent with this tag.

SILENT_STORE = (
    "the rendezvous store does not answer: its host, which is rank 0's unless the launcher has put it "
    "elsewhere, is frozen or cut off"
)


class Deadline(NamedTuple):
    """A limit on the wait of a rank that has failed. After `seconds`, it stops every rank with `cause`."""

    seconds: float
    cause: str


class Watchdog:
    """Watches the waits on a set of process groups. `failure` is the cause, once they have been cut."""

    def __init__(self, control: dist.ProcessGroup) -> None:
        self._rank = control.rank()
        self._size = control.size()
        self._store = BoundedStore(control.get_group_store())
        self._groups = [control]
        self._other_cuts: list[Callable[[], None]] = []
        self.failure: str | None = None
        self.aborted = False  # If NCCL was aborted during unfinished work, that work's results are garbage.
        self._watcher: NcclWatcher | None = None
        self._failure_lock = threading.Lock()
        self._count = 0
        # These are the number and the purpose of the latest collectives, to compare with other ranks'.
        self._issued: deque[tuple[int, str]] = deque(maxlen=16)

    def guard(self, group: dist.ProcessGroup) -> None:
        """Cut this group too when a rank fails."""
        self._groups.append(group)

    def on_failure(self, cut: Callable[[], None]) -> None:
        """Call this when a rank fails, to cut connections that are not a process group's."""
        self._other_cuts.append(cut)

    def issuing(self, what: str) -> int:
        """Give a collective the next number.

        Ranks that give one number to different things are out of step.
        """
        self._count += 1
        self._issued.append((self._count, what))
        return self._count

    def wait(self, work: Any, number: int, timeout: float, deadline: Deadline | None = None) -> None:
        """Wait for the collective of this number. Raise RankError if a rank fails, dies or does not come."""
        start = time.monotonic()
        while True:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    break
            waited = time.monotonic() - start
            if deadline is not None and waited > min(deadline.seconds, timeout):
                self.check()
                self._stop(deadline.cause)
            self._look_into_delay(number, waited, timeout)
        try:
            work.wait()
        except RuntimeError as error:
            self.blame(error)

    def watch(self, is_done: Callable[[], bool], number: int, timeout: float) -> None:
        """Watch work on NCCL. If it cannot finish, the groups are aborted and the next collective raises."""
        if self._watcher is None:
            self._watcher = NcclWatcher(self._on_nccl_delay, self._on_nccl_error)
        self._watcher.watch(is_done, number, timeout)

    def _on_nccl_delay(self, number: int, waited: float, timeout: float) -> None:
        with suppress(RankError):  # The training thread will raise it.
            self._look_into_delay(number, waited, timeout)

    def _on_nccl_error(self, error: Exception) -> None:
        with suppress(RankError):  # The training thread will raise it.
            self.blame(error)

    def _look_into_delay(self, number: int, waited: float, timeout: float) -> None:
        """Look for the cause of a long wait, and stop every rank if there is one or the time is up."""
        self.check()
        if self._store.read("roll call") is not None:
            self._store.write(f"alive/{self._rank}", "")
        others = self._check_order()
        if waited > timeout:
            late = [rank for rank, issued in others.items() if max(issued, default=0) < number]
            if self._store.is_silent:
                self._stop(
                    f"the other ranks did not arrive within the timeout of {timeout:g} s, and {SILENT_STORE}"
                )
            self._stop(
                f"{rank_names(late or list(others))} did not arrive within the timeout of {timeout:g} s: "
                "stuck in the loader or the model, or no longer calling progress()"
            )

    def check(self) -> None:
        """Raise if any rank has posted a failure."""
        if (failure := self.failure or self._store.read("failure")) is not None:
            self._stop(failure)

    def blame(self, error: BaseException) -> NoReturn:
        """Stop every rank after a connection has broken, and name those that miss a roll call."""
        self._store.write(f"alive/{self._rank}", "")
        self._store.write("roll call", "")  # This asks the ranks whose own connections are whole to answer.
        start = time.monotonic()
        while True:
            self.check()
            silent = [rank for rank, sign in self._read_others("alive").items() if sign is None]
            # Ranks seldom die together, so among several that are silent, some are only busy.
            if len(silent) == 1:
                patience = _ROLL_CALL_SECONDS
            else:
                patience = _LONG_ROLL_CALL_SECONDS
            store_is_gone = self._store.read("roll call") is None
            if not silent or store_is_gone or time.monotonic() - start > patience:
                break
            time.sleep(0.05)
        if self._store.read(f"alive/{self._rank}") is None and self._rank != 0:
            silent = [0]  # The store is gone, and it lived in rank 0's process.
        if silent:
            self._stop(f"{rank_names(silent)} died or exited", error)
        self._stop(f"a connection broke: {error}", error)

    def fail(self, cause: str) -> str:
        """Stop every rank, and return the cause that they all report, which is the first one posted."""
        with self._failure_lock:  # The NCCL watcher's thread may get here too.
            if self.failure is None:
                cause = self._store.write_first("failure", cause)
                self.aborted = self._watcher is not None and self._watcher.is_busy()
                self.failure = cause
                self._store.write(f"informed/{self._rank}", "")
                self._cut_all()
                if self._rank == 0:
                    self._linger()
            return self.failure

    def _cut_all(self) -> None:
        on_nccl = [group for group in self._groups if dist.get_backend(group) == "nccl"]
        if on_nccl:
            abort_together(on_nccl)
        for group in self._groups:
            if group not in on_nccl:
                _cut(group)
        for cut in self._other_cuts:
            cut()
        if self._watcher is not None:
            self._watcher.stop()

    def stop_others(self, cause: str, error: BaseException) -> None:
        """Stop the other ranks because this one has raised `error`.

        Raise RankError if that error only followed from another rank's failure.
        """
        if self.failure is not None:
            return
        if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
            self.blame(error)
        # A NotImplementedError is this rank's own finding, even if another has posted the same one first.
        may_follow = isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError)
        if self.fail(cause) != cause and may_follow:
            self._stop(cause, error)

    def _stop(self, cause: str, error: BaseException | None = None) -> NoReturn:
        raise RankError(self.fail(cause)) from error

    def _linger(self) -> None:
        """Wait briefly until the others have read the cause, because the store may end with this process."""
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < deadline and None in self._read_others("informed").values():
            time.sleep(0.05)

    def _check_order(self) -> dict[int, dict[int, str]]:
        """Return the other ranks' latest collectives by number. Stop all ranks if they differ from ours."""
        self._store.write(f"issued/{self._rank}", json.dumps(list(self._issued)))
        others = {rank: dict(json.loads(text or "[]")) for rank, text in self._read_others("issued").items()}
        for rank, theirs in others.items():
            for number, what in self._issued:
                if theirs.get(number, what) != what:
                    self._stop(out_of_step({self._rank: what, rank: theirs[number]}))
        return others

    def _read_others(self, name: str) -> dict[int, str | None]:
        """Return what each other rank has written under this name."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        values = self._store.read_all([f"{name}/{rank}" for rank in others])
        return dict(zip(others, values, strict=True))


def out_of_step(doing: dict[int, str]) -> str:
    """Return the message for ranks that are doing different things. It names the first that does each."""
    first_ranks: dict[str, int] = {}
    for rank, what in sorted(doing.items()):
        first_ranks.setdefault(what, rank)
    states = "; ".join(f"rank {rank} is {what}" for what, rank in first_ranks.items())
    return f"the ranks are out of step: {states}. Every rank must make the same calls, in the same mode"


def rank_names(ranks: list[int]) -> str:
    """Return the ranks as a message names them."""
    named = " and ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED_RANKS])
    if len(ranks) > _MOST_NAMED_RANKS:
        return f"{named} and more"
    return named


def _cut(group: dist.ProcessGroup) -> None:
    """Close a gloo group's connections, so that every collective on it fails at once."""
    # gloo's abort() does nothing, but a receive that times out closes the group's connections.
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
