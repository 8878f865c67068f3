"""The owner's side of a table: pooling bags of rows, and updating the rows that were used."""

from __future__ import annotations

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.kernels import Bags, Gradient, kernel_for
from trainpipe.tables.spec import Collection, Placed, Shard
from trainpipe.tables.store.memory import end_to_end, on_huge_pages, span


class Bank:
    """Shards of one width and optimizer that lie end to end in memory, and so act as one table."""

    def __init__(self, members: list[tuple[Placed, Shard]], weighted: bool, streams: Streams) -> None:
        self.members, self.weighted = members, weighted
        first, shard = members[0]
        self.sparse, self.replicated, self.width = first.sparse, first.replicated, shard.weight.shape[1]
        self.weight = on_huge_pages(span([shard.weight for _, shard in members]), in_use=True)
        self.starts = [self.start_of(shard.weight) for _, shard in members]
        states = [shard.state for _, shard in members if shard.state is not None]
        ends, kernel = [*self.starts[1:], len(self.weight)], kernel_for(self.weight, streams)
        self.kernel = kernel(
            self.weight,
            on_huge_pages(span(states), in_use=True) if states else None,
            self.sparse,
            ends,
            streams,
        )

    def start_of(self, weight: Tensor) -> int:
        return (weight.data_ptr() - self.weight.data_ptr()) // (self.width * weight.element_size())

    def pool(self, bags: Bags) -> Tensor:
        if not len(bags.ids):
            return self.weight.new_zeros(len(bags.lengths), self.width)
        starts = bags.lengths.cumsum(0) - bags.lengths
        return torch.embedding_bag(self.weight, bags.ids, starts, False, 0, False, bags.weights)[0]

    def update(self, gradient: Gradient) -> None:
        self.kernel.update(gradient, [placed.rate() for placed, _ in self.members if placed.rate])

    def deposit(self, gradient: Gradient, used: set[Placed]) -> None:
        """Add the gradient to `.grad` of the tables in `used`, for an ordinary optimizer."""
        bags, (sums,), _ = self.kernel.sum_rows(gradient)
        dense = torch.zeros_like(self.weight).index_add_(0, bags.ids, sums)
        for placed in dict.fromkeys(placed for placed, _ in self.members if placed in used):
            parameter = placed.parameter
            own = dense.narrow(0, self.start_of(parameter), len(parameter))
            parameter.grad = own if parameter.grad is None else own.add_(parameter.grad)


def banks_of(collection: Collection, streams: Streams) -> list[Bank]:
    def kind(placed: Placed, shard: Shard) -> tuple[object, ...]:
        rule = placed.sparse and (placed.sparse.kind, placed.sparse.eps)
        return shard.weight.shape[1], rule, placed.replicated

    def continues(last: tuple[Placed, Shard], following: tuple[Placed, Shard]) -> bool:
        before, after = last[1], following[1]
        return (
            kind(*last) == kind(*following)
            and end_to_end([before.weight, after.weight])
            and (before.state is None or after.state is None or end_to_end([before.state, after.state]))
        )

    def address(member: tuple[Placed, Shard]) -> tuple[int, int]:
        weight = member[1].weight
        return storages.setdefault(weight.untyped_storage().data_ptr(), len(storages)), weight.data_ptr()

    storages: dict[int, int] = {}  # numbered as they come, so that the order is the same in every run
    runs: list[list[tuple[Placed, Shard]]] = []
    for member in sorted(((placed, s) for placed in collection.tables for s in placed.shards), key=address):
        if runs and continues(runs[-1][-1], member):
            runs[-1].append(member)
        else:
            runs.append([member])
    return [Bank(run, has_weights(collection), streams) for run in runs]


def has_weights(collection: Collection) -> bool:
    """A mean is a weighted sum, which stays right when a bag's rows live on several ranks."""
    return collection.weighted or any(placed.table.pooling == "mean" for placed in collection.tables)
