"""The steps and the skips so far, and the loss scale that follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000  # as in torch.amp.GradScaler


class Counters:
    """The same on every rank."""

    def __init__(self, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.steps = self.skipped = self.skipped_in_a_row = self._steps_at_scale = 0
        self.loss_scale = _FIRST_SCALE if scales_loss else 1.0

    def count_step(self) -> None:
        self.steps += 1
        self.skipped_in_a_row = 0
        if self.scales_loss:
            self._steps_at_scale += 1
            if self._steps_at_scale == _GROWTH_INTERVAL:
                self.loss_scale, self._steps_at_scale = self.loss_scale * 2, 0

    def count_skip(self) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1
        if self.scales_loss:
            self.loss_scale, self._steps_at_scale = self.loss_scale / 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "steps_at_scale": self._steps_at_scale,
            "loss_scale": self.loss_scale if self.scales_loss else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.skipped = state["steps"], state["skipped"]
        self.skipped_in_a_row, self._steps_at_scale = state["skipped_in_a_row"], state["steps_at_scale"]
        if state["loss_scale"] is not None:
            self.loss_scale = state["loss_scale"]
