"""The `progress()` loop over a staged model."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainpipe.engine.result import Step
from trainpipe.options import Options
from trainpipe.pipeline import Pipeline
from trainpipe.stages.model import StagedModel
from trainpipe.stages.recompute import Checkpoint
from trainpipe.stages.schedules import schedule_name
from trainpipe.stages.step import StagedStep
from trainpipe.stages.topology import require_count
from trainpipe.streams import streams_for

_END = object()


class TrainPipelineStaged(Pipeline):
    """Trains a StagedModel. The other keywords are those of TrainPipelineSparseDist.

    `progress` returns the loss over all replicas, on every rank. If `loss_fn` returns `(loss, output)`, it
    returns the output instead, on the last stage, and None on the others.
    """

    def __init__(
        self,
        model: StagedModel,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str,
        micro_batches: int = 1,
        schedule: str = "1f1b",
        checkpoint: Checkpoint = "never",
        **options: Any,
    ) -> None:
        settings = Options(**options)
        _check(model, micro_batches, settings)
        if model.topology.mesh is not None:  # or the engine would take the group of a DDP inside a layer
            settings = dataclasses.replace(settings, process_group=torch.distributed.group.WORLD)
        streams = streams_for(device, overlap=settings.prefetch > 0)
        model._move_layers(streams.device)
        _forget(optimizer, model._stand_ins[0])
        self._step = StagedStep(model, streams, settings, micro_batches, schedule_name(schedule), checkpoint)
        super().__init__(self._step, optimizer, streams, settings)

    @property
    def last_step(self) -> Step:
        """`loss` is over all replicas. Only the first stage counts `rows`, so the ranks' counts add up."""
        step = copy.copy(super().last_step)
        step.rows *= self._step.leads
        return step

    def predict(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The last layer's output for each batch, in eval mode: on the last stage, and None on the others."""
        outputs = self.run(batches)
        while True:
            with self._predicting():
                output = next(outputs, _END)
            if output is _END:
                return
            yield output

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        self._step.predicting = True
        try:
            yield
        finally:
            self._step.predicting = False
            for module, training in modes.items():
                module.training = training


def _check(model: StagedModel, micro_batches: int, options: Options) -> None:
    if not isinstance(model, StagedModel):
        raise TypeError(f"TrainPipelineStaged takes a StagedModel, not {type(model).__name__}")
    require_count("micro_batches", micro_batches)
    if options.compile:
        raise ValueError("compile=True does not apply to stages; call compile() on the layers that you want")
    if options.process_group is not None:
        raise ValueError("process_group does not apply to stages: a Topology spans all ranks")


def _forget(optimizer: Any, stand_in: torch.Tensor) -> None:
    """It has got the optimizer past its constructor, and must not turn up in checkpoints."""
    for group in [] if optimizer is None else optimizer.param_groups:
        if any(parameter is stand_in for parameter in group["params"]):
            group["params"] = [parameter for parameter in group["params"] if parameter is not stand_in]
            optimizer.state.pop(stand_in, None)
