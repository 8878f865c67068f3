"""The owning rank's side of the tables, where the four seams meet.

id --IdMap--> row --RowStore--> slot --Kernel--> a pooled vector, or a step by the RowOptimizer
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep, reached_bags
from trainpipe.tables.kernels.gpu import kernel_for_a_gpu
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors, RowOptimizer
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.random import salt_of
from trainpipe.tables.spec import Collection, PlacedTable
from trainpipe.tables.store.id_map import NO_ROW, IdMap
from trainpipe.tables.store.memory import end_to_end
from trainpipe.tables.store.row_store import ResidentStore, RowStore, Shard, Slots


class Member(NamedTuple):
    """A shard of a fused table, and the table that it is part of."""

    placed: PlacedTable
    shard: Shard


class FusedTable:
    """Shards of one width, dtype and optimizer that act as one table, with one lookup and one update.

    One whose shards are keyed or cached finds its slots on the host, to which the ids then have to come.
    """

    def __init__(self, members: list[Member], weighted: bool, streams: Streams) -> None:
        self.members, self.weighted, self._streams = members, weighted, streams
        placed, first = members[0]
        self.optimizer, self.replicated, self.width = placed.sparse, placed.replicated, first.weight.shape[1]
        self.caches = [each.cache for each, _ in members if each.cache is not None]
        self.on_host = placed.finds_slots_on_host
        self.grows = self.on_host and not self.caches  # its slots may be more after the next lookup
        self.starts, self.id_map, self.store = _join(members)
        self.kernel = _kernel_for(self.store.slots, self.optimizer, streams)

    @property
    def trains(self) -> bool:
        return any(placed.trains for placed, _ in self.members)

    def locate(self, bags: Bags, training: bool) -> Bags:
        """The same bags, with a slot in place of each id. An id that has no row is left out."""
        may_admit = training and (not self.on_host or self.trains)
        rows = self.id_map.rows_of(bags.ids, may_admit)
        if self.id_map.may_lack_rows(may_admit) and not (known := rows != NO_ROW).all():
            bags = only(bags, known)
            rows = rows[known]
        located = Bags(self.store.fetch(rows, training), bags.lengths, bags.weights)
        return self._streams.put(located) if self.on_host else located

    def prefetch(self, bags: Bags) -> None:
        self.store.prefetch(self.id_map.known_rows(bags.ids))

    def pool(self, located: Bags) -> Tensor:
        return self.kernel.pool(self.store.slots.weight, located)

    def prepare(self, located: Bags) -> Any:
        return self.kernel.prepare(located, self.store.slots.ends[-1])

    def end_window(self, stepped: bool) -> None:
        self.store.release()
        if stepped:
            self.id_map.commit()
        else:
            self.id_map.undo()


def _join(members: list[Member]) -> tuple[list[int], IdMap, RowStore]:
    """The fused table's id for the first row of each shard; and the two seams that lead from ids to slots."""
    keyed = [placed.keyed for placed, _ in members if placed.keyed is not None]
    caches = [placed.cache for placed, _ in members if placed.cache is not None]
    # A keyed shard goes by the ids of its whole table, and so is given a range for all of those.
    sizes = [placed.table.rows if keyed else len(shard.weight) for placed, shard in members]
    bounds = list(accumulate(sizes[:-1], initial=0))
    starts = [bound + (shard.row if keyed else 0) for bound, (_, shard) in zip(bounds, members, strict=True)]
    id_map = keyed[0] if keyed else IdMap()
    if not caches:
        return starts, id_map, keyed[0].home if keyed else ResidentStore([shard for _, shard in members])

    from trainpipe.tables.store.fused_caches import CachedStore, FusedIds  # which imports NumPy

    return starts, FusedIds(keyed, bounds) if len(keyed) > 1 else id_map, CachedStore(caches, bounds)


def _kernel_for(slots: Slots, optimizer: RowOptimizer | None, streams: Streams) -> Kernel:
    if not streams.on_host:
        return kernel_for_a_gpu(slots.weight.shape[1], slots.weight.dtype, optimizer, streams)
    return NativeKernel() if NativeKernel.can_train(slots, optimizer) else TorchKernel(streams)


def kernel_for_copies(width: int, streams: Streams) -> Kernel:
    """For float32 copies of rows, which are pooled and whose gradients are summed, but which never step."""
    return _kernel_for(
        Slots(torch.empty(0, width, dtype=torch.float32, device="cpu"), {}, [0]), None, streams
    )


def a_bag_each(ids: Tensor, fused: FusedTable) -> Bags:
    ones = torch.ones_like(ids)
    return Bags(ids, ones, ones.float() if fused.weighted else None)


def only(bags: Bags, kept: Tensor) -> Bags:
    """The same bags, with the ids that are `kept`."""
    so_far = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[bags.lengths.cumsum(0)]
    lengths = so_far.diff(prepend=so_far.new_zeros(1))
    return Bags(bags.ids[kept], lengths, None if bags.weights is None else bags.weights[kept])


def reached_ids(bags: Bags, gradients: Sequence[BagGradients]) -> Tensor | None:
    """For each id, 1 if the backward reached its bag and 0 if not; None if it reached them all."""
    if (by_bag := reached_bags(gradients)) is None:
        return None
    return by_bag.to(bags.ids.device).repeat_interleave(bags.lengths, output_size=len(bags.ids))


