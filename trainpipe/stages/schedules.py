"""Puts this rank's Runners on a schedule of torch.distributed.pipelining, such as GPipe or 1F1B.

That library orders the forwards and backwards, and starts the transfers. Left to itself it would infer shapes
by an extra forward, and refuse batches of other shapes later. So its stages get placeholders of one number to
plan with, and a Runner and its Links replace their compute and their buffers.

A Runner (runner.py) runs one stage's layers, and a Link (wire.py) carries its messages to or from a
neighbour. The schedule has a fixed number of *slots*, each of which has one micro-batch or stays empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from trainpipe.stages.runner import BatchRun, Runner
from trainpipe.stages.wire import Link, PipeGroups

# Each name has one class for a single stage on each rank, and one for several.
_SCHEDULES: dict[str, tuple[Any, Any]] = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleLoopedBFS),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleInterleaved1F1B),
    "interleaved_1f1b": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleaved1F1B),
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleInterleavedZeroBubble),
}


def schedule_name(name: object) -> str:
    """Return the schedule's name in its standard spelling, or raise if there is no such schedule."""
    spelled = str(name).lower().replace("-", "_").replace(" ", "_")
    if spelled not in _SCHEDULES:
        raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, not {name!r}")
    return spelled


def run_locally(runner: Runner, run: BatchRun) -> None:
    """Run a batch through the only stage. With nobody to wait for, every schedule comes to this."""
    for slot, micro_batch in enumerate(run.micro_batches):
        runner.forward(run, slot, micro_batch, inputs=[], send=None)
        runner.backward(slot, grads=None, full=True)


def connect(
    name: str, runners: list[Runner], micro_batches: int, groups: PipeGroups, device: torch.device
) -> Callable[[BatchRun], None]:
    """Return a function that takes one batch through this rank's stages, in step with the other ranks."""
    for_one_stage, for_several_stages = _SCHEDULES[name]
    kind = for_several_stages if len(runners) > 1 else for_one_stage
    ranks = groups.payload.size()
    slots = _slots(kind, micro_batches, ranks)
    stages = [_Stage(runner, len(runners) * ranks, slots, groups, device) for runner in runners]
    single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    # The last runner computes the loss and scales it; the library's loss and target are placeholders too.
    schedule = kind(stages[0] if single else stages, slots, loss_fn=lambda *_: None, scale_grads=False)
    target = torch.zeros(slots, device="cpu")

    def run_batch(run: BatchRun) -> None:
        for stage in stages:
            stage.begin(run)
        # Evaluation calls step() too, because eval() would plan again at each switch of mode. The Runners
        # skip the backward themselves.
        with torch.enable_grad():
            schedule.step(target=target, return_outputs=False)
        for stage in stages:
            stage.finish()

    return run_batch


def _slots(kind: Any, micro_batches: int, ranks: int) -> int:
    """Round the number of micro-batches up to one that the schedule accepts. The extra slots stay empty."""
    if kind is pipelining.Schedule1F1B:
        return max(micro_batches, ranks)
    if kind in (pipelining.ScheduleGPipe, pipelining.ScheduleLoopedBFS):
        return micro_batches
    return math.ceil(micro_batches / ranks) * ranks


class _Stage(pipelining.PipelineStage):
    """One of the library's stages, with a Runner for its compute and Links for its buffers.

    The schedule calls the methods that this overrides. What they call a chunk is a slot.
    """

    def __init__(
        self, runner: Runner, count: int, slots: int, groups: PipeGroups, device: torch.device
    ) -> None:
        placeholder = torch.zeros(1, device=device)
        index = runner.index
        super().__init__(
            torch.nn.Identity(),
            index,
            count,
            device,
            input_args=placeholder,
            output_args=placeholder,
            group=groups.payload,
        )
        self._runner = runner
        # The key is whether the message goes forward, and its slot.
        self._outgoing: dict[tuple[bool, int], dist.P2POp] = {}

        def link(source: int, destination: int) -> Link:
            # Two links leave each stage, one each way. Each has a tag for each slot; tag 0 is the library's.
            link_number = 2 * source + (destination > source)
            first_tag = 1 + link_number * slots
            other_stage = destination if source == index else source
            return Link(groups, other_stage % self.group_size, first_tag, device)

        self._from_before = link(index - 1, index)
        self._to_after = link(index, index + 1)
        self._from_after = link(index + 1, index)
        self._to_before = link(index, index - 1)

    def begin(self, run: BatchRun) -> None:
        """Take up the next batch."""
        self._run = run

    def finish(self) -> None:
        """Let go of the batch, and wait until its last messages have left."""
        del self._run
        self._to_after.drain()
        self._to_before.drain()

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_first else [self._from_before.expect(fwd_chunk_id, self._run.training)]

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> None:
        slot = fwd_chunk_id
        run = self._run
        send = None if self.is_last else partial(self._send, slot, forward=True)
        with torch.set_grad_enabled(run.training):
            if self.is_first:
                micro_batch = run.micro_batches[slot] if slot < len(run.micro_batches) else None
                inputs = list[torch.Tensor]()
            else:
                micro_batch, inputs = self._from_before.receive(slot, run.training)
            if micro_batch is not None:
                self._runner.forward(run, slot, micro_batch, inputs, send)
            elif send is not None:
                send(None)  # The next stage expects a message for an empty slot too.

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_last else [self._outgoing.pop((True, fwd_chunk_id))]

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last or not self._run.training:
            return []
        return [self._from_after.expect(bwd_chunk_id, training=True)]

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if self._run.training:
            output_grads = None
            if not self.is_last:
                output_grads, _ = self._from_after.receive(bwd_chunk_id, training=True)
            input_grads = self._runner.backward(bwd_chunk_id, output_grads, full_backward)
            if not self.is_first:
                self._send(bwd_chunk_id, input_grads, forward=False)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first or not self._run.training:
            return []
        return [self._outgoing.pop((False, bwd_chunk_id))]

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self._runner.backward_weights(bwd_chunk_id)

    def _send(self, slot: int, message: Any, forward: bool) -> list[torch.Tensor]:
        """Pack a message for the schedule to send. Return its tensors that will get gradients."""
        link = self._to_after if forward else self._to_before
        operation, awaiting_gradients = link.send(slot, self._run.training, message)
        self._outgoing[forward, slot] = operation
        return awaiting_gradients
