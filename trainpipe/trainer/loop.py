"""The Trainer, which runs epochs and validations over a pipeline, and the base class of its callbacks.

It uses only the pipeline's public methods, so it drives `TrainPipelineSparseDist` and `TrainPipelineStaged`
alike.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from batches.containers import tree
from trainpipe.comm import ranks
from trainpipe.metrics import ClickMetrics
from trainpipe.models.base import ClickOutput
from trainpipe.trainer.display import Display, log, summary
from trainpipe.trainer.preemption import EXIT_CODE, on_sigterm
from trainpipe.trainer.state import MeanLoss, State

_VERSION = 1  # This is the version of `Trainer.state_dict`.
_END = object()  # This marks the end of an epoch's outputs, as None is a valid output.


class Callback:
    """Code for the Trainer to run at certain points of a fit. A subclass overrides the hooks that it needs.

    Each hook runs on every rank at the same point, so it may use collectives.
    """

    # A callback that loads the others from a checkpoint sets this. It then starts before them, and in all
    # other hooks it runs after them, so that what it saves includes the present step.
    restores_others = False

    def on_fit_start(self, trainer: Trainer) -> None:
        """Runs before the first batch."""

    def on_step(self, trainer: Trainer) -> None:
        """Runs after each optimizer step, and after any report and validation that fall on that step."""

    def on_report(self, trainer: Trainer, loss: float) -> None:
        """Runs every `report_every` steps, with all ranks' mean training loss since the last report."""

    def on_evaluate(self, trainer: Trainer, results: dict[str, Any]) -> None:
        """Runs after each validation, with its metrics."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Runs after each whole epoch and its validation."""

    def before_checkpoint(self, trainer: Trainer) -> None:
        """Runs before a checkpoint is begun. If it raises, none is written."""

    def on_checkpoint(self, trainer: Trainer) -> None:
        """Runs once a checkpoint is complete."""

    def on_preempted(self, trainer: Trainer) -> None:
        """Runs after SIGTERM on any rank, as soon as no accumulated gradients are pending.

        The process then exits, without `on_fit_end`.
        """

    def on_fit_end(self, trainer: Trainer) -> None:
        """Runs when the fit has ended without an error."""

    def close(self) -> None:
        """Runs last of all, also after an error. Other ranks may be gone, so it must use no collective."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must store for this callback, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a result of `state_dict`."""


