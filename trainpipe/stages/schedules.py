"""Runners on the schedules of torch.distributed.pipelining.

The library orders the work and starts the transfers. Its stages are given one-number placeholders to plan
with, so it never infers shapes, and their compute and buffers are replaced by a Runner and its Links.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from trainpipe.stages.runner import BatchRun, Runner
from trainpipe.stages.wire import Link, PipeGroups

# With one stage a rank, and with several.
_SCHEDULES: dict[str, tuple[Any, Any]] = {
    "gpipe": (pipelining.ScheduleGPipe, pipelining.ScheduleLoopedBFS),
    "1f1b": (pipelining.Schedule1F1B, pipelining.ScheduleInterleaved1F1B),
    "interleaved_1f1b": (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleaved1F1B),
    "zero_bubble": (pipelining.ScheduleInterleavedZeroBubble, pipelining.ScheduleInterleavedZeroBubble),
}


def schedule_name(name: object) -> str:
    """The name as the table above spells it."""
    spelled = str(name).lower().replace("-", "_").replace(" ", "_")
    if spelled not in _SCHEDULES:
        raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, not {name!r}")
    return spelled


def run_locally(runner: Runner, run: BatchRun) -> None:
    """A pipe of one rank has nobody to wait for, and every schedule comes to this."""
    for slot, micro_batch in enumerate(run.micro_batches):
        runner.forward(run, slot, micro_batch, [], None)
        runner.backward(slot, None, whole=True)


def connect(
    name: str, runners: list[Runner], micro_batches: int, groups: PipeGroups, device: torch.device
) -> Callable[[BatchRun], None]:
    """A function that takes one batch through this rank's stages, in step with the other ranks."""
    kind = _SCHEDULES[name][len(runners) > 1]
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
        # Always step(): eval() would plan again at each switch of mode. Runners skip the backward themselves.
        with torch.enable_grad():
            schedule.step(target=target, return_outputs=False)
        for stage in stages:
            stage.finish()

    return run_batch


def _slots(kind: Any, micro_batches: int, ranks: int) -> int:
    """A number of micro-batches that the schedule accepts. The surplus slots stay empty."""
    if kind is pipelining.Schedule1F1B:
        return max(micro_batches, ranks)
    if kind in (pipelining.ScheduleGPipe, pipelining.ScheduleLoopedBFS):
        return micro_batches
    return -(-micro_batches // ranks) * ranks


class _Stage(pipelining.PipelineStage):
    """One of the library's stages, with a Runner for its compute and Links for its buffers."""

    def __init__(
        self, runner: Runner, count: int, slots: int, groups: PipeGroups, device: torch.device
    ) -> None:
        placeholder, index = torch.zeros(1, device=device), runner.index
        super().__init__(
            torch.nn.Identity(), index, count, device, placeholder, placeholder, group=groups.payload
        )
        self._runner = runner
        self._outgoing: dict[tuple[bool, int], dist.P2POp] = {}  # by (is forward, slot)

        def link(source: int, destination: int) -> Link:
            tag = 1 + (2 * source + (destination > source)) * slots  # tag 0 is the library's
            return Link(groups, (source + destination - index) % self.group_size, tag, device)

        self._from_before, self._to_after = link(index - 1, index), link(index, index + 1)
        self._from_after, self._to_before = link(index + 1, index), link(index, index - 1)

    def begin(self, run: BatchRun) -> None:
        self._run = run

    def finish(self) -> None:
        del self._run
        self._to_after.drain()
        self._to_before.drain()

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_first else [self._from_before.expect(fwd_chunk_id, self._run.training)]

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> None:
        slot, run = fwd_chunk_id, self._run
        send = None if self.is_last else partial(self._send, True, slot)
        with torch.set_grad_enabled(run.training):
            if self.is_first:
                micro_batch = run.micro_batches[slot] if slot < len(run.micro_batches) else None
                inputs = list[torch.Tensor]()
            else:
                micro_batch, inputs = self._from_before.receive(slot, run.training)
            if micro_batch is not None:
                self._runner.forward(run, slot, micro_batch, inputs, send)
            elif send is not None:
                send(None)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return [] if self.is_last else [self._outgoing.pop((True, fwd_chunk_id))]

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_last or not self._run.training:
            return []
        return [self._from_after.expect(bwd_chunk_id, True)]

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if self._run.training:
            grads = None if self.is_last else self._from_after.receive(bwd_chunk_id, True)[0]
            grads = self._runner.backward(bwd_chunk_id, grads, full_backward)
            if not self.is_first:
                self._send(False, bwd_chunk_id, grads)

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first or not self._run.training:
            return []
        return [self._outgoing.pop((False, bwd_chunk_id))]

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        self._runner.backward_weights(bwd_chunk_id)

    def _send(self, forward: bool, slot: int, message: Any) -> list[torch.Tensor]:
        link = self._to_after if forward else self._to_before
        self._outgoing[forward, slot], awaiting = link.send(slot, self._run.training, message)
        return awaiting
