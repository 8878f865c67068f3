"""The pipeline's collectives. They leave from the training thread only, on groups of their own."""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm.watchdog import Watch
from trainpipe.streams import Streams

T = TypeVar("T")
Pending = Callable[[], T]  # call it to wait for the result

# Up to this many bytes sent, one all-to-all beats the several hops of a ring.
_DIRECT_SUM_BYTES = 1 << 20


class _Links(NamedTuple):
    control: dist.ProcessGroup  # gloo: what the host must read never waits for a GPU
    data: dist.ProcessGroup
    watch: Watch


# Groups cost threads and sockets, so the pipelines of one process share them.
_links: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, _Links]] = weakref.WeakKeyDictionary()


def _connect(parent: dist.ProcessGroup, backend: str) -> _Links:
    links = _links.setdefault(parent, {}).get(backend)
    if links is None or links.watch.failure is not None:
        ranks = dist.get_process_group_ranks(parent)
        settings: dict[str, Any] = {
            "timeout": timedelta(days=1),  # Watch keeps the time
            "use_local_synchronization": len(ranks) < dist.get_world_size(),
        }
        control, data = (dist.new_group(ranks, backend=name, **settings) for name in ("gloo", backend))
        links = _links[parent][backend] = _Links(control, data, Watch(control))
        links.watch.groups.append(data)
    return links


class _Merged:
    wait: Pending[list[list[Tensor]]]

    def __init__(self, ranks: int) -> None:
        self.outgoing: list[list[Tensor]] = [[] for _ in range(ranks)]
        self.incoming: list[list[int]] = [[] for _ in range(ranks)]

    def add(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]]
    ) -> Pending[list[list[Tensor]]]:
        places = [
            slice(len(before), len(before) + len(sizes))
            for before, sizes in zip(self.incoming, incoming, strict=True)
        ]
        for rank, (tensors, sizes) in enumerate(zip(outgoing, incoming, strict=True)):
            self.outgoing[rank] += tensors
            self.incoming[rank] += sizes
        return lambda: [tensors[place] for tensors, place in zip(self.wait(), places, strict=True)]


class Peers:
    """The ranks of `group`; this process alone if that is None."""

    def __init__(self, group: dist.ProcessGroup | None, streams: Streams, timeout: float) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.timeout = timeout
        self._streams = streams
        self._merging: dict[torch.dtype, _Merged] | None = None
        if group is not None and self.others:
            self.control, self._data, self.watch = _connect(group, streams.backend)

    def tell(
        self, rows: list[list[float]], limit: tuple[float, str] | None = None
    ) -> Pending[list[list[float]]]:
        """Send row r to rank r; the result has the one that each rank sent here. `limit` is Watch.wait's."""
        outgoing = torch.tensor(rows, dtype=torch.float64)
        incoming = torch.empty_like(outgoing)
        wait = self._start("between batches", dist.all_to_all_single, self.control, incoming, outgoing)
        return lambda: wait(limit) or incoming.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if not self.others:
            return [value]
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = [int(row[0]) for row in self.tell([[len(data)]] * self.size)()]
        raw = bytearray(sum(sizes))
        arguments = (torch.frombuffer(raw, dtype=torch.uint8), data.repeat(self.size), sizes)
        self._start(
            "comparing notes", dist.all_to_all_single, self.control, *arguments, [len(data)] * self.size
        )()
        return [pickle.loads(raw[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]

    def exchange(
        self,
        what: str,
        outgoing: Sequence[Sequence[Tensor]],
        incoming: Sequence[Sequence[int]],
        dtype: torch.dtype,
        on_done: Callable[[float, float], None] | None = None,
    ) -> Pending[list[list[Tensor]]]:
        """One all-to-all: the tensors `outgoing[r]` go to rank r, which sends flat ones of `incoming[r]`."""
        if self._merging is not None:
            return self._merging.setdefault(dtype, _Merged(self.size)).add(outgoing, incoming)
        pieces = [tensor.reshape(-1) for tensors in outgoing for tensor in tensors]
        received = self._streams.empty(sum(map(sum, incoming)), dtype)
        sent = join(pieces).to(dtype) if pieces else received.new_empty(0)
        sizes = [sum(sizes) for sizes in incoming], [sum(t.numel() for t in tensors) for tensors in outgoing]
        wait = self._start(what, dist.all_to_all_single, self._data, received, sent, *sizes, on_done=on_done)

        def result() -> list[list[Tensor]]:
            wait()
            parts = iter(received.split_with_sizes([size for sizes in incoming for size in sizes]))
            return [[next(parts) for _ in sizes] for sizes in incoming]

        return result

    def merging(self, what: str) -> AbstractContextManager[None]:
        """The exchanges started in this block leave at its end, as one all-to-all for each dtype."""
        return self._merge(what) if self.others else nullcontext()

    @contextmanager
    def _merge(self, what: str) -> Iterator[None]:
        merging: dict[torch.dtype, _Merged] = {}
        self._merging = merging
        try:
            yield
        finally:
            self._merging = None
        for dtype, each in merging.items():
            each.wait = functools.cache(self.exchange(what, each.outgoing, each.incoming, dtype))

    def sums_directly(self, tensor: Tensor) -> bool:
        return len(self.others) * tensor.nbytes <= _DIRECT_SUM_BYTES

    def sum(self, what: str, flat: Tensor, group: dist.ProcessGroup | None = None) -> Pending[Tensor]:
        """The sum over all ranks, or over `group`, with the same bits on each. `flat` is used up."""
        if not self.others:
            return lambda: flat
        if group is None and self.sums_directly(flat):
            outgoing = [[] if rank == self.rank else [flat] for rank in range(self.size)]
            arrived = self.exchange(what, outgoing, [[len(flat)] * len(to) for to in outgoing], flat.dtype)
            return lambda: sum_in_order([copies[0] if copies else flat for copies in arrived()])
        wait = self._start(what, dist.all_reduce, group or self._data, flat, numbered=group is None)
        return lambda: wait() or flat

    def broadcast(self, tensor: Tensor, source: int = 0, group: dist.ProcessGroup | None = None) -> None:
        """`source` is a rank of `group`."""
        chosen = group or self._data
        first = dist.get_global_rank(chosen, source)
        self._start("copying weights", dist.broadcast, chosen, tensor, first, numbered=group is None)()

    def check(self) -> None:
        if self.others:
            self.watch.check()

    def _start(
        self,
        what: str,
        collective: Callable[..., Any],
        group: dist.ProcessGroup,
        *args: Any,
        numbered: bool = True,
        on_done: Callable[[float, float], None] | None = None,
    ) -> Callable[..., None]:
        if self.watch.failure is not None:
            self.watch.check()
        number, start = self.watch.issuing(what) if numbered else 0, perf_counter()
        work = collective(*args, group=group, async_op=True)
        if group is not self.control and self._streams.backend == "nccl":
            return lambda: work.wait() and None  # the stream waits; the host goes on
        if on_done is not None:
            work.get_future().add_done_callback(lambda _: on_done(start, perf_counter()))
        return lambda limit=None: self.watch.wait(work, number, self.timeout, limit)


def join(tensors: Sequence[Tensor]) -> Tensor:
    """torch.cat, without the copy where there is one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def sum_in_order(tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0] + tensors[1]
    for tensor in tensors[2:]:
        total += tensor
    return total