def sum_by_row(
    kernel: Kernel, bags: Bags, runs: Any, gradients: Sequence[BagGradients], rows: int
) -> BagGradients:
    """A float32 gradient for each of so many rows. Its flags are None if the backward reached every bag."""
    sums = bags.ids.new_zeros(rows, gradients[0].values.shape[1], dtype=torch.float32)
    if rows:  # SGD at a rate of -1 turns a table of zeros into the gradient
        kernel.update(runs, gradients, Slots(sums, {}, [rows]), SGDRule(), [ShardStep(Factors(-1.0))])
    if (reached := reached_ids(bags, gradients)) is None:
        return BagGradients(sums)
    return BagGradients(sums, sums.new_zeros(rows).index_add_(0, bags.ids, reached).clamp_(max=1))


class SparseGradient:
    """A window's whole gradient for one fused table, sorted by row. `runs` are those of `table.prepare`."""

    def __init__(
        self, table: FusedTable, located: Bags, runs: Any, gradients: Sequence[BagGradients]
    ) -> None:
        self._table, self._kernel, self._located, self._gradients = table, table.kernel, located, gradients
        self._runs = runs
        self.replicated = table.replicated

    @property
    def tables(self) -> list[PlacedTable]:
        """That of each shard."""
        return [placed for placed, _ in self._table.members]

    def squared_norms(self) -> Tensor:
        """One for each shard."""
        return self._kernel.squared_norms(self._runs, self._gradients, self._table.store.slots.ends)

    def step(self, scale: Tensor | float) -> None:
        """Step the rows that it touches, by the table's row optimizer."""
        table, steps = self._table, []
        assert table.optimizer is not None
        known: dict[tuple[float, int], tuple[Factors, int]] = {}  # most tables share their rate and step
        for (placed, shard), start in zip(table.members, table.starts, strict=True):
            assert placed.rate is not None
            lr, step = placed.rate(), placed.steps + 1 if placed.counts_steps else 1
            if (lr, step) not in known:
                known[lr, step] = table.optimizer.factors(lr, step), salt_of(table.optimizer.seed, step)
            steps.append(ShardStep(*known[lr, step], shard.row - start, shard.column))
            if placed.cache is not None and placed.trains:
                placed.cache.before_step()
        self._kernel.update(self._runs, self._gradients, table.store.slots, table.optimizer, steps, scale)

    def as_dense(self) -> tuple[Tensor, Tensor | None]:
        """A float32 row for each slot; and the flags of `sum_by_row`."""
        slots = self._table.store.slots.ends[-1]
        return sum_by_row(self._kernel, self._located, self._runs, self._gradients, slots)

    def dense_and_touched(self) -> tuple[Tensor, Tensor]:
        """The same rows; and for each slot, 1 if the backward reached it."""
        dense, touched = self.as_dense()
        if touched is None:
            touched = dense.new_zeros(len(dense)).index_fill_(0, self._located.ids, 1)
        return dense, touched

    def add_to_grad(self, used: set[PlacedTable]) -> None:
        """Add it to `.grad` of the tables in `used`, for an ordinary optimizer."""
        weight = self._table.store.slots.weight
        dense = self.as_dense()[0].to(weight.dtype)
        for placed in dict.fromkeys(placed for placed, _ in self._table.members if placed in used):
            parameter = placed.parameter
            start = (parameter.data_ptr() - weight.data_ptr()) // weight[0].nbytes
            own = dense.narrow(0, start, len(parameter))
            parameter.grad = own if parameter.grad is None else own.add_(parameter.grad)


def fuse(collection: Collection, streams: Streams) -> list[FusedTable]:
    """This rank's shards of one module, as few fused tables as their memory allows."""
    storages: dict[int, int] = {}  # numbered as they come, so that the order is the same in every run

    def place_in_memory(member: Member) -> tuple[int, int]:
        weight, cache = member.shard.weight, member.placed.cache
        if cache is not None:
            return storages.setdefault(id(cache.memory), len(storages)), cache.slots.start
        return storages.setdefault(weight.untyped_storage().data_ptr(), len(storages)), weight.data_ptr()

    members = [Member(placed, shard) for placed in collection.tables for shard in placed.shards]
    runs: list[list[Member]] = []
    for member in sorted(members, key=place_in_memory):
        if runs and _continues(runs[-1][-1], member):
            runs[-1].append(member)
        else:
            runs.append([member])
    return [FusedTable(run, collection.has_id_weights, streams) for run in runs]


def _continues(before: Member, after: Member) -> bool:
    def traits(member: Member) -> tuple[object, ...]:
        weight = member.shard.weight
        return weight.shape[1], weight.dtype, member.placed.sparse, member.placed.replicated

    if traits(before) != traits(after):
        return False
    if before.placed.finds_slots_on_host or after.placed.finds_slots_on_host:
        first, second = before.placed.cache, after.placed.cache
        if first is None or second is None or after.placed.table.ids == "map":  # whose ids take all 64 bits
            return False
        return first.memory is second.memory and first.slots.stop == second.slots.start
    if not end_to_end([before.shard.weight, after.shard.weight]):
        return False
    return all(end_to_end([tensor, after.shard.state[name]]) for name, tensor in before.shard.state.items())
