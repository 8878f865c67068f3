"""The interface that turns row numbers into slots, which are places in the memory that kernels work on.

A *fused* table is several shards that share one lookup and one update. A *window* is the batches of one
optimizer step.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.store.memory import on_huge_pages, span


@dataclass(eq=False)
class Shard:
    """A block of a table, from `row` and `column` on. The tensors are views of the module's own."""

    row: int
    column: int
    weight: Tensor
    # Each tensor of the row optimizer's state is [rows, width] or [rows, 1].
    state: dict[str, Tensor] = field(default_factory=dict)


class Column(NamedTuple):
    """The description of a table's weights, or of one tensor of its optimizer's state."""

    width: int
    dtype: torch.dtype = torch.float32
    first_value: float = 0.0  # A new row's state starts with this value.


class Slots(NamedTuple):
    """The device memory that a kernel works on. Slot n of each tensor belongs to one row."""

    weight: Tensor
    state: dict[str, Tensor]
    ends: list[int]  # Each shard's slots end at one of these. The shards may have different rates.
    keys: Tensor | None = None  # This has each slot's id, where that does not follow from the slot.

    def tensors(self) -> list[Tensor]:
        return [self.weight, *self.state.values(), *([] if self.keys is None else [self.keys])]


class RowStore:
    """Holds the rows of a fused table: its shards, numbered one after the other.

    In this base class, each row is its own slot, and nothing ever moves.
    """

    slots: Slots

    def fetch(self, rows: Tensor, training: bool) -> Tensor:
        """Return each row's slot. It stays there until the next fetch, or if `training` until `release`."""
        return rows

    def resolve(self, fetched: Tensor) -> Tensor:
        """Turn what `fetch` has returned into indices of `slots`, for a kernel that starts now."""
        return fetched

    def changing_rows(self) -> AbstractContextManager[None]:
        """Return a context in which its tables add and remove rows. The memory changes as it ends."""
        return nullcontext()

    def prefetch(self, rows: Tensor) -> None:
        """Begin to bring these rows to the device, because the next window will fetch them."""

    def release(self) -> None:
        """Let the rows of the window that has ended leave their slots."""

    def flush(self) -> None:
        """Make the shards themselves current, for whoever reads or writes them next."""


class ResidentStore(RowStore):
    """A store whose shards are all on the device, where they lie end to end."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        def as_one(tensors: list[Tensor]) -> Tensor:
            return on_huge_pages(span(tensors), in_use=True)

        weight = as_one([shard.weight for shard in shards])
        state = {name: as_one([shard.state[name] for shard in shards]) for name in shards[0].state}
        self.slots = Slots(weight, state, list(accumulate(len(shard.weight) for shard in shards)))
