"""`Connection`, the process groups, transport and watchdog by which a process reaches the other ranks.

All pipelines over the same ranks share one, and each uses it through its own `Peers`. The watchdog
ends every wait on these groups when a rank fails.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from trainpipe.comm import groups, mailbox, shared_memory
from trainpipe.comm.watchdog import Watchdog


class Connection:
    """The pipeline's own process groups over the ranks of one of the user's.

    `control` is always on gloo, so that what the host must read never waits for a GPU. `data` is on the
    backend of the device.
    """

    def __init__(self, parent: dist.ProcessGroup, backend: str, timeout: float) -> None:
        groups.meet(parent, timeout)
        ranks = dist.get_process_group_ranks(parent)
        every_rank_calls = len(ranks) == dist.get_world_size()
        self.control = groups.new_group(ranks, "gloo", timeout, every_rank_calls)
        self.data = groups.new_group(ranks, backend, timeout, every_rank_calls)
        self.watchdog = Watchdog(self.control)
        self.watchdog.guard(self.data)
        self.shared_memory: shared_memory.SharedMemory | None = None
        self.why_not_shared: str | None = None  # If the ranks cannot share memory, this says why.
        self._has_chosen = False

    def choose_transport(self, gather: Callable[[Any], list[Any]]) -> None:
        """Connect through shared memory if all ranks can. All ranks call this; only the first call counts."""
        if self._has_chosen:
            return
        self._has_chosen = True
        transport_or_reason = shared_memory.connect(self.control.rank(), self.control.size(), gather)
        if isinstance(transport_or_reason, str):
            self.why_not_shared = transport_or_reason
        else:
            self.shared_memory = transport_or_reason
            self.watchdog.on_failure(transport_or_reason.cut)

    @property
    def has_mailbox(self) -> bool:
        """Whether short messages travel by mailbox.py, which is so for a few ranks without shared memory."""
        return self.why_not_shared is not None and self.control.size() <= mailbox.MOST_RANKS

    @functools.cached_property
    def mailbox(self) -> mailbox.Mailbox:
        """The mailbox for short messages. It costs a thread, so it is made on first use."""
        return mailbox.Mailbox(self.control)


# Groups cost threads and sockets, so pipelines share them until a failure cuts them.
_connections: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Connection]]
_connections = weakref.WeakKeyDictionary()


def connection_over(parent: dist.ProcessGroup, backend: str, timeout: float) -> Connection:
    """Return the connection among the ranks of `parent`. If it has to be made, every rank takes part."""
    by_backend = _connections.setdefault(parent, {})
    if backend not in by_backend or by_backend[backend].watchdog.failure is not None:
        by_backend[backend] = Connection(parent, backend, timeout)
    return by_backend[backend]
