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
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm import mailbox, nccl, shared_memory, shutdown
from trainpipe.comm.connection import connection_over
from trainpipe.comm.flat import concat, sum_in_order
from trainpipe.comm.watchdog import Deadline, out_of_step
from trainpipe.errors import RankError
from trainpipe.streams import Streams

T = TypeVar("T")
Pending = Callable[[], T]  # A collective that is under way is a function, which waits for its result.

# Up to this many bytes sent, one all-to-all beats the several hops of a ring.
_DIRECT_SUM_BYTES = 1 << 20

_latest: weakref.WeakKeyDictionary[dist.ProcessGroup, Peers] = weakref.WeakKeyDictionary()


class _MergedAllToAll:
    """Several all-to-alls of one dtype that leave as one. Each caller gets its own part of the result."""

    def __init__(self, ranks: int) -> None:
        self._outgoing: list[list[Tensor]] = [[] for _ in range(ranks)]
        self._incoming: list[list[int]] = [[] for _ in range(ranks)]

    def add(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]]
    ) -> Pending[list[list[Tensor]]]:
        places = []
        for rank, (tensors, sizes) in enumerate(zip(outgoing, incoming, strict=True)):
            first = len(self._incoming[rank])
            places.append(slice(first, first + len(sizes)))
            self._outgoing[rank] += tensors
            self._incoming[rank] += sizes
        return lambda: [tensors[place] for tensors, place in zip(self._wait(), places, strict=True)]

    def start(self, peers: Peers, what: str, dtype: torch.dtype) -> None:
        self._wait = functools.cache(peers.all_to_all(what, self._outgoing, self._incoming, dtype))


