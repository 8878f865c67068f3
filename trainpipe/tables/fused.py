"""Defines fused tables: groups of a rank's shards that share one lookup and one update.

They are the owning rank's side of a lookup. A *slot* is the place of a row in the device memory that the
kernels work on. A *window* is the batches of one optimizer step. Each fused table joins these four parts:

id --IdMap--> row --RowStore--> slot --Kernel--> a pooled vector, or a step by the RowOptimizer
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep, reached_bags
from trainpipe.tables.kernels.gpu import kernel_for_a_gpu
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors, RowOptimizer
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.random import salt_of
from trainpipe.tables.store.id_map import NO_ROW, IdMap
from trainpipe.tables.store.memory import end_to_end, on_huge_pages
from trainpipe.tables.store.row_store import ResidentStore, RowStore, Shard, Slots
from trainpipe.tables.table import ShardedTable


class Member(NamedTuple):
    """A shard of a fused table, and the table that it is part of."""

    table: ShardedTable
    shard: Shard


class FusedTable:
    """Shards of one width, dtype and optimizer that act as one table, with one lookup and one update.

    If the shards are lazy or cached, the table finds its slots on the host, so the ids have to go there.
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
        if self.id_map.may_lack_rows(training) and not (known := rows != NO_ROW).all():
            bags = only(bags, known)
            rows = rows[known]
        located = Bags(self.store.fetch(rows, training), bags.lengths, bags.weights)
        if self.on_host:
            return self._streams.put(located)
        return located

    def prefetch(self, bags: Bags) -> None:
        self.store.prefetch(self.id_map.known_rows(bags.ids))

    def pool(self, located: Bags, features: int = 1) -> Tensor:
        return self.kernel.pool(self.store.slots.weight, self._resolved(located), features)

    def prepare(self, located: Bags) -> Any:
        return self.kernel.prepare(self._resolved(located), self.store.slots.ends[-1])

    def _resolved(self, located: Bags) -> Bags:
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
    # A lazy shard goes by the ids of its whole table, and so is given a range for all of those.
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
    return _kernel_for(
        Slots(torch.empty(0, width, dtype=torch.float32, device="cpu"), {}, [0]), None, streams
    )


def a_bag_each(ids: Tensor, fused: FusedTable) -> Bags:
    ones = torch.ones_like(ids)
    return Bags(ids, ones, ones.float() if fused.weighted else None)


def only(bags: Bags, kept: Tensor) -> Bags:
    """Return the same bags, with only the ids that are `kept`."""
    so_far = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[bags.lengths.cumsum(0)]
    lengths = so_far.diff(prepend=so_far.new_zeros(1))
    return Bags(bags.ids[kept], lengths, None if bags.weights is None else bags.weights[kept])


def reached_ids(bags: Bags, gradients: Sequence[BagGradients]) -> Tensor | None:
    """Return for each id 1 if the backward reached its bag and 0 if not, or None if it reached all bags."""
    if (by_bag := reached_bags(gradients)) is None:
        return None
    return by_bag.to(bags.ids.device).repeat_interleave(bags.lengths, output_size=len(bags.ids))


def sum_by_row(
    kernel: Kernel, bags: Bags, runs: Any, gradients: Sequence[BagGradients], rows: int
) -> BagGradients:
    """Sum the bags' gradients into one float32 gradient for each of the `rows` rows.

    The result also flags the rows that the backward reached, unless it reached every bag.
    """
    sums = bags.ids.new_zeros(rows, gradients[0].values.shape[1], dtype=torch.float32)
    if rows:  # SGD at a rate of -1 turns a table of zeros into the gradient.
        kernel.update(runs, gradients, Slots(sums, {}, [rows]), SGDRule(), [ShardStep(Factors(-1.0))])
    if (reached := reached_ids(bags, gradients)) is None:
        return BagGradients(sums)
    return BagGradients(sums, sums.new_zeros(rows).index_add_(0, bags.ids, reached).clamp_(max=1))


