"""One rank's part in a training job."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any

import torch

import trainpipe
from batches import ClickLoader
from trainpipe import checkpoint
from trainpipe.comm import ranks
from trainpipe.job.checks import score_warnings
from trainpipe.job.data import Selection
from trainpipe.job.folder import write_json
from trainpipe.job.importance import column_importance
from trainpipe.job.network import build_model, save_weights
from trainpipe.job.outcome import Outcome
from trainpipe.job.plan import Plan
from trainpipe.job.report import write_report
from trainpipe.job.settings import JobError
from trainpipe.pipeline import Pipeline
from trainpipe.tables.discover.placement import placement
from trainpipe.timeline import write_trace
from trainpipe.trainer import Callback, Checkpoints, EarlyStopping, TensorBoard, Trainer

_EVALUATION_ROWS = 4096
# Adagrad's first step on a row is a full learning rate however small the gradient, unless eps damps it.
_TABLE_EPS = 3e-3


def train(plan: Plan) -> Outcome:
    settings = plan.settings
    device = trainpipe.init_distributed(settings.device)
    with _pipeline(plan, device) as pipeline:
        # The same draws on every rank would drop the same units in each part of a batch.
        torch.manual_seed(settings.seed + ranks.rank())
        training, validation, test = _loaders(plan)
        stopping = EarlyStopping(patience=settings.patience, plateau_patience=settings.plateau_patience)
        timings = _Timings(plan)
        trainer = Trainer(pipeline, [stopping, timings, *_writers(plan)])
        state = trainer.fit(training, validation, epochs=settings.epochs, eval_every=settings.eval_every)
        results = trainer.evaluate(test)
        metrics = {
            "warnings": plan.warnings + score_warnings(results),
            "notes": plan.notes,
            "tested_on": plan.data.tested_on,
            "rows": plan.schema.rows,
            "train_rows": plan.schema.fitted_rows,
            "steps": state.step,
            "validation": stopping.best,
            "test": results,
            "importance": column_importance(trainer, plan, stopping.best["rows"] if stopping.best else 0),
        }
        where = placement(pipeline.model)
        outcome = Outcome(metrics, state.samples_per_second, timings.table, timings.bottleneck, where)
        spans = ranks.gather(timings.spans)
        weights = {} if plan.folder is None else checkpoint.gather(pipeline.model)
    if ranks.rank() == 0 and plan.trace is not None:
        write_trace(plan.trace, *spans)
    if ranks.rank() == 0 and plan.folder is not None:
        save_weights(weights, plan.folder.model)
        write_report(plan, outcome, state, spans[0])
        write_json(plan.folder.metrics, metrics)
    return outcome


def _pipeline(plan: Plan, device: torch.device) -> Pipeline:
    settings = plan.settings
    model = build_model(plan.schema, settings)
    tables = trainpipe.TableOptimizer(settings.table_optimizer, settings.table_lr, _TABLE_EPS)
    assert settings.lr is not None  # the plan has filled it in
    adam = partial(torch.optim.Adam, lr=settings.lr, fused=True)
    options: dict[str, Any] = {"enable_amp": settings.amp, "grad_accum": settings.grad_accum}
    options |= {"staleness": settings.staleness, "compile": settings.compile}
    options["wire_dtype"] = settings.wire_dtype and getattr(torch, settings.wire_dtype)
    options["loss_weight"] = model.loss_weight if plan.schema.weight else None
    if settings.stages == 1:
        sharded = trainpipe.shard(model, device, tables)
        return trainpipe.TrainPipelineSparseDist(sharded, adam(model.layers.parameters()), device, **options)

    from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged

    staged = StagedModel(
        model.layers,
        Topology(pipe=settings.stages),
        model.loss,
        balance="parameters",
        front=trainpipe.shard(model.front, device, tables),
        unpack=lambda batch: (batch, dataclasses.replace(batch, sparse=None)),
    )
    own = [parameter for name, parameter in staged.named_parameters() if not name.startswith("front.")]
    return TrainPipelineStaged(staged, adam(own), device, micro_batches=2 * settings.stages, **options)


def _loaders(plan: Plan) -> tuple[ClickLoader, ClickLoader | None, ClickLoader]:
    settings, data = plan.settings, plan.data
    replica, replicas = plan.replica()

    def loader(
        selection: Selection, batch_size: int = _EVALUATION_ROWS, shuffle: bool = False
    ) -> ClickLoader:
        return ClickLoader(
            selection.source,
            plan.schema,
            batch_size,
            rows=selection.chosen,
            shuffle=shuffle,
            seed=settings.seed if shuffle else 0,
            rank=replica,
            world_size=replicas,
            workers=settings.workers,
            streaming=settings.streaming,
        )

    # --batch-size counts the rows of all ranks, so that the number of ranks does not change the training.
    training = loader(data.train, math.ceil(settings.batch_size / replicas), shuffle=True)
    return training, None if data.validation is None else loader(data.validation), loader(data.test)


def _writers(plan: Plan) -> list[Callback]:
    if plan.folder is None:
        return []
    checkpoints = Checkpoints(plan.folder.checkpoints, plan.settings.checkpoint_every, resume=plan.resume)
    return [TensorBoard(plan.folder.tensorboard), checkpoints]


class _Timings(Callback):
    """The pipeline's account of its time, taken before the test rows add to it."""

    def __init__(self, plan: Plan) -> None:
        self._limit = 2_000 if plan.trace is None else 200_000

    def on_fit_start(self, trainer: Trainer) -> None:
        trainer.pipeline.stats.record_spans(self._limit)

    def on_report(self, trainer: Trainer, loss: float) -> None:
        if not loss < float("inf"):
            raise JobError(f"the loss is {loss} at step {trainer.state.step}; lower --lr and --table-lr")

    def on_fit_end(self, trainer: Trainer) -> None:
        stats = trainer.pipeline.stats
        self.table, self.bottleneck, self.spans = str(stats), stats.bottleneck(), list(stats.spans)
        for keywords, flag in (
            ("enable_amp or compile", "--amp or --compile"),
            ("grad_accum", "--grad-accum"),
            ("more workers", "more --workers"),
        ):
            self.bottleneck = self.bottleneck.replace(keywords, flag)
