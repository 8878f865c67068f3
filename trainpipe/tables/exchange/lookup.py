"""Makes one lookup: a round trip to the ranks that own the rows, for any number of module calls.

A *window* is the batches of one optimizer step. A *fused* table is several shards that share one lookup and
one update.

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
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.flat import split
from trainpipe.comm.peers import Peers, Pending
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange import replies
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.outbox import Asked, Outbox, arrivals
from trainpipe.tables.exchange.replies import Replies, Timer
from trainpipe.tables.exchange.routing import Request
from trainpipe.tables.fused.table import FusedTable
from trainpipe.tables.kernels.base import BagGradients, Bags, concat_bags, split_bags


class Wiring(NamedTuple):
    """The objects and settings that all lookups of one pipeline share."""

    layout: Layout
    peers: Peers
    streams: Streams
    wire_dtype: torch.dtype
    stale: bool  # A lookup is made on the weights from before the step of the window before it.


class Returned(NamedTuple):
    """The bags that one lookup pooled in one fused table here, and their gradients."""

    fused: int
    located: Bags  # They have slots, the rows' places in device memory, in place of ids.
    gradients: list[BagGradients]
    asked: Bags | None = None  # These are the same bags with ids in place of slots.
    runs: Handoff[Any] | None = None  # This is `located` sorted by row, if that has been done already.


def _as_int64(asked: list[Asked]) -> list[Tensor]:
    """Return the tensors in which these bags travel. The ids' weights go as the bits of float64."""
    lengths = []
    ids = []
    weights = []
    for each in asked:
        lengths.append(each.bags.lengths)
        ids.append(each.bags.ids)
        if each.bags.weights is not None:
            weights.append(each.bags.weights.double().view(torch.int64))
    return lengths + ids + weights


def _pool_output(table: FusedTable, located: Bags, request: Request) -> Tensor:
    """Pool a request that has one bucket straight into the table module's output."""
    pooled = table.pool(located, 1 if request.by_row else request.features)
    # It is detached because autograd lets nobody write to a view that a custom function has returned.
    return pooled.view(request.sizes[0], request.features * table.width).detach()


def _at_hand(vectors: Tensor) -> list[Tensor]:
    return [vectors]


