"""Measures the time that a pipeline spends in each phase. Users read the result as `pipeline.stats`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import torch

PHASES = ("data", "copy", "exchange", "lookup", "dense", "update")

_OPTIONS = ("workers", "prefetch", "grad_accum", "enable_amp", "compile")
_ADVICE = {
    "data": "waiting for data; give the loader more {workers} or less to do",
    "copy": "copying batches; set {prefetch} above 0 or make the batches smaller",
    "exchange": "the exchange between ranks; raise {grad_accum} or even out the ranks' work",
    "lookup": "the table lookups; use fewer ids a row or narrower tables",
    "dense": "the dense network; try {enable_amp} or {compile}",
    "update": "the weight updates; raise {grad_accum} or the batch size",
}


class Span(NamedTuple):
    """A range of time that one phase spent on one batch; `hidden` if it ran beside the training thread."""

    phase: str
    batch: int
    start: float
    end: float
    hidden: bool


class Stats:
    """The time spent in each phase of training.

    `seconds[phase]` is what the training thread spent on a phase, and `hidden[phase]` ran beside it.

    These are host times. On a GPU they show what it costs to issue the work, not to run it, so there
    `bottleneck` goes by the device's own clock. It reads that by `record_event`, which records a CUDA event.
    """

    def __init__(self, record_event: Callable[[], Any] | None = None) -> None:
        self._record_event = record_event
        self._most_spans = 0
        # This totals the training thread's timed blocks, so that a block can leave out those inside it.
        self._timed_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._background_seconds = dict.fromkeys(PHASES, 0.0)
        self._on_device = None
        if self._record_event is not None:
            self._on_device = _DeviceTimes(self._record_event)
        self.batches = 0
        self._cached_ids = self._fetched_rows = 0
        self.spans: list[Span] = []

    @property
    def hidden(self) -> dict[str, float]:
        """The seconds of each phase that ran in the background, and so cost the training thread nothing."""
        # While the training thread waited for the loader thread, that one's work was not hidden.
        beside = dict(self._background_seconds)
        loading = beside["data"] + beside["copy"]
        share = 0.0
        if loading:
            share = max(0.0, 1 - self.seconds["data"] / loading)
        return beside | {"data": beside["data"] * share, "copy": beside["copy"] * share}

    @property
    def hit_rate(self) -> float | None:
        """The share of the ids looked up in cached tables for which no row had to be fetched."""
        if self._cached_ids:
            return max(0.0, 1 - self._fetched_rows / self._cached_ids)
        return None

    def count_cache(self, ids: int, fetched: int) -> None:
        """Count the ids that were looked up in cached tables, and the rows that had to be fetched."""
        self._cached_ids += ids
        self._fetched_rows += fetched

    def record_spans(self, limit: int = 100_000) -> None:
        """Keep the next `limit` timed ranges in `spans`."""
        self._most_spans = len(self.spans) + limit

    def timed(self, phase: str, batch: int, hidden: bool = False) -> _Range:
        """Return the context that times a block as this phase of the batch with this index."""
        return _Range(self, phase, batch, hidden)

    def add(self, phase: str, batch: int, start: float, end: float, hidden: bool, inner: float = 0.0) -> None:
        """Record a span. `inner` is the seconds of it that other spans have counted already."""
        seconds = end - start - inner
        if hidden:
            self._background_seconds[phase] += seconds
        else:
            self.seconds[phase] += seconds
        if len(self.spans) < self._most_spans:
            self.spans.append(Span(phase, batch, start, end, hidden))

    def bottleneck(self, spelling: Mapping[str, str] | None = None) -> str:
        """Name the slowest phase and what may help. `spelling` renames the options in that advice."""
        if self._on_device is None:
            seconds = self.seconds
        else:
            seconds = self._on_device.seconds()
        if not (total := sum(seconds.values())):
            return "No batch has run yet."
        phase = max(PHASES, key=seconds.__getitem__)
        names = {option: option for option in _OPTIONS} | dict(spelling or {})
        advice = _ADVICE[phase].format_map(names)
        return f"The bottleneck, at {seconds[phase] / total:.0%} of the time, is {advice}."

    def __str__(self) -> str:
        scale = 1000 / max(self.batches, 1)
        hidden = self.hidden
        lines = [
            f"{name:<10}{self.seconds[name] * scale:>9.3f}{hidden[name] * scale:>9.3f}" for name in PHASES
        ]
        if self.hit_rate is not None:
            lines.append(f"cache hit rate {self.hit_rate:.1%}")
        return "\n".join([f"{'ms a batch':<10}{'spent':>9}{'hidden':>9}", *lines])


class _DeviceTimes:
    """Measures how long a GPU's stream spent in each phase, running its work or waiting for it."""

    def __init__(self, record_event: Callable[[], Any]) -> None:
        self._record_event = record_event
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._open: list[str] = []  # The training thread is in these phases, the innermost last.
        # Each entry is an event and the phase that starts at it.
        self._events: deque[tuple[Any, str | None]] = deque()

    def enter(self, phase: str) -> None:
        self._open.append(phase)
        self._events.append((self._record_event(), phase))

    def leave(self) -> None:
        del self._open[-1:]
        self._events.append((self._record_event(), self._open[-1] if self._open else None))
        self._collect()

    def _collect(self) -> None:
        """Add up the phases that the device has finished by now, without waiting."""
        while len(self._events) > 1 and self._events[1][0].query() and self._events[0][0].query():
            start, phase = self._events.popleft()
            if phase is not None:
                self._seconds[phase] += start.elapsed_time(self._events[0][0]) / 1000

    def seconds(self) -> dict[str, float]:
        """Return the seconds of each phase, after waiting for the work that has been issued."""
        if self._events:
            self._events[-1][0].synchronize()
        self._collect()
        return self._seconds


class _Range:
    """Times a block, less the blocks timed inside it, and names it in torch.profiler."""

    __slots__ = ("_batch", "_hidden", "_label", "_phase", "_start", "_stats", "_timed_before")

    def __init__(self, stats: Stats, phase: str, batch: int, hidden: bool) -> None:
        self._stats = stats
        self._phase = phase
        self._batch = batch
        self._hidden = hidden
        self._label: Any = None

    def __enter__(self) -> None:
        # record_function costs microseconds even when no profiler is on.
        if torch.autograd.profiler._is_profiler_enabled:
            self._label = torch.profiler.record_function(f"trainpipe {self._phase} {self._batch}")
            self._label.__enter__()
        if self._stats._on_device is not None and not self._hidden:
            self._stats._on_device.enter(self._phase)
        self._timed_before = self._stats._timed_seconds
        self._start = perf_counter()

    def __exit__(self, *error: object) -> None:
        stats = self._stats
        end = perf_counter()
        inner = 0.0
        if not self._hidden:
            inner = stats._timed_seconds - self._timed_before
            stats._timed_seconds = self._timed_before + end - self._start
            if stats._on_device is not None:
                stats._on_device.leave()
        stats.add(self._phase, self._batch, self._start, end, self._hidden, inner)
        if self._label is not None:
            self._label.__exit__(None, None, None)
