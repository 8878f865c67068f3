"""A pipeline's timed ranges as a file for Perfetto (ui.perfetto.dev) or chrome://tracing."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainpipe.stats import PHASES, Span

__all__ = ["write_trace"]

_VERSION = 1


def lanes(spans: Sequence[Span]) -> dict[str, list[Span]]:
    """A lane for each phase, and below it one for the work of that phase that ran in the background."""
    found: dict[str, list[Span]] = {}
    for span in sorted(spans, key=lambda span: (PHASES.index(span.phase), span.hidden, span.start)):
        found.setdefault(f"{span.phase} (hidden)" if span.hidden else span.phase, []).append(span)
    return found


def write_trace(path: str | os.PathLike[str], *ranks: Sequence[Span]) -> None:
    """Pass `pipeline.stats.spans`, or several ranks' spans in rank order."""
    # Ranks on one machine share the clock. Across machines, only lengths and order within a rank compare.
    origin = min((span.start for spans in ranks for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(ranks):
        events.append({"ph": "M", "pid": rank + 1, "name": "process_name", "args": {"name": f"rank {rank}"}})
        used = lanes(spans)  # a phase that had no work, such as one process's exchange, keeps its lane
        names = [
            name for phase in PHASES for name in (phase, f"{phase} (hidden)") if name == phase or name in used
        ]
        for index, name in enumerate(names):
            place = {"pid": rank + 1, "tid": (rank + 1) * 100 + index}
            events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": name}})
            events.append({"ph": "M", **place, "name": "thread_sort_index", "args": {"sort_index": index}})
            events += [{**place, **_event(span, origin)} for span in used.get(name, [])]
    content = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": _VERSION}}
    Path(path).write_text(json.dumps(content))


def _event(span: Span, origin: float) -> dict[str, Any]:
    start, end = (round((moment - origin) * 1e6) for moment in (span.start, span.end))
    named = {"name": f"{span.phase} {span.batch}", "cat": span.phase, "args": {"batch": span.batch}}
    return {"ph": "X", "ts": start, "dur": end - start, **named}
