"""The calls of table modules that share one lookup, before anything has been sent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.comm.peers import Pending
from trainpipe.streams import Handoff
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.kernels.base import BagGradients, Bags
from trainpipe.tables.table import ShardedTable

_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # makes autograd visit Cut


class ModuleCall:
    """One input of a table module in one lookup: its request, then its vectors, then their gradients."""

    def __init__(self, router: Router, request: Handoff[Request]) -> None:
        self.router, self.request = router, request
        self._vectors: list[Any] = [None] * len(request.value.buckets)
        self.is_in_last_batch = False  # of its window
        self._gradients: list[list[Tensor]] | None = None  # for each bucket, in pieces
        self._reached: set[int] = set()  # slices

    def deliver(self, bucket: int, vectors: Pending[Tensor]) -> None:
        """They may still be on their way: they are waited for when the model asks."""
        self._vectors[bucket] = vectors

    def output(self) -> list[Tensor]:
        return self.router.assemble(self.request.value, [vectors() for vectors in self._vectors])

    def attached_output(self) -> Sequence[Tensor]:
        """The output, whose gradient will come back here if its tables train."""
        if torch.is_grad_enabled() and any(p.parameter.requires_grad for p in self.router.collection.tables):
            return Cut.apply(_ANCHOR, self)  # type: ignore[no-any-return]
        return self.output()

    def add_gradients(self, of_output: Sequence[Tensor | None]) -> None:
        """The model may have asked several times with the same input."""
        request = self.request.value
        gradients, reached = self.router.scatter(request, of_output)
        if self._gradients is not None:
            pairs = zip(gradients, self._gradients, strict=True)
            gradients = [[concat(new) + concat(earlier)] for new, earlier in pairs]
        elif not self.is_in_last_batch:
            # Autograd may have made the same memory some parameter's `.grad`, which the next batch adds to.
            gradients = [
                [torch.cat(pieces)] if bucket.positions is None else pieces
                for pieces, bucket in zip(gradients, request.buckets, strict=True)
            ]
        self._gradients = gradients
        self._reached |= reached

    def gradients(self, layout: Layout) -> list[list[BagGradients]]:
        """For each bucket, in pieces."""
        by_bucket = self._gradients or [
            [bags.ids.new_zeros(len(bags.lengths), layout.width_at(address), dtype=torch.float32)]
            for address, _, bags, _ in self.request.value.buckets
        ]
        reached = self.router.reached_bags(self.request.value, self._reached, like=by_bucket[0][0])
        return [
            list(map(BagGradients, pieces)) if flags is None else [BagGradients(concat(pieces), flags)]
            for pieces, flags in zip(by_bucket, reached, strict=True)
        ]

    def used_tables(self) -> set[ShardedTable]:
        return self.router.tables_of(self._reached)


class Asked(NamedTuple):
    """One bucket of one call."""

    call: ModuleCall
    bucket: int
    bags: Bags


class Distinct(NamedTuple):
    """The bags for one fused table, as its distinct rows: see distinct.py."""

    rows: Tensor
    bags: Bags  # with a place in `rows` for each id
    runs: Any  # of those bags, from `Kernel.prepare`


_DISTINCT = -1  # announced in place of the number of ids


class Outbox:
    """The buckets of some calls, by the fused table that they are for.

    `own` has those for this rank's fused tables, which do not travel. `remote` is in the order of sending.
    `distinct` has those of the remote ones that ask for distinct rows.
    """

    def __init__(self, calls: Sequence[ModuleCall], rank: int) -> None:
        self.calls = calls
        by_address: dict[Address, list[Asked]] = defaultdict(list)
        for call in calls:
            for index, bucket in enumerate(call.request.value.buckets):
                by_address[bucket.address].append(Asked(call, index, bucket.bags))
        self.own = {address.fused: asked for address, asked in by_address.items() if address.rank == rank}
        self.remote = {address: by_address[address] for address in sorted(by_address) if address.rank != rank}
        self.distinct: Mapping[Address, Distinct] = {}
        self.handoffs: list[Handoff[Any]] = [call.request for call in calls]

    def ask_for_rows(self, distinct: Handoff[Mapping[Address, Distinct]]) -> None:
        self.distinct = distinct.value
        self.handoffs.append(distinct)

    def sizes(self, layout: Layout, ranks: int) -> list[list[int]]:
        """For each rank, then each of its fused tables: how many bags and ids it will get from here."""
        sizes = [[0] * (2 * layout.most_fused) for _ in range(ranks)]
        for address, asked in self.remote.items():
            if address in self.distinct:
                bags, ids = len(self.distinct[address].rows), _DISTINCT
            else:
                bags = sum(len(each.bags.lengths) for each in asked)
                ids = sum(len(each.bags.ids) for each in asked)
            sizes[address.rank][2 * address.fused : 2 * address.fused + 2] = bags, ids
        return sizes


class Arrival(NamedTuple):
    """What another rank will ask of one fused table here."""

    rank: int
    fused: int
    bags: int
    ids: int

    @property
    def is_distinct(self) -> bool:
        """Whether it asks for rows: bags of one id, whose lengths and weights do not travel."""
        return self.ids == _DISTINCT


def arrivals(sizes: Sequence[Sequence[int]]) -> list[Arrival]:
    """From this rank's row of every rank's `Outbox.sizes`, in the order of arrival."""
    return [
        Arrival(rank, fused, bags, ids)
        for rank, row in enumerate(sizes)
        for fused, (bags, ids) in enumerate(zip(row[::2], row[1::2], strict=True))
        if bags
    ]


class Cut(torch.autograd.Function):
    """Backward ends here: the gradient is kept for the window's one table update."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: ModuleCall) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)  # an output that was not used must not look like one of zeros
        return tuple(call.output())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        if any(gradient is not None for gradient in gradients):
            with torch.no_grad():
                ctx.call.add_gradients(gradients)
            ctx.call.router.collection.on_backward()
        return None, None