class Trainer:
    """Trains, evaluates and predicts with a pipeline. Every rank must make the same calls.

    Args:
        pipeline: The pipeline that runs the model.
        callbacks: Their hooks run in this order, except that one which saves checkpoints comes last.
        metrics: A function that makes an object with `update(output)` and `compute() -> dict`. Without it, an
            evaluation gives the mean loss, and click metrics if the model's output is a ClickOutput.
        report_every: The number of optimizer steps after which the ranks add up their training losses.
    """

    def __init__(
        self,
        pipeline: Any,
        callbacks: Sequence[Callback] = (),
        *,
        metrics: Callable[[], Any] | None = None,
        report_every: int = 20,
    ) -> None:
        _require_positive(report_every=report_every)
        self.pipeline = pipeline
        self.callbacks = sorted(callbacks, key=_restores_others)
        self.state = State()
        self.training_data: Iterable[Any] | None = None  # It is set while a fit lasts.
        self._make_metrics = metrics
        self._report_every = report_every
        self._display: Display | None = None
        self._unreported = MeanLoss()  # This has the batches since the last `on_report`.
        self._agreed_to_stop = False

    def fit(
        self,
        train: Iterable[Any],
        validation: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        eval_every: int | None = None,
        progress: bool = True,
    ) -> State:
        """Train for `epochs` or `max_steps` optimizer steps, whichever ends first; with neither, one epoch.

        `validation` is evaluated every `eval_every` steps, after each epoch, and at `max_steps`.
        """
        _require_positive(epochs=epochs, max_steps=max_steps, eval_every=eval_every)
        if isinstance(validation, Iterator):
            raise ValueError(
                "validation is read many times, so it must be a loader or a list, not an iterator"
            )
        if epochs is None and max_steps is None:
            epochs = 1
        self.state = State()
        self._unreported = MeanLoss()
        self._display = None
        with ExitStack() as stack:
            self.training_data = train
            stack.callback(setattr, self, "training_data", None)
            stack.enter_context(self._mode(training=True))
            # Without checkpoints there is nothing to save, and no reason to outlive the signal.
            if any(map(_restores_others, self.callbacks)):
                stack.enter_context(on_sigterm(lambda: self.pipeline.request_stop()))
            if progress and ranks.rank() == 0:
                batches = operator.length_hint(train) or None
                self._display = stack.enter_context(closing(Display(batches)))
            for callback in self.callbacks:
                stack.callback(callback.close)
            for callback in sorted(self.callbacks, key=lambda callback: not _restores_others(callback)):
                callback.on_fit_start(self)
            self._agree_on_stopping()
            while not self._finished(max_steps) and (epochs is None or self.state.epoch < epochs):
                self._epoch(train, validation, max_steps, eval_every)
            self._call("on_fit_end")
        return self.state

    def _finished(self, max_steps: int | None) -> bool:
        """Return whether the fit must end now, in the middle of an epoch if need be."""
        # A wish to stop may be one rank's alone, and counts only once all ranks have heard it.
        stop = self.state.stop if ranks.world_size() == 1 else self._agreed_to_stop
        return stop or (max_steps is not None and self.state.step >= max_steps)

    def _epoch(self, train: Any, validation: Any, max_steps: int | None, eval_every: int | None) -> None:
        """Train until the epoch ends or the fit is finished."""
        state = self.state
        _set_epoch(train, state.epoch)
        with closing(self.pipeline.run(train)) as outputs:
            while self._train_batch(outputs):
                step = self.pipeline.last_step
                if not step.stepped:  # The optimizer did not step, as when gradients are accumulating.
                    self._exit_if_preempted(step)
                    continue
                state.step += 1
                on_interval = eval_every is not None and state.step % eval_every == 0
                validates = on_interval or state.step == max_steps
                if validates or state.step % self._report_every == 0:
                    self._report()
                if validates:
                    self._validate(validation)
                if self._display is not None:
                    self._display.stepped(state)
                self._call("on_step")
                self._exit_if_preempted(step)
                if self._finished(max_steps):
                    self._report()
                    return
        if not state.batch:
            cause = "an iterator runs once; pass a loader or a list" if state.epoch else "the data is empty"
            raise ValueError(f"epoch {state.epoch + 1} has no batch: {cause}")
        self._report()
        self._validate(validation)
        state.epoch += 1
        state.batch = 0
        if self._display is not None:
            self._display.epoch_ended(state)
        self._call("on_epoch_end")
        self._agree_on_stopping()

    def _exit_if_preempted(self, step: Any) -> None:
        """If some rank has received SIGTERM, let the callbacks save, and exit."""
        if getattr(step, "stop_requested", False):
            for callback in self.callbacks:
                if hasattr(callback, "on_preempted"):
                    callback.on_preempted(self)
            log.warning("stopping at step %d, as asked; resume to go on", self.state.step)
            raise SystemExit(EXIT_CODE)

    def _train_batch(self, outputs: Iterator[Any]) -> bool:
        """Train on the next batch. Return False if the epoch has ended."""
        with self.state.timer("train"):
            if next(outputs, _END) is _END:
                return False
        self.state.batch += 1
        self._unreported.add(self.pipeline.last_step)
        return True

    def _report(self) -> None:
        """Add up all ranks' training losses since the last report, and tell the callbacks their mean."""
        if not self._unreported.batches:
            return
        loss, rows = self._unreported.over_ranks()
        self._unreported = MeanLoss()
        self.state.rows += rows
        if loss is not None:
            self.state.add_loss(loss)
            log.debug("step %d: loss %.4f", self.state.step, loss)
            self._call("on_report", loss)
        self._agree_on_stopping()

    def _agree_on_stopping(self) -> None:
        """Make all ranks stop if a callback on any of them has set `state.stop`."""
        self._agreed_to_stop = any(ranks.gather(self.state.stop))
        self.state.stop = self._agreed_to_stop

    def _validate(self, validation: Iterable[Any] | None) -> None:
        """Evaluate the validation data, if there is any and this step has not been evaluated yet."""
        state = self.state
        already_done = state.evaluations and state.evaluations[-1]["step"] == state.step
        if validation is None or already_done:
            return
        with state.timer("evaluate"):
            results = {"step": state.step, "epoch": state.epoch + 1, **self.evaluate(validation)}
        # Every checkpoint carries all evaluations, so the long curve is left out.
        results.pop("calibration_curve", None)
        state.evaluations.append(results)
        log.info("epoch %d, step %d: validation %s", state.epoch + 1, state.step, summary(results))
        if self._display is not None:
            self._display.evaluated(state, results)
        self._call("on_evaluate", results)
        self._agree_on_stopping()

    def evaluate(self, data: Iterable[Any]) -> dict[str, Any]:
        """Return `loss`, `rows` and the metrics over all ranks' data. Every rank gets the same values."""
        mean_loss = MeanLoss()
        user_metrics = self._make_metrics() if self._make_metrics else None
        click_metrics = None
        for output in self._infer(data):
            mean_loss.add(self.pipeline.last_step)
            if output is not None and user_metrics is not None:
                user_metrics.update(output)
            elif isinstance(output, ClickOutput) and output.labels is not None:
                click_metrics = click_metrics or ClickMetrics()
                click_metrics.update(output.logits, output.labels, output.weights, output.groups)

        loss, rows = mean_loss.over_ranks()
        results: dict[str, Any] = {"loss": loss, "rows": rows}
        if user_metrics is not None:
            results.update(user_metrics.compute())
        # Computing is a collective, so a rank that had no batch must take part too.
        if any(ranks.gather(click_metrics is not None)):
            click_metrics = click_metrics or ClickMetrics()
            results.update(click_metrics.compute())
            # Unlike the mean over rows, the log loss honours the rows' weights.
            results["loss"] = results["logloss"]
        return results

    def predict(self, data: Iterable[Any]) -> list[Any]:
        """Return the model's output for each of this rank's batches, in order, on the CPU."""
        return [tree.to_device(output, "cpu") for output in self._infer(data) if output is not None]

    def _infer(self, data: Iterable[Any]) -> Iterator[Any]:
        with self._mode(training=False):
            yield from self.pipeline.run(data)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """Switch the model's mode for a block. Afterwards each module gets its own mode back."""
        model = self.pipeline.model
        before = [(module, module.training) for module in model.modules()]
        # A model that is training already is left alone, as the user may keep a frozen part in eval mode.
        if not (training and model.training):
            model.train(training)
        try:
            yield
        finally:
            for module, was_training in before:
                module.training = was_training

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, *args)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the fit and of the callbacks, as JSON values."""
        self._report()
        callbacks = {name: callback.state_dict() for name, callback in self._named_callbacks()}
        return {"version": _VERSION, "state": dataclasses.asdict(self.state), "callbacks": callbacks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Go on from a result of `state_dict`. A callback that was not saved keeps its present state."""
        if saved.get("version") != _VERSION or "state" not in saved:
            raise ValueError(f"the checkpoint holds no Trainer state of version {_VERSION}")
        self.state = State(**saved["state"])
        for name, callback in self._named_callbacks():
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
        log.info("resuming at step %d", self.state.step)

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        """Yield each callback with its name in a checkpoint: its class, and its number within that class."""
        counts: Counter[type] = Counter()
        for callback in self.callbacks:
            kind = type(callback)
            yield f"{kind.__name__} {counts[kind]}", callback
            counts[kind] += 1


def _restores_others(callback: Callback) -> bool:
    return getattr(callback, "restores_others", False)  # A callback need not derive from Callback.


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader, its sampler and its dataset which epoch begins, if they want to know."""
    for part in (loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def _require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
