"""Early stopping that keeps the best weights."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from trainpipe import checkpoint
from trainpipe.comm import ranks
from trainpipe.trainer.callbacks import Checkpoints
from trainpipe.trainer.display import log
from trainpipe.trainer.loop import Callback, Trainer

_NEARLY_CONSTANT = 0.99  # in normalised entropy


class EarlyStopping(Callback):
    """Stops after `patience` evaluations in a row without a better `metric`, and ends on the best weights.

    Higher is better for an AUC and lower for the rest, unless `maximize` says otherwise. The best weights are
    held in host memory, and beside the checkpoints if the trainer has a Checkpoints callback.

    A click model may sit at the score of a constant for many epochs before it finds how features interact.
    While its best evaluation is no better than that, it gets `plateau_patience` evaluations instead. It then
    goes on to learn in steps, so afterwards it may wait twice as long as that took, up to the same limit.
    """

    def __init__(
        self,
        metric: str = "loss",
        patience: int = 3,
        min_delta: float = 0.0,
        maximize: bool | None = None,
        plateau_patience: int = 20,
    ) -> None:
        if patience < 1:
            raise ValueError(f"patience must be at least 1, not {patience}")
        self.metric, self.patience, self.min_delta = metric, patience, min_delta
        self.plateau_patience = plateau_patience
        self._sign = -1 if (metric.endswith("auc") if maximize is None else maximize) else 1
        self._folder: Path | None = None
        self.reset()

    def reset(self) -> None:
        self.best: dict[str, Any] | None = None  # the evaluation, with its "step" and "epoch"
        self._waited = 0
        self._plateau = 0  # evaluations that ended with no better best than a constant
        self._weights: dict[str, Tensor] | None = None

    def on_fit_start(self, trainer: Trainer) -> None:
        self._folder = next((c.folder for c in trainer.callbacks if isinstance(c, Checkpoints)), None)
        if not trainer.state.evaluations:  # else the state has just come from a checkpoint
            self.reset()

    def on_evaluate(self, trainer: Trainer, results: dict[str, Any]) -> None:
        if self.metric not in results:
            raise ValueError(f"cannot stop on {self.metric!r}: the evaluation gives {', '.join(results)}")
        if (value := results[self.metric]) is None:
            return
        gain = math.inf if self.best is None else self._sign * (self.best[self.metric] - value)
        self._waited = 0 if gain > self.min_delta and math.isfinite(value) else self._waited + 1
        if gain > 0 and math.isfinite(value):
            self.best = results
            self._keep(trainer)
        self._plateau += self._on_plateau()
        if self._waited >= self._patience_now():
            log.info("stopping: no better %s in %d evaluations", self.metric, self._waited)
            trainer.state.stop = True

    def _patience_now(self) -> int:
        earned = (
            self.plateau_patience if self._on_plateau() else min(2 * self._plateau, self.plateau_patience)
        )
        return max(self.patience, earned)

    def _on_plateau(self) -> bool:
        if self.best is None or self.best.get("auc_interval") is None:
            return False
        return bool(self.best["normalized_entropy"] > _NEARLY_CONSTANT or self.best["auc_interval"][0] <= 0.5)

    def _keep(self, trainer: Trainer) -> None:
        self._weights = None  # one copy of the tables at a time
        self._weights = checkpoint.gather(trainer.pipeline.model)
        if self._folder is not None and ranks.rank() == 0:
            from safetensors.torch import save_file

            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._folder / "best.partial"
            save_file(self._weights, partial, {"version": "1"})
            os.replace(partial, self._file())

    def _file(self) -> Path:
        """Named by step: a resumed run needs the best as of its checkpoint, not one found after it."""
        assert self._folder is not None and self.best is not None
        return self._folder / f"best-{self.best['step']}.safetensors"

    def on_checkpoint(self, trainer: Trainer) -> None:
        if self._folder is not None and self.best is not None and ranks.rank() == 0:
            for file in set(self._folder.glob("best-*.safetensors")) - {self._file()}:
                file.unlink()

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.best is None:
            return
        if self._weights is None:
            from safetensors.torch import load_file

            self._weights = load_file(self._file())
        checkpoint.scatter(trainer.pipeline.model, self._weights)
        self._weights = None
        log.info("back to the weights of step %d", self.best["step"])

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self._waited, "plateau": self._plateau}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self._waited, self._weights = state["best"], state["waited"], None
        self._plateau = state.get("plateau", 0)
