"""The dense step of a staged model: one batch through all stages, as micro-batches.

    forward    first stage   the front (tables) on the whole batch, cut from its graph and split
    backward   all stages    the schedule, which interleaves the micro-batches' forwards and backwards
               first stage   the front's backward, once
               all ranks     tell each other the loss

So only the front, which alone may look up tables, runs before the engine's header.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batches.containers import tree
from trainpipe.comm.loss_weights import Losses, checked_weight, total, weight_of
from trainpipe.comm.peers import Peers
from trainpipe.dense.ddp import WithoutDDP
from trainpipe.dense.replicas import ReplicaGroup
from trainpipe.dense.step import OtherRanks, autocast
from trainpipe.errors import BatchError, RankError
from trainpipe.options import Options
from trainpipe.stages import groups, pytrees, schedules
from trainpipe.stages.model import StagedModel
from trainpipe.stages.recompute import Checkpoint
from trainpipe.stages.runner import BatchRun, MicroBatch, Runner
from trainpipe.streams import Streams
from trainpipe.tables.adapters.survey import table_leaves


class StagedStep:
    """A DenseStep. Every rank builds it together with the others."""

    def __init__(
        self,
        model: StagedModel,
        peers: Peers,
        streams: Streams,
        options: Options,
        micro_batches: int,
        schedule: str,
        mode: Checkpoint,
    ) -> None:
        if len(set(settings := peers.gather((micro_batches, schedule)))) > 1:
            raise ValueError(
                f"every rank needs the same micro_batches and schedule, but they have {settings}"
            )
        self.model, self._partition, self._topology = model, model.rank_partition, model.topology
        self._peers, self._streams, self._options = peers, streams, options
        self._micro_batches = micro_batches
        self._autocast = partial(autocast, streams.device, options.autocast)
        self._without_ddp = WithoutDDP(model)
        self._predicting = False

        layers = [layer for stage in self._partition.stages.values() for layer in stage]
        has_tables = any(map(table_leaves, nn.ModuleList(layers).modules()))
        self.leads = self._topology.is_first_stage
        self.serves_unsharded = self._topology.pipe == 1 and not has_tables
        self.backward_needs_peers = True
        self.shares_loss = True
        self.joined_collectives = 0
        self._schedule: Callable[[BatchRun], None]
        if self._topology.pipe == 1:
            self._schedule = partial(schedules.run_locally, Runner(self._partition, 0, layers, mode))
        else:
            runners = [Runner(self._partition, n, stage, mode) for n, stage in self._partition.stages.items()]
            links = groups.pipe_groups(model, peers, streams.backend)
            self._schedule = schedules.connect(schedule, runners, micro_batches, links, streams.device)

    @property
    def training(self) -> bool:
        return self.model.training

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Inside the block the model is in eval mode, and a batch's output is the last layer's."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        self._predicting = True
        try:
            yield
        finally:
            self._predicting = False
            for module, training in modes.items():
                module.training = training

    def replica_groups(self, parameters: Sequence[nn.Parameter]) -> list[ReplicaGroup]:
        return groups.replica_groups(self.model, parameters, self._peers, self._streams.backend)

    def forward(self, batch: Any, rows: int, scale: float) -> BatchRun:
        run = self.idle()
        if not rows:
            return run
        counts = pytrees.row_counts(rows, min(self._micro_batches, rows))
        with self._without_ddp, torch.set_grad_enabled(run.training):
            if self.leads:
                run.weight, weights = self._weigh(batch, counts)
                run.micro_batches, run.cuts = self._pack(batch, counts, weights, scale)
            elif self._topology.is_last_stage and self._needs_target():
                run.own_targets = pytrees.split(self._partition.unpack(batch)[1], counts)
        return run

    def sharded_parameters(self) -> dict[Tensor, float]:
        return {}

    def running(self, others: OtherRanks) -> AbstractContextManager[None]:
        return nullcontext()

    def idle(self) -> BatchRun:
        """Return an empty BatchRun, because a rank without a batch must still take part in the schedule."""
        unused = [parameter for parameter in self._partition.foreign_parameters() if parameter.grad is None]
        return BatchRun(self.training, self._predicting, self._autocast, unused=unused)

    def backward(self, forward: BatchRun) -> tuple[Losses | None, Any]:
        if self._peers.others and self._streams.backend == "nccl":
            # The library starts the transfers, so the watchdog is given the batch as a whole.
            finished = threading.Event()
            self._peers.watchdog.watch(finished.is_set, 0, self._peers.timeout)
            try:
                return self._finish(forward)
            finally:
                finished.set()
        return self._finish(forward)

    def _finish(self, forward: BatchRun) -> tuple[Losses | None, Any]:
        with self._without_ddp, torch.set_grad_enabled(forward.training):
            self._run_schedule(forward)
            if reached := [(output, leaf.grad) for output, leaf in forward.cuts if leaf.grad is not None]:
                torch.autograd.backward([output for output, _ in reached], [grad for _, grad in reached])
        _check_targets(forward)
        if any(parameter.grad is not None for parameter in forward.unused):
            raise RuntimeError(
                "a layer here uses a parameter of another rank's layer without holding it, so the two would "
                "drift apart; make that layer a module with the parameter as an attribute, or a TiedLayerSpec"
            )
        return self._report(forward)

    def _needs_target(self) -> bool:
        return self._partition.loss.takes_target and not self._predicting

    def _weigh(self, batch: Any, counts: list[int]) -> tuple[float, list[float]]:
        """Return the loss weight of the batch, and those of its micro-batches."""
        weigh, by_rows = self._options.loss_weight, list(map(float, counts))
        if weigh is None or self._predicting:
            return sum(counts), by_rows
        try:
            whole, *parts = (checked_weight(weigh(each)) for each in [batch, *pytrees.split(batch, counts)])
        except Exception:
            if self.training:
                raise
            return sum(counts), by_rows  # Evaluation may have no labels to weigh.
        # A weight that does not add up over rows is the batch's importance, and says nothing of its parts.
        return whole, parts if math.isclose(sum(parts), whole, rel_tol=1e-4) else by_rows

    def _pack(
        self, batch: Any, counts: list[int], weights: list[float], scale: float
    ) -> tuple[list[MicroBatch], list[tuple[Tensor, Tensor]]]:
        """Run the model's `front`, and split its output into micro-batches that are detached from its graph.

        Return them, and each detached tensor as a pair of the original and its leaf, for the front's
        backward.
        """
        inputs, target = self._partition.unpack(batch)
        if self.model.front is not None:
            with self._autocast():
                inputs = self.model.front(inputs)
        if len(counts) > 1 and not pytrees.has_rows(inputs, sum(counts)):
            raise BatchError(
                f"it has {sum(counts)} rows, but no input of the first layer has that many to split"
            )
        targets = pytrees.split(target if self._needs_target() else None, counts)
        shares = self._partition.loss.shares(targets, weights)
        micro_batches, ends = [], []
        for index, pair in enumerate(zip(pytrees.split(inputs, counts), targets, strict=True)):
            # Cut apart: a target that is the input itself must not see what in-place layers do to that.
            (value, value_ends), (own, target_ends) = map(pytrees.cut, pair)
            micro_batches.append(
                MicroBatch(value, {}, own, shares[index], scale, counts[index], index == len(counts) - 1)
            )
            ends += value_ends + target_ends
        return micro_batches, ends

    def _run_schedule(self, run: BatchRun) -> None:
        try:
            self._schedule(run)
        except RuntimeError as error:
            if "gloo" not in str(error) or "Timed out" not in str(error):
                raise
            cause = (
                f"rank {self._peers.rank} heard nothing from a neighbouring stage within the timeout of "
                f"{self._peers.timeout:g} s: a stage is stuck, or no longer calling progress()"
            )
            raise RankError(self._peers.watchdog.fail(cause)) from error

    def _report(self, run: BatchRun) -> tuple[Losses | None, Any]:
        """Return the loss over all replicas, and the output, or the total loss if no rank has an output."""
        # This comes before the ranks exchange losses, so that none goes on to the update if it raises.
        output = _joined_output(run)
        losses: dict[Any, float] = {}  # The key is the loss's name, or None for an unnamed loss.
        for micro_batch, found, _ in run.results:
            named: dict[Any, Tensor] = {None: found} if isinstance(found, Tensor) else found or {}
            for name, value in named.items():
                losses[name] = losses.get(name, 0.0) + float(value) * weight_of(micro_batch.share, name)
        own = _Tally(run.weight, bool(losses), losses.get(None, 0.0), output is not None, any(losses))
        tallies = [own]
        if self._peers.others:
            told = self._peers.tell("adding up the stages' losses", [list(own)] * self._peers.size)
            tallies = [_Tally(*row) for row in told()]
        reports = [(tally.weight, {None: tally.loss} if tally.has_loss else {}) for tally in tallies]
        if any(tally.named for tally in tallies):
            reports = self._peers.gather((run.weight, losses))
        loss = self._over_replicas(reports)
        return loss, output if any(tally.has_output for tally in tallies) else total(loss)

    def _over_replicas(self, reports: list[tuple[float, dict[Any, float]]]) -> Losses | None:
        """Return the weighted mean of the replicas' losses.

        A replica's first stage reports the weight of its batch, and its last stage the losses.
        """
        terms: dict[Any, list[tuple[float, float]]] = {}
        replicas = self._topology.data
        for (weights, _), (_, losses) in zip(reports[:replicas], reports[-replicas:], strict=True):
            for name, value in losses.items():
                if weight := weight_of(weights, name):
                    terms.setdefault(name, []).append((weight, value))
        means = {}
        for name, pairs in terms.items():
            mean = sum(weight * value for weight, value in pairs) / sum(weight for weight, _ in pairs)
            means[name] = self._streams.constant([mean], torch.get_default_dtype())[0]
        return means.get(None, means or None)


class _Tally(NamedTuple):
    """What a rank tells the others after a batch."""

    weight: float
    has_loss: float
    loss: float
    has_output: float
    named: float


def _joined_output(run: BatchRun) -> Any:
    results = [result for result in run.results if result.extra is not None]
    if not results:
        return None
    rows = [result.micro_batch.rows for result in results]
    return pytrees.join([result.extra for result in results], [count / sum(rows) for count in rows])


def _check_targets(run: BatchRun) -> None:
    """Raise if the last stage has read other targets than the first, whose batch is the one that trains."""
    carried = list(tree.tensors([result.micro_batch.target for result in run.results]))
    own = list(tree.tensors(run.own_targets))
    differs = carried and not (len(carried) == len(own) and all(map(_same, carried, own)))
    if own and (differs or len(run.results) != len(run.own_targets)):
        raise BatchError(
            "its target differs from the first stage's. All stages of a replica must read the same rows: use "
            "topology.sampler(dataset), and seed random transforms by topology.data_rank"
        )


def _same(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and (torch.equal(first, second) or torch.allclose(first, second, equal_nan=True))