class Lookup:
    """One round trip of ids, vectors and gradients. All ranks take its steps in the same order.

    `incoming` holds the sizes that each rank announced to this one.
    """

    def __init__(
        self, wiring: Wiring, outbox: Outbox, incoming: Sequence[Sequence[int]], training: bool
    ) -> None:
        self._layout, self._peers, self._streams, self._wire, self._stale = wiring
        self._outbox = outbox
        self._arrivals = arrivals(incoming)
        self._training = training
        self._ids_sent = False
        self._ids: Pending[list[list[Tensor]]] | None = None
        self._vectors: Replies | None = None
        self._asked: dict[int, Bags] | None = None  # The keys are the numbers of this rank's fused tables.
        self._located: dict[int, Bags] = {}
        self._runs: dict[int, Handoff[Any]] = {}
        self._gradients: replies.CallGradients = {}

    @property
    def calls(self) -> Sequence[ModuleCall]:
        return self._outbox.calls

    def _for_each_rank(self) -> list[list[Any]]:
        return [[] for _ in range(self._peers.size)]

    def _take_requests(self) -> None:
        for handoff in self._outbox.handoffs:
            handoff.take()

    def send_ids(self, on_done: Callable[[float, float], None] | None = None) -> None:
        """Start sending the ids on the exchange stream, beside the dense work. A second call does nothing."""
        if self._ids_sent or not self._layout.exchanged:
            return
        self._ids_sent = True
        outgoing = self._for_each_rank()
        incoming = self._for_each_rank()
        for rank, fused, bags, ids, is_distinct in self._arrivals:
            incoming[rank].append(bags)
            if is_distinct:
                continue
            if self._layout.fused[fused].is_mapped:  # Each id is paired with its table's number.
                incoming[rank].append(2 * ids)
            else:
                incoming[rank].append(ids)
            if self._layout.fused[fused].weighted:
                incoming[rank].append(ids)
        with self._streams.on("exchange"):
            self._take_requests()
            for address, asked in self._outbox.remote.items():
                if address in self._outbox.distinct_rows:
                    outgoing[address.rank].append(self._outbox.distinct_rows[address])
                else:
                    outgoing[address.rank] += _as_int64(asked)
            if sum(map(len, outgoing)) == 1 and not self._streams.on_host:
                # A tensor that travels alone is sent as it is, so it has to be this stream's own.
                outgoing = [list(map(Tensor.clone, tensors)) for tensors in outgoing]
            self._ids = self._peers.all_to_all("sending ids", outgoing, incoming, torch.int64, on_done)

    def start_vectors(self, timer: Timer = nullcontext) -> None:
        """Wait for the ids, pool their bags on the current weights, and start sending the vectors back.

        After this, every call can give its output. `timer` goes around the wait for the vectors.
        """
        for fused, bags in self._receive_ids().items():
            self._located[fused] = self._layout.fused[fused].locate(bags, self._training)
        outgoing = self._for_each_rank()
        own_bags = dict(self._located)
        for fused, located in self._located.items():
            if others := [arrival for arrival in self._arrivals if arrival.fused == fused]:
                own_bags[fused], theirs = self._own_and_others(fused, located)
                pooled = self._layout.fused[fused].pool(theirs)
                pieces = split(pooled, [arrival.bags for arrival in others])
                for arrival, piece in zip(others, pieces, strict=True):
                    outgoing[arrival.rank].append(piece)
        if self._layout.exchanged:
            incoming, answers = replies.expected_sizes(self._outbox, self._layout, self._peers.size)
            arrived = self._peers.all_to_all("looking up a window", outgoing, incoming, self._wire)
            self._vectors = Replies(arrived, timer)
            replies.deliver(self._vectors, answers, self._outbox, self._layout)

        # The rest runs while the vectors travel.
        for fused, asked in self._outbox.own.items():
            self._serve_own(self._layout.fused[fused], asked, own_bags[fused])
        for fused, located in self._located.items():
            # The update needs the ids sorted. That needs no gradient, so it runs beside the dense work. A
            # table that grows is left out, because runs are valid for one table size.
            table = self._layout.fused[fused]
            if self._training and not table.grows and table.trains:
                self._runs[fused] = self._streams.beside("sort", table.prepare, located)

    def _own_and_others(self, fused: int, located: Bags) -> list[Bags]:
        """Split a fused table's bags into this rank's own and those of the other ranks."""
        own = self._outbox.own.get(fused, [])
        bags = sum([each.bag_count for each in own])
        ids = sum([each.id_count for each in own])
        all_ids = located.ids.numel()
        if all_ids < self._receive_ids()[fused].ids.shape[0]:  # A mapped table has no row for some ids.
            ids = self._streams.read(located.lengths[:bags].sum())
        return split_bags(located, [bags, located.lengths.numel() - bags], [ids, all_ids - ids])

    def _serve_own(self, table: FusedTable, asked: list[Asked], located: Bags) -> None:
        """Give this rank's own calls their vectors from one of its fused tables."""
        # The rows of a table that is neither cached nor lazy stay as they are until the window closes. So a
        # call that needs no other table can wait until the model asks, and then pool into its output.
        can_wait = not (table.on_host or self._stale)
        bag_counts = [each.bag_count for each in asked]
        if can_wait and all([each.call.request.value.features for each in asked]):
            id_counts = [each.id_count for each in asked]
            for each, bags in zip(asked, split_bags(located, bag_counts, id_counts), strict=True):
                request = each.call.request.value
                each.call.deliver_output(functools.partial(_pool_output, table, bags, request))
            return
        pieces = split(table.pool(located), bag_counts)
        for each, piece in zip(asked, pieces, strict=True):
            each.call.deliver([each.bucket], functools.partial(_at_hand, piece))

    def prefetch(self) -> None:
        """Wait for the ids, and bring their rows into the caches while the window before is still open."""
        for fused, bags in self._receive_ids().items():
            self._layout.fused[fused].prefetch(bags)

    def _receive_ids(self) -> dict[int, Bags]:
        """Wait for the ids, and return the bags that each fused table here is asked for.

        They are on the host for a table that finds its slots there, and otherwise on the device.
        """
        if self._asked is None:
            self.send_ids()
            # On the current stream, the host would have to wait for the window before.
            with self._streams.on("exchange"):
                self._take_requests()
                asked = self._line_up()
                on_host = {n: bags for n, bags in asked.items() if self._layout.fused[n].on_host}
                if on_host:
                    on_host = self._streams.download(on_host)()
                lined_up = self._streams.hand_off(asked)
            self._take_requests()
            self._asked = lined_up.take() | on_host
        return self._asked

    def _line_up(self) -> dict[int, Bags]:
        """Join the bags for each fused table here: this rank's own, and then the others' in rank order."""
        by_fused: dict[int, list[Bags]] = defaultdict(list)
        for fused, asked in self._outbox.own.items():
            by_fused[fused] += [each.bags for each in asked]
        if self._ids is not None:
            pieces = [iter(tensors) for tensors in self._ids()]
            self._ids = None
            most_rows = max([each.bags for each in self._arrivals if each.is_distinct], default=None)
            ones = None
            if most_rows is not None:
                ones = self._streams.empty(most_rows, torch.int64).fill_(1)
            for rank, fused, bags, _, is_distinct in self._arrivals:
                if is_distinct:
                    assert ones is not None
                    weights = None
                    if self._layout.fused[fused].weighted:
                        weights = ones[:bags].float()
                    by_fused[fused].append(Bags(next(pieces[rank]), ones[:bags], weights))
                    continue
                lengths = next(pieces[rank])
                ids = next(pieces[rank])
                if self._layout.fused[fused].is_mapped:
                    ids = ids.view(-1, 2)
                weights = None
                if self._layout.fused[fused].weighted:
                    weights = next(pieces[rank]).view(torch.float64).float()
                by_fused[fused].append(Bags(ids, lengths, weights))
        return {fused: concat_bags(by_fused[fused]) for fused in sorted(by_fused)}

    def wait_vectors(self) -> None:
        """Wait for the vectors if the model has not asked for them, so no collective is left unchecked."""
        if self._vectors is not None and not self._vectors.was_waited_for:
            self._vectors.wait()

    def send_gradients(self, boost: float) -> Pending[list[Returned]]:
        """Start sending the gradients to the owners. The result is for the fused tables only this rank has.

        `boost` lifts the gradients into the range of a float16 wire, and is taken off again.
        """
        self._gradients = {call: call.gradients(self._layout) for call in self.calls}
        if not self._layout.exchanged:
            return lambda: self.own_gradients(replicated=False)
        outgoing = self._for_each_rank()
        incoming = self._for_each_rank()
        sent = replies.gradients_to_send(self._outbox, self._gradients, self._layout)
        most_rows = max([values.shape[0] for values, _ in sent.values()], default=0)
        ones = self._streams.empty(most_rows, torch.float32).fill_(1)
        for address in self._outbox.remote:
            values, flags = sent[address]
            outgoing[address.rank].append(values if boost == 1 else values * boost)
            # Only the backward tells which bags it reaches, and by then the sizes have been announced.
            outgoing[address.rank].append(ones[: values.shape[0]] if flags is None else flags)
        for rank, fused, bags, _, _ in self._arrivals:
            incoming[rank] += [bags * self._layout.fused[fused].width, bags]
        arrived = self._peers.all_to_all("closing a window", outgoing, incoming, self._wire)

        def result() -> list[Returned]:
            returned = {each.fused: each for each in self.own_gradients(replicated=False)}
            pieces = [iter(tensors) for tensors in arrived()]
            for rank, fused, bags, _, _ in self._arrivals:
                values = next(pieces[rank]).float().view(bags, -1)
                reached = next(pieces[rank]).float()
                returned[fused].gradients.append(
                    BagGradients(values if boost == 1 else values / boost, reached)
                )
            return list(returned.values())

        return result

    def own_gradients(self, replicated: bool) -> list[Returned]:
        """Return the gradients of this rank's own bags, after `send_gradients`. A replica gets no others."""
        returned = []
        for fused, located in self._located.items():
            if self._layout.fused[fused].replicated == replicated:
                own = replies.gradients_of(self._outbox.own.get(fused, []), self._gradients)
                asked = self._receive_ids()[fused]
                runs = self._runs.get(fused)
                returned.append(Returned(fused, located, own, asked, runs))
        return returned
