"""Allocates and initialises tables for `shard`, as their plan and the cache's budget call for.

A *resident* table is stored on the device. A *cached* one is stored off it, and has only the rows in use
there. A *lazy* table stores only the rows that have been used. Shards that lie end to end in memory can be
*fused*, which gives them one lookup and one update.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm import ranks
from trainpipe.tables import filling
from trainpipe.tables.adapters.collection import Collection, Start
from trainpipe.tables.leaves import as_table_leaf
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.packing import adjacent_matrices
from trainpipe.tables.store.budget import Cache, Share, bytes_each, row_bytes
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.memory import mapped_file
from trainpipe.tables.store.placement import Placement
from trainpipe.tables.store.row_store import Column
from trainpipe.tables.store.rows import WEIGHT, RowBlock, Rows
from trainpipe.tables.table import ShardedTable

_HOST = torch.device("cpu")


@dataclass(eq=False)
class Allocation:
    """What `shard` has decided for one table, before the table changes."""

    table: ShardedTable
    collection: Collection
    start: Start  # This and `seed` initialise the table, if it is on the meta device.
    placement: Placement
    seed: int = 0
    rule: RowOptimizer | None = None  # This optimizer will update the rows that are looked up.
    is_replica: bool = False
    is_lazy: bool = False
    share: Share | None = None  # This is its part of the cache, if it is cached.
    slots: Any = None  # These are the CacheSlots of that share, on a rank that has a shard.
    shard_memory: list[Tensor] = field(default_factory=list)  # Its shards go here, if they are resident.

    @property
    def is_whole(self) -> bool:
        """Whether the table will be an ordinary parameter on this rank's device."""
        return not (self.placement.is_sharded or self.is_lazy or self.share is not None)

    def weight_column(self) -> Column:
        """Describe this rank's shard of the weights."""
        width = max((len(block.columns) for block in self.placement.own), default=0)
        return Column(width, self.table.config.dtype)

    def state_columns(self, width: int) -> dict[str, Column]:
        if self.rule is None:
            return {}
        return self.rule.state_columns(width)


def check(allocations: Sequence[Allocation], device: torch.device, cache: Cache | None) -> None:
    """Decide which tables are cached or lazy, and raise if any cannot go where it is meant to."""
    for each in allocations:
        # Whether a table fits has no say in this, so that its checkpoints do not depend on that.
        has_one_shard = len(each.placement.own) <= 1 and each.placement.has_whole_rows
        can_be_lazy = each.table.parameter.is_meta and not callable(each.start) and not each.is_replica
        each.is_lazy = each.table.rows.is_mapped or (cache is not None and can_be_lazy and has_one_shard)
        owners = [block.rank for block in each.placement.blocks]
        if (cache is not None or each.is_lazy) and len(set(owners)) < len(owners):
            raise NotImplementedError(
                f'table "{each.table.name}" is mapped or cached, and cannot have several shards on one rank'
            )
    if cache is not None:
        _divide_budget(cache, allocations)
    for each in allocations:
        is_copied = each.placement.is_sharded or (each.share is None and device.type != "cpu")
        if is_copied and each.table.is_whole and (path := mapped_file(each.table.parameter)) is not None:
            raise NotImplementedError(
                f'table "{each.table.name}" is mapped from {path}, which a copy on a GPU or on other ranks '
                "would leave behind; in one process, a `cache` trains it where it is"
            )


