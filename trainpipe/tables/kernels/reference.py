"""The kernel in plain torch. It runs anywhere, for any row optimizer, and the others must match it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.streams import Streams
from trainpipe.tables import random
from trainpipe.tables.kernels.base import (
    BagGradients,
    Bags,
    ShardStep,
    reached_bags,
    side_by_side,
    sort_by_row,
)
from trainpipe.tables.optim.base import Factors, RowOptimizer
from trainpipe.tables.store.row_store import Slots

BLOCK_ELEMENTS = 1 << 23  # A temporary tensor with a row for each id has at most this many elements.


class _Runs(NamedTuple):
    """The ids in ascending order. A run is all occurrences of one id, and each field has an entry per id."""

    ids: Tensor
    bag: Tensor  # The id came from this bag.
    weights: Tensor | None
    first: Tensor  # Its run begins at this index.
    last: Tensor  # Its run ends at this index, inclusive.


def pool_bags(weight: Tensor, bags: Bags) -> Tensor:
    if not len(bags.ids):
        return weight.new_zeros(len(bags.lengths), weight.shape[1], dtype=torch.float32)
    starts = bags.lengths.cumsum(0) - bags.lengths
    if weight.dtype == torch.float32:
        return _sum_ranges(weight, bags.ids, starts, bags.weights)
    # torch would round the sums to the rows' dtype. So they are widened first, some columns at a time.
    every_id = torch.arange(len(bags.ids), device=weight.device)
    sums = [
        _sum_ranges(columns.index_select(0, bags.ids).float(), every_id, starts, bags.weights)
        for columns in weight.split(max(1, BLOCK_ELEMENTS // len(bags.ids)), dim=1)
    ]
    if len(sums) == 1:
        return sums[0]
    return torch.cat(sums, dim=1)


def _sum_ranges(matrix: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Sum ranges of the chosen rows, in order, with no atomics and no copy of the rows."""
    return torch.embedding_bag(matrix, rows, starts, per_sample_weights=weights)[0]