class SparseGradient:
    """A window's whole gradient for one fused table, sorted by row. `runs` are those of `table.prepare`."""

    def __init__(
        self, table: FusedTable, located: Bags, runs: Any, gradients: Sequence[BagGradients]
    ) -> None:
        self._table = table
        self._kernel = table.kernel
        self._located = located
        self._gradients = gradients
        self._runs = runs
        self.replicated = table.replicated

    @property
    def tables(self) -> list[ShardedTable]:
        """The table of each shard."""
        return [table for table, _ in self._table.members]

    def squared_norms(self) -> Tensor:
        """Return the squared norm of each shard's gradient."""
        return self._kernel.squared_norms(self._runs, self._gradients, self._table.store.slots.ends)

    def step(self, scale: Tensor | float) -> None:
        """Step the rows that the gradient touches, by the table's row optimizer."""
        fused = self._table
        steps = []
        assert fused.optimizer is not None
        known: dict[tuple[float, int], tuple[Factors, int]] = {}  # Most tables share a rate and a step.
        for (table, shard), start in zip(fused.members, fused.starts, strict=True):
            assert table.rate is not None
            lr = table.rate()
            step = 1
            if table.counts_steps:
                step += table.steps
            if (lr, step) not in known:
                known[lr, step] = fused.optimizer.factors(lr, step), salt_of(fused.optimizer.seed, step)
            steps.append(ShardStep(*known[lr, step], shard.row - start, shard.column))
            if table.rows.cache is not None and table.trains:
                table.rows.cache.before_step()
        self._kernel.update(self._runs, self._gradients, fused.store.slots, fused.optimizer, steps, scale)
        fused.log_step(self._located.ids)

    def as_dense(self) -> tuple[Tensor, Tensor | None]:
        """Return the gradient as a float32 row for each slot, and the flags of `sum_by_row`."""
        slots = self._table.store.slots.ends[-1]
        return sum_by_row(self._kernel, self._located, self._runs, self._gradients, slots)

    def dense_and_touched(self) -> tuple[Tensor, Tensor]:
        """Return the rows of `as_dense`, and for each slot 1 if the backward reached it."""
        dense, touched = self.as_dense()
        if touched is None:
            touched = dense.new_zeros(len(dense)).index_fill_(0, self._located.ids, 1)
        return dense, touched

    def add_to_grad(self, used: set[ShardedTable]) -> None:
        """Add the gradient to `.grad` of the tables in `used`, for an ordinary optimizer."""
        slots = self._table.store.slots
        dense = self.as_dense()[0].to(slots.weight.dtype)
        by_table: dict[ShardedTable, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        for (table, shard), own in zip(self._table.members, dense.tensor_split(slots.ends[:-1]), strict=True):
            if table in used:
                by_table[table][shard.row, shard.column] = own
        for table, by_shard in by_table.items():
            table.add_to_grad(by_shard)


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
    runs: list[list[Member]] = []
    for member in sorted(members, key=place_in_memory):
        if runs and _continues(runs[-1][-1], member):
            runs[-1].append(member)
        else:
            runs.append([member])
    return [FusedTable(run, collection.has_id_weights, streams) for run in runs]


def _traits(member: Member) -> tuple[object, ...]:
    """Return what the shards of one fused table must have in common."""
    table, shard = member
    traits = shard.weight.shape[1], shard.weight.dtype, table.rule, table.replicated
    if table.rows.is_mapped:
        return *traits, *table.rows.columns.items()
    return traits


def _continues(before: Member, after: Member) -> bool:
    """Say whether the shard `after` can follow the other in one fused table."""
    if _traits(before) != _traits(after):
        return False
    if before.table.finds_slots_on_host or after.table.finds_slots_on_host:
        first = before.table.rows.cache
        second = after.table.rows.cache
        if first is None or second is None:
            return first is second and after.table.rows.is_mapped
        return first.memory is second.memory and first.slots.stop == second.slots.start
    if not end_to_end([before.shard.weight, after.shard.weight]):
        return False
    return all(end_to_end([tensor, after.shard.state[name]]) for name, tensor in before.shard.state.items())
