"""Where every shard of every table lives, as all ranks know it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.fused import FusedTable, fuse, kernel_for_copies
from trainpipe.tables.kernels.base import Kernel


class Address(NamedTuple):
    """A fused table: its owning rank, and its number there."""

    rank: int
    fused: int


class RowRange(NamedTuple):
    """A table's rows from `row` on are those of the fused table at `address` from `start` on."""

    row: int
    address: Address
    start: int


class _Report(NamedTuple):
    """What a rank tells the others about one of its shards."""

    table: tuple[int, str]  # the number of its collection, and its name
    columns: tuple[int, int]  # the first, and how many
    rows: RowRange
    replicated: bool


class Layout:
    """This rank's fused tables, and the way to everyone's."""

    def __init__(self, collections: list[Collection], peers: Peers, streams: Streams) -> None:
        self.fused: list[FusedTable] = []
        self.streams = streams
        own = []
        for number, collection in enumerate(collections):
            for fused in fuse(collection, streams):
                address = Address(peers.rank, len(self.fused))
                self.fused.append(fused)
                for (table, shard), start in zip(fused.members, fused.starts, strict=True):
                    columns = (shard.column, fused.width)
                    rows = RowRange(shard.row, address, start)
                    own.append(_Report((number, table.name), columns, rows, table.replicated))
        widths, mapped = [fused.width for fused in self.fused], [fused.id_map.admits for fused in self.fused]
        reports = peers.gather((own, widths, mapped))
        self.widths: dict[Address, int] = {}
        self.mapped: set[Address] = set()
        for rank, (_, their_widths, are_mapped) in enumerate(reports):
            self.widths |= {Address(rank, fused): width for fused, width in enumerate(their_widths)}
            self.mapped |= {Address(rank, fused) for fused, is_mapped in enumerate(are_mapped) if is_mapped}
        remote = {width for address, width in self.widths.items() if address.rank != peers.rank}
        self._kernels = {width: kernel_for_copies(width, streams) for width in sorted(remote)}
        self.most_fused = max(len(their_widths) for _, their_widths, _ in reports)  # on one rank
        everyones = [report for shards, _, _ in reports for report in shards]
        # Whether any lookup may leave its rank.
        self.exchanged = peers.size > 1 and not all(report.replicated for report in everyones)
        self._ranges: dict[tuple[int, str], dict[tuple[int, int], list[RowRange]]] = defaultdict(dict)
        for report in everyones:
            if (
                report.rows.address.rank == peers.rank or not report.replicated
            ):  # each rank reads its own replica
                self._ranges[report.table].setdefault(report.columns, []).append(report.rows)

    def kernel_for_rows_from(self, address: Address) -> Kernel:
        """It pools rows that another rank has sent, and sums their gradients."""
        return self._kernels[self.widths[address]]

    def columns(self, collection: int, table: str) -> list[tuple[int, list[RowRange]]]:
        """From left to right, each range of columns: its width, and its shards from top to bottom."""
        by_columns = sorted(self._ranges[collection, table].items())
        return [(width, sorted(ranges)) for (_, width), ranges in by_columns]
