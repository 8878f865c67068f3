"""How a table is held: where its blocks are, and what stands between an id and its row on this rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables import random

if TYPE_CHECKING:  # they import NumPy, which other tables do without
    from trainpipe.tables.store.cache import TableCache
    from trainpipe.tables.store.keyed import KeyedRows


class Block(NamedTuple):
    """The rows and columns of a table that one rank holds.

    The ids of a mapped table are hashed to its blocks, so each of those counts as a single row.
    """

    rank: int
    rows: range
    columns: range


@dataclass(eq=False)
class Holding:
    """It stays with the table's module, and so outlasts any pipeline."""

    name: str
    mapped: bool = False  # its ids are any 64-bit numbers
    on_its_own: bool = False  # the module is the user's nn.Embedding or nn.EmbeddingBag, in no collection
    blocks: list[Block] = field(default_factory=list)  # from top to bottom; none if each rank has all of it
    own: Block | None = None
    keyed: KeyedRows | None = None  # if there are any, the module's parameter is empty
    cache: TableCache | None = None  # of the parameter, which is then on the host
    superseded: list[Any] = field(default_factory=list)  # the user's optimizers, whose rates still count

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no cache."""
        if self.cache is not None:
            self.cache.flush()
        return vars(self) | {"cache": None, "superseded": []}

    @property
    def is_whole(self) -> bool:
        """Whether the module's parameter is the table, on the device, as torch expects."""
        return not self.blocks and self.keyed is None and self.cache is None

    @property
    def any_cache(self) -> TableCache | None:
        return self.cache if self.keyed is None else self.keyed.cache

    def owns(self, ids: Tensor) -> Tensor:
        """Which of these ids have their row, or a part of it, on this rank."""
        if self.own is None:
            return torch.full_like(ids, not self.blocks, dtype=torch.bool)
        rows = random.hashed(ids, len(self.blocks)) if self.mapped else ids
        return (self.own.rows.start <= rows) & (rows < self.own.rows.stop)
