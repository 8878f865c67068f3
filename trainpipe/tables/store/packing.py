"""Moving unsharded tables end to end in memory, so that they can share one lookup and one update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from torch import Tensor

from trainpipe.tables.optim.declarations import declared
from trainpipe.tables.spec import PlacedTable
from trainpipe.tables.store.memory import end_to_end, on_huge_pages


def pack(tables: Sequence[PlacedTable], known: Container[Tensor]) -> None:
    """The tables of one module. Their parameters and their optimizers' state become views.

    Some weights must stay where they are: those in memory that torch does not own, such as a mapped file,
    and those that are `known` from before. If one of these lies elsewhere now, the user has put it there.
    """
    alike = defaultdict(list)
    for placed in tables:
        alike[placed.table.dim, placed.sparse, placed.parameter.requires_grad].append(placed)
    for members in alike.values():
        movable = [
            p for p in members if p.parameter not in known and p.parameter.untyped_storage().resizable()
        ]
        # Table by table, so that each old tensor is freed as soon as it has been copied.
        for placed, view in zip(movable, _room_for([p.shards[0].weight for p in movable]), strict=False):
            placed.parameter.data = placed.shards[0].weight = view.copy_(placed.shards[0].weight)
        for name in members[0].shards[0].state:
            for placed, view in zip(
                members, _room_for([p.shards[0].state[name] for p in members]), strict=False
            ):
                state = declared(placed.parameter)[0].state[placed.parameter]
                state[name] = placed.shards[0].state[name] = view.copy_(state[name])


def _room_for(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Tensors of these shapes that lie end to end; none if these do already."""
    if end_to_end(tensors):
        return []
    rows = [len(tensor) for tensor in tensors]
    return on_huge_pages(tensors[0].new_empty(sum(rows), tensors[0].shape[1])).split(rows)
