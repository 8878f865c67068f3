"""One round trip to the tables' owning ranks, for any number of module calls.

    send_ids()          ids       -> owners     a window ahead
    start_vectors()     vectors   <- owners     when the window opens; waited for where the model asks
    send_gradients()    gradients -> owners     when it closes

Each is one all-to-all, whatever the number of batches, modules and tables. What a rank owns itself does
not travel. With one process, or only replicated tables, nothing does.

In each fused table the bags line up as: this rank's own, then the other ranks' in rank order.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.flat import concat, split
from trainpipe.comm.peers import Peers, Pending
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange.calls import Asked, ModuleCall, Outbox, arrivals
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.fused import a_bag_each, sum_by_row
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, concat_bags, reached_bags, split_bags


class Wiring(NamedTuple):
    """What all lookups of one pipeline share."""

    layout: Layout
    peers: Peers
    streams: Streams
    wire_dtype: torch.dtype


class Returned(NamedTuple):
    """The bags that one lookup pooled in one fused table here, and their gradients."""

    fused: int
    located: Bags
    gradients: list[BagGradients]
    asked: Bags | None = None  # the bags with their ids
    runs: Handoff[Any] | None = None  # of `located`, if they have been sorted already


Timer = Callable[[], AbstractContextManager[Any]]


class _Incoming:
    """The vectors on their way here. Calls hold it, so it holds no call: a cycle would keep their memory."""

    def __init__(self, arrived: Pending[list[list[Tensor]]], timer: Timer) -> None:
        self._arrived, self._timer = arrived, timer
        self.was_waited_for = False

    def wait(self) -> list[list[Tensor]]:
        """Each time, as the model may ask on another stream."""
        with nullcontext() if self.was_waited_for else self._timer():
            pieces = self._arrived()
        self.was_waited_for = True
        return pieces

    def vectors(self, rank: int, piece: int, width: int) -> Tensor:
        return self.wait()[rank][piece].float().view(-1, width)


def _pool(kernel: Kernel, rows: Pending[Tensor], bags: Bags) -> Tensor:
    return kernel.pool(rows(), bags)


def _at_hand(vectors: Tensor) -> Pending[Tensor]:
    return lambda: vectors


class Lookup:
    """Every rank has one for the same calls, and takes its steps in the same order.

    `incoming` holds the sizes that each rank announced to this one.
    """

    def __init__(
        self, wiring: Wiring, outbox: Outbox, incoming: Sequence[Sequence[int]], training: bool
    ) -> None:
        self._layout, self._peers, self._streams, self._wire = wiring
        self._outbox, self._arrivals, self._training = outbox, arrivals(incoming), training
        self._ids_sent = False
        self._ids: Pending[list[list[Tensor]]] | None = None
        self._vectors: _Incoming | None = None
        self._asked: dict[int, Bags] | None = None  # by fused table
        self._located: dict[int, Bags] = {}
        self._runs: dict[int, Handoff[Any]] = {}
        self._gradients: dict[ModuleCall, list[list[BagGradients]]] = {}

    @property
    def calls(self) -> Sequence[ModuleCall]:
        return self._outbox.calls

    def _for_each_rank(self) -> list[list[Any]]:
        return [[] for _ in range(self._peers.size)]

    def _take_requests(self) -> None:
        for handoff in self._outbox.handoffs:
            handoff.take()

    def send_ids(self, on_done: Callable[[float, float], None] | None = None) -> None:
        """On the exchange stream, so that they travel beside the dense work. A second call does nothing."""
        if self._ids_sent or not self._layout.exchanged:
            return
        self._ids_sent = True
        outgoing, incoming = self._for_each_rank(), self._for_each_rank()
        for arrival in self._arrivals:
            rank, fused, bags, ids = arrival
            incoming[rank].append(bags)
            if not arrival.is_distinct:
                incoming[rank] += [ids, ids] if self._layout.fused[fused].weighted else [ids]
        with self._streams.on("exchange"):
            self._take_requests()
            for address, asked in self._outbox.remote.items():
                rank, sent = address.rank, [each.bags for each in asked]
                if address in self._outbox.distinct:
                    # A tensor that travels alone is sent as it is, so it has to be this stream's own.
                    outgoing[rank].append(self._outbox.distinct[address].rows.clone())
                    continue
                outgoing[rank] += [bags.lengths for bags in sent]
                outgoing[rank] += [bags.ids for bags in sent]
                # The ids' weights go as the bits of float64, to share the all-to-all with int64.
                outgoing[rank] += [
                    b.weights.double().view(torch.int64) for b in sent if b.weights is not None
                ]
            self._ids = self._peers.all_to_all("sending ids", outgoing, incoming, torch.int64, on_done)

    def start_vectors(self, timer: Timer = nullcontext) -> None:
        """Wait for the ids, pool their bags on the current weights, and start sending the vectors back.

        After this, every call can give its output. `timer` goes around the wait for the vectors.
        """
        for fused, bags in self._receive_ids().items():
            self._located[fused] = self._layout.fused[fused].locate(bags, self._training)
        outgoing, own_bags = self._for_each_rank(), {}
        for fused, located in self._located.items():
            others = [arrival for arrival in self._arrivals if arrival.fused == fused]
            own_bags[fused] = located
            if others:
                own_bags[fused], theirs = self._own_and_others(fused, located)
                pooled = self._layout.fused[fused].pool(theirs)
                pieces = split(pooled, [arrival.bags for arrival in others])
                for arrival, piece in zip(others, pieces, strict=True):
                    outgoing[arrival.rank].append(piece)
        if self._layout.exchanged:
            self._send_vectors(outgoing, timer)

        # The rest runs while those travel.
        for fused, own in self._outbox.own.items():
            pooled = self._layout.fused[fused].pool(own_bags[fused])
            pieces = split(pooled, [each.bags.lengths.numel() for each in own])
            for (call, bucket, _), piece in zip(own, pieces, strict=True):
                call.deliver(bucket, _at_hand(piece))
        for fused, located in self._located.items():
            # The update needs them sorted, and that needs no gradient: it runs beside the dense work. But
            # runs are for a table of one size.
            table = self._layout.fused[fused]
            if self._training and not table.grows and table.trains:
                self._runs[fused] = self._streams.beside("sort", table.prepare, located)

    def _own_and_others(self, fused: int, located: Bags) -> list[Bags]:
        own = [each.bags for each in self._outbox.own.get(fused, [])]
        bags, ids = sum(len(each.lengths) for each in own), sum(len(each.ids) for each in own)
        if len(located.ids) < len(self._receive_ids()[fused].ids):  # a map has no row for some
            ids = self._streams.read(located.lengths[:bags].sum())
        return split_bags(located, [bags, len(located.lengths) - bags], [ids, len(located.ids) - ids])

    def _send_vectors(self, outgoing: list[list[Tensor]], timer: Timer) -> None:
        incoming, first_piece = self._for_each_rank(), {}
        for address, asked in self._outbox.remote.items():
            first_piece[address] = len(incoming[address.rank])
            distinct, width = self._outbox.distinct.get(address), self._layout.width_at(address)
            counts = [len(each.bags.lengths) for each in asked] if distinct is None else [len(distinct.rows)]
            incoming[address.rank] += [count * width for count in counts]
        arrived = self._peers.all_to_all("looking up a window", outgoing, incoming, self._wire)
        self._vectors = _Incoming(arrived, timer)
        for address, piece in first_piece.items():
            self._deliver(self._vectors, address, piece)

    def _deliver(self, incoming: _Incoming, address: Address, first_piece: int) -> None:
        asked, width = self._outbox.remote[address], self._layout.width_at(address)
        if address not in self._outbox.distinct:
            for piece, (call, bucket, _) in enumerate(asked, first_piece):
                call.deliver(bucket, functools.partial(incoming.vectors, address.rank, piece, width))
            return
        kernel, whole = self._layout.kernel_for_rows_from(address), self._outbox.distinct[address].bags
        rows = functools.partial(incoming.vectors, address.rank, first_piece, width)
        ids, bags = [len(each.bags.ids) for each in asked], [len(each.bags.lengths) for each in asked]
        for (call, bucket, _), own in zip(asked, split_bags(whole, bags, ids), strict=True):
            call.deliver(bucket, functools.partial(_pool, kernel, rows, own))

    def prefetch(self) -> None:
        """Wait for the ids, and bring their rows into the caches while the window before is still open."""
        for fused, bags in self._receive_ids().items():
            self._layout.fused[fused].prefetch(bags)

    def _receive_ids(self) -> dict[int, Bags]:
        """Those of a fused table that finds its slots on the host are there, and the others on the device."""
        if self._asked is None:
            self.send_ids()
            # Not on the current stream: waiting for that, the host would wait for the window before.
            with self._streams.on("exchange"):
                self._take_requests()
                asked = self._line_up()
                on_host = {n: bags for n, bags in asked.items() if self._layout.fused[n].on_host}
                on_host = self._streams.download(on_host)() if on_host else {}
                lined_up = self._streams.hand_off(asked)
            self._take_requests()
            self._asked = lined_up.take() | on_host
        return self._asked

    def _line_up(self) -> dict[int, Bags]:
        by_fused: dict[int, list[Bags]] = defaultdict(list)
        for fused, asked in self._outbox.own.items():
            by_fused[fused] += [each.bags for each in asked]
        if self._ids is not None:
            pieces, self._ids = [iter(tensors) for tensors in self._ids()], None
            for arrival in self._arrivals:
                rank, fused = arrival.rank, arrival.fused
                if arrival.is_distinct:
                    by_fused[fused].append(a_bag_each(next(pieces[rank]), self._layout.fused[fused]))
                    continue
                lengths, ids, weights = next(pieces[rank]), next(pieces[rank]), None
                if self._layout.fused[fused].weighted:
                    weights = next(pieces[rank]).view(torch.float64).float()
                by_fused[fused].append(Bags(ids, lengths, weights))
        return {fused: concat_bags(by_fused[fused]) for fused in sorted(by_fused)}

    def wait_vectors(self) -> None:
        """For a model that has not asked: no collective stays unwatched."""
        if self._vectors is not None and not self._vectors.was_waited_for:
            self._vectors.wait()

    def send_gradients(self, boost: float) -> Pending[list[Returned]]:
        """Start sending. The result is for the fused tables that only this rank has.

        `boost` lifts the gradients into the range of a float16 wire, and is taken off again.
        """
        self._gradients = {call: call.gradients(self._layout) for call in self.calls}
        if not self._layout.exchanged:
            return lambda: self.own_gradients(replicated=False)
        outgoing, incoming = self._for_each_rank(), self._for_each_rank()
        for address, asked in self._outbox.remote.items():
            rank, sent = address.rank, self._gradients_of(asked)
            if address in self._outbox.distinct:
                rows, places, runs = self._outbox.distinct[address]
                sent = [sum_by_row(self._layout.kernel_for_rows_from(address), places, runs, sent, len(rows))]
            matrices = [values for values, _ in sent]
            if not all(map(Tensor.is_contiguous, matrices)):  # or each would take a launch to be flattened
                matrices = [concat(matrices)]
            outgoing[rank] += matrices if boost == 1 else [values * boost for values in matrices]
            # Only the backward tells which bags it reaches, and by then the sizes have been announced.
            flags = reached_bags(sent)
            outgoing[rank].append(matrices[0].new_ones(sum(map(len, matrices))) if flags is None else flags)
        for rank, fused, bags, _ in self._arrivals:
            incoming[rank] += [bags * self._layout.fused[fused].width, bags]
        arrived = self._peers.all_to_all("closing a window", outgoing, incoming, self._wire)

        def result() -> list[Returned]:
            returned = {each.fused: each for each in self.own_gradients(replicated=False)}
            pieces = [iter(tensors) for tensors in arrived()]
            for rank, fused, bags, _ in self._arrivals:
                values, reached = next(pieces[rank]).float().view(bags, -1), next(pieces[rank]).float()
                returned[fused].gradients.append(
                    BagGradients(values if boost == 1 else values / boost, reached)
                )
            return list(returned.values())

        return result

    def _gradients_of(self, asked: list[Asked]) -> list[BagGradients]:
        return [piece for call, bucket, _ in asked for piece in self._gradients[call][bucket]]

    def own_gradients(self, replicated: bool) -> list[Returned]:
        """After `send_gradients`: those of this rank's own bags, which are all that a replica gets."""
        returned = []
        for fused, located in self._located.items():
            if self._layout.fused[fused].replicated == replicated:
                own = self._gradients_of(self._outbox.own.get(fused, []))
                asked, runs = self._receive_ids()[fused], self._runs.get(fused)
                returned.append(Returned(fused, located, own, asked, runs))
        return returned
