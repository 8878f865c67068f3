"""Runs the forward and backward of a model whose blocks `fully_shard` has put under FSDP2.

Such a block gathers its weights in the forward, and sums its gradients in the backward, with collectives of
its own. So every rank must run every block, in one order:

- The ranks wait for each other before each block. Meanwhile they answer one another's embedding lookups, and
  hear of any failure.
- A rank without rows runs a copy of another rank's batch, as a *stand-in*.
- The backward of a stand-in, or of a batch whose loss weight is 0, runs in full, and its gradients are thrown
  away.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from batches.containers import tree
from trainpipe.comm.loss_weights import Losses, total
from trainpipe.comm.peers import Peers
from trainpipe.comm.ranks import users_collectives
from trainpipe.dense.replicas import ReplicaGroup
from trainpipe.dense.step import ModelForward, ModelStep, OtherRanks
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.uncompiled import uncompiled


def sharded_blocks(model: nn.Module) -> dict[Any, str]:
    """Return the model's modules that are under FSDP2, with their names."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return {}
    return {module: name for name, module in model.named_modules() if isinstance(module, fsdp.FSDPModule)}


def _parameter_groups(block: Any) -> list[Any]:
    """Return a block's FSDP2 parameter groups.

    FSDP2 has no public way to ask for them. Before torch 2.12 a block had at most one.
    """
    state = block._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    if state._fsdp_param_group is None:
        return []
    return [state._fsdp_param_group]


