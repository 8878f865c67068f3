"""What a call of the pipeline did."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Update(NamedTuple):
    """What closing a window came to."""

    stepped: bool = False
    skipped: bool = False
    norm: Tensor | None = None


class Step:
    """What the last `progress` or `flush` did. On a GPU, reading `loss` or `grad_norm` waits for it."""

    __slots__ = ("_loss", "_norm", "rows", "skipped", "step", "stepped")

    def __init__(
        self, loss: Tensor | None = None, rows: int = 0, step: int = 0, update: Update | None = None
    ) -> None:
        self._loss, self.rows = loss, rows  # of this rank's batch
        self.step = step  # optimizer steps so far
        self.stepped, self.skipped, self._norm = update or Update()

    @property
    def loss(self) -> float | None:
        return None if self._loss is None else float(self._loss)

    @property
    def grad_norm(self) -> float | None:
        """Before clipping. None unless a window ended under `clip_norm`, `skip_nonfinite` or float16."""
        return None if self._norm is None else float(self._norm)

    def __repr__(self) -> str:
        names = ("loss", "rows", "step", "stepped", "skipped", "grad_norm")
        return f"Step({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
