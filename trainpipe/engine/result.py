"""The result of a pipeline's call, which users read as `pipeline.last_step`.

A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from trainpipe.comm.loss_weights import Losses, total


class Norms(NamedTuple):
    """The norms of a window's gradient, before clipping."""

    overall: Tensor
    by_table: dict[str, Tensor] | None


class Update(NamedTuple):
    """The outcome of closing a window: the optimizer stepped, or a NaN skipped it, or it had no rows."""

    stepped: bool = False
    skipped: bool = False
    norms: Norms | None = None


class Step:
    """The result of the last `progress` or `flush`. On a GPU, reading `loss` or `grad_norm` waits for it."""

    __slots__ = ("_loss", "_norms", "rows", "skipped", "step", "stepped", "stop_requested")

    def __init__(
        self,
        loss: Losses | None = None,
        rows: int = 0,
        step: int = 0,
        update: Update | None = None,
        stop_requested: bool = False,
    ) -> None:
        self._loss = loss
        self.rows = rows  # This counts the rows of this rank's batch.
        # Some rank has called `request_stop`. All ranks hear of that as the same window ends.
        self.stop_requested = stop_requested
        self.step = step  # This counts the optimizer steps so far.
        self.stepped, self.skipped, self._norms = update or Update()

    @property
    def loss(self) -> float | None:
        """The loss of the batch. If the model names its losses, this is their sum."""
        loss = total(self._loss)
        if loss is None:
            return None
        return float(loss)

    @property
    def losses(self) -> dict[str, float] | None:
        """The named losses that had any weight in the batch, or None if the model does not name them."""
        if isinstance(self._loss, dict):
            return {name: float(loss) for name, loss in self._loss.items()}
        return None

    @property
    def grad_norm(self) -> float | None:
        """The gradient's norm before clipping.

        It is None unless a window ended under an option that needs the norm, such as `clip_norm`.
        """
        if self._norms is None:
            return None
        return float(self._norms.overall)

    @property
    def table_grad_norms(self) -> dict[str, float] | None:
        """Each table's gradient norm over all its shards, or None unless `table_norms` computed them."""
        if self._norms is None or self._norms.by_table is None:
            return None
        return {name: float(norm) for name, norm in self._norms.by_table.items()}

    def __repr__(self) -> str:
        names = ("loss", "rows", "step", "stepped", "skipped", "grad_norm")
        return f"Step({', '.join(f'{name}={getattr(self, name)}' for name in names)})"
