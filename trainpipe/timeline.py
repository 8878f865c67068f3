"""Writes the timed spans of a pipeline's `stats` as a trace for Perfetto (ui.perfetto.dev) or chrome://tracing.

Each rank appears as a process, and each phase of a `progress()` call as a lane of it. Work that ran hidden
behind other work, such as reading on the loader thread, gets a second lane below its phase's.
"""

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
    """Group the spans by the name of their lane, with the lanes in the order in which they are drawn."""
    by_lane: dict[str, list[Span]] = {}
    for span in sorted(spans, key=lambda span: (PHASES.index(span.phase), span.hidden, span.start)):
        name = _hidden_lane(span.phase) if span.hidden else span.phase
        by_lane.setdefault(name, []).append(span)
    return by_lane


def _hidden_lane(phase: str) -> str:
    return f"{phase} (hidden)"


def write_trace(path: str | os.PathLike[str], *ranks: Sequence[Span]) -> None:
    """Write a trace of `pipeline.stats.spans`, or of several ranks' spans, given in rank order."""
    # Ranks on one machine share the clock. Across machines, only lengths and order within a rank compare.
    origin = min((span.start for spans in ranks for span in spans), default=0.0)
    events = []
    for rank, spans in enumerate(ranks):
        events += _events_of_rank(rank, spans, origin)
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": _VERSION}}
    Path(path).write_text(json.dumps(trace))


def _events_of_rank(rank: int, spans: Sequence[Span], origin: float) -> list[dict[str, Any]]:
    """Return one rank's events in Chrome's trace format, where "M" names something and "X" is a span."""
    by_lane = lanes(spans)
    lane_names = []
    for phase in PHASES:
        # A phase keeps its lane even if it had no work, as the exchange of a single process has none.
        lane_names.append(phase)
        if _hidden_lane(phase) in by_lane:
            lane_names.append(_hidden_lane(phase))

    # The viewers treat the id 0 specially, and need each lane's id to be unique over all processes.
    process = rank + 1
    events = [{"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"rank {rank}"}}]
    for index, name in enumerate(lane_names):
        lane = {"pid": process, "tid": process * 100 + index}
        events.append({"ph": "M", **lane, "name": "thread_name", "args": {"name": name}})
        events.append({"ph": "M", **lane, "name": "thread_sort_index", "args": {"sort_index": index}})
        events += [{**lane, **_span_event(span, origin)} for span in by_lane.get(name, [])]
    return events


def _span_event(span: Span, origin: float) -> dict[str, Any]:
    start_microseconds = round((span.start - origin) * 1e6)
    end_microseconds = round((span.end - origin) * 1e6)
    return {
        "ph": "X",
        "ts": start_microseconds,
        "dur": end_microseconds - start_microseconds,
        "name": f"{span.phase} {span.batch}",
        "cat": span.phase,
        "args": {"batch": span.batch},
    }
