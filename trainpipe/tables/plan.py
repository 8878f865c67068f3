"""The planner, which decides for `shard` whether each table is replicated, row-wise or table-wise.

A step takes as long as its busiest rank, and a table's work is the rows that it is asked for, times their
width. So each table goes in one piece to the least busy rank that has memory for it, busiest table first.
For as long as that leaves the ranks uneven, or a table without a rank, the table that is most to blame is
spread over all ranks.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from trainpipe.comm.ranks import gather, world_size
from trainpipe.tables.config import Table
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.store.memory import physical_bytes
from trainpipe.tables.store.placement import Block

KINDS = ("table_wise", "row_wise", "column_wise", "data_parallel")
_UNEVEN = 1.1  # Another table is spread while the busiest rank's work exceeds the mean by this factor.
# Tables may take this share of a rank's memory. The rest is for the dense network and the batches.
_SHARE_FOR_TABLES = 0.85
# Replicas are small, because their dense gradient is made, summed and applied in every step.
_MOST_REPLICATED_BYTES = 1 << 22
# Summing a dense gradient of this size costs about as much as the Python that serves one sharded module.
_MOST_BYTES_OF_A_DENSE_LAYER = 1 << 19


@dataclass(frozen=True)
class Traffic:
    """The user's hints about the batches: their rows on one rank, and each feature's mean bag length."""

    batch_size: int | None = None
    bag_lengths: Mapping[str, float] | None = None

    def validate(self, tables: Sequence[Table]) -> None:
        size = self.batch_size
        lengths = self.bag_lengths
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"batch_size must be a positive number of rows, not {size!r}")
        if not isinstance(lengths, Mapping | None):
            raise TypeError(f"bag_lengths must be a dict by feature name, not {lengths!r}")
        features = list(dict.fromkeys(feature for table in tables for feature in table.features))
        for feature, length in (lengths or {}).items():
            if feature not in features:
                raise ValueError(
                    f'bag_lengths names "{feature}", but the tables read the features {features}'
                )
            if not (isinstance(length, int | float) and 0 <= length < math.inf):
                raise ValueError(
                    f'bag_lengths gives {length!r} for "{feature}"; it takes a mean number of ids'
                )

    def ids_a_row(self, table: Table) -> float:
        """Return how many ids one row of a batch is expected to have for the table."""
        return sum((self.bag_lengths or {}).get(feature, 1.0) for feature in table.features)


class Choice(NamedTuple):
    """The planner's choice for a table: one of KINDS, and its rank if it is table-wise."""

    kind: str
    rank: int = 0


class Demand(NamedTuple):
    """A table to be placed. `given` is the user's own choice: one of KINDS, or its exact blocks."""

    table: Table
    rule: RowOptimizer | None
    given: str | list[Block] | None = None
    is_plain_embedding: bool = False  # As a replica, such a table is like any dense layer.

    @property
    def bytes(self) -> int:
        """The table's size in bytes, with its optimizer's state if the optimizer is known."""
        if self.rule is None:
            state = {}
        else:
            state = self.rule.state_columns(self.table.dim)
        state_width = sum(column.width for column in state.values())
        return self.table.rows * (self.table.dim * self.table.dtype.itemsize + 4 * state_width)


class NoRoom(MemoryError):
    """The tables do not fit, however they are placed."""


def require_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"a table's plan is one of {', '.join(KINDS)}, not {kind!r}")


def plan_tables(
    demands: Sequence[Demand], traffic: Traffic, device: torch.device, is_cached: bool
) -> list[list[Block]]:
    """Return each table's blocks, of which a replica has none. Every rank calls this, and gets the same.

    The plan goes by rank 0's traffic, and by the least memory that any rank has.
    """
    ranks = world_size()
    # A mapped table grows as it needs to, and a cached one is not on the device.
    is_bounded = not is_cached and all(demand.table.ids != "map" for demand in demands)
    if is_bounded:
        memory: float = _memory_of(device)
    else:
        memory = math.inf
    if is_cached:  # A batch size would ask for replicas, which cannot be cached.
        traffic = replace(traffic, batch_size=None)
    traffics, memories = zip(*gather((traffic, memory)), strict=True)
    choices = balance(demands, traffics[0], ranks, min(memories))
    planned = []
    for number, (demand, choice) in enumerate(zip(demands, choices, strict=True)):
        if isinstance(demand.given, list):
            blocks = demand.given
        else:
            blocks = _blocks(demand.table, choice, number, ranks)
        planned.append(_as_buckets(demand.table, blocks) if demand.table.ids == "map" else blocks)
    return planned


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return physical_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _blocks(table: Table, choice: Choice, number: int, ranks: int) -> list[Block]:
    """Return the blocks for a choice.

    Column-wise shards start at rank `number`, since a narrow table has fewer shards than there are ranks.
    """
    rows = range(table.rows)
    columns = range(table.dim)
    if choice.kind == "row_wise":
        return [Block(rank, part, columns) for rank, part in enumerate(_divide(rows, ranks))]
    if choice.kind == "column_wise":
        return [Block((number + n) % ranks, rows, part) for n, part in enumerate(_divide(columns, ranks))]
    if choice.kind == "table_wise":
        return [Block(choice.rank, rows, columns)]
    return []


