"""The seam between rows and the memory that kernels work on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from torch import Tensor

from trainpipe.tables.spec import Shard
from trainpipe.tables.store.memory import on_huge_pages, span


class Slots(NamedTuple):
    """Memory on the device. Slot n of each tensor belongs to one row."""

    weight: Tensor
    state: dict[str, Tensor]
    ends: list[int]  # the slot at which each shard's range ends; the shards may have different rates


class RowStore(Protocol):
    """Holds the rows of a fused table: its shards, numbered one after the other."""

    slots: Slots

    def fetch(self, rows: Tensor) -> Tensor:
        """Make these rows resident until their window has ended, and return the slot of each."""

    def flush(self) -> None:
        """Make the shards themselves current, as a checkpoint reads and writes them block by block."""


class ResidentStore:
    """The shards lie end to end on the device and are their own slots, so nothing ever moves."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        def as_one(tensors: list[Tensor]) -> Tensor:
            return on_huge_pages(span(tensors), in_use=True)

        weight = as_one([shard.weight for shard in shards])
        state = {name: as_one([shard.state[name] for shard in shards]) for name in shards[0].state}
        self.slots = Slots(weight, state, list(accumulate(len(shard.weight) for shard in shards)))

    def fetch(self, rows: Tensor) -> Tensor:
        return rows

    def flush(self) -> None:
        pass
