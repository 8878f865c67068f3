"""Lays the tables of one module end to end in memory, so that they can share one lookup and one update.

A *rule* is an optimizer's sparse form, which updates only the rows that were looked up. A *whole* table is an
ordinary parameter on this rank's device.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.tables.store.memory import end_to_end, on_huge_pages
from trainpipe.tables.store.row_store import Column
from trainpipe.tables.store.rows import WEIGHT
from trainpipe.tables.table import ShardedTable

_LITTLE_BYTES = 1 << 24  # This much memory may always exist twice while tables move.
_Shard = tuple[Any, int]  # A shard is given by its table's DenseRows and its number there.


def adjacent_matrices(heights: Sequence[int], column: Column, device: torch.device) -> Sequence[Tensor]:
    """Return uninitialised matrices of these heights that lie end to end."""
    joint = torch.empty(sum(heights), column.width, dtype=column.dtype, device=device)
    return on_huge_pages(joint).split(list(heights))


def pack(tables: Sequence[ShardedTable], known: Container[Tensor] = ()) -> None:
    """Move small whole tables together, and then give every table the state that its rule needs.

    Some weights must stay where they are: those in memory that torch does not own, such as a mapped file,
    and those that are `known` from before. If one of these lies elsewhere now, the user has put it there.
    """
    alike = defaultdict(list)
    for table in tables:
        table.adopt_state()
        if not (table.finds_slots_on_host or table.is_external):
            alike[table.config.dtype, table.rule, table.is_whole].append(table)
    for group in alike.values():
        _move_weights([table for table in group if table.is_whole and table.parameter not in known])
        for name, column in group[0].state_columns.items():
            _lay_out_state(group, name, column)
    for table in tables:
        table.load_state(table.state)


def _move_weights(tables: Sequence[ShardedTable]) -> None:
    alike = defaultdict(list)
    for weight in (table.parameter for table in tables):
        storage = weight.untyped_storage()
        if storage.resizable() and storage.nbytes() == weight.nbytes:  # It is not packed with others yet.
            alike[weight.shape[1], weight.requires_grad].append(weight)
    for group in (group for same in alike.values() for group in _groups(same) if len(group) > 1):
        column = Column(group[0].shape[1], group[0].dtype)
        matrices = adjacent_matrices(list(map(len, group)), column, group[0].device)
        # They move one by one, so that each old tensor is freed as soon as it has been copied.
        for weight, matrix in zip(group, matrices, strict=True):
            weight.data = matrix.copy_(weight.detach())


def _groups(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the groups of weights to move together.

    Memory that is being moved exists twice, which must stay below a quarter of the tables, or _LITTLE_BYTES.
    On a CPU only one table at a time counts, as the new memory costs nothing until it is written. On a GPU
    the entire group counts. A table above the limit stays where it is, as it gains little from being fused.
    """
    most_bytes = max(_LITTLE_BYTES, sum(weight.nbytes for weight in weights) // 4)
    group: list[Tensor] = []
    for weight in weights:
        if weight.nbytes > most_bytes:
            continue
        if not weight.is_cpu and sum(each.nbytes for each in [*group, weight]) > most_bytes:
            yield group
            group = []
        group.append(weight)
    yield group


def _lay_out_state(tables: Sequence[ShardedTable], name: str, column: Column) -> None:
    """Wherever the weights of several shards lie end to end, make this column of their state do so too."""
    is_row_wise = next(each.row_wise for each in tables[0].rule.state if each.name == name)  # type: ignore[union-attr]
    for table in tables:
        rows: Any = table.rows
        if name not in rows.columns:
            rows.put_column(name, table.state_columns[name], [None] * len(rows.placement.own))
    for run in _runs(tables):
        old = [rows.tensors[name][number] for rows, number in run]
        if all(each is not None for each in old) and end_to_end(old):
            continue
        del old
        weights = [_weight(shard) for shard in run]
        if is_row_wise:
            width = 1
        else:
            width = weights[0].shape[1]
        matrices = adjacent_matrices(list(map(len, weights)), column._replace(width=width), weights[0].device)
        for (rows, number), matrix in zip(run, matrices, strict=True):
            before = rows.tensors[name][number]
            if before is None:
                rows.tensors[name][number] = matrix.fill_(column.first_value)
            else:
                rows.tensors[name][number] = matrix.copy_(before)


def _weight(shard: _Shard) -> Tensor:
    rows, number = shard
    return rows.tensors[WEIGHT][number].detach()


def _runs(tables: Sequence[ShardedTable]) -> list[list[_Shard]]:
    """Group the shards into runs whose weights have one width and lie end to end."""
    shards = [(table.rows, number) for table in tables for number in range(len(table.rows.placement.own))]
    runs: list[list[_Shard]] = []
    for shard in sorted(shards, key=lambda shard: _weight(shard).data_ptr()):
        if runs:
            pair = [_weight(runs[-1][-1]), _weight(shard)]
        else:
            pair = []
        if pair and pair[0].shape[1] == pair[1].shape[1] and end_to_end(pair):
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return runs