class FullyShardedStep(ModelStep):
    """Runs the model as ModelStep does, and keeps the ranks together for FSDP2's collectives."""

    backward_needs_peers = True

    def __init__(
        self, model: nn.Module, peers: Peers, streams: Streams, options: Options, call: Any = None
    ) -> None:
        super().__init__(model, peers, streams, options, call)
        self._streams = streams
        self._blocks = sharded_blocks(model)
        for block in self._blocks:
            block.reshard()
            block.set_requires_gradient_sync(True)  # Otherwise whole gradients would pile up.
        # These belong to the batch that is running.
        self._others: OtherRanks | None = None
        self._cleanup = ExitStack()
        self._is_in_forward = False
        self._is_stand_in = False
        self._discards_gradients = False
        self._unsharded: list[Tensor] = []  # These are the parameters that are not FSDP2's.
        self._has_finished = False

    def replica_groups(self, parameters: Sequence[nn.Parameter]) -> list[ReplicaGroup]:
        # FSDP2 sums the gradients of its own parameters, so they count as this rank's alone.
        divisors = self.sharded_parameters()
        groups = super().replica_groups([each for each in parameters if each not in divisors])
        unshared = [each for each in parameters if each in divisors]
        if len(groups) > 1:  # The last group has the parameters that DDP was told to ignore.
            unshared += groups.pop().parameters
        if not self._peers.others:
            return [ReplicaGroup(groups[0].parameters + unshared, ranks=(0,))]
        return [*groups, ReplicaGroup(unshared, ranks=(self._peers.rank,))]

    def sharded_parameters(self) -> dict[Tensor, float]:
        divisors = {}
        for block, name in self._blocks.items():
            for group in _parameter_groups(block):
                mesh = group.mesh_info.mesh
                for parameter in (each.sharded_param for each in group.fsdp_params):
                    if parameter.device_mesh != mesh or mesh.size() != self._peers.size:
                        raise NotImplementedError(
                            f"{name or 'the model'} has a DTensor that is tensor-parallel too, or is sharded "
                            "over only some ranks; use fully_shard alone, over all of the pipeline's ranks"
                        )
                    divisors[parameter] = group.gradient_divide_factor or mesh.size()
        return divisors

    @contextmanager
    def running(self, others: OtherRanks) -> Iterator[None]:
        self._others = others
        self._has_finished = False
        self._is_stand_in = False
        self._discards_gradients = False
        try:
            with self._cleanup:
                for number, block in enumerate(self._blocks):
                    before = functools.partial(self._before_gathering, number)
                    self._cleanup.enter_context(block.register_forward_pre_hook(before, prepend=True))
                    self._cleanup.enter_context(block.register_forward_pre_hook(self._after_gathering))
                yield
        finally:
            self._others = None
            for block in self._blocks:
                is_root = block._get_fsdp_state()._is_root
                # A batch that failed halfway has left FSDP2 in the middle of an iteration.
                if is_root and not self._has_finished and hasattr(block, "reset_iter_state"):
                    block.reset_iter_state()
                block.reshard()  # The optimizer and the checkpoints need the sharded parameters in place.

    @uncompiled
    def _before_gathering(self, number: int, block: nn.Module, _: object) -> None:
        if not self._is_in_forward:  # It is being recomputed, in the backward.
            return
        assert self._others is not None
        self._others.meet(
            number,
            f"the forward runs {self._blocks[block] or 'the model'}, which is under fully_shard, on some "
            "ranks only, or in another order; every rank must run the same such modules",
        )
        # With the addition in `_after_gathering`, this counts the collectives that gather the block.
        self.always_joined_collectives -= users_collectives(self._peers.size)

    @uncompiled
    def _after_gathering(self, block: nn.Module, _: object) -> None:
        if not self._is_in_forward:
            return
        self.always_joined_collectives += users_collectives(self._peers.size)
        # Scaling the loss by zero is not enough, since a loss whose weight is 0 may be NaN.
        if not self._discards_gradients:
            return
        for parameter in set(block.parameters()) - set(self._unsharded):
            if parameter.requires_grad and not is_dtensor(parameter):
                self._cleanup.enter_context(parameter.register_hook(torch.zeros_like))

    def forward(self, batch: Any, rows: int, scale: float) -> ModelForward:
        everyones_rows = [rows]
        if self._peers.others:
            answers = self._peers.tell("asking which ranks have rows", [[rows]] * self._peers.size)()
            everyones_rows = [int(row[0]) for row in answers]
        if not any(everyones_rows):
            return ModelForward()
        self._is_stand_in = not rows
        self._discards_gradients = self.training and not (rows and scale)
        if not all(everyones_rows):
            lender = everyones_rows.index(max(everyones_rows))
            borrowed = self._batch_of(lender, batch)
            if self._is_stand_in:
                batch = self._streams.put(borrowed)
                self._cleanup.enter_context(_keeping_buffers(self.model))
        if self._discards_gradients:
            self._unsharded = [p for p in self.model.parameters() if p.is_leaf and not is_dtensor(p)]
        self._is_in_forward = True
        try:
            return super().forward(
                batch, rows or max(everyones_rows), 0.0 if self._discards_gradients else scale
            )
        finally:
            self._is_in_forward = False

    def _batch_of(self, lender: int, own_batch: Any) -> Any:
        """Return a CPU copy of the batch of the rank `lender`. Every rank must call this."""
        on_host = None
        if self._peers.rank == lender:
            on_host = tree.map_tensors(Tensor.cpu, own_batch)
        return self._peers.gather(on_host)[lender]

    def idle(self) -> ModelForward:
        return self.forward(batch=None, rows=0, scale=0.0)

    def backward(self, forward: ModelForward) -> tuple[Losses | None, Any]:
        if self._discards_gradients:
            loss = total(forward.loss)
        else:
            loss = None
        if loss is not None and loss.requires_grad:
            assert self._others is not None
            with self._others.discarding_table_gradients(), _keeping_gradients(self._unsharded):
                loss.backward()
        result = super().backward(forward)
        self._has_finished = True
        if self._is_stand_in:
            return None, None
        return result


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers afterwards, so that a stand-in leaves no trace in statistics like BatchNorm's."""
    before = {buffer: buffer.clone() for buffer in model.buffers()}
    try:
        yield
    finally:
        for buffer, value in before.items():
            buffer.detach().copy_(value)


@contextmanager
def _keeping_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Throw away what a backward gives to these parameters."""
    before = {parameter: parameter.grad for parameter in parameters}
    for parameter in before:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient
