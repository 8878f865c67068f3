"""Defines the fused table: a group of a rank's shards that share one lookup and one update.

It is the owning rank's side of a lookup. A *slot* is the place of a row in the device memory that the
kernels work on. A *window* is the batches of one optimizer step. Each fused table joins these four parts:

id --IdMap--> row --RowStore--> slot --Kernel--> a pooled vector, or a step by the RowOptimizer
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import Bags, Kernel
from trainpipe.tables.kernels.gpu import kernel_for_a_gpu
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.store.id_map import NO_ROW, IdMap
from trainpipe.tables.store.memory import on_huge_pages
from trainpipe.tables.store.row_store import ResidentStore, RowStore, Shard, Slots
from trainpipe.tables.table import ShardedTable


class Member(NamedTuple):
    """A shard of a fused table, and the table that it is part of."""

    table: ShardedTable
    shard: Shard


class FusedTable:
    """Shards of one width, dtype and optimizer that act as one table, with one lookup and one update.

    If the shards are cached, or lazy (they store only the rows that have been used), the table finds its
    slots on the host, so the ids have to go there. `starts` has the fused table's id for each shard's first
    row. For tables with `ids="map"`, which are called mapped, it has each shard's number instead.
    """

    def __init__(self, members: list[Member], weighted: bool, streams: Streams) -> None:
        self.members = members
        self.weighted = weighted
        self._streams = streams
        table, first = members[0]
        self.optimizer = table.rule
        self.replicated = table.replicated
        self.width = first.weight.shape[1]
        self.caches = [each.rows.cache for each, _ in members if each.rows.cache is not None]
        self.on_host = table.finds_slots_on_host
        self.grows = self.on_host and not self.caches  # It may have more slots after the next lookup.
        # Its ids come in pairs with their table's number, as store/fused_maps.py describes.
        self.is_mapped = table.rows.is_mapped
        if self.is_mapped:
            self.starts, self.id_map, self.store = _join_maps(members, streams)
        else:
            self.starts, self.id_map, self.store = _join(members)
        self.kernel = _kernel_for(self.store.slots, self.optimizer, streams)
        self._step_flags = StepFlags(members, self.store)

    @property
    def trains(self) -> bool:
        return any(table.trains for table, _ in self.members)

    def locate(self, bags: Bags, training: bool) -> Bags:
        """Return the same bags, with a slot in place of each id. An id that has no row is left out."""
        with self.store.changing_rows():
            rows = self.id_map.rows_of(bags.ids, training)
        if self.id_map.may_lack_rows(training) and not (has_row := rows != NO_ROW).all():
            bags = _with_only(bags, has_row)
            rows = rows[has_row]
        located = Bags(self.store.fetch(rows, training), bags.lengths, bags.weights)
        if self.on_host:
            return self._streams.put(located)
        return located

    def prefetch(self, bags: Bags) -> None:
        """Begin to bring the rows of these bags into the caches, for the next window."""
        self.store.prefetch(self.id_map.known_rows(bags.ids))

    def pool(self, located: Bags, features: int = 1) -> Tensor:
        """Return the sum of each bag that `locate` has given, laid out as by `Kernel.pool`."""
        return self.kernel.pool(self.store.slots.weight, self._resolved(located), features)

    def prepare(self, located: Bags) -> Any:
        """Sort the slots that `locate` has given, which the kernel needs for an update."""
        return self.kernel.prepare(self._resolved(located), self.store.slots.ends[-1])

    def _resolved(self, located: Bags) -> Bags:
        """Return the bags with the slots that their rows have now, as a growing store may have moved them."""
        return Bags(self.store.resolve(located.ids), located.lengths, located.weights)

    def log_step(self, slots: Tensor) -> None:
        """Tell the tables that keep a log of their changes that these slots have stepped."""
        # A cache logs its rows as it writes them back, and a mapped table knows when each row has trained.
        if self.caches or self.is_mapped:
            return
        if not self.grows:
            self._step_flags.set(slots)
        elif (log := self.members[0].table.rows.log) is not None:
            log.note(0, slots.cpu(), self.store.slots.ends[0])

    def end_window(self, stepped: bool) -> None:
        """Unpin the window's rows, and keep the new ids that it admitted only if it has stepped."""
        self.store.release()
        if stepped:
            self.id_map.commit()
        else:
            self.id_map.undo()


