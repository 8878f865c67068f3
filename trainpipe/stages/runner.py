"""What one stage does to one micro-batch. The schedule says when."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches import tree
from trainpipe.comm.loss_weights import Losses, counted, detached, weighted_sum
from trainpipe.stages.backward import backward_inputs
from trainpipe.stages.model import Partition
from trainpipe.stages.recompute import Checkpoint, Stage
from trainpipe.stages.skips import Skips


class MicroBatch(NamedTuple):
    """A micro-batch between two stages. The target travels with it, so the two cannot get mixed up."""

    value: Any
    skips: Skips
    target: Any
    share: float  # of the batch's loss
    scale: float  # of the batch's loss in the window's gradient
    rows: int
    is_last: bool


class Result(NamedTuple):
    """A micro-batch after the last stage."""

    micro_batch: MicroBatch  # without its value
    loss: Losses | None
    extra: Any


@dataclass
class BatchRun:
    """One batch on its way through this rank's stages."""

    training: bool
    predicting: bool
    autocast: Callable[[], AbstractContextManager[Any]]
    micro_batches: list[MicroBatch] = field(default_factory=list)  # on the first stage
    own_targets: list[Any] = field(default_factory=list)  # on the last stage, for micro-batches without one
    results: list[Result] = field(default_factory=list)
    weight: float = 0.0  # of the batch, on the first stage
    # The front's outputs, and their new leaves.
    cuts: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    unused: list[torch.nn.Parameter] = field(default_factory=list)  # other ranks'; they must get no gradient

    @property
    def adds_gradient(self) -> bool:
        return self.training


class Runner:
    """Runs one stage, and keeps each micro-batch's graph from its forward to its backward."""

    def __init__(
        self, partition: Partition, index: int, layers: Sequence[torch.nn.Module], mode: Checkpoint
    ) -> None:
        self.index = index
        self._stage, self._loss = Stage(layers, mode), partition.loss
        self._outward = partition.skip_keys
        self._inward = {shared: own for own, shared in partition.skip_keys.items()}
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor], bool]] = {}
        self._postponed: dict[int, Callable[[], None]] = {}

    def forward(
        self,
        run: BatchRun,
        slot: int,
        micro_batch: MicroBatch,
        inputs: list[Tensor],
        send: Callable[[MicroBatch], list[Tensor]] | None,
    ) -> None:
        """`inputs` are the micro-batch's leaves. `send` returns what it awaits gradients for."""
        skips = {self._inward.get(key, key): skip for key, skip in micro_batch.skips.items()}
        with self._label("forward", slot), run.autocast():
            value, skips = self._stage(micro_batch.value, skips, micro_batch.is_last)
            skips = {self._outward.get(key, key): skip for key, skip in skips.items()}
            micro_batch = micro_batch._replace(value=value, skips=skips)
            outputs = self._finish(run, slot, micro_batch) if send is None else send(micro_batch)
        if run.training:
            self._graphs[slot] = inputs, outputs, self._stage.recomputes(micro_batch.is_last)

    def _finish(self, run: BatchRun, slot: int, micro_batch: MicroBatch) -> list[Tensor]:
        """Record the result. Returns the scaled loss, if there is one to differentiate."""
        loss, extra = None, micro_batch.value
        if not run.predicting:
            own = micro_batch.target is None and slot < len(run.own_targets)
            loss, extra = self._loss(
                micro_batch.value, run.own_targets[slot] if own else micro_batch.target, run.training
            )
        loss = loss if micro_batch.share else None  # with nothing to average over, a mean is NaN
        extra = None if extra is None else tree.map_tensors(Tensor.detach, extra)
        recorded = None if loss is None else detached(counted(loss, micro_batch.share))
        run.results.append(Result(micro_batch._replace(value=None), recorded, extra))
        if loss is None or not (run.training and micro_batch.scale):
            return []
        scaled = weighted_sum(loss, micro_batch.share * micro_batch.scale)
        if not scaled.requires_grad:
            raise RuntimeError("the loss needs no gradient: it was detached, or every stage is frozen")
        return [scaled]

    def backward(self, slot: int, grads: Sequence[Tensor | None] | None, whole: bool) -> list[Tensor | None]:
        """The inputs' gradients, from the outputs' (the last stage has none). None is no gradient at all."""
        if slot not in self._graphs:  # an empty slot, or evaluation
            return []
        inputs, outputs, recomputes = self._graphs.pop(slot)
        grads = [torch.ones_like(loss) for loss in outputs] if grads is None else grads
        reached = [output for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        with self._label("backward", slot):
            # In two halves, recomputed layers would run once more for each of their weights.
            if reached and (whole or (recomputes and inputs)):
                torch.autograd.backward(reached, given)
            elif reached:
                self._postponed[slot] = backward_inputs(reached, given, inputs)
        return [tensor.grad for tensor in inputs]

    def backward_weights(self, slot: int) -> None:
        if slot in self._postponed:
            with self._label("weights", slot):
                self._postponed.pop(slot)()

    def _label(self, action: str, slot: int) -> AbstractContextManager[Any]:
        if not torch.autograd.profiler._is_profiler_enabled:
            return nullcontext()
        return torch.profiler.record_function(f"trainpipe stage {self.index} {action} {slot}")
