"""The counters and curves of a fit, which callbacks read and checkpoints store, and a running mean loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from trainpipe.comm import ranks

_MOST_POINTS = 2000  # The curve of losses has at most this many points.
_MOST_UNREAD = 256  # MeanLoss reads its losses from the device once this many have piled up.


@dataclass
class State:
    """How far a fit has come. It is the same on every rank, apart from the timers.

    At each *report*, which comes every `report_every` steps, the ranks add up their rows and losses.

    Attributes:
        epoch: The number of finished epochs.
        step: The number of optimizer steps.
        batch: The number of batches that have run in this epoch.
        rows: The rows that all ranks have trained on, as of the last report.
        losses: For each report, its step and the mean training loss since the one before.
        evaluations: For each validation, its metrics, with "step" and "epoch".
        seconds: The time spent to "train", to "evaluate" and to "checkpoint".
        stop: Set this on any rank to end the fit at the next report.
    """

    epoch: int = 0
    step: int = 0
    batch: int = 0
    rows: int = 0
    losses: list[list[float]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    stop: bool = False

    @property
    def samples_per_second(self) -> float:
        """The rows that all ranks have trained on, for each second of training."""
        return self.rows / self.seconds["train"] if self.seconds.get("train") else 0.0

    def add_loss(self, loss: float) -> None:
        """Add a point to the curve. Every checkpoint carries that, so a long one has its points averaged."""
        self.losses.append([self.step, loss])
        if len(self.losses) > _MOST_POINTS:
            older = self.losses[:_MOST_POINTS]
            merged = []
            for (_, first_loss), (step, second_loss) in zip(older[::2], older[1::2], strict=True):
                merged.append([step, (first_loss + second_loss) / 2])
            self.losses[:_MOST_POINTS] = merged

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds[name]`."""
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + perf_counter() - start


class MeanLoss:
    """The mean loss of some batches, weighted by rows. It reads losses late, as each read waits for a GPU."""

    def __init__(self) -> None:
        self.batches = 0
        self._unread: list[Any] = []
        self._rows = 0
        self._rows_with_loss = 0
        self._total = 0.0

    def add(self, step: Any) -> None:
        """Add a batch, given the pipeline's `last_step` after it."""
        self.batches += 1
        self._unread.append(step)
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        for step in self._unread:
            self._rows += step.rows
            if step.rows and step.loss is not None and not step.skipped:
                self._rows_with_loss += step.rows
                self._total += step.loss * step.rows
        self._unread.clear()

    def over_ranks(self) -> tuple[float | None, int]:
        """Return all ranks' mean loss, or None if no batch had a loss, and their number of rows."""
        self._read()
        of_ranks = ranks.gather((self._rows, self._rows_with_loss, self._total))
        rows, rows_with_loss, total = (sum(column) for column in zip(*of_ranks, strict=True))
        mean = total / rows_with_loss if rows_with_loss else None
        return mean, rows
