"""The text of `pipeline.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from trainpipe.tables.discover.survey import Survey
from trainpipe.tables.exchange.routing import Router
from trainpipe.tables.spec import PlacedTable


def explain(found: Survey, counts: Mapping[Router, Counter[str | None]], prefetch: int) -> str:
    """`counts` has each module's calls, by the reason for which they were not prepared."""
    lines = []
    for router, calls in counts.items():
        collection = router.collection
        title = f"{collection.path or 'model'} ({type(collection.module).__name__})"
        lines.append(f"{title}: {_overlap(calls, prefetch)}")
        for placed in collection.tables:
            size = f"{placed.table.rows} x {placed.table.dim}"
            lines.append(f"  {placed.table.name}: {size}, {placed.placement}, {_training(placed)}")
    for path, reason in found.unserved.items():
        lines.append(f"{path or 'model'}: not overlapped, and trained like a dense layer: {reason}")
    return "\n".join(lines) or "The model has no table modules."


def _overlap(calls: Counter[str | None], prefetch: int) -> str:
    if slow := [f"{reason} ({n} of {calls.total()} calls)" for reason, n in calls.items() if reason]:
        return f"not overlapped: {'; '.join(slow)}"
    if not prefetch:
        return "not overlapped: prefetch is 0"
    if not calls:
        return "not called yet; overlapped if the model passes it the batch's own jagged tensor"
    return f"overlapped ({calls.total()} calls)"


def _training(placed: PlacedTable) -> str:
    if not placed.parameter.requires_grad:
        return "frozen"
    if placed.sparse is not None:
        return f"sparse {placed.sparse.kind}"
    return f"dense gradient for {'the dense' if placed.lr is None else 'its own'} optimizer"
