"""Computes the positions of the lines, ticks and bars in the report's charts.

The template, report.html, draws them as SVG, so the report needs no script.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from trainpipe.stats import Span
from trainpipe.timeline import lanes

Points = Sequence[Sequence[float]]

# These are the edges of a line chart's plot, and of the timeline's lanes, in SVG units.
_LEFT = 48
_RIGHT = 350
_TOP = 10
_BOTTOM = 190
_LANE_LEFT = 130
_LANE_WIDTH = 960
_TIMELINE_BATCHES = 8  # The timeline shows this many batches.
_NARROWEST_BAR = 0.6  # A shorter phase is drawn this wide, so that it stays visible.


def line_chart(series: dict[str, Points], square: bool = False) -> dict[str, Any] | None:
    """Lay out a line for each named series, or return None if there are no points.

    With `square`, both axes have the same range and the diagonal is drawn.
    """
    if not (points := [point for line in series.values() for point in line]):
        return None
    xs = [point[0] for point in points]
    ys = [point[1] for point in points]
    if square:
        x_ticks = _ticks(0, max(xs + ys))
        y_ticks = x_ticks
    else:
        x_ticks = _ticks(0, max(xs))
        y_ticks = _ticks(min(ys), max(ys))

    def x(value: float) -> float:
        return round(_LEFT + (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (_BOTTOM - _TOP), 1)

    return {
        "box": (_LEFT, _RIGHT, _TOP, _BOTTOM),
        "x_ticks": [(x(tick), f"{tick:,.10g}") for tick in x_ticks],
        "y_ticks": [(y(tick), f"{tick:.6g}") for tick in y_ticks],
        "lines": {
            name: [(x(a), y(b), f"{a:.4g}, {b:.4f}") for a, b in line] for name, line in series.items()
        },
        "diagonal": square,
    }


def _ticks(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that enclose the range."""
    if high - low < 1e-4:  # A flat line needs some range around it. An axis from 0 still starts there.
        low -= 0.01 * bool(low)
        high += 0.01
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    # The limit is five steps, and a little more for rounding errors.
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
    return [round(step * i, 10) for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


def timeline_chart(spans: Sequence[Span]) -> dict[str, Any] | None:
    """Lay out the phases of a few batches as bars, in rows called lanes. A span is one phase of one batch.

    The first batches are untypical, and are skipped.
    """
    starts: dict[int, float] = {}
    for span in spans:
        if span.phase == "dense":
            starts.setdefault(span.batch, span.start)
    if not starts:
        return None
    moments = [*sorted(starts.values()), max(span.end for span in spans)]
    first = min(_TIMELINE_BATCHES // 2, max(0, len(moments) - 1 - _TIMELINE_BATCHES))
    start = moments[first]
    end = moments[min(first + _TIMELINE_BATCHES, len(moments) - 1)]

    def x(moment: float) -> float:
        return round(_LANE_LEFT + (min(max(moment, start), end) - start) / (end - start) * _LANE_WIDTH, 1)

    visible = lanes([span for span in spans if span.end > start and span.start < end])

    def bar(span: Span) -> tuple[float, float, int, float]:
        """Return the bar's left edge, width, batch and milliseconds."""
        width = max(x(span.end) - x(span.start), _NARROWEST_BAR)
        return x(span.start), width, span.batch, (span.end - span.start) * 1e3

    bars = {name: [bar(span) for span in lane] for name, lane in visible.items()}
    ticks = [tick for tick in _ticks(0, (end - start) * 1e3) if start + tick / 1e3 <= end]
    return {"lanes": bars, "ticks": [(x(start + tick / 1e3), f"{tick:g} ms") for tick in ticks]}
