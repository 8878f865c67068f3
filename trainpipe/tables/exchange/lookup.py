"""One round trip to the tables' owners, for any number of module calls.

    send()               ids      -> owners     a window ahead
    start(), finish()    vectors  <- owners     when the window opens
    send_gradients()     gradients -> owners    when it closes

Each is one all-to-all, whatever the number of batches, modules and tables. What a rank owns itself does
not travel. With one process, or only replicated tables, nothing does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers, Pending
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.kernels import Bags, Gradient, join_bags
from trainpipe.tables.spec import Placed

Gradients = dict[int, Gradient]  # by bank


@dataclass(eq=False)
class Call:
    """One call of a table module."""

    router: Router
    request: Handoff[Request]
    answers: list[Any] = field(default_factory=list)  # a tensor a part
    gradients: list[Tensor] | None = None
    used: set[Placed] = field(default_factory=set)


class Wiring(NamedTuple):
    layout: Layout
    peers: Peers
    streams: Streams
    wire_dtype: torch.dtype


class Lookup:
    def __init__(self, wiring: Wiring, calls: Sequence[Call]) -> None:
        self._layout, self._peers, self._streams, self._wire = wiring
        self.calls = calls
        asked: dict[Address, list[tuple[Call, int]]] = defaultdict(list)
        for call in calls:
            call.answers = [None] * len(call.request.value.parts)
            for index, part in enumerate(call.request.value.parts):
                asked[part.address].append((call, index))
        self._asked = dict(sorted(asked.items()))
        self._own = {
            address.bank: parts for address, parts in asked.items() if address.rank == self._peers.rank
        }
        # For each rank, then each bank here: how many bags and ids it sends. Set by whoever agrees on it.
        self.incoming: Sequence[Sequence[int]] = ()
        self._ids: Pending[list[list[Tensor]]] | None = None
        self._vectors: Pending[list[list[Tensor]]] | None = None
        self._served: dict[int, Bags] = {}
        self.started = False

    def sizes(self) -> list[list[int]]:
        """For each rank, then each of its banks: how many bags and ids it will get from here."""
        sizes = [[0] * (2 * self._layout.most_banks) for _ in range(self._peers.size)]
        for (rank, bank), parts in self._asked.items():
            if rank != self._peers.rank:
                bags = _bags(parts)
                sizes[rank][2 * bank : 2 * bank + 2] = (
                    sum(len(b.lengths) for b in bags),
                    sum(len(b.ids) for b in bags),
                )
        return sizes

    def send(self, on_done: Callable[[float, float], None] | None = None) -> None:
        if self._ids is not None or self.started or not self._layout.exchanged:
            return
        outgoing: list[list[Tensor]] = [[] for _ in range(self._peers.size)]
        incoming: list[list[int]] = [[] for _ in range(self._peers.size)]
        for rank, bank, bags, ids in self._arrivals():
            incoming[rank] += [bags, ids, ids] if self._layout.banks[bank].weighted else [bags, ids]
        with self._streams.on("exchange"):
            for call in self.calls:
                call.request.take()
            for (rank, _), parts in self._departures():
                sent = _bags(parts)
                outgoing[rank] += [b.lengths for b in sent] + [b.ids for b in sent]
                outgoing[rank] += [
                    b.weights.double().view(torch.int64) for b in sent if b.weights is not None
                ]
            self._ids = self._peers.exchange("sending ids", outgoing, incoming, torch.int64, on_done)

    def receive(self) -> None:
        """Wait for the ids. In each bank they line up as: this rank's own, then the others' by rank."""
        self.send()
        for call in self.calls:
            call.request.take()
        arrived = defaultdict(list, {bank: _bags(parts) for bank, parts in self._own.items()})
        if self._ids is not None:
            with self._streams.on("exchange"):
                received = self._streams.hand_off(self._ids())
            pieces = [iter(tensors) for tensors in received.take()]
            for rank, bank, _, _ in self._arrivals():
                lengths, ids = next(pieces[rank]), next(pieces[rank])
                weights = (
                    next(pieces[rank]).view(torch.float64).float()
                    if self._layout.banks[bank].weighted
                    else None
                )
                arrived[bank].append(Bags(ids, lengths, weights))
        self._served = {bank: join_bags(parts) for bank, parts in sorted(arrived.items())}
        self._ids, self.started = None, True

    def start(self) -> None:
        """Pool the bags on the current weights, and start sending them back."""
        outgoing: list[list[Tensor]] = [[] for _ in range(self._peers.size)]
        arrivals = self._arrivals()
        for bank, bags in self._served.items():
            own, askers = self._own.get(bank, []), [(rank, n) for rank, at, n, _ in arrivals if at == bank]
            sizes = [len(b.lengths) for b in _bags(own)] + [n for _, n in askers]
            pieces = self._layout.banks[bank].pool(bags).split_with_sizes(sizes)
            for (call, index), piece in zip(own, pieces, strict=False):
                call.answers[index] = piece
            for (rank, _), piece in zip(askers, pieces[len(own) :], strict=True):
                outgoing[rank].append(piece)
        if self._layout.exchanged:
            incoming: list[list[int]] = [[] for _ in range(self._peers.size)]
            for (rank, bank), parts in self._departures():
                incoming[rank] += [len(b.lengths) * self._layout.widths[rank][bank] for b in _bags(parts)]
            self._vectors = self._peers.exchange("looking up a window", outgoing, incoming, self._wire)

    def finish(self) -> None:
        if self._vectors is None:
            return
        pieces, self._vectors = [iter(tensors) for tensors in self._vectors()], None
        for (rank, bank), parts in self._departures():
            for call, index in parts:
                call.answers[index] = next(pieces[rank]).float().view(-1, self._layout.widths[rank][bank])

    def replicated_gradients(self) -> Gradients:
        """For the replicated banks, which no other rank asks."""
        return self._own_gradients(replicated=True)

    def send_gradients(self, boost: float = 1.0) -> Pending[Gradients]:
        """`boost` lifts the gradients into the range of a float16 wire, and is taken off again."""
        arrivals, banks = self._arrivals(), self._layout.banks
        if self._layout.exchanged:
            outgoing: list[list[Tensor]] = [[] for _ in range(self._peers.size)]
            incoming: list[list[int]] = [[] for _ in range(self._peers.size)]
            for (rank, bank), parts in self._departures():
                outgoing[rank] += [g if boost == 1 else g * boost for g in self._gradients(parts, rank, bank)]
            for rank, bank, bags, _ in arrivals:
                incoming[rank].append(bags * banks[bank].width)
            arrived = self._peers.exchange("closing a window", outgoing, incoming, self._wire)

        def result() -> Gradients:
            gradients = self._own_gradients(replicated=False)
            pieces = [iter(tensors) for tensors in arrived()] if self._layout.exchanged else []
            for rank, bank, _, _ in arrivals:
                piece = next(pieces[rank]).float().view(-1, banks[bank].width)
                gradients[bank].pieces.append(piece if boost == 1 else piece.div_(boost))
            return gradients

        return result

    def _own_gradients(self, replicated: bool) -> Gradients:
        return {
            bank: Gradient(bags, self._gradients(self._own.get(bank, []), self._peers.rank, bank))
            for bank, bags in self._served.items()
            if self._layout.banks[bank].replicated == replicated
        }

    def _gradients(self, parts: list[tuple[Call, int]], rank: int, bank: int) -> list[Tensor]:
        """Zeros stand in for a call that the model did not make, or whose result it did not use."""
        shapes = [(len(bags.lengths), self._layout.widths[rank][bank]) for bags in _bags(parts)]
        return [
            torch.zeros(shape, device=self._streams.device)
            if call.gradients is None
            else call.gradients[index]
            for (call, index), shape in zip(parts, shapes, strict=True)
        ]

    def _departures(self) -> list[tuple[Address, list[tuple[Call, int]]]]:
        return [
            (address, parts) for address, parts in self._asked.items() if address.rank != self._peers.rank
        ]

    def _arrivals(self) -> list[tuple[int, int, int, int]]:
        """The asking rank, the bank, and the numbers of bags and ids."""
        return [
            (rank, bank, sizes[2 * bank], sizes[2 * bank + 1])
            for rank, sizes in enumerate(self.incoming)
            for bank in range(len(self._layout.banks))
            if sizes[2 * bank]
        ]


def _bags(parts: Sequence[tuple[Call, int]]) -> list[Bags]:
    return [call.request.value.parts[index].bags for call, index in parts]
