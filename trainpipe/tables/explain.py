"""The text of `pipeline.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trainpipe.tables.adapters.survey import Survey
from trainpipe.tables.config import Table
from trainpipe.tables.exchange.plain import NOT_KNOWN_YET
from trainpipe.tables.fused import FusedTable
from trainpipe.tables.table import ShardedTable


def explain(
    found: Survey,
    counts: Mapping[nn.Module, Counter[str | None]],
    prefetch: int,
    fused: Sequence[FusedTable],
    ranks: int,
) -> str:
    """`counts` has each module's calls, by the reason for which they were not prepared."""
    lines = []
    for collection in found.collections:
        for module in collection.modules:
            tables = [table for table in collection.tables if table.module is module or not collection.plain]
            path = tables[0].name if collection.plain else collection.path or "model"
            expected = (
                "a tensor of the batch, or a slice" if collection.plain else "the batch's own jagged tensor"
            )
            overlap = _overlap(Counter(counts.get(module, {})), prefetch, expected)
            lines.append(f"{path} ({type(module).__name__.removeprefix('Table')}): {overlap}")
            for table in tables:
                facts = [
                    _size(table.config),
                    table.describe_placement(ranks),
                    *_memory(table.rows),
                    _training(table),
                ]
                lines.append(f"  {table.name}: {', '.join(facts)}")
    for each in found.unserved:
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
            return f"not overlapped yet: no input has been the same part of the batch ({calls.total()} calls)"
        return f"overlapped ({calls[None]} calls, and {calls[NOT_KNOWN_YET]} before its input was known)"
    if slow := [f"{reason} ({n} of {calls.total()} calls)" for reason, n in calls.items() if reason]:
        return f"not overlapped: {'; '.join(slow)}"
    if not prefetch:
        return "not overlapped: prefetch is 0"
    if not calls:
        return f"not called yet; overlapped if the model passes it {expected}"
    return f"overlapped ({calls.total()} calls)"


def _size(config: Table) -> str:
    dtype = "" if config.dtype is torch.float32 else f" {str(config.dtype).removeprefix('torch.')}"
    ids = {"index": "", "hash": ", hashed ids", "map": ", mapped ids"}[config.ids]
    return f"{config.rows} x {config.dim}{dtype}{ids}"


def _memory(rows: Any) -> list[str]:
    facts = [f"{len(rows)} rows in use here"] if rows.is_lazy else []
    if rows.cache is not None:
        facts.append(f"behind a cache of {len(rows.cache.slots)} rows")
    return facts


def _training(table: ShardedTable) -> str:
    if not table.parameter.requires_grad:
        return "frozen"
    if table.rule is not None:
        lazy = " (only the rows looked up move, as in fbgemm)" if table.rule.is_lazy else ""
        return f"sparse {table.rule.kind}{lazy}"
    return f"dense gradient for {'the dense' if table.rate is None else 'its own'} optimizer"