def _divide_budget(cache: Cache, allocations: Sequence[Allocation]) -> None:
    """Give a share of the cache's budget to each table that does not fit on the device.

    A replicated table is never cached, because each step touches all of its rows.
    """
    sizes = {}
    bytes_a_row = {}
    for each in allocations:
        rows = sum(len(block.rows) for block in each.placement.own)
        if each.table.rows.is_mapped and each.placement.blocks:
            # A mapped shard's block is one hash bucket, which gets an even part of the table's rows.
            rows *= -(-each.table.config.rows // len(each.placement.blocks))
        column = each.weight_column()
        bytes_a_row[each] = row_bytes(column, each.state_columns(column.width))
        sizes[each] = rows * bytes_a_row[each]
    cacheable_sizes = [size for each, size in sizes.items() if not each.is_replica]
    replica_bytes = sum(sizes.values()) - sum(cacheable_sizes)
    most_bytes = bytes_each(cache.bytes - replica_bytes, cacheable_sizes)
    for each, size in sizes.items():
        if size > most_bytes and not each.is_replica:
            size_of_row = bytes_a_row[each]
            each.share = Share(
                table=each.table.name,
                rows=most_bytes // size_of_row,
                row_bytes=size_of_row,
                budget=cache.bytes,
                wanted=cacheable_sizes,
                fixed=replica_bytes,
            )


def allocate(allocations: Sequence[Allocation], device: torch.device, cache: Cache | None) -> None:
    """Move the tables, one at a time. Each gets rank 0's values."""
    sharded = [each.table for each in allocations if each.placement.is_sharded and each.table.is_whole]
    file = filling.set_aside([table.parameter for table in sharded], device)
    _allocate_caches(allocations, device)
    _allocate_resident(allocations, device)
    for each in allocations:
        if cache is None or each.share is None:
            folder = None
        else:
            folder = cache.folder
        if each.is_lazy:
            rows = _lazy_rows(each, device, folder)
        else:
            rows = _dense_rows(each, device, folder)
        each.table.replace_rows(rows, each.is_whole)
        each.shard_memory = []
        if not each.is_whole or each.table.config.dtype.itemsize == 2:
            as_table_leaf(each.table.module)
        if file is not None:
            file.unmap_pages()


def _allocate_caches(allocations: Sequence[Allocation], device: torch.device) -> None:
    """Allocate the caches. Those of tables that could be fused lie end to end."""
    alike = defaultdict(list)
    for each in allocations:
        if each.share is not None:
            alike[each.weight_column(), each.rule, each.table.rows.is_mapped, each.is_lazy].append(each)
    for (column, *_), group in alike.items():
        from trainpipe.tables.store.cache import CacheSlots  # These import NumPy, which others do without.
        from trainpipe.tables.store.cache_memory import CacheMemory

        shares = [each.share for each in group if each.share is not None]
        memory = CacheMemory(
            column, group[0].state_columns(column.width), [each.rows for each in shares], device
        )
        for each, share, end in zip(group, shares, memory.slots.ends, strict=True):
            each.slots = CacheSlots(share, memory, end - share.rows)


def _keeps_its_memory(each: Allocation, device: torch.device) -> bool:
    """Say whether the table can keep its memory: it is unsharded, and has the right device and dtype."""
    weight = each.table.parameter
    is_in_place = (weight.device, weight.dtype) == (device, each.table.config.dtype)
    return is_in_place and weight.is_contiguous() and not each.placement.is_sharded


def _allocate_resident(allocations: Sequence[Allocation], device: torch.device) -> None:
    """Allocate the uncached shards. Those that could be fused lie end to end, so they never move again."""
    alike = defaultdict(list)
    for each in allocations:
        if each.is_lazy or each.share is not None or _keeps_its_memory(each, device):
            continue
        if each.collection.plain:
            module = None
        else:
            module = each.collection
        each.shard_memory = [torch.empty(0)] * len(each.placement.own)
        for number, block in enumerate(each.placement.own):
            column = Column(len(block.columns), each.table.config.dtype)
            traits = module, each.rule, each.is_replica, each.table.parameter.requires_grad
            alike[column, traits].append((each, number))
    for (column, _), shards in alike.items():
        heights = [len(each.placement.own[number].rows) for each, number in shards]
        for (each, number), memory in zip(shards, adjacent_matrices(heights, column, device), strict=True):
            each.shard_memory[number] = memory


def _dense_rows(each: Allocation, device: torch.device, folder: Any) -> Rows:
    table = each.table
    original = table.parameter.detach()
    if each.share is None:
        place = device
    else:
        place = _HOST
    rows = DenseRows(table.name, original.shape, each.placement, table.config.dtype, place)
    rows.folder = folder
    keeps_memory = _keeps_its_memory(each, place) and (folder is None or mapped_file(original) is not None)
    if keeps_memory:
        rows.tensors[WEIGHT] = [original]
    elif each.share is None:
        rows.tensors[WEIGHT] = each.shard_memory
    else:
        rows.tensors[WEIGHT] = [rows.allocate(own, rows.columns[WEIGHT], place) for own in each.placement.own]

    if not original.is_meta:
        if each.is_replica or not keeps_memory:
            filling.copy_rows(rows, original, from_rank_0=each.is_replica or each.placement.is_sharded)
    elif callable(each.start):
        for shard in rows.tensors[WEIGHT]:
            each.start(shard)
    else:
        _initialise(rows, each)
    if each.slots is not None:
        rows.set_state(each.state_columns(rows.shape[1]))
        rows.put_behind_cache(each.slots)
    return rows


def _initialise(rows: Rows, each: Allocation) -> None:
    assert not callable(each.start)
    rows.reset(WEIGHT, Initializer(each.seed, each.start))
    if (padding := each.table.module.padding_idx) is not None:
        rows.write(
            RowBlock(range(padding, padding + 1), {WEIGHT: torch.zeros(1, rows.shape[1], device="cpu")})
        )


def _lazy_rows(each: Allocation, device: torch.device, folder: Any) -> Rows:
    from trainpipe.tables.store.lazy import LazyRows  # It imports NumPy, which other tables do without.

    old: Any = each.table.rows
    source = old
    # Every rank takes rank 0's seed, and any rows that it has.
    if old.is_mapped and each.placement.is_sharded:
        source = ranks.gather(None if ranks.rank() else old.copy(WEIGHT, _HOST))[0]
    if old.is_mapped:
        kind = type(old)
        initializer = source.initializer
    else:
        kind = LazyRows
        initializer = Initializer.constant(0.0)
    rows: Any = kind(old.name, old.shape, each.placement, each.table.config.dtype, _HOST, initializer)
    rows.set_state(each.state_columns(rows.shape[1]))
    if each.slots is None:
        rows.move_to(device)
    else:
        rows.put_behind_cache(each.slots, folder)
    if not old.is_mapped:
        _initialise(rows, each)
        return rows
    rows.min_count = old.min_count
    rows.ttl = old.ttl
    # The state that a load has put there stays, if the optimizer has a use for it.
    kept = [name for name, column in source.state_columns.items() if rows.columns.get(name) == column]
    for name in [WEIGHT, *kept]:
        rows.load(name, source.save(name))
    return rows
