"""`TrainPipelineStaged`, the pipeline that users build around a StagedModel.

It runs the same training loop (engine/) as TrainPipelineSparseDist, and gives it a `StagedStep` for the
forward and backward. A *replica* is one copy of the whole model, which trains on its own rows.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from trainpipe.dense.optimizer_list import as_one_optimizer
from trainpipe.engine.loop import Engine
from trainpipe.engine.result import Step
from trainpipe.engine.setup import connect
from trainpipe.options import Options
from trainpipe.pipeline import Pipeline
from trainpipe.stages.model import StagedModel, move_layers
from trainpipe.stages.recompute import Checkpoint
from trainpipe.stages.schedules import schedule_name
from trainpipe.stages.step import StagedStep
from trainpipe.stages.topology import require_count
from trainpipe.streams import streams_for

_END = object()


class TrainPipelineStaged(Pipeline):
    """Trains a StagedModel.

    `progress` returns the loss over all replicas, on every rank. If `loss_fn` returns `(loss, output)`, it
    returns the output instead, on the last stage, and None on the others.

    Args:
        model: This rank's stages. Their layers are moved to `device`.
        optimizer: The optimizer of this rank's parameters, a list of them, or None to predict.
        device: This rank's device.
        micro_batches: How many parts each batch is split into.
        schedule: "gpipe", "1f1b", "interleaved_1f1b" or "zero_bubble".
        checkpoint: Recompute activations "never", "always", "except_last", or every so many layers.
        enable_amp, amp_dtype, enable_grad_scaling, grad_accum, scheduler, transform, loss_weight, prefetch,
        check_batches, uneven, timeout, clip_norm, skip_nonfinite, max_skips, staleness, wire_dtype,
        table_norms:
            As for TrainPipelineSparseDist.
        compile: Must stay False; call `compile()` on the layers that you want.
        process_group: Must stay None: a Topology spans all ranks.
    """

    def __init__(
        self,
        model: StagedModel,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
        device: torch.device | str,
        micro_batches: int = 1,
        schedule: str = "1f1b",
        checkpoint: Checkpoint = "never",
        *,
        enable_amp: bool = False,
        amp_dtype: torch.dtype | None = None,
        enable_grad_scaling: bool = True,
        grad_accum: int | None = None,
        scheduler: Any = None,
        transform: Callable[[Any], Any] | None = None,
        loss_weight: Callable[[Any], Any] | None = None,
        prefetch: int = 4,
        check_batches: bool = True,
        uneven: Literal["join", "stop"] = "join",
        timeout: float | timedelta = 1800.0,
        clip_norm: float | None = None,
        skip_nonfinite: bool = False,
        max_skips: int = 50,
        staleness: int = 0,
        wire_dtype: torch.dtype | None = None,
        compile: bool = False,
        process_group: dist.ProcessGroup | None = None,
        table_norms: bool = False,
    ) -> None:
        options = Options.from_arguments(locals())
        _check(model, micro_batches, options)
        schedule = schedule_name(schedule)
        if model.topology.mesh is not None:
            # Otherwise the engine would take the group of a DDP that it finds inside a layer.
            options = dataclasses.replace(options, process_group=dist.group.WORLD)
        streams = streams_for(device, overlap=options.prefetch > 0)
        move_layers(model, streams.device)
        stepped = as_one_optimizer(optimizer)
        _remove_placeholder(stepped, model.rank_partition.placeholder)
        peers = connect(model, streams, options)
        self._step = StagedStep(model, peers, streams, options, micro_batches, schedule, checkpoint)
        super().__init__(Engine(self._step, stepped, peers, streams, options))

    @property
    def last_step(self) -> Step:
        """The last call's facts. `loss` is over all replicas, and only the first stage counts `rows`."""
        step = copy.copy(super().last_step)
        if not self._step.owns_batches:
            step.rows = 0  # All stages see the same rows, and the ranks' counts must add up.
        return step

    def predict(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the last layer's output for each batch, in eval mode. Other stages than the last get None."""
        outputs = self.run(batches)
        while True:
            with self._step.predicting():
                output = next(outputs, _END)
            if output is _END:
                return
            yield output


def _check(model: StagedModel, micro_batches: int, options: Options) -> None:
    if not isinstance(model, StagedModel):
        raise TypeError(f"TrainPipelineStaged takes a StagedModel, not {type(model).__name__}")
    require_count("micro_batches", micro_batches)
    if options.compile:
        raise ValueError("compile=True does not apply to stages; call compile() on the layers that you want")
    if options.process_group is not None:
        raise ValueError("process_group does not apply to stages: a Topology spans all ranks")


def _remove_placeholder(optimizer: Any, placeholder: torch.Tensor) -> None:
    """Remove the empty parameter that got the optimizer past its constructor, so no checkpoint has it."""
    if optimizer is None:
        return
    for group in optimizer.param_groups:
        if any(parameter is placeholder for parameter in group["params"]):
            group["params"] = [parameter for parameter in group["params"] if parameter is not placeholder]
            optimizer.state.pop(placeholder, None)
