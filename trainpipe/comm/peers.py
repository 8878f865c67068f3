"""`Peers`, through which the pipeline issues all its collectives, over shared memory, gloo or NCCL.

Only the training thread starts them, and on process groups of their own. So they have the same order on every
rank, and cannot pair up with a collective of the user's.
"""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, islice, pairwise
from time import perf_counter
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm import mailbox, shared_memory
from trainpipe.comm.connection import connection_over
from trainpipe.comm.flat import concat, sum_in_order
from trainpipe.comm.merging import MergedAllToAll
from trainpipe.comm.watchdog import Deadline, out_of_step
from trainpipe.comm.watched import WatchedCollectives
from trainpipe.errors import RankError
from trainpipe.streams import Streams

T = TypeVar("T")
Pending = Callable[[], T]  # A collective that is under way is a function, which waits for its result.

# Up to this many bytes sent, one all-to-all beats the several hops of a ring.
_DIRECT_SUM_BYTES = 1 << 20

# This has the Peers that were made last for each of the user's groups.
_latest: weakref.WeakKeyDictionary[dist.ProcessGroup, Peers] = weakref.WeakKeyDictionary()


class Peers:
    """The collectives among the ranks of `group`. If that is None, this process is alone.

    Each method's `what` says in words what the collective is for. The `watchdog`, which stops all ranks
    when one fails or hangs, quotes it if they turn out to be issuing different collectives.
    """

    def __init__(self, group: dist.ProcessGroup | None, streams: Streams, timeout: float) -> None:
        if group is None:
            self.rank = 0
            self.size = 1
        else:
            self.rank = group.rank()
            self.size = group.size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.timeout = timeout
        self._streams = streams
        self._merging: dict[torch.dtype, MergedAllToAll] | None = None
        # These functions start the all-reduces that `merging` holds back.
        self._deferred_sums: list[Callable[[], object]] = []
        if group is not None and self.others:
            self._connection = connection_over(group, streams.backend, timeout)
            self._control = self._connection.control  # This group is on gloo, for what the host must read.
            self._data = self._connection.data  # This one is on the device's backend, for tensors.
            self.watchdog = self._connection.watchdog
            self._collectives = WatchedCollectives(self._connection, streams.backend, timeout)
            self._connection.choose_transport(self.gather)
            _latest[group] = self

    @staticmethod
    def already_connected(group: dist.ProcessGroup | None) -> Peers | None:
        """Return the latest Peers of this group, or None if there are none or a failure has cut them."""
        parent = group or dist.group.WORLD
        peers = None
        if parent is not None:
            peers = _latest.get(parent)
        if peers is None or peers.watchdog.failure is not None:
            return None
        return peers

    @property
    def transport(self) -> str:
        """What carries the messages between the ranks, in words."""
        if self._connection.shared_memory is None:
            for_the_host = f"gloo ({self._connection.why_not_shared})"
        else:
            for_the_host = "shared memory"
        if self._streams.on_host:
            return for_the_host
        return f"NCCL, and for headers {for_the_host}"

    @property
    def _tensors_go_by_shared_memory(self) -> bool:
        return self._streams.on_host and self._connection.shared_memory is not None

    def tell(
        self, what: str, rows: list[list[float]], deadline: Deadline | None = None
    ) -> Pending[list[list[float]]]:
        """Send row r to rank r, from host to host. The result has the row that each rank sent here."""
        shared = self._connection.shared_memory
        delivery: shared_memory.Exchange | mailbox.Delivery
        wait: Callable[[Deadline | None], None]
        if shared is not None and len(rows[0]) <= shared_memory.LONGEST_ROW:
            number = self._collectives.next_number(what)
            delivery = shared.tell(what, rows)
            wait = functools.partial(self._collectives.wait_in_shared_memory, delivery, number)
        elif self._connection.has_mailbox and len(rows[0]) <= mailbox.LONGEST_ROW:
            number = self._collectives.next_number(what)
            delivery = self._connection.mailbox.exchange(rows)
            wait = self._collectives.waiter(delivery, number)
        else:
            return self._tell_by_all_to_all(what, rows, deadline)

        def result() -> list[list[float]]:
            wait(deadline)
            # Rows of different lengths come from different calls. Every rank sees that, so all can gather.
            if len(set(map(len, delivery.incoming))) > 1:
                raise RankError(self.watchdog.fail(out_of_step(dict(enumerate(self.gather(what))))))
            return delivery.incoming

        return result

    def _tell_by_all_to_all(
        self, what: str, rows: list[list[float]], deadline: Deadline | None
    ) -> Pending[list[list[float]]]:
        outgoing = torch.tensor(rows, dtype=torch.float64, device="cpu")
        incoming = torch.empty_like(outgoing)
        wait = self._collectives.start(what, dist.all_to_all_single, self._control, incoming, outgoing)

        def result() -> list[list[float]]:
            wait(deadline)
            return incoming.tolist()

        return result

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, which may be anything that pickles."""
        if not self.others:
            return [value]
        pickled = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        what = "gathering objects, as for a checkpoint"
        sizes = [int(row[0]) for row in self.tell(what, [[len(pickled)]] * self.size)()]
        raw = bytearray(sum(sizes))
        received = torch.frombuffer(raw, dtype=torch.uint8)
        sent = pickled.repeat(self.size)
        sent_sizes = [len(pickled)] * self.size
        wait = self._collectives.start(
            what, dist.all_to_all_single, self._control, received, sent, sizes, sent_sizes
        )
        wait()
        return [pickle.loads(raw[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]

    def all_to_all(
        self,
        what: str,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[int]],
        dtype: torch.dtype,
        on_done: Callable[[float, float], None] | None = None,
    ) -> Pending[list[list[Tensor]]]:
        """Start sending the tensors `outgoing[r]` to each rank r.

        That rank sends back flat tensors of the sizes `incoming[r]`. `on_done` gets the times at which the
        transfer began and ended.
        """
        if self._merging is not None:
            return self._merging.setdefault(dtype, MergedAllToAll(self.size)).add(outgoing, incoming)
        if self._tensors_go_by_shared_memory:
            return self._all_to_all_in_shared_memory(what, outgoing, incoming, dtype, on_done)
        pieces = [tensor.reshape(-1) for tensors in outgoing for tensor in tensors]
        received_sizes = [sum(sizes) for sizes in incoming]
        sent_sizes = [sum(map(Tensor.numel, each)) for each in outgoing]
        received = self._streams.empty(sum(received_sizes), dtype)
        if pieces:
            sent = concat(pieces).to(dtype)
        else:
            sent = received.new_empty(0)
        wait = self._collectives.start(
            what,
            dist.all_to_all_single,
            self._data,
            received,
            sent,
            received_sizes,
            sent_sizes,
            on_done=on_done,
        )

        def result() -> list[list[Tensor]]:
            wait()
            parts = iter(received.split_with_sizes([size for sizes in incoming for size in sizes]))
            return [list(islice(parts, len(sizes))) for sizes in incoming]

        return result

    def _all_to_all_in_shared_memory(
        self,
        what: str,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[int]],
        dtype: torch.dtype,
        on_done: Callable[[float, float], None] | None,
    ) -> Pending[list[list[Tensor]]]:
        assert self._connection.shared_memory is not None
        number = self._collectives.next_number(what)
        start = perf_counter()
        exchange = self._connection.shared_memory.all_to_all(what, outgoing, dtype)
        if on_done is not None:
            on_done(start, perf_counter())

        def result() -> list[list[Tensor]]:
            self._collectives.wait_in_shared_memory(exchange, number)
            return exchange.tensors(incoming, dtype)

        return result

    def merging(self, what: str) -> AbstractContextManager[None]:
        """Return a context that collects its all-to-alls, and sends them at its end as one for each dtype.

        Its all-reduces start after those. On NCCL a group's collectives run in turn, so the work that needs
        the all-to-alls can then overlap the all-reduces.
        """
        if self.others:
            return self._merge(what)
        return nullcontext()

    @contextmanager
    def _merge(self, what: str) -> Iterator[None]:
        merging: dict[torch.dtype, MergedAllToAll] = {}
        self._merging = merging
        self._deferred_sums = []
        try:
            yield
        finally:
            self._merging = None
        for dtype, merged in merging.items():
            merged.start(self.all_to_all, what, dtype)
        while self._deferred_sums:
            self._deferred_sums.pop(0)()

    def sum(self, what: str, flat: Tensor, group: dist.ProcessGroup | None = None) -> Pending[Tensor]:
        """Start summing `flat` over all ranks, or over `group`.

        Each gets the same bits. `flat` is overwritten.
        """
        if not self.others:
            return lambda: flat
        is_small = len(self.others) * flat.nbytes <= _DIRECT_SUM_BYTES
        # In shared memory a large sum is direct only for two ranks, as two numbers have the same sum in
        # either order. More would be added in another order than on gloo's ring, and so the last bits would
        # depend on the transport.
        if group is None and (is_small or (self.size == 2 and self._tensors_go_by_shared_memory)):
            return self._sum_directly(what, flat)

        @functools.cache
        def start() -> Callable[..., None]:
            return self._collectives.start(
                what, dist.all_reduce, group or self._data, flat, numbered=group is None
            )

        if self._merging is None:
            start()
        else:
            self._deferred_sums.append(start)

        def result() -> Tensor:
            wait = start()  # It has started already, and the cache returns the same function again.
            wait()
            return flat

        return result

    def _sum_directly(self, what: str, flat: Tensor) -> Pending[Tensor]:
        """Start a sum in which every rank sends its whole tensor to every other, and adds them up itself."""
        outgoing = [[flat] for _ in range(self.size)]
        incoming = [[len(flat)] for _ in range(self.size)]
        outgoing[self.rank] = []
        incoming[self.rank] = []
        arrived = self.all_to_all(what, outgoing, incoming, flat.dtype)

        @functools.cache
        def result() -> Tensor:
            terms = [tensor for theirs in arrived() for tensor in theirs]
            if self.size == 2:
                return flat.add_(terms[0])
            terms.insert(self.rank, flat)
            return sum_in_order(terms)

        return result

    def broadcast(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> None:
        """Overwrite the tensor with that of the first rank, of all ranks or of `group`."""
        if not self.others:
            return
        chosen = group or self._data
        first = dist.get_global_rank(chosen, 0)
        self._collectives.start(
            "copying weights", dist.broadcast, chosen, tensor, first, numbered=group is None
        )()

    def broadcast_on_host(self, tensor: Tensor, source: int) -> None:
        """Overwrite a CPU tensor with that of the rank `source`."""
        first = dist.get_global_rank(self._control, source)
        self._collectives.start("gathering weights", dist.broadcast, self._control, tensor, first)()

    def check(self) -> None:
        """Raise RankError if another rank has posted a failure."""
        if self.others:
            self.watchdog.check()
