"""Two callbacks that go by validation: one stops early on the best weights, and one lowers the rates."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from trainpipe.tables.shard import table_optimizer
from trainpipe.trainer.best import BestWeights
from trainpipe.trainer.callbacks import Checkpoints
from trainpipe.trainer.display import log
from trainpipe.trainer.loop import Callback, Trainer

# Normalised entropy is the log loss over that of the best constant. Above this, a model is no better.
_NEARLY_CONSTANT = 0.99


class EarlyStopping(Callback):
    """Stops after `patience` evaluations in a row without a better `metric`, and ends on the best weights.

    Higher is better for an AUC or a ranking metric and lower for the rest, unless `maximize` says otherwise.
    The best weights go to disk: beside the checkpoints of a Checkpoints callback, or else under TMPDIR.

    A click model may sit at the score of a constant for many epochs before it finds how features interact.
    While its best evaluation is no better than that, it gets `plateau_patience` evaluations instead. Such a
    model goes on to improve in jumps, so afterwards its patience is twice the length of that plateau, up to
    `plateau_patience`.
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
        self.metric = metric
        self.patience = patience
        self.min_delta = min_delta
        self.plateau_patience = plateau_patience
        if maximize is None:
            maximize = metric.endswith("auc") or metric.startswith(("hr@", "ndcg@")) or metric == "mrr"
        self._sign = 1
        if maximize:
            self._sign = -1
        self._weights: BestWeights | None = None
        self.reset()

    def reset(self) -> None:
        self.best: dict[str, Any] | None = None  # This is the best evaluation, with its "step" and "epoch".
        self._waited = 0  # This counts the evaluations since the last gain of more than `min_delta`.
        self._plateau_length = 0  # This counts those at which the best was no better than a constant.

    def on_fit_start(self, trainer: Trainer) -> None:
        folders = (callback.folder for callback in trainer.callbacks if isinstance(callback, Checkpoints))
        self._weights = BestWeights(next(folders, None))
        if not trainer.state.evaluations:  # Otherwise the state has just come from a checkpoint.
            self.reset()

    def on_evaluate(self, trainer: Trainer, results: dict[str, Any]) -> None:
        if self.metric not in results:
            raise ValueError(f"cannot stop on {self.metric!r}: the evaluation gives {', '.join(results)}")
        if (value := results[self.metric]) is None:
            return
        gain = math.inf
        if self.best is not None:
            gain = self._sign * (self.best[self.metric] - value)
        self._waited += 1
        if gain > self.min_delta and math.isfinite(value):
            self._waited = 0
        if gain > 0 and math.isfinite(value):
            self.best = results
            self._keep(trainer)
        self._plateau_length += self._on_plateau()
        if self._waited >= self._patience_now():
            log.info("stopping: no better %s in %d evaluations", self.metric, self._waited)
            trainer.state.stop = True

    def _patience_now(self) -> int:
        earned = min(2 * self._plateau_length, self.plateau_patience)
        if self._on_plateau():
            earned = self.plateau_patience
        return max(self.patience, earned)

    def _on_plateau(self) -> bool:
        """Return whether the best evaluation so far is of a click model that is no better than a constant."""
        if self.best is None or self.best.get("auc_interval") is None:
            return False
        auc_may_be_chance = self.best["auc_interval"][0] <= 0.5
        return bool(self.best["normalized_entropy"] > _NEARLY_CONSTANT or auc_may_be_chance)

    def _keep(self, trainer: Trainer) -> None:
        assert self._weights is not None and self.best is not None
        self._weights.keep(trainer.pipeline.model, self.best["step"])

    def on_checkpoint(self, trainer: Trainer) -> None:
        if self._weights is not None and self.best is not None:
            self._weights.drop_others(self.best["step"])

    def on_fit_end(self, trainer: Trainer) -> None:
        if self._weights is not None and self.best is not None:
            self._weights.restore(trainer.pipeline.model, self.best["step"])
            log.info("back to the weights of step %d", self.best["step"])

    def close(self) -> None:
        if self._weights is not None:
            self._weights.close()
            self._weights = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self._waited, "plateau": self._plateau_length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self._waited = state["waited"]
        self._plateau_length = state.get("plateau", 0)


class ReduceOnPlateau(Callback):
    """Multiplies the dense and the tables' rates by `factor` after each evaluation that is not the best yet.

    It goes by the metric of `stopping`, and must follow that among the callbacks. Checkpoints hold the rates.
    """

    def __init__(self, stopping: EarlyStopping, factor: float = 0.5) -> None:
        if not 0 < factor < 1:
            raise ValueError(f"factor must lie between 0 and 1, not {factor}")
        self._stopping = stopping
        self._factor = factor

    def on_evaluate(self, trainer: Trainer, results: dict[str, Any]) -> None:
        best = self._stopping.best
        pipeline = trainer.pipeline
        if best is None or best["step"] == results["step"]:
            return
        groups = []
        if pipeline.engine.optimizer is not None:
            groups += pipeline.engine.optimizer.param_groups
        with suppress(ValueError):  # It raises if no table has an optimizer of its own.
            groups += table_optimizer(pipeline.model).param_groups
        for group in groups:
            group["lr"] *= self._factor
