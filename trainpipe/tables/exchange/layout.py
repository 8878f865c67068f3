"""Where every block of every table lives, as all ranks know it."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams
from trainpipe.tables.fused import banks_of
from trainpipe.tables.spec import Collection


class Address(NamedTuple):
    rank: int
    bank: int


class Block(NamedTuple):
    """`rows` rows of a table, from `row` on, are those of the bank at `address` from `start` on."""

    row: int
    rows: int
    address: Address
    start: int


class Layout:
    def __init__(self, collections: list[Collection], peers: Peers, streams: Streams) -> None:
        numbered = [(n, bank) for n, each in enumerate(collections) for bank in banks_of(each, streams)]
        self.banks = [bank for _, bank in numbered]
        held = [
            (
                (n, placed.table.name, shard.column, bank.width),
                Block(shard.row, len(shard.weight), Address(peers.rank, index), start),
                placed.replicated,
            )
            for index, (n, bank) in enumerate(numbered)
            for (placed, shard), start in zip(bank.members, bank.starts, strict=True)
        ]
        reports = peers.gather((held, [bank.width for bank in self.banks]))
        self.widths = [widths for _, widths in reports]
        self.most_banks = max(map(len, self.widths))
        self.exchanged = False  # whether any lookup may leave its rank
        self._blocks: dict[tuple[int, str], dict[tuple[int, int], list[Block]]] = defaultdict(dict)
        for rank, (blocks, _) in enumerate(reports):
            for (n, table, column, width), block, replicated in blocks:
                self.exchanged |= peers.size > 1 and not replicated
                if rank == peers.rank or not replicated:
                    self._blocks[n, table].setdefault((column, width), []).append(block)

    def columns(self, collection: int, table: str) -> list[tuple[int, list[Block]]]:
        """From left to right, each range of columns: its width, and its blocks from top to bottom."""
        return [
            (width, sorted(blocks)) for (_, width), blocks in sorted(self._blocks[collection, table].items())
        ]
