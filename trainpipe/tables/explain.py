"""The text of `pipeline.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from trainpipe.tables.discover.survey import Survey
from trainpipe.tables.exchange.plain import NOT_KNOWN_YET
from trainpipe.tables.fused import FusedTable
from trainpipe.tables.spec import PlacedTable


def explain(
    found: Survey, counts: Mapping[nn.Module, Counter[str | None]], prefetch: int, fused: Sequence[FusedTable]
) -> str:
    """`counts` has each module's calls, by the reason for which they were not prepared."""
    lines = []
    for collection in found.collections:
        for module in collection.modules:
            tables = [placed for placed in collection.tables if placed.module is module]
            path = tables[0].table.name if collection.plain else collection.path or "model"
            expected = (
                "a tensor of the batch, or a slice" if collection.plain else "the batch's own jagged tensor"
            )
            overlap = _overlap(Counter(counts.get(module, {})), prefetch, expected)
            lines.append(f"{path} ({type(module).__name__.removeprefix('Held')}): {overlap}")
            for placed in tables:
                facts = [_size(placed), placed.placement, *_memory(placed), _training(placed)]
                lines.append(f"  {placed.table.name}: {', '.join(facts)}")
    for path, reason in found.unserved.items():
        lines.append(f"{path or 'model'}: not overlapped, and trained like a dense layer: {reason}")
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


def _size(placed: PlacedTable) -> str:
    table = placed.table
    dtype = "" if table.dtype is torch.float32 else f" {str(table.dtype).removeprefix('torch.')}"
    ids = {"index": "", "hash": ", hashed ids", "map": ", mapped ids"}[table.ids]
    return f"{table.rows} x {table.dim}{dtype}{ids}"


def _memory(placed: PlacedTable) -> list[str]:
    facts = [] if placed.keyed is None else [f"{len(placed.keyed)} rows in use here"]
    if placed.cache is not None:
        facts.append(f"behind a cache of {len(placed.cache.slots)} rows")
    return facts


def _training(placed: PlacedTable) -> str:
    if not placed.parameter.requires_grad:
        return "frozen"
    if placed.sparse is not None:
        lazy = " (only the rows looked up move, as in fbgemm)" if placed.sparse.is_lazy else ""
        return f"sparse {placed.sparse.kind}{lazy}"
    return f"dense gradient for {'the dense' if placed.lr is None else 'its own'} optimizer"
