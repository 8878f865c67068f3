"""How far a fit has come."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from trainpipe.comm import ranks

_MOST_POINTS = 2000


@dataclass
class State:
    """The same on every rank, timers apart. Set `stop` on any rank to end the fit at the next report."""

    epoch: int = 0  # finished epochs
    step: int = 0  # optimizer steps
    batch: int = 0  # within the epoch
    rows: int = 0  # trained, on all ranks, as of the last report
    losses: list[list[float]] = field(default_factory=list)  # [step, mean training loss since the last]
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # metrics, with "step" and "epoch"
    seconds: dict[str, float] = field(default_factory=dict)  # "train", "evaluate", "checkpoint"
    stop: bool = False

    @property
    def samples_per_second(self) -> float:
        return self.rows / self.seconds["train"] if self.seconds.get("train") else 0.0

    def add_loss(self, loss: float) -> None:
        self.losses.append([self.step, loss])
        if len(self.losses) > _MOST_POINTS:  # every checkpoint carries the curve
            older = self.losses[:_MOST_POINTS]
            pairs = zip(older[::2], older[1::2], strict=True)
            self.losses[:_MOST_POINTS] = [[second[0], (first[1] + second[1]) / 2] for first, second in pairs]

    @contextmanager
    def timer(self, name: str) -> Iterator[None]:
        """Adds the block's time to `seconds[name]`."""
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + perf_counter() - start


class MeanLoss:
    """The mean by rows of some batches' losses. It reads them late, as each reading makes a GPU wait."""

    def __init__(self) -> None:
        self.batches = 0
        self._unread: list[Any] = []
        self._rows, self._scored, self._total = 0, 0, 0.0

    def add(self, step: Any) -> None:
        """Takes a pipeline's `last_step`."""
        self.batches += 1
        self._unread.append(step)
        if len(self._unread) >= 256:
            self._read()

    def _read(self) -> None:
        for step in self._unread:
            self._rows += step.rows
            if step.rows and step.loss is not None and not step.skipped:
                self._scored += step.rows
                self._total += step.loss * step.rows
        self._unread.clear()

    def over_ranks(self) -> tuple[float | None, int]:
        """The mean, and the number of rows."""
        self._read()
        parts = ranks.gather((self._rows, self._scored, self._total))
        rows, scored, total = (sum(column) for column in zip(*parts, strict=True))
        return total / scored if scored else None, rows
