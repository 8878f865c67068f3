"""The seam for kernels, and the one primitive that they all implement: sum these bags of rows."""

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
    """With other `ids`, if they are given."""
    if len(parts) == 1 and ids is None:
        return parts[0]
    ids = concat([part.ids for part in parts]) if ids is None else ids
    lengths = concat([part.lengths for part in parts])
    weights = [part.weights for part in parts if part.weights is not None]
    return Bags(ids, lengths, concat(weights) if weights else None)


def split_bags(whole: Bags, bags: list[int], ids: list[int]) -> list[Bags]:
    """Into parts of so many bags and ids."""
    weights = [None] * len(ids) if whole.weights is None else whole.weights.split_with_sizes(ids)
    return list(map(Bags, whole.ids.split_with_sizes(ids), whole.lengths.split_with_sizes(bags), weights))


def sort_by_row(bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids in ascending order, as `dtype`; and each one's bag and weight. Equal ids keep their order."""
    ids, order = bags.ids.to(dtype).sort(stable=True)
    bag = torch.repeat_interleave(bags.lengths, output_size=len(ids)).index_select(0, order)
    return ids, bag, None if bags.weights is None else bags.weights.index_select(0, order)


def side_by_side(pooled: Tensor, features: int) -> Tensor:
    """Lay `[bags, width]` out as `Kernel.pool` returns it. It is for a kernel that cannot write it so."""
    return pooled if features == 1 else torch.cat(pooled.tensor_split(features), dim=1)


class BagGradients(NamedTuple):
    """The gradients of consecutive bags, as `[bags, width]`.

    `reached` is 1 for a bag that the backward reached, and 0 for one that the model did not use or whose
    table is frozen; None means all 1. A bag that was not reached has zeros, and touches no row: an optimizer
    with momentum would move a row even for a gradient of zero.
    """

    values: Tensor
    reached: Tensor | None = None


def reached_bags(gradients: Sequence[BagGradients]) -> Tensor | None:
    """The flags of all pieces; None if the backward reached every bag."""
    if all([each.reached is None for each in gradients]):
        return None
    one = gradients[0].values.new_ones(())
    return concat([one.expand(len(values)) if reached is None else reached for values, reached in gradients])


class ShardStep(NamedTuple):
    """What one shard's rows are stepped by. The last three fields are for rounding half-precision rows.

    A row's draws are `random.draws(salt, its key, its columns in the whole table)`. Its key is in
    `Slots.keys`; without those, it is its slot plus `key_shift`.
    """

    factors: Factors
    salt: int = 0
    key_shift: int = 0
    column: int = 0  # the shard's first


class Kernel(Protocol):
    """Works on slots alone: it knows no table, no rank and no id map. No call makes the host wait."""

    name: str  # for `explain()`

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        """Return each bag's sum, which is made in float32 whatever the rows' dtype.

        The bags are those of so many features, one feature after the other. The result has the features side
        by side, as a table module's output does: it is `[bags / features, features * width]`.
        """

    def prepare(self, bags: Bags, slots: int) -> Any:
        """Sort the ids into a run for each row. It needs neither weights nor gradients."""

    def squared_norms(self, runs: Any, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        """Of each shard's gradient by row, in float64. `ends` are those of `Slots`. It changes nothing."""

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