class TorchKernel:
    """The kernel in plain torch. No shape in it depends on a value, so the host never waits for a GPU.

    The number of distinct rows is such a value. So every id of a run steps a copy of the row by the run's
    whole sum, and they all write the same result back. The ids are taken a block at a time.
    """

    def __init__(self, streams: Streams, name: str = "torch") -> None:
        self._streams = streams
        self.name = name
        self._ends: dict[tuple[int, ...], Tensor] = {}  # This caches the shards' ends on the device.

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        return side_by_side(pool_bags(weight, bags), features)

    def prepare(self, bags: Bags, slots: int) -> _Runs:
        ids, bag, weights = sort_by_row(bags, torch.int64)
        return _Runs(
            ids, bag, weights, torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True) - 1
        )

    def squared_norms(self, runs: _Runs, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        squares = runs.ids.new_zeros(len(runs.ids), dtype=torch.float64)
        if not len(squares):
            return squares.new_zeros(len(ends))
        for block, sums in _sums_by_block(runs, gradients):
            norms = torch.linalg.vector_norm(sums, dim=1).double()
            squares[block] = norms.square().where(runs.last[block] < block.stop, 0.0)
        bounds = torch.nn.functional.pad(torch.searchsorted(runs.ids, self._on_device(ends)), (1, 0))
        return torch.segment_reduce(squares, "sum", offsets=bounds, unsafe=True)

    def update(
        self,
        runs: _Runs,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        steps: Sequence[ShardStep],
        scale: Tensor | float = 1.0,
    ) -> None:
        touched = _touched(runs, gradients)
        for block, sums in _sums_by_block(runs, gradients):
            ids = runs.ids[block]
            last = runs.last[block]
            steps_now = None
            if touched is not None:
                steps_now = touched[block]
            if block.stop < len(runs.ids):  # A run that spans blocks steps in the block in which it ends.
                if steps_now is None:
                    steps_now = last < block.stop
                else:
                    steps_now = steps_now & (last < block.stop)
            sums = sums.index_select(0, last.clamp(max=block.stop - 1) - block.start)
            if isinstance(scale, Tensor) or scale != 1:
                sums *= scale
            stepped = self._stepped(ids, sums, slots, optimizer, steps)
            for stored, rows in zip([slots.weight, *slots.state.values()], stepped, strict=True):
                if steps_now is not None:
                    rows = rows.where(steps_now[:, None], stored.index_select(0, ids))
                stored.index_copy_(0, ids, rows)

    def _stepped(
        self, ids: Tensor, sums: Tensor, slots: Slots, optimizer: RowOptimizer, steps: Sequence[ShardStep]
    ) -> list[Tensor]:
        """Return stepped copies of these rows and of their state."""
        weight = slots.weight.index_select(0, ids).float()
        state = {name: tensor.index_select(0, ids) for name, tensor in slots.state.items()}
        by_factor = zip(*(step.factors for step in steps), strict=True)
        factors = Factors(*(self._of_each(ids, slots, each, torch.float32) for each in by_factor))
        optimizer.step(weight, sums, state, factors)
        if slots.weight.dtype != torch.float32:
            weight = self._rounded(weight, ids, slots, steps)
        return [weight, *state.values()]

    def _rounded(self, rows: Tensor, ids: Tensor, slots: Slots, steps: Sequence[ShardStep]) -> Tensor:
        salt, key_shift, column = (
            self._of_each(ids, slots, [getattr(step, name) for step in steps], torch.int64)
            for name in ("salt", "key_shift", "column")
        )
        if slots.keys is None:
            keys = ids[:, None] + key_shift
        else:
            keys = slots.keys[ids, None]
        drawn = random.draws(salt, keys, torch.arange(rows.shape[1], device=ids.device) + column)
        return random.round_stochastically(rows, slots.weight.dtype, drawn)

    def _of_each(self, ids: Tensor, slots: Slots, by_shard: Sequence[Any], dtype: torch.dtype) -> Any:
        """Return the value of each id's shard, as `[ids, 1]`, or one number if all shards agree."""
        if len(set(by_shard)) == 1:
            return by_shard[0]
        shard = torch.bucketize(ids, self._on_device(slots.ends), right=True)
        return self._streams.constant(list(by_shard), dtype)[shard, None]

    def _on_device(self, ends: list[int]) -> Tensor:
        if (key := tuple(ends)) not in self._ends:
            # Only the latest is kept, because a growing table's ends keep changing.
            self._ends = {key: self._streams.constant(ends, torch.int64)}
        return self._ends[key]


def _sums_by_block(runs: _Runs, gradients: Sequence[BagGradients]) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of ids with its sums: a run's sum so far at its last id, and zeros elsewhere."""
    values = concat([each.values for each in gradients]).float()
    carried = None
    size = max(1, BLOCK_ELEMENTS // values.shape[1])
    for start in range(0, len(runs.ids), size):
        block = slice(start, min(start + size, len(runs.ids)))
        # All ids of a run start their range at its first, so each range but the last one's is empty.
        starts = (runs.first[block] - start).clamp_(min=0)
        sums = _sum_ranges(
            values, runs.bag[block], starts, None if runs.weights is None else runs.weights[block]
        )
        if carried is not None:
            sums.index_add_(0, runs.last[start : start + 1].clamp(max=block.stop - 1) - start, carried)
        if block.stop < len(runs.ids):
            carried = sums[-1:].where(runs.last[block.stop - 1] >= block.stop, 0.0)
        yield block, sums


def _touched(runs: _Runs, gradients: Sequence[BagGradients]) -> Tensor | None:
    """Return for each id whether the backward reached any bag that has it, or None if it reached all."""
    if (by_bag := reached_bags(gradients)) is None:
        return None
    before = torch.nn.functional.pad((by_bag[runs.bag] > 0).cumsum(0), (1, 0))
    return before[runs.last + 1] > before[runs.first]
