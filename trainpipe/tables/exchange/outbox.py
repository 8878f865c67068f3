"""Collects the bags of ids that a rank sends in one lookup, by destination, and counts them.

The destinations are *fused* tables, each of which is several of a rank's shards laid end to end. A *bucket*
is one call's bags for one of them. The counts are sent first, so that the owners know how much to receive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainpipe.streams import Handoff
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.kernels.base import Bags

_DISTINCT = -1  # This is announced in place of the number of ids.


class Asked(NamedTuple):
    """One bucket of one call, with the address of the fused table that it is for."""

    call: ModuleCall
    bucket: int
    address: Address
    bags: Bags
    bag_count: int
    id_count: int


class Distinct(NamedTuple):
    """The distinct rows that a lookup asks of some fused tables of one width. distinct.py says why.

    The rows of all these tables, end to end, form one small table on the requesting rank. So it takes one
    launch to pool them and one to sum their gradients, however many ranks they come from.
    """

    rows: dict[Address, Tensor]  # Each fused table is asked for these ids.
    # These are the bags for those tables, in the order of `Outbox.asked`, as rows of the small table.
    bags: Bags
    runs: Any  # This is the bags' ids sorted by row, in the kernel's own form, for summing the gradients.


class Outbox:
    """The buckets of a lookup's calls, grouped by the fused table that they are for.

    `asked` has them all, call by call. `own` has those for this rank's fused tables, which do not travel, by
    the table's number. `remote` has the others by their address, in the order of sending.
    """

    def __init__(self, calls: Sequence[ModuleCall], rank: int) -> None:
        self.calls = calls
        self.asked = [
            Asked(call, bucket, address, bags, bags.lengths.numel(), bags.ids.shape[0])
            for call in calls
            for bucket, (address, _, bags, _) in enumerate(call.request.value.buckets)
        ]
        by_address: dict[Address, list[Asked]] = defaultdict(list)
        # These count the bags and the ids that are asked of each address.
        self.bag_counts: dict[Address, int] = defaultdict(int)
        self.id_counts: dict[Address, int] = defaultdict(int)
        for each in self.asked:
            by_address[each.address].append(each)
            self.bag_counts[each.address] += each.bag_count
            self.id_counts[each.address] += each.id_count
        self.own = {address.fused: asked for address, asked in by_address.items() if address.rank == rank}
        self.remote = {address: by_address[address] for address in sorted(by_address) if address.rank != rank}
        self.distinct: Sequence[Distinct] = ()
        self.distinct_rows: dict[Address, Tensor] = {}
        self.handoffs: list[Handoff[Any]] = [call.request for call in calls]

    def ask_for_rows(self, distinct: Handoff[list[Distinct]]) -> None:
        """Ask these fused tables for their distinct rows, and not for pooled vectors."""
        self.distinct = distinct.value
        for each in self.distinct:
            self.distinct_rows |= each.rows
        self.handoffs.append(distinct)

    def sizes(self, layout: Layout, ranks: int) -> list[list[int]]:
        """Return, for each rank and each of its fused tables, how many bags and ids it will get from here."""
        sizes = [[0] * (2 * layout.most_fused) for _ in range(ranks)]
        for address in self.remote:
            if address in self.distinct_rows:
                counts = self.distinct_rows[address].numel(), _DISTINCT
            else:
                counts = self.bag_counts[address], self.id_counts[address]
            sizes[address.rank][2 * address.fused : 2 * address.fused + 2] = counts
        return sizes


class Arrival(NamedTuple):
    """The size of what another rank will ask of one fused table here."""

    rank: int
    fused: int
    bags: int
    ids: int
    is_distinct: bool  # It asks for rows, which are bags of one id. Their lengths and weights do not travel.


def arrivals(sizes: Sequence[Sequence[int]]) -> list[Arrival]:
    """Read this rank's row of every rank's `Outbox.sizes`. The result is in the order of arrival."""
    return [
        Arrival(rank, fused, bags, ids, ids == _DISTINCT)
        for rank, row in enumerate(sizes)
        for fused, (bags, ids) in enumerate(zip(row[::2], row[1::2], strict=True))
        if bags
    ]
