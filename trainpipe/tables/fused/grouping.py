"""Chooses which of a rank's shards form one fused table, and so share one lookup and one update.

A kernel takes one matrix. So the shards must be alike, and must lie end to end in memory: on the device
itself, in one cache, or, if they have `ids="map"`, in the arena that they will move to (store/arena.py).
"""

from __future__ import annotations

from trainpipe.streams import Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.fused.table import FusedTable, Member
from trainpipe.tables.store.memory import end_to_end


def fuse(collection: Collection, streams: Streams) -> list[FusedTable]:
    """Join this rank's shards of one module into as few fused tables as their memory allows."""
    # The allocations are numbered as they come, so that the order is the same in every run.
    storages: dict[object, int] = {}

    def place_in_memory(member: Member) -> tuple[int, int]:
        weight = member.shard.weight
        cache = member.table.rows.cache
        if cache is not None:
            return storages.setdefault(id(cache.memory), len(storages)), cache.slots.start
        if member.table.rows.is_mapped:  # Those with equal traits will move into one arena.
            return storages.setdefault(_traits(member), len(storages)), 0
        return storages.setdefault(weight.untyped_storage().data_ptr(), len(storages)), weight.data_ptr()

    members = [Member(table, shard) for table in collection.tables for shard in table.rows.shards()]
    groups: list[list[Member]] = []
    for member in sorted(members, key=place_in_memory):
        if groups and _can_follow(groups[-1][-1], member):
            groups[-1].append(member)
        else:
            groups.append([member])
    return [FusedTable(group, collection.has_id_weights, streams) for group in groups]


def _traits(member: Member) -> tuple[object, ...]:
    """Return what the shards of one fused table must have in common."""
    table, shard = member
    traits = shard.weight.shape[1], shard.weight.dtype, table.rule, table.replicated
    if table.rows.is_mapped:
        return *traits, *table.rows.columns.items()
    return traits


def _can_follow(before: Member, after: Member) -> bool:
    """Say whether the shard `after` can follow the other in one fused table."""
    if _traits(before) != _traits(after):
        return False
    if before.table.finds_slots_on_host or after.table.finds_slots_on_host:
        first = before.table.rows.cache
        second = after.table.rows.cache
        if first is None or second is None:
            # Without a cache, only mapped tables can share growing memory.
            return first is second and after.table.rows.is_mapped
        return first.memory is second.memory and first.slots.stop == second.slots.start
    if not end_to_end([before.shard.weight, after.shard.weight]):
        return False
    return all(end_to_end([tensor, after.shard.state[name]]) for name, tensor in before.shard.state.items())
