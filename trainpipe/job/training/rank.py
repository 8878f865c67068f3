"""Runs one rank's part of a training job: it builds the model, fits it, tests it and saves it.

`launch.py` calls `train` on every rank with the same plan. Rank 0 also writes the metrics and the report.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import torch

import trainpipe
from trainpipe import checkpoint
from trainpipe.comm import ranks
from trainpipe.job.planning import tables
from trainpipe.job.planning.plan import Plan, Setup
from trainpipe.job.planning.settings import JobError
from trainpipe.job.reporting.checks import score_warnings
from trainpipe.job.reporting.outcome import Outcome
from trainpipe.job.reporting.report import write_report
from trainpipe.job.runs.folder import RunFolder, write_json
from trainpipe.job.runs.transfer import replacing
from trainpipe.job.training.network import build_model, save_weights
from trainpipe.job.training.refit import passes_after, refit
from trainpipe.job.training.tasks import task_of
from trainpipe.job.training.warm_start import warm_start
from trainpipe.models import ClickModel
from trainpipe.pipeline import Pipeline
from trainpipe.tables.shard import placement
from trainpipe.timeline import write_trace
from trainpipe.trainer import Callback, Checkpoints, TensorBoard, Trainer


def train(plan: Plan) -> Outcome:
    """Run the planned job on this rank, and return its results. Every rank must call it."""
    settings = plan.settings
    device = trainpipe.init_distributed(settings.device)
    with build_pipeline(plan, device) as pipeline:
        # The same draws on every rank would drop the same units in each part of a batch.
        torch.manual_seed(settings.seed + ranks.rank())
        resumes = plan.resume and plan.folder and checkpoint.latest(plan.folder.checkpoints)
        if settings.init is not None and not resumes:
            warm_start(pipeline, RunFolder(settings.init))
        task = task_of(plan, pipeline)
        timings = _Timings(plan)
        training, validation = task.loaders
        trainer = Trainer(
            pipeline,
            [task.stopping, *task.callbacks, timings, *_writing_callbacks(plan)],
            metrics=task.metrics,
        )
        state = trainer.fit(training, validation, epochs=task.epochs, eval_every=settings.eval_every)
        fit_summary = task.fit_summary(trainer)
        passes = passes_after(state, task.stopping.best)
        refit(pipeline, task.refit_on_validation(), passes, settings)
        results = trainer.evaluate(task.test())
        refit(pipeline, task.refit_on_test(), passes, settings)
        metrics = {
            "warnings": plan.warnings + score_warnings(results),
            "notes": plan.notes,
            "tested_on": plan.data.tested_on,
            "rows": plan.schema.rows,
            "train_rows": fit_summary["train_rows"],
            "steps": state.step,
            "validation": task.stopping.best,
            "test": results,
            "importance": fit_summary["importance"],
        }
        if plan.matches:
            metrics["joins"] = plan.matches
        table_placement = placement(pipeline.model)
        outcome = Outcome(
            metrics, state.samples_per_second, timings.table, timings.bottleneck, table_placement
        )
        spans = ranks.gather(timings.spans)
        if plan.folder is not None:
            check_only_writer(plan.folder)
            save_weights(pipeline.model, plan.folder.model)
    if ranks.rank() == 0 and plan.trace is not None:
        with replacing(plan.trace) as partial_trace:
            write_trace(partial_trace, *spans)
    if ranks.rank() == 0 and plan.folder is not None:
        write_report(plan, outcome, state, spans[0])
        write_json(plan.folder.metrics, metrics)
    return outcome


def build_pipeline(plan: Setup, device: torch.device) -> Pipeline:
    """Build and shard the model, and return the pipeline that trains it, in stages if the settings ask."""
    settings = plan.settings
    model = build_model(plan.schema, settings)
    assert settings.lr is not None  # The plan has filled it in.
    adam = partial(torch.optim.Adam, lr=settings.lr, fused=True)
    options: dict[str, Any] = {"enable_amp": settings.amp, "grad_accum": settings.grad_accum}
    options |= {"staleness": settings.staleness, "compile": settings.compile}
    options["wire_dtype"] = settings.wire_dtype and getattr(torch, settings.wire_dtype)
    if isinstance(model, ClickModel) and (plan.schema.weight or len(plan.schema.targets) > 1):
        options["loss_weight"] = model.loss_weight
    if settings.stages == 1:
        dense = tables.dense_parameters(model)
        sharded = tables.shard(model, plan.schema, settings, device)
        return trainpipe.TrainPipelineSparseDist(sharded, adam(dense), device, **options)

    from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged

    assert isinstance(model, ClickModel)
    # The model's `front` looks up the embeddings. Its dense `layers` are divided among the stages.
    staged = StagedModel(
        model.layers,
        Topology(pipe=settings.stages),
        model.loss,
        balance="parameters",
        front=tables.shard(model.front, plan.schema, settings, device),
        unpack=lambda batch: (batch, dataclasses.replace(batch, sparse=None)),
    )
    stage_parameters = [
        parameter for name, parameter in staged.named_parameters() if not name.startswith("front.")
    ]
    return TrainPipelineStaged(
        staged, adam(stage_parameters), device, micro_batches=2 * settings.stages, **options
    )


def _writing_callbacks(plan: Plan) -> list[Callback]:
    """Return the callbacks that write curves and checkpoints into the run's folder, if it has one."""
    if plan.folder is None:
        return []
    checkpoints = Checkpoints(plan.folder.checkpoints, plan.settings.checkpoint_every, resume=plan.resume)
    return [TensorBoard(plan.folder.tensorboard), _OnlyWriter(plan.folder), checkpoints]


def check_only_writer(folder: RunFolder) -> None:
    """Raise a JobError on every rank if another run has taken over the folder.

    That can happen to a folder behind a URL, because an object store has no locks.
    """
    refusal = None
    if ranks.rank() == 0:
        try:
            folder.check_not_taken_over()
        except (JobError, OSError) as error:
            refusal = str(error)
    if (refusal := ranks.gather(refusal)[0]) is not None:
        raise JobError(refusal)


class _OnlyWriter(Callback):
    """A callback that stops the job before a checkpoint, if another run has taken over its folder."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def before_checkpoint(self, trainer: Trainer) -> None:
        check_only_writer(self._folder)


# The advice on a bottleneck names the pipeline's keywords. These are the flags to name in their place.
_FLAGS = {"workers": "--workers", "grad_accum": "--grad-accum", "enable_amp": "--amp", "compile": "--compile"}


class _Timings(Callback):
    """A callback that keeps the pipeline's timings at the end of the fit, before the test adds to them.

    It also stops the job when the loss is no longer finite.
    """

    def __init__(self, plan: Plan) -> None:
        # The report draws only a few batches, while --trace wants the spans of many.
        self._most_spans = 2_000
        if plan.trace is not None:
            self._most_spans = 200_000

    def on_fit_start(self, trainer: Trainer) -> None:
        trainer.pipeline.stats.record_spans(self._most_spans)

    def on_report(self, trainer: Trainer, loss: float) -> None:
        if not loss < float("inf"):
            raise JobError(f"the loss is {loss} at step {trainer.state.step}; lower --lr and --table-lr")

    def on_fit_end(self, trainer: Trainer) -> None:
        stats = trainer.pipeline.stats
        self.table = str(stats)
        self.bottleneck = stats.bottleneck(_FLAGS)
        self.spans = list(stats.spans)
