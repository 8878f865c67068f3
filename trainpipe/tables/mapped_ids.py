"""Public functions that inspect tables with `ids="map"`. If the model is sharded, every rank calls them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.tables.store.rows import WEIGHT, as_tensor
from trainpipe.tables.table import ShardedTable, table_of


class IdCounts(NamedTuple):
    """The id counts of one mapped table over all ranks, since its training began."""

    rows: int  # The table has this many rows now.
    admissions: int
    evictions: int  # The ids that have expired count here too.
    # This counts every occurrence of an id that had no row and so read as zeros, except in a skipped step.
    unknown: int


def _mapped(model: nn.Module) -> dict[str, ShardedTable]:
    """Return the mapped tables by their names, or by their modules' where two have the same."""
    every = {path: table_of(module) for path, module in model.named_modules()}
    found = {path: table for path, table in every.items() if table is not None and table.rows.is_mapped}
    names = [table.name for table in found.values()]
    return {table.name if names.count(table.name) == 1 else path: table for path, table in found.items()}


def _of_all_ranks(table: ShardedTable, own: Any) -> list[Any]:
    if table.rows.placement.is_sharded:
        return ranks.gather(own)
    return [own]


def id_counts(model: nn.Module) -> dict[str, IdCounts]:
    """Return, for each mapped table, its rows, and how many ids it has admitted, evicted and not known."""
    counts = {}
    for name, table in _mapped(model).items():
        rows: Any = table.rows
        own = len(rows), rows.counts["admissions"], rows.counts["evictions"], rows.counts["unknown"]
        counts[name] = IdCounts(*map(sum, zip(*_of_all_ranks(table, own), strict=True)))
    return counts


def id_vectors(model: nn.Module, table: str) -> tuple[Tensor, Tensor]:
    """Return a mapped table's ids in ascending order, and a copy of their rows, on the CPU of every rank."""
    tables = _mapped(model)
    if table not in tables:
        raise ValueError(f'no table with ids="map" is named "{table}"; the model has {list(tables)}')
    blocks = tables[table].read_rows(names=[WEIGHT])
    own = [(as_tensor(block.ids).clone(), block.values[WEIGHT].to("cpu", copy=True)) for block in blocks]
    parts = [part for theirs in _of_all_ranks(tables[table], own) for part in theirs]
    ids, order = torch.cat([ids for ids, _ in parts]).sort()
    return ids, torch.cat([vectors for _, vectors in parts])[order]