class StepFlags:
    """Flags that mark which rows of an uncached fused table have been updated, for checkpoints.

    Each shard's change log watches its own range of the flags, so one operator records a step for all shards.
    The flags are allocated only once a log needs them.
    """

    def __init__(self, members: list[Member], store: RowStore) -> None:
        self._members = members
        self._store = store
        self._flags: Tensor | None = None
        # Each entry has a shard's number in its table, and its flags.
        self._ranges: list[tuple[int, Tensor]] = []

    def set(self, slots: Tensor) -> None:
        """Set the flags of these slots, if any shard's log watches them."""
        is_watched = False
        for index, (table, _) in enumerate(self._members):
            log = table.rows.log
            if log is None or log.compares or not table.trains:
                continue
            if not self._ranges:
                self._allocate()
            log.watch(*self._ranges[index])
            is_watched = True
        if is_watched:
            assert self._flags is not None
            self._flags.index_fill_(0, slots, True)

    def _allocate(self) -> None:
        slots = self._store.slots
        self._flags = on_huge_pages(slots.weight.new_empty(slots.ends[-1], dtype=torch.bool)).zero_()
        for (table, shard), flags in zip(
            self._members, self._flags.tensor_split(slots.ends[:-1]), strict=True
        ):
            corners = [(own.rows.start, own.columns.start) for own in table.rows.placement.own]
            self._ranges.append((corners.index((shard.row, shard.column)), flags))


def _join(members: list[Member]) -> tuple[list[int], IdMap, RowStore]:
    """Return the fused table's id for each shard's first row, with its id map and its row store."""
    lazy: list[Any] = [table.rows for table, _ in members if table.rows.is_lazy]
    caches = [table.rows.cache for table, _ in members if table.rows.cache is not None]
    # A lazy shard goes by the ids of its full table, and so is given a range for all of those.
    sizes = [table.config.rows if lazy else len(shard.weight) for table, shard in members]
    bounds = list(accumulate(sizes[:-1], initial=0))
    starts = [bound + (shard.row if lazy else 0) for bound, (_, shard) in zip(bounds, members, strict=True)]
    if lazy:
        id_map = lazy[0]
    else:
        id_map = IdMap()
    if not caches:
        if lazy:
            return starts, id_map, lazy[0].store
        return starts, id_map, ResidentStore([shard for _, shard in members])

    from trainpipe.tables.store.fused_caches import CachedStore, FusedIds  # It imports NumPy.

    if len(lazy) > 1:
        id_map = FusedIds(lazy, bounds)
    return starts, id_map, CachedStore(caches, bounds)


def _join_maps(members: list[Member], streams: Streams) -> tuple[list[int], IdMap, RowStore]:
    """Return the number that each mapped shard's ids are paired with, and the id map and the row store."""
    from trainpipe.tables.store.fused_caches import CachedStore  # These import NumPy.
    from trainpipe.tables.store.fused_maps import ArenaStore, FusedMaps, first_rows

    maps: list[Any] = [table.rows for table, _ in members]
    numbers = list(range(len(maps)))
    id_map = FusedMaps(maps, lambda: [table.trains for table, _ in members])
    if maps[0].cache is None:
        return numbers, id_map, ArenaStore([rows.store for rows in maps], streams)
    return numbers, id_map, CachedStore([rows.cache for rows in maps], first_rows(len(maps)))


def _kernel_for(slots: Slots, optimizer: RowOptimizer | None, streams: Streams) -> Kernel:
    if not streams.on_host:
        return kernel_for_a_gpu(slots.weight.shape[1], slots.weight.dtype, optimizer, streams)
    if NativeKernel.can_train(slots, optimizer):
        return NativeKernel()
    return TorchKernel(streams)


def kernel_for_copies(width: int, streams: Streams) -> Kernel:
    """Return a kernel that pools float32 copies of rows and sums their gradients, but never steps them."""
    no_rows = torch.empty(0, width, dtype=torch.float32, device="cpu")
    return _kernel_for(Slots(no_rows, state={}, ends=[0]), optimizer=None, streams=streams)


def _with_only(bags: Bags, kept: Tensor) -> Bags:
    """Return the same bags, with only the ids that are `kept`."""
    so_far = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[bags.lengths.cumsum(0)]
    lengths = so_far.diff(prepend=so_far.new_zeros(1))
    return Bags(bags.ids[kept], lengths, None if bags.weights is None else bags.weights[kept])