def _divide(indices: range, most_parts: int) -> list[range]:
    size = -(-len(indices) // most_parts)
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _as_buckets(table: Table, blocks: list[Block]) -> list[Block]:
    """Turn a mapped table's blocks into the buckets that its ids are hashed to."""
    if not blocks or len(blocks[0].columns) < table.dim:
        raise NotImplementedError(f'table "{table.name}" maps its ids, so it is table-wise or row-wise')
    return [block._replace(rows=range(n, n + 1)) for n, block in enumerate(blocks)]


def balance(demands: Sequence[Demand], traffic: Traffic, ranks: int, memory: float) -> list[Choice]:
    """Return a choice for each table. `memory` is that of the rank with the least, in bytes."""
    fixed = {}
    for number, demand in enumerate(demands):
        if (choice := _fixed_choice(demand, traffic)) is not None:
            fixed[number] = choice
    work = [traffic.ids_a_row(demand.table) * demand.table.dim for demand in demands]
    most_bytes = _SHARE_FOR_TABLES * memory
    while True:
        placed, culprit = _place_table_wise(demands, work, fixed, ranks, most_bytes)
        if culprit is None:
            return [placed[n] for n in range(len(demands))]
        fixed[culprit] = Choice("row_wise")


def _fixed_choice(demand: Demand, traffic: Traffic) -> Choice | None:
    """Return the choice for a table that needs no balancing, or None if it still needs a rank."""
    given = demand.given
    if given is None:
        if _is_cheaper_replicated(demand, traffic):
            return Choice("data_parallel")
        return None
    if isinstance(given, str):
        if given == "table_wise":
            return None
        return Choice(given)
    if len(given) == 1:
        return Choice("table_wise", given[0].rank)
    return Choice("row_wise" if given else "data_parallel")


def _is_cheaper_replicated(demand: Demand, traffic: Traffic) -> bool:
    """Return whether replicating the table is exact and costs no more than sharding it.

    It costs no more if the table has at most as many rows as a batch has bags for it, since its dense
    gradient is then no larger than the bags' gradients. It is exact unless the optimizer moves rows whose
    gradient is zero.
    """
    table = demand.table
    if demand.is_plain_embedding and demand.rule is None and demand.bytes <= _MOST_BYTES_OF_A_DENSE_LAYER:
        return table.ids == "index" and table.dtype == torch.float32
    moves_unused_rows = demand.rule is not None and demand.rule.moves_on_zero_gradient
    is_exact = table.ids != "map" and table.dtype == torch.float32 and not moves_unused_rows
    bags = (traffic.batch_size or 0) * len(table.features)
    return is_exact and table.rows <= bags and demand.bytes <= _MOST_REPLICATED_BYTES


def _place_table_wise(
    demands: Sequence[Demand], work: list[float], fixed: dict[int, Choice], ranks: int, most_bytes: float
) -> tuple[dict[int, Choice], int | None]:
    """Place all but the `fixed` tables table-wise. Also return the table to spread, if one has to be."""
    rank_work = [0.0] * ranks
    rank_bytes = [0.0] * ranks
    placed = dict(fixed)
    unplaced = [n for n in range(len(demands)) if n not in fixed]
    may_spread = [n for n in unplaced if demands[n].given is None]

    def put(n: int) -> None:
        kind, first = placed[n]
        if kind == "table_wise":
            owners: Sequence[int] = [first]
        else:
            owners = range(ranks)
        for rank in owners:
            rank_work[rank] += work[n] / len(owners)
            rank_bytes[rank] += demands[n].bytes / (1 if kind == "data_parallel" else len(owners))

    for n in fixed:
        put(n)
    for n in sorted(unplaced, key=lambda n: (-work[n], -demands[n].bytes)):
        with_memory = [rank for rank in range(ranks) if rank_bytes[rank] + demands[n].bytes <= most_bytes]
        if may_spread and not with_memory:
            return placed, max(may_spread, key=lambda n: demands[n].bytes)
        least_busy = min(with_memory or range(ranks), key=lambda rank: (rank_work[rank], rank_bytes[rank]))
        placed[n] = Choice("table_wise", least_busy)
        put(n)
    if max(rank_bytes) > most_bytes:
        raise NoRoom(
            f"no plan fits the tables onto {ranks} ranks: with their optimizers' state, one rank would hold "
            f"{max(rank_bytes) / 1e9:.3g} GB, and has {most_bytes / 1e9:.3g} GB for them; use more "
            "ranks, half-precision rows or a trainpipe.Cache"
        )
    on_the_busiest = [n for n in may_spread if placed[n].rank == rank_work.index(max(rank_work))]
    if max(rank_work) <= _UNEVEN * sum(rank_work) / ranks or not on_the_busiest:
        return placed, None
    return placed, max(on_the_busiest, key=lambda n: (work[n], demands[n].bytes))