class Peers:
    """The collectives among the ranks of `group`. If that is None, this process is alone.

    Each method's `what` says in words what the collective is for. The watchdog quotes it if the ranks turn
    out to be issuing different ones.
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
        self._merging: dict[torch.dtype, _MergedAllToAll] | None = None
        self._deferred: list[Callable[[], object]] = []  # These start the all-reduces, once merging ends.
        if group is not None and self.others:
            self._connection = connection_over(group, streams.backend, timeout)
            self._control = self._connection.control
            self._data = self._connection.data
            self.watchdog = self._connection.watchdog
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
    def _shares_tensors(self) -> bool:
        return self._streams.on_host and self._connection.shared_memory is not None

    def tell(
        self, what: str, rows: list[list[float]], deadline: Deadline | None = None
    ) -> Pending[list[list[float]]]:
        """Send row r to rank r, from host to host. The result has the row that each rank sent here."""
        shared = self._connection.shared_memory
        delivery: shared_memory.Exchange | mailbox.Delivery
        wait: Callable[[Deadline | None], None]
        if shared is not None and len(rows[0]) <= shared_memory.LONGEST_ROW:
            number = self._issuing(what)
            delivery = shared.tell(what, rows)
            wait = functools.partial(self._wait_in_shared_memory, delivery, number)
        elif self._connection.has_mailbox and len(rows[0]) <= mailbox.LONGEST_ROW:
            number = self._issuing(what)
            delivery = self._connection.mailbox.exchange(rows)
            wait = self._watched(delivery, number)
        else:
            return self._tell_by_all_to_all(what, rows, deadline)

        def result() -> list[list[float]]:
            wait(deadline)
            if len(set(map(len, delivery.incoming))) > 1:  # Then every rank finds such a row.
                raise RankError(self.watchdog.fail(out_of_step(dict(enumerate(self.gather(what))))))
            return delivery.incoming

        return result

    def _tell_by_all_to_all(
        self, what: str, rows: list[list[float]], deadline: Deadline | None
    ) -> Pending[list[list[float]]]:
        outgoing = torch.tensor(rows, dtype=torch.float64, device="cpu")
        incoming = torch.empty_like(outgoing)
        wait = self._start(what, dist.all_to_all_single, self._control, incoming, outgoing)

        def result() -> list[list[float]]:
            wait(deadline)
            return incoming.tolist()

        return result

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, which may be anything that pickles."""
        if not self.others:
            return [value]
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        what = "gathering objects, as for a checkpoint"
        sizes = [int(row[0]) for row in self.tell(what, [[len(own)]] * self.size)()]
        raw = bytearray(sum(sizes))
        buffers = torch.frombuffer(raw, dtype=torch.uint8), own.repeat(self.size)
        splits = sizes, [len(own)] * self.size
        self._start(what, dist.all_to_all_single, self._control, *buffers, *splits)()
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
            return self._merging.setdefault(dtype, _MergedAllToAll(self.size)).add(outgoing, incoming)
        if self._shares_tensors:
            return self._all_to_all_in_shared_memory(what, outgoing, incoming, dtype, on_done)
        pieces = [tensor.reshape(-1) for tensors in outgoing for tensor in tensors]
        splits = [sum(sizes) for sizes in incoming], [sum(map(Tensor.numel, each)) for each in outgoing]
        received = self._streams.empty(sum(splits[0]), dtype)
        if pieces:
            sent = concat(pieces).to(dtype)
        else:
            sent = received.new_empty(0)
        wait = self._start(what, dist.all_to_all_single, self._data, received, sent, *splits, on_done=on_done)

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
        number = self._issuing(what)
        start = perf_counter()
        exchange = self._connection.shared_memory.all_to_all(what, outgoing, dtype)
        if on_done is not None:
            on_done(start, perf_counter())

        def result() -> list[list[Tensor]]:
            self._wait_in_shared_memory(exchange, number)
            return exchange.tensors(incoming, dtype)

        return result

    def _wait_in_shared_memory(
        self, exchange: shared_memory.Exchange, number: int, deadline: Deadline | None = None
    ) -> None:
        self.watchdog.wait(exchange, number, self.timeout, deadline)
        if exchange.out_of_step:
            doing = dict.fromkeys(range(self.size), exchange.what) | exchange.out_of_step
            raise RankError(self.watchdog.fail(out_of_step(doing)))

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
        merging: dict[torch.dtype, _MergedAllToAll] = {}
        self._merging = merging
        self._deferred = []
        try:
            yield
        finally:
            self._merging = None
        for dtype, merged in merging.items():
            merged.start(self, what, dtype)
        while self._deferred:
            self._deferred.pop(0)()

    def sum(self, what: str, flat: Tensor, group: dist.ProcessGroup | None = None) -> Pending[Tensor]:
        """Start summing `flat` over all ranks, or over `group`.

        Each gets the same bits. `flat` is overwritten.
        """
        if not self.others:
            return lambda: flat
        is_small = len(self.others) * flat.nbytes <= _DIRECT_SUM_BYTES
        # Two numbers have the same sum in either order. More would be added in another order than on gloo's
        # ring, and so the last bits would depend on the transport.
        if group is None and (is_small or (self.size == 2 and self._shares_tensors)):
            return self._sum_directly(what, flat)

        @functools.cache
        def start() -> Callable[..., None]:
            return self._start(what, dist.all_reduce, group or self._data, flat, numbered=group is None)

        if self._merging is None:
            start()
        else:
            self._deferred.append(start)

        def result() -> Tensor:
            start()()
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
        self._start("copying weights", dist.broadcast, chosen, tensor, first, numbered=group is None)()

    def broadcast_on_host(self, tensor: Tensor, source: int) -> None:
        """Overwrite a CPU tensor with that of the rank `source`."""
        first = dist.get_global_rank(self._control, source)
        self._start("gathering weights", dist.broadcast, self._control, tensor, first)()

    def check(self) -> None:
        """Raise RankError if another rank has posted a failure."""
        if self.others:
            self.watchdog.check()

    def _start(
        self,
        what: str,
        collective: Callable[..., Any],
        group: dist.ProcessGroup,
        *args: Any,
        numbered: bool = True,
        on_done: Callable[[float, float], None] | None = None,
    ) -> Callable[..., None]:
        """Start a collective under the watchdog, and return the function that waits for it.

        Only a collective of all ranks is `numbered`, because only those have the same order on every rank.
        """
        number = self._issuing(what, numbered)
        start = perf_counter()
        work = collective(*args, group=group, async_op=True)
        if group is not self._control and self._streams.backend == "nccl":
            self.watchdog.watch(functools.partial(nccl.has_finished, work), number, self.timeout)
            # This makes the stream wait, while the host goes on.
            return work.wait  # type: ignore[no-any-return]
        if on_done is not None:
            work.get_future().add_done_callback(lambda _: on_done(start, perf_counter()))
        return self._watched(work, number)

    def _issuing(self, what: str, numbered: bool = True) -> int:
        """Return the next collective's number, or raise RankError if a rank is known to have failed."""
        if self.watchdog.failure is not None:
            self.watchdog.check()
        if numbered:
            return self.watchdog.issuing(what)
        return 0

    def _watched(self, work: Any, number: int) -> Callable[..., None]:
        """Return a function that waits for work on gloo under the watchdog."""
        shutdown.note_start(work)

        def wait(deadline: Deadline | None = None) -> None:
            self.watchdog.wait(work, number, self.timeout, deadline)
            shutdown.note_end(work)

        return wait
