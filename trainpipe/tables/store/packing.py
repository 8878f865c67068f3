"""Moving unsharded tables end to end in memory, so that they can share one lookup and one update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from operator import is_not
from typing import Any

from torch import Tensor

from trainpipe.tables.optim.declarations import declared
from trainpipe.tables.spec import PlacedTable
from trainpipe.tables.store.memory import end_to_end, on_huge_pages


class PackedTables:
    """The tables of one unsharded module, packed. Their parameters and optimizer state become views."""

    def __init__(self, tables: Sequence[PlacedTable]) -> None:
        alike = defaultdict(list)
        for placed in tables:
            alike[placed.table.dim, placed.sparse, placed.parameter.requires_grad].append(placed)
        for members in alike.values():
            _pack(members)
        self._tables = tables
        self._weights = [placed.parameter for placed in tables]
        self._addresses = [placed.shards[0].weight.data_ptr() for placed in tables]
        self._optimizers = [declared(placed.parameter)[0] for placed in tables if placed.shards[0].state]
        self._states = self._current_states()

    def _current_states(self) -> list[Any]:
        return [optimizer.state for optimizer in self._optimizers]

    def refresh(self) -> None:
        """If the user has replaced a table's memory, or loaded its optimizer, take the new values in."""
        states = self._current_states()
        moved = list(map(Tensor.data_ptr, self._weights)) != self._addresses
        if moved or any(map(is_not, states, self._states)):
            self._states = states
            for placed in self._tables:
                _adopt(placed)


def _pack(tables: list[PlacedTable]) -> None:
    """Table by table, so that each old tensor is freed as soon as it has been copied."""
    shards = [placed.shards[0] for placed in tables]
    for placed, view in zip(tables, _room_for([shard.weight for shard in shards]), strict=True):
        placed.shards[0].weight = view
        _adopt(placed)
    for name in shards[0].state:
        for placed, view in zip(tables, _room_for([shard.state[name] for shard in shards]), strict=True):
            placed.shards[0].state[name] = view
            _adopt(placed)


def _room_for(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Tensors of these shapes that lie end to end: these very ones, if they do already."""
    if end_to_end(tensors):
        return tensors
    rows = [len(tensor) for tensor in tensors]
    return on_huge_pages(tensors[0].new_empty(sum(rows), tensors[0].shape[1])).split(rows)


def _adopt(placed: PlacedTable) -> None:
    """Make the shard's memory that of the module's weight and its optimizer's state, keeping their values."""
    shard, weight = placed.shards[0], placed.parameter
    if weight.data_ptr() != shard.weight.data_ptr():
        weight.data = shard.weight.copy_(weight.detach())
    for name, tensor in shard.state.items():
        state = declared(weight)[0].state[weight]
        if state[name] is not tensor:
            state[name] = tensor.copy_(state[name])
