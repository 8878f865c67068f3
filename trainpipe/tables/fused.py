"""The owning rank's side of the tables, where the four seams meet.

id --IdMap--> row --RowStore--> slot --Kernel--> a pooled vector, or a step by the RowOptimizer
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.sgd import SparseSGD
from trainpipe.tables.spec import Collection, PlacedTable, Shard
from trainpipe.tables.store.id_map import IdMap, IndexMap
from trainpipe.tables.store.memory import end_to_end
from trainpipe.tables.store.row_store import ResidentStore, RowStore, Slots


class Member(NamedTuple):
    """A shard of a fused table, and the table that it is part of."""

    placed: PlacedTable
    shard: Shard


class FusedTable:
    """Shards of one width and optimizer that act as one table, with one lookup and one update."""

    def __init__(self, members: list[Member], weighted: bool, streams: Streams) -> None:
        self.members, self.weighted = members, weighted
        self.optimizer, self.replicated = members[0].placed.sparse, members[0].placed.replicated
        self.width = members[0].shard.weight.shape[1]
        self.starts = list(accumulate((len(shard.weight) for _, shard in members[:-1]), initial=0))
        self.id_map: IdMap = IndexMap()
        self.store: RowStore = ResidentStore([shard for _, shard in members])
        self.kernel: Kernel = TorchKernel(streams)
        if streams.on_host and NativeKernel.can_train(self.store.slots, self.optimizer):
            self.kernel = NativeKernel()

    def locate(self, bags: Bags, training: bool) -> Bags:
        """The same bags, with a slot in place of each id."""
        slots = self.store.fetch(self.id_map.rows_of(bags.ids, training))
        return Bags(slots, bags.lengths, bags.weights)

    def pool(self, located: Bags) -> Tensor:
        return self.kernel.pool(self.store.slots.weight, located)


class SparseGradient:
    """A window's whole gradient for one fused table, sorted by row."""

    def __init__(self, table: FusedTable, located: Bags, gradients: Sequence[BagGradients]) -> None:
        self._table, self._kernel, self._gradients = table, table.kernel, gradients
        self._runs = table.kernel.prepare(located, len(table.store.slots.weight))

    @property
    def tables(self) -> list[PlacedTable]:
        """That of each shard."""
        return [placed for placed, _ in self._table.members]

    def squared_norms(self) -> Tensor:
        """One for each shard."""
        return self._kernel.squared_norms(self._runs, self._gradients, self._table.store.slots.ends)

    def step(self, scale: Tensor | float) -> None:
        """Step the rows that it touches, by the table's row optimizer."""
        table = self._table
        assert table.optimizer is not None
        rates = [placed.rate() for placed, _ in table.members if placed.rate is not None]
        self._kernel.update(self._runs, self._gradients, table.store.slots, table.optimizer, rates, scale)

    def add_to_grad(self, used: set[PlacedTable]) -> None:
        """Add it to `.grad` of the tables in `used`, for an ordinary optimizer."""
        weight = self._table.store.slots.weight
        # SGD at a rate of -1 turns a table of zeros into the dense gradient.
        dense = torch.zeros_like(weight)
        self._kernel.update(self._runs, self._gradients, Slots(dense, {}, [len(dense)]), SparseSGD(), [-1.0])
        for placed in dict.fromkeys(placed for placed, _ in self._table.members if placed in used):
            parameter = placed.parameter
            start = (parameter.data_ptr() - weight.data_ptr()) // weight[0].nbytes
            own = dense.narrow(0, start, len(parameter))
            parameter.grad = own if parameter.grad is None else own.add_(parameter.grad)


def fuse(collection: Collection, streams: Streams) -> list[FusedTable]:
    """This rank's shards of one module, as few fused tables as their memory allows."""
    storages: dict[int, int] = {}  # numbered as they come, so that the order is the same in every run

    def place_in_memory(member: Member) -> tuple[int, int]:
        weight = member.shard.weight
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
        return member.shard.weight.shape[1], member.placed.sparse, member.placed.replicated

    if traits(before) != traits(after) or not end_to_end([before.shard.weight, after.shard.weight]):
        return False
    return all(end_to_end([tensor, after.shard.state[name]]) for name, tensor in before.shard.state.items())
