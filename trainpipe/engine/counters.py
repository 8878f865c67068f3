"""Counts the optimizer steps that were taken and skipped, and adjusts the loss scale by them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# These are torch.amp.GradScaler's defaults.
_FIRST_SCALE = 65536.0
_GROWTH_INTERVAL = 2000


class Counters:
    """Counts steps and skips, and adjusts the loss scale as GradScaler does. All ranks count the same."""

    def __init__(self, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.steps = self.skipped = self.skipped_in_a_row = self._steps_at_scale = 0
        self.loss_scale = 1.0
        if scales_loss:
            self.loss_scale = _FIRST_SCALE

    def count_step(self) -> None:
        self.steps += 1
        self.skipped_in_a_row = 0
        if self.scales_loss:
            self._steps_at_scale += 1
            if self._steps_at_scale == _GROWTH_INTERVAL:
                self.loss_scale *= 2
                self._steps_at_scale = 0

    def count_skip(self) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1
        if self.scales_loss:
            self.loss_scale /= 2
            self._steps_at_scale = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "steps_at_scale": self._steps_at_scale,
            "loss_scale": self.loss_scale if self.scales_loss else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        self.skipped = state["skipped"]
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self._steps_at_scale = state["steps_at_scale"]
        if state["loss_scale"] is not None:
            self.loss_scale = state["loss_scale"]
