"""Builds the text of `pipeline.explain()`: where each table is, how it trains, and what is overlapped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from trainpipe.tables.adapters.survey import Survey
from trainpipe.tables.config import Table
from trainpipe.tables.exchange.guesses import NOT_KNOWN_YET
from trainpipe.tables.fused.table import FusedTable
from trainpipe.tables.table import ShardedTable


class Counts(NamedTuple):
    """The counts of how the model has used its tables on this rank."""

    # Each module's calls are counted by the reason that they were not looked up ahead; None if they were.
    calls: Mapping[nn.Module, Counter[str | None]]
    direct: Mapping[ShardedTable, Counter[str]]  # A table's `weight` is "read" in full, or "summed" over.


def explain(
    survey: Survey,
    counts: Counts,
    prefetch: int,
    fused: Sequence[FusedTable],
    ranks: int,
) -> str:
    """Describe each table module in a line, and then each of its tables."""
    lines = []
    for collection in survey.collections:
        for module in collection.modules:
            tables = [table for table in collection.tables if table.module is module or not collection.plain]
            if collection.plain:
                path = tables[0].name
                expected = "ids that come from the batch"
            else:
                path = collection.path or "model"
                expected = "the batch's own jagged tensor"
            overlap = _overlap(Counter(counts.calls.get(module, {})), prefetch, expected)
            lines.append(f"{path} ({type(module).__name__.removeprefix('Table')}): {overlap}")
            for table in tables:
                facts = [
                    _size(table.config),
                    table.describe_placement(ranks),
                    *_memory(table.rows),
                    _training(table),
                ]
                lines.append(f"  {table.name}: {', '.join(facts)}")
                lines += _direct_use(table.config, counts.direct.get(table, Counter()))
    for each in survey.unserved:
        lines.append(
            f"{each.path or 'model'}: not overlapped, and trained like a dense layer: {each.obstacle}"
        )
    if fused:
        lines.append(f"Table kernels here: {', '.join(dict.fromkeys(each.kernel.name for each in fused))}")
    return "\n".join(lines) or "The model has no table modules."


def _overlap(calls: Counter[str | None], prefetch: int, expected: str) -> str:
    # It takes as many calls as the loader thread is ahead to learn a plain module's input.
    if NOT_KNOWN_YET in calls and calls.keys() <= {None, NOT_KNOWN_YET} and prefetch:
        if not calls[None]:
            return f"not overlapped yet: no input has been predicted ({calls.total()} calls)"
        return f"overlapped ({calls[None]} calls, and {calls[NOT_KNOWN_YET]} before its input was known)"
    reasons = [reason for reason in calls if reason not in (None, NOT_KNOWN_YET)] or filter(None, calls)
    if slow := [f"{reason} ({calls[reason]} of {calls.total()} calls)" for reason in reasons]:
        return f"not overlapped: {'; '.join(slow)}"
    if not prefetch:
        return "not overlapped: prefetch is 0"
    if not calls:
        return f"not called yet; overlapped if the model passes it {expected}"
    return f"overlapped ({calls.total()} calls)"


def _direct_use(config: Table, counts: Counter[str]) -> list[str]:
    lines = []
    if counts["read"]:
        megabytes = config.rows * config.dim * config.dtype.itemsize / 1e6
        lines.append(
            f"    read whole ({counts['read']} times): in each window, a rank that reads it gathers and "
            f"keeps {megabytes:.3g} MB, and sends back a gradient of that shape"
        )
    if counts["summed"]:
        lines.append(f"    summed over by its owners ({counts['summed']} times): no row travels for that")
    return lines


def _size(config: Table) -> str:
    if config.dtype is torch.float32:
        dtype = ""
    else:
        dtype = f" {str(config.dtype).removeprefix('torch.')}"
    ids = {"index": "", "hash": ", hashed ids", "map": ", mapped ids"}[config.ids]
    return f"{config.rows} x {config.dim}{dtype}{ids}"


def _memory(rows: Any) -> list[str]:
    if rows.is_lazy:
        facts = [f"{len(rows)} rows in use here"]
    else:
        facts = []
    if rows.cache is not None:
        facts.append(f"behind a cache of {len(rows.cache.slots)} rows")
    return facts


def _training(table: ShardedTable) -> str:
    if not table.parameter.requires_grad:
        return "frozen"
    if table.rule is not None:
        if table.rule.moves_on_zero_gradient:
            lazy = " (only the rows looked up move, as in fbgemm)"
        else:
            lazy = ""
        return f"sparse {table.rule.kind}{lazy}"
    return f"dense gradient for {'the dense' if table.rate is None else 'its own'} optimizer"
