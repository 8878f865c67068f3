"""The placement of a table, which says which rank owns which of its rows and columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """The rows and columns of one shard, and the rank that owns it.

    A table with `ids="map"` has no fixed row numbers, and hashes each id to a block. For such a table, `rows`
    has just one number, that of the block's hash bucket.
    """

    rank: int
    rows: range
    columns: range


class Placement(NamedTuple):
    """Where a table's shards are, as one rank sees it. A table that is not sharded has no `blocks`."""

    blocks: tuple[Block, ...]
    own: tuple[Block, ...]  # These are the shards that this rank stores.
    ranks: int = 1  # This is the world size for which the table was sharded.

    @classmethod
    def unsharded(cls, shape: Sequence[int]) -> Placement:
        """Return the placement of an unsharded table, which this process has as its one shard."""
        return cls((), (Block(0, range(shape[0]), range(shape[1])),))

    @classmethod
    def of(cls, blocks: Sequence[Block], rank: int, ranks: int) -> Placement:
        return cls(tuple(blocks), tuple(block for block in blocks if block.rank == rank), ranks)

    @property
    def is_sharded(self) -> bool:
        return self.ranks > 1

    @property
    def has_whole_rows(self) -> bool:
        return not any(block.columns.start for block in self.blocks)

    def describe(self) -> str:
        """Say where the shards are, for `explain()`."""
        if len(self.blocks) == 1:
            return f"table-wise on rank {self.blocks[0].rank}"
        kind = "column-wise"
        if self.has_whole_rows:
            kind = "row-wise"
        owners = sorted({block.rank for block in self.blocks})
        noun = "rank"
        if len(owners) > 1:
            noun = "ranks"
        return f"{kind} on {noun} {', '.join(map(str, owners))}"


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def within(part: range, start: int) -> slice:
    """Return the index of `part` in a tensor whose first row or column has the number `start`."""
    return slice(part.start - start, part.stop - start)
