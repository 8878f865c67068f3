"""Moving unsharded tables end to end in memory, so that they can share one lookup and one update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from torch import Tensor

from trainpipe.tables.optim.declarations import declared
from trainpipe.tables.spec import PlacedTable
from trainpipe.tables.store.memory import end_to_end, on_huge_pages

_LITTLE_BYTES = 1 << 24


def pack(tables: Sequence[PlacedTable], known: Container[Tensor]) -> None:
    """The tables of one module. Their parameters and their optimizers' state become views.

    Some weights must stay where they are: those in memory that torch does not own, such as a mapped file,
    and those that are `known` from before. If one of these lies elsewhere now, the user has put it there.
    """
    alike = defaultdict(list)
    for placed in tables:
        if placed.shards and not placed.finds_slots_on_host:
            weight, trains = placed.shards[0].weight, placed.parameter.requires_grad
            alike[weight.shape[1], weight.dtype, placed.sparse, placed.replicated, trains].append(placed)
    for members in (group for same in alike.values() for group in _groups(same)):
        movable = [
            p for p in members if p.parameter not in known and p.parameter.untyped_storage().resizable()
        ]
        # Table by table, so that each old tensor is freed as soon as it has been copied.
        for placed, view in zip(movable, _room_for([p.shards[0].weight for p in movable]), strict=False):
            placed.parameter.data = placed.shards[0].weight = view.copy_(placed.shards[0].weight)
        for name in members[0].shards[0].state:
            views = _room_for([placed.shards[0].state[name] for placed in members])
            for placed, view in zip(members, views, strict=False):
                state = declared(placed.parameter)[0].state[placed.parameter]
                state[name] = placed.shards[0].state[name] = view.copy_(state[name])


def _groups(tables: list[PlacedTable]) -> Iterator[list[PlacedTable]]:
    """What is being moved is there twice, and that is to be at most a quarter of the tables, or very little.

    On a CPU it is one table at a time, as the new memory costs nothing until it is written. On a GPU it is
    the whole group. A table that is larger than that gains little from company.
    """
    most = max(_LITTLE_BYTES, sum(placed.parameter.nbytes for placed in tables) // 4)
    group: list[PlacedTable] = []
    for placed in tables:
        if placed.parameter.nbytes > most:
            continue
        if not placed.parameter.is_cpu and sum(each.parameter.nbytes for each in [*group, placed]) > most:
            yield group
            group = []
        group.append(placed)
    if group:
        yield group


def _room_for(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Tensors of these shapes that lie end to end; none if these do already."""
    if end_to_end(tensors):
        return []
    rows = [len(tensor) for tensor in tensors]
    return on_huge_pages(tensors[0].new_empty(sum(rows), tensors[0].shape[1])).split(rows)
