"""Groups the slices of tables that travel together, and bucketizes their ids by the rank that owns each.

A *slice* is one feature read through one range of a table's columns; only a column-wise table has several.
The slices that go to one fused table form a *route*, and travel as one tensor. Row-wise slices of one width
form a route too, whose ids are bucketized by their owning rank; and so do the mapped ones.

A *fused* table is several shards that share one lookup and one update, and its *address* is its rank and its
number there. Ids are *shifted* by their shard's first row in it. A *mapped* table (`ids="map"`) takes raw
64-bit ids, which cannot be shifted. So each travels in a pair with a *tag* that names its table.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.exchange.layout import Address, RowRange
from trainpipe.tables.extension import extension
from trainpipe.tables.kernels.base import Bags, split_bags
from trainpipe.tables.random import hashed
from trainpipe.tables.table import ShardedTable


class Bucket(NamedTuple):
    """The bags that one fused table is asked to pool."""

    address: Address
    route: int
    bags: Bags
    # These are the bags' positions among those of the route, or None for all.
    positions: Tensor | None = None


class Slice(NamedTuple):
    """One feature, read through one range of a table's columns."""

    output: int  # This is the number of the module's output that the slice is a part of.
    feature: str
    table: ShardedTable
    width: int
    shards: list[RowRange]

    @property
    def route(self) -> object:
        """A key that is equal for the slices of one route."""
        if len(self.shards) == 1:
            return self.shards[0].address
        if self.table.config.ids == "map":
            return "map", self.width, len(self.shards)  # A pair of numbers could equal an Address.
        return self.width


class Route:
    """Slices whose bags travel together.

    Each slice has one of the `shifts`, which is added to its ids. If the route `is_mapped`, each also has one
    of the `tags`, which its ids are paired with.
    """

    def __init__(self, slices: list[Slice], first: int, streams: Streams) -> None:
        self.slices = slice(first, first + len(slices))  # This indexes the router's slices.
        self._streams = streams
        self.row_wise = len(slices[0].shards) > 1
        self.is_mapped = slices[0].table.config.ids == "map"
        shards = [shard for each in slices for shard in each.shards]
        self.addresses = sorted({shard.address for shard in shards})
        owners = [self.addresses.index(shard.address) for shard in shards]
        self.shifts = [0] * len(slices)
        self.tags = [0] * len(slices)
        if self.is_mapped and self.row_wise:
            # Until the ids are bucketized, a tag is the place of the slice's first shard among `shards`.
            self._shards_a_table = len(slices[0].shards)
            self.tags = list(range(0, len(shards), self._shards_a_table))
            # Afterwards it is the shard's number in its fused table. For a mapped shard, `start` has that.
            self._by_shard = torch.tensor([[shard.start for shard in shards], owners])
        elif self.is_mapped:
            self.tags = [shard.start for shard in shards]
        elif self.row_wise:
            # Each slice gets a range of keys of its own, so that one search finds the shard of any id.
            self.shifts = list(accumulate((each.table.config.rows for each in slices[:-1]), initial=0))
            shifted = zip(self.shifts, slices, strict=True)
            keys = [shift + shard.row for shift, each in shifted for shard in each.shards]
            key_to_id = [shard.start - key for key, shard in zip(keys, shards, strict=True)]
            self._by_shard = torch.tensor([keys, key_to_id, owners])
        else:
            # The shifts turn the ids into those of the fused table.
            self.shifts = [shard.start for shard in shards]

    def bucketize(self, number: int, bags: Bags, one_id_each: bool) -> list[Bucket]:
        """Divide the bags of a row-wise route among its owners.

        An owner gets only the bags that have an id of its own. The requesting rank adds up their sums.
        `number` is the route's among those of its router.
        """
        owner, owners_ids = self._owners(bags.ids)
        owner, order = _sort(owner, len(self.addresses), self._streams)
        every_owner = torch.arange(len(self.addresses) + 1, dtype=owner.dtype, device=owner.device)
        id_bounds = torch.searchsorted(owner, every_owner)
        if one_id_each:
            id_counts = bag_counts = _differences(self._streams.read(id_bounds))
            lengths = bags.lengths
            positions = order
        else:
            bag = torch.repeat_interleave(bags.lengths, output_size=len(order)).index_select(0, order)
            # An owner's bag begins where the owner or the bag changes.
            begins = (owner.long() * len(bags.lengths) + bag).diff(prepend=bag.new_full((1,), -1)) != 0
            bounds = torch.stack([id_bounds, torch.nn.functional.pad(begins.cumsum(0), (1, 0))[id_bounds]])
            id_counts, bag_counts = map(_differences, self._streams.read(bounds))
            starts = begins.nonzero_static(size=sum(bag_counts))[:, 0]
            lengths = starts.diff(append=id_bounds[-1:])
            positions = bag.index_select(0, starts)

        if bags.weights is None:
            weights = None
        else:
            weights = bags.weights.index_select(0, order)
        by_owner = split_bags(
            Bags(owners_ids.index_select(0, order), lengths, weights), bag_counts, id_counts
        )
        parts = zip(self.addresses, by_owner, positions.split_with_sizes(bag_counts), strict=True)
        return [Bucket(address, number, own, places) for address, own, places in parts]

    def _owners(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each key, the number of the address that has its row, and its id there."""
        if self.is_mapped:
            ids, first_shard = keys.unbind(1)
            shard = hashed(ids, self._shards_a_table).add_(first_shard)
            tags, owners = self._streams.put(self._by_shard)
            return owners.index_select(0, shard), torch.stack([ids, tags.index_select(0, shard)], 1)
        first_keys, key_to_id, owners = self._streams.put(self._by_shard)
        shard = torch.bucketize(keys, first_keys[1:], right=True)
        return owners.index_select(0, shard), key_to_id.index_select(0, shard).add_(keys)


def _sort(values: Tensor, bound: int, streams: Streams) -> tuple[Tensor, Tensor]:
    """Sort numbers below `bound` stably. On a CPU this uses a radix sort, where torch would compare them."""
    if not streams.on_host or extension is None:
        return values.int().sort(stable=True)
    values = values.contiguous()
    keys = torch.empty_like(values)
    extension.sort(values.data_ptr(), len(values), bound, keys.data_ptr())
    return keys >> 32, keys & 0xFFFFFFFF  # A key has the value in its upper half, and its place in the lower.


def _differences(bounds: list[int]) -> list[int]:
    return [end - start for start, end in pairwise(bounds)]
