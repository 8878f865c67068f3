"""Records where every shard of every table is. All ranks have the same layout, and route their ids by it.

A *fused* table is several shards that share one lookup and one update.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.fused.grouping import fuse
from trainpipe.tables.fused.table import FusedTable, kernel_for_copies
from trainpipe.tables.kernels.base import Kernel


class Address(NamedTuple):
    """The address of a fused table: its owning rank, and its number there."""

    rank: int
    fused: int


class RowRange(NamedTuple):
    """The place of a shard: a table's rows from `row` on are at `address`, from `start` on.

    For a mapped table, `start` is the shard's number at that address.
    """

    row: int
    address: Address
    start: int


class _Report(NamedTuple):
    """What a rank tells the others about one of its shards."""

    table: tuple[int, str]  # These are the number of its collection, and its name.
    columns: tuple[int, int]  # These are the first column and the width.
    rows: RowRange
    replicated: bool


class Layout:
    """This rank's fused tables, and the addresses of the shards on all ranks."""

    def __init__(self, collections: list[Collection], peers: Peers, streams: Streams) -> None:
        self.fused: list[FusedTable] = []
        self.streams = streams
        own_reports = []
        for number, collection in enumerate(collections):
            for fused in fuse(collection, streams):
                address = Address(peers.rank, len(self.fused))
                self.fused.append(fused)
                for (table, shard), start in zip(fused.members, fused.starts, strict=True):
                    columns = (shard.column, fused.width)
                    rows = RowRange(shard.row, address, start)
                    own_reports.append(_Report((number, table.name), columns, rows, table.replicated))
        widths = [fused.width for fused in self.fused]
        mapped = [fused.is_mapped for fused in self.fused]
        reports = peers.gather((own_reports, widths, mapped))
        self.widths: dict[Address, int] = {}
        self.mapped: set[Address] = set()
        for rank, (_, their_widths, are_mapped) in enumerate(reports):
            self.widths |= {Address(rank, fused): width for fused, width in enumerate(their_widths)}
            self.mapped |= {Address(rank, fused) for fused, is_mapped in enumerate(are_mapped) if is_mapped}
        remote = {width for address, width in self.widths.items() if address.rank != peers.rank}
        self._kernels = {width: kernel_for_copies(width, streams) for width in sorted(remote)}
        # No rank has more fused tables than this.
        self.most_fused = max(len(their_widths) for _, their_widths, _ in reports)
        everyones = [report for shards, _, _ in reports for report in shards]
        # This says whether any lookup may leave its rank.
        self.exchanged = peers.size > 1 and not all(report.replicated for report in everyones)
        self._ranges: dict[tuple[int, str], dict[tuple[int, int], list[RowRange]]] = defaultdict(dict)
        for report in everyones:
            # Each rank reads its own replica.
            if report.rows.address.rank == peers.rank or not report.replicated:
                self._ranges[report.table].setdefault(report.columns, []).append(report.rows)

    def kernel_for_rows_from(self, address: Address) -> Kernel:
        """Return the kernel that pools the rows which this address sends, and sums their gradients."""
        return self._kernels[self.widths[address]]

    def columns(self, collection: int, table: str) -> list[tuple[int, list[RowRange]]]:
        """Return a table's column ranges from left to right, each as its width and its shards in order."""
        by_columns = sorted(self._ranges[collection, table].items())
        return [(width, sorted(ranges)) for (_, width), ranges in by_columns]
