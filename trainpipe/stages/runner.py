"""What one stage does to one micro-batch: its forward, its loss on the last stage, and its backward.

The schedule in `schedules.py` says when. It numbers a batch's micro-batches by *slots*, some of which stay
empty if the batch has few rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches.containers import tree
from trainpipe.comm.loss_weights import Losses, detached, weighted_sum, without_weightless
from trainpipe.stages.backward import backward_inputs
from trainpipe.stages.model import Partition
from trainpipe.stages.recompute import Checkpoint, Stage
from trainpipe.stages.skips import Skips


class MicroBatch(NamedTuple):
    """A micro-batch between two stages. The target travels with it, so the two cannot get mixed up.

    Attributes:
        value: The input of the next layer.
        skips: The skip connections that were stashed and are not popped yet.
        target: What the loss function compares the output with.
        share: The factor of this micro-batch's loss in its batch's loss.
        scale: The factor of the batch's loss in the gradient of its optimizer step.
        rows: The number of rows.
        is_last: Whether this is the last micro-batch of its batch.
    """

    value: Any
    skips: Skips
    target: Any
    share: float
    scale: float
    rows: int
    is_last: bool


class Result(NamedTuple):
    """A micro-batch after the last stage, without its value. `output` is what the user gets."""

    micro_batch: MicroBatch
    loss: Losses | None
    output: Any


@dataclass
class BatchRun:
    """One batch on its way through this rank's stages.

    Attributes:
        training: Whether there is a backward.
        predicting: Whether the last layer's output is wanted, and no loss.
        autocast: A function that makes the context for each forward.
        micro_batches: The inputs, on the first stage.
        own_targets: The targets that the last stage has read itself, for micro-batches that bring none.
        results: What the last stage has finished.
        weight: The batch's weight, on the first stage.
        cuts: The outputs of `StagedModel.front`, the module before the first layer. Each is paired with the
            leaf that takes its place in the first stage's graph.
        must_get_no_gradient: Other ranks' parameters that exist in this process.
    """

    training: bool
    predicting: bool
    autocast: Callable[[], AbstractContextManager[Any]]
    micro_batches: list[MicroBatch] = field(default_factory=list)
    own_targets: list[Any] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    weight: float = 0.0
    cuts: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    must_get_no_gradient: list[torch.nn.Parameter] = field(default_factory=list)

    @property
    def adds_gradient(self) -> bool:
        return self.training


class Runner:
    """Runs one stage, and keeps each micro-batch's graph from its forward to its backward."""

    def __init__(
        self, partition: Partition, index: int, layers: Sequence[torch.nn.Module], recompute: Checkpoint
    ) -> None:
        self.index = index
        self._stage = Stage(layers, recompute)
        self._loss = partition.loss
        # Between stages a skip connection has the key that all ranks know, and inside one this rank's own.
        self._shared_keys = partition.skip_keys
        self._own_keys = {shared: own for own, shared in partition.skip_keys.items()}
        # For each slot this has the inputs, the outputs, and whether layers will be recomputed.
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
        """Run the stage's layers on a micro-batch, and pass the result on.

        `inputs` are the leaves whose gradients the stage before is waiting for. `send` passes the result to
        the next stage, and returns the tensors that will get gradients from there. The last stage has no
        `send`.
        """
        skips = {self._own_keys.get(key, key): skip for key, skip in micro_batch.skips.items()}
        with self._label("forward", slot), run.autocast():
            value, skips = self._stage(micro_batch.value, skips, micro_batch.is_last)
            skips = {self._shared_keys.get(key, key): skip for key, skip in skips.items()}
            micro_batch = micro_batch._replace(value=value, skips=skips)
            outputs = self._finish(run, slot, micro_batch) if send is None else send(micro_batch)
        if run.training:
            self._graphs[slot] = (inputs, outputs, self._stage.recomputes(micro_batch.is_last))

    def _finish(self, run: BatchRun, slot: int, micro_batch: MicroBatch) -> list[Tensor]:
        """Compute and record the loss. Return it scaled, in a list, if it is to be differentiated."""
        loss = None
        output = micro_batch.value
        if not run.predicting:
            target = micro_batch.target
            if target is None and slot < len(run.own_targets):
                target = run.own_targets[slot]
            loss, output = self._loss(micro_batch.value, target, run.training)
        if not micro_batch.share:
            loss = None  # With nothing to average over, a mean is NaN.
        if output is not None:
            output = tree.map_tensors(Tensor.detach, output)
        recorded = None if loss is None else detached(without_weightless(loss, micro_batch.share))
        run.results.append(Result(micro_batch._replace(value=None), recorded, output))
        if loss is None or not (run.training and micro_batch.scale):
            return []
        scaled = weighted_sum(loss, micro_batch.share * micro_batch.scale)
        if not scaled.requires_grad:
            raise RuntimeError("the loss needs no gradient: it was detached, or every stage is frozen")
        return [scaled]

    def backward(self, slot: int, grads: Sequence[Tensor | None] | None, full: bool) -> list[Tensor | None]:
        """Run a micro-batch's backward, and return its inputs' gradients. None stands for no gradient at all.

        `grads` are those of the outputs, and the last stage has none. Unless `full` is set, the weights'
        gradients may be left for `backward_weights`.
        """
        if slot not in self._graphs:  # The slot is empty, or the model is being evaluated.
            return []
        inputs, outputs, recomputes = self._graphs.pop(slot)
        if grads is None:
            grads = [torch.ones_like(loss) for loss in outputs]
        reached = [output for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        reached_grads = [grad for grad in grads if grad is not None]
        with self._label("backward", slot):
            # In two halves, recomputed layers would run once more for each of their weights.
            if reached and (full or (recomputes and inputs)):
                torch.autograd.backward(reached, reached_grads)
            elif reached:
                self._postponed[slot] = backward_inputs(reached, reached_grads, inputs)
        return [tensor.grad for tensor in inputs]

    def backward_weights(self, slot: int) -> None:
        """Compute the weights' gradients, if `backward` has postponed them."""
        if slot in self._postponed:
            with self._label("weights", slot):
                self._postponed.pop(slot)()

    def _label(self, action: str, slot: int) -> AbstractContextManager[Any]:
        """Name a block of work in torch.profiler, if that is running."""
        if not torch.autograd.profiler._is_profiler_enabled:
            return nullcontext()
        return torch.profiler.record_function(f"trainpipe stage {self.index} {action} {slot}")
