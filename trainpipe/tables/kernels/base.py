"""The interface that every kernel implements, and the bags of ids and the gradients that it works on.

A *fused* table is several shards that share one lookup and one update. A *bag* is a list of ids whose rows
are summed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.tables.optim.base import Factors, RowOptimizer
from trainpipe.tables.store.row_store import Slots


class Bags(NamedTuple):
    """Ids to be summed in runs of `lengths`, each times its weight. Every lookup is reduced to this."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None


def concat_bags(parts: Sequence[Bags], ids: Tensor | None = None) -> Bags:
    """Concatenate the bags. If `ids` is given, it replaces their ids."""
    if len(parts) == 1 and ids is None:
        return parts[0]
    if ids is None:
        ids = concat([part.ids for part in parts])
    lengths = concat([part.lengths for part in parts])
    weights = [part.weights for part in parts if part.weights is not None]
    return Bags(ids, lengths, concat(weights) if weights else None)


def split_bags(joined: Bags, bags: list[int], ids: list[int]) -> list[Bags]:
    """Split the bags into parts. `bags` and `ids` say how many of each a part has."""
    weights: Sequence[Tensor | None]
    if joined.weights is None:
        weights = [None] * len(ids)
    else:
        weights = joined.weights.split_with_sizes(ids)
    return list(map(Bags, joined.ids.split_with_sizes(ids), joined.lengths.split_with_sizes(bags), weights))


def sort_by_row(bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the ids sorted stably, as `dtype`, with each one's bag and weight."""
    ids, order = bags.ids.to(dtype).sort(stable=True)
    bag = torch.repeat_interleave(bags.lengths, output_size=len(ids)).index_select(0, order)
    return ids, bag, None if bags.weights is None else bags.weights.index_select(0, order)


def side_by_side(pooled: Tensor, features: int) -> Tensor:
    """Lay `[bags, width]` out as `Kernel.pool` returns it, for a kernel that cannot write that layout."""
    if features == 1:
        return pooled
    return torch.cat(pooled.tensor_split(features), dim=1)


class BagGradients(NamedTuple):
    """The gradients of consecutive bags, as `[bags, width]`.

    `reached` is 1 for a bag that the backward reached, and 0 for one that the model did not use or whose
    table is frozen; None means all 1. A bag that was not reached has zeros, and touches no row: an optimizer
    with momentum would move a row even for a gradient of zero.
    """

    values: Tensor
    reached: Tensor | None = None


def reached_bags(gradients: Sequence[BagGradients]) -> Tensor | None:
    """Return the `reached` flags of all pieces as one tensor, or None if every bag was reached."""
    if all([each.reached is None for each in gradients]):
        return None
    one = gradients[0].values.new_ones(())
    return concat([one.expand(len(values)) if reached is None else reached for values, reached in gradients])


class ShardStep(NamedTuple):
    """The values for one shard's optimizer step. The last three fields are for stochastic rounding.

    A row's draws are `random.draws(salt, its key, its columns in the full table)`. Its key is in
    `Slots.keys`; without those, it is its slot plus `key_shift`.
    """

    factors: Factors
    salt: int = 0
    key_shift: int = 0
    column: int = 0  # This is the shard's first column in the full table.


class Kernel(Protocol):
    """Pools and updates rows by their slot, which is their index in a fused table's memory.

    A kernel knows nothing of tables, ranks or id maps. No call makes the host wait.
    """

    name: str  # `explain()` shows this name.

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        """Return each bag's sum, which is made in float32 whatever the rows' dtype.

        The bags are those of so many features, one feature after the other. The result has the features side
        by side, as a table module's output does: it is `[bags / features, features * width]`.
        """

    def prepare(self, bags: Bags, slots: int) -> Any:
        """Sort the ids into a run for each row. It needs neither weights nor gradients."""

    def squared_norms(self, runs: Any, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        """Return the squared norm of each shard's gradient, in float64. `ends` are those of `Slots`."""

    def update(
        self,
        runs: Any,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        steps: Sequence[ShardStep],
        scale: Tensor | float = 1.0,
    ) -> None:
        """Sum each touched row's gradients, scale the sum, and step the row once, as its shard does."""
