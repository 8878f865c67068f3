"""The sparse gradient of a fused table, which is several shards that share one lookup and one update.

It stays in the form of the bags of ids that were looked up, with a gradient for each bag. The kernel sums
those for each row as it steps the rows. A *slot* is the place of a row in the memory that the kernel works
on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.fused.table import FusedTable
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep, reached_bags
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.random import salt_of
from trainpipe.tables.store.row_store import Slots
from trainpipe.tables.table import ShardedTable


def one_bag_per_id(ids: Tensor, fused: FusedTable) -> Bags:
    ones = torch.ones_like(ids)
    return Bags(ids, ones, ones.float() if fused.weighted else None)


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
        slots = Slots(sums, state={}, ends=[rows])
        kernel.update(runs, gradients, slots, SGDRule(), [ShardStep(Factors(rate=-1.0))])
    if (reached := reached_ids(bags, gradients)) is None:
        return BagGradients(sums)
    return BagGradients(sums, sums.new_zeros(rows).index_add_(0, bags.ids, reached).clamp_(max=1))


class SparseGradient:
    """One fused table's gradient for one optimizer step.

    `located` are the bags from `table.locate`, and `runs` is their order by row, from `table.prepare`.
    """

    def __init__(
        self, table: FusedTable, located: Bags, runs: Any, gradients: Sequence[BagGradients]
    ) -> None:
        self._table = table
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
        return self._table.kernel.squared_norms(self._runs, self._gradients, self._table.store.slots.ends)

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
            steps.append(ShardStep(*known[lr, step], key_shift=shard.row - start, column=shard.column))
            if table.rows.cache is not None and table.trains:
                table.rows.cache.before_step()
        fused.kernel.update(self._runs, self._gradients, fused.store.slots, fused.optimizer, steps, scale)
        fused.log_step(self._located.ids)

    def as_dense(self) -> tuple[Tensor, Tensor | None]:
        """Return the gradient as a float32 row for each slot, and the flags of `sum_by_row`."""
        slots = self._table.store.slots.ends[-1]
        return sum_by_row(self._table.kernel, self._located, self._runs, self._gradients, slots)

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
        pieces = dense.tensor_split(slots.ends[:-1])
        for (table, shard), piece in zip(self._table.members, pieces, strict=True):
            if table in used:
                by_table[table][shard.row, shard.column] = piece
        for table, by_shard in by_table.items():
            table.add_to_grad(by_shard)
