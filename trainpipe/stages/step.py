"""Runs one batch through a model that is split into stages over several ranks, for TrainPipelineStaged.

The training loop (engine/) calls `forward` and then `backward` for each batch. A staged model interleaves the
forwards and backwards of its micro-batches, so nearly all of its work is in the second call:

    forward    first stage   runs the front on the whole batch, and splits its output into micro-batches
    backward   all stages    run the schedule, which has every micro-batch's forward and backward
               first stage   runs the front's backward, once
               all ranks     tell each other the loss

The *front* is `StagedModel.front`, an optional module before the first layer. Only it may have sharded
tables, because the ranks answer each other's lookups only until `forward` has returned on all of them.
A *replica* is one copy of the whole model, which takes a rank for each stage and trains on its own rows.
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
    """This rank's part in running each batch. All ranks must build it together.

    It implements `DenseStep` of dense/step.py, which describes the public attributes and methods.
    `recompute` says which activations are computed again in the backward, in place of being kept.
    """

    def __init__(
        self,
        model: StagedModel,
        peers: Peers,
        streams: Streams,
        options: Options,
        micro_batches: int,
        schedule: str,
        recompute: Checkpoint,
    ) -> None:
        if len(set(settings := peers.gather((micro_batches, schedule)))) > 1:
            raise ValueError(
                f"every rank needs the same micro_batches and schedule, but they have {settings}"
            )
        self.model = model
        self._partition = model.rank_partition  # It has this rank's layers, and the loss.
        self._topology = model.topology
        self._peers = peers
        self._streams = streams
        self._options = options
        self._micro_batches = micro_batches
        self._autocast = partial(autocast, streams.device, options.autocast)
        self._without_ddp = WithoutDDP(model)
        self._predicting = False

        layers = [layer for stage in self._partition.stages.values() for layer in stage]
        has_tables = any(map(table_leaves, nn.ModuleList(layers).modules()))
        is_only_stage = self._topology.pipe == 1  # `pipe` is the number of ranks that a replica takes.
        # All stages of a replica read the same rows, which must count only once.
        self.owns_batches = self._topology.is_first_stage
        # Otherwise unsharded tables run their own forward, like any other layer.
        self.tables_are_on_every_rank = is_only_stage and not has_tables
        self.backward_needs_peers = True
        self.returns_global_loss = True
        self.always_joined_collectives = 0
        self._schedule: Callable[[BatchRun], None]
        if is_only_stage:
            runner = Runner(self._partition, index=0, layers=layers, recompute=recompute)
            self._schedule = partial(schedules.run_locally, runner)
        else:
            runners = [
                Runner(self._partition, n, stage, recompute) for n, stage in self._partition.stages.items()
            ]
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
        """Split the batch into micro-batches. `scale` is its loss's factor in the accumulated gradient."""
        run = self.idle()
        if not rows:
            return run
        counts = pytrees.row_counts(rows, min(self._micro_batches, rows))
        with self._without_ddp, torch.set_grad_enabled(run.training):
            if self.owns_batches:
                run.weight, weights = self._loss_weights(batch, counts)
                run.micro_batches, run.cuts = self._make_micro_batches(batch, counts, weights, scale)
            elif self._topology.is_last_stage and self._needs_target():
                _, target = self._partition.unpack(batch)
                run.own_targets = pytrees.split(target, counts)
        return run

    def sharded_parameters(self) -> dict[Tensor, float]:
        return {}

    def running(self, others: OtherRanks) -> AbstractContextManager[None]:
        return nullcontext()

    def idle(self) -> BatchRun:
        """Return an empty BatchRun, because a rank without a batch must still take part in the schedule."""
        untouched = [each for each in self._partition.other_ranks_parameters() if each.grad is None]
        return BatchRun(self.training, self._predicting, self._autocast, must_get_no_gradient=untouched)

    def backward(self, forward: BatchRun) -> tuple[Losses | None, Any]:
        if self._peers.others and self._streams.backend == "nccl":
            # The watchdog aborts NCCL if a rank fails or hangs. torch.distributed.pipelining starts the
            # transfers out of its sight, so it watches the batch as a whole.
            finished = threading.Event()
            self._peers.watchdog.watch(finished.is_set, number=0, timeout=self._peers.timeout)
            try:
                return self._run_all_stages(forward)
            finally:
                finished.set()
        return self._run_all_stages(forward)

    def _run_all_stages(self, forward: BatchRun) -> tuple[Losses | None, Any]:
        with self._without_ddp, torch.set_grad_enabled(forward.training):
            self._run_schedule(forward)
            # The schedule's backward has stopped at the front's outputs, so it goes on from there.
            if reached := [(output, leaf.grad) for output, leaf in forward.cuts if leaf.grad is not None]:
                torch.autograd.backward([output for output, _ in reached], [grad for _, grad in reached])
        _check_targets(forward)
        if any(parameter.grad is not None for parameter in forward.must_get_no_gradient):
            raise RuntimeError(
                "a layer here uses a parameter of another rank's layer without holding it, so the two would "
                "drift apart; make that layer a module with the parameter as an attribute, or a TiedLayerSpec"
            )
        return self._report(forward)

    def _needs_target(self) -> bool:
        return self._partition.loss.takes_target and not self._predicting

    def _loss_weights(self, batch: Any, counts: list[int]) -> tuple[float, list[float]]:
        """Return the loss weight of the batch, and those of its micro-batches."""
        weigh = self._options.loss_weight
        by_rows = list(map(float, counts))
        if weigh is None or self._predicting:
            return sum(counts), by_rows
        try:
            of_batch, *of_parts = (
                checked_weight(weigh(each)) for each in [batch, *pytrees.split(batch, counts)]
            )
        except Exception:
            if self.training:
                raise
            return sum(counts), by_rows  # Evaluation may have no labels to weigh.
        # A count, as of labels, adds up over the micro-batches, but for rounding. Any other weight, such as a
        # constant, only sets the batch against other batches, and then its micro-batches weigh by their rows.
        if math.isclose(sum(of_parts), of_batch, rel_tol=1e-4):
            return of_batch, of_parts
        return of_batch, by_rows

    def _make_micro_batches(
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
        loss_factors = self._partition.loss.loss_factors(targets, weights)
        micro_batches = []
        cuts = []
        for index, (part, part_target) in enumerate(zip(pytrees.split(inputs, counts), targets, strict=True)):
            # The target may be the input itself, as for an autoencoder. So each gets a copy of its own, and a
            # layer that works in place cannot change the target.
            value, value_cuts = pytrees.cut(part)
            target_copy, target_cuts = pytrees.cut(part_target)
            micro_batch = MicroBatch(
                value=value,
                skips={},
                target=target_copy,
                share=loss_factors[index],
                scale=scale,
                rows=counts[index],
                is_last=index == len(counts) - 1,
            )
            micro_batches.append(micro_batch)
            cuts += value_cuts + target_cuts
        return micro_batches, cuts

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
        for micro_batch, its_loss, _ in run.results:
            by_name: dict[Any, Tensor] = {None: its_loss} if isinstance(its_loss, Tensor) else its_loss or {}
            for name, value in by_name.items():
                losses[name] = losses.get(name, 0.0) + float(value) * weight_of(micro_batch.share, name)
        own_tally = _Tally(
            weight=run.weight,
            has_loss=bool(losses),
            loss=losses.get(None, 0.0),
            has_output=output is not None,
            has_named_losses=any(losses.keys()),  # The key of an unnamed loss is None, which is false.
        )
        tallies = [own_tally]
        if self._peers.others:
            wait = self._peers.tell("adding up the stages' losses", [list(own_tally)] * self._peers.size)
            tallies = [_Tally(*row) for row in wait()]
        reports = [(tally.weight, {None: tally.loss} if tally.has_loss else {}) for tally in tallies]
        if any(tally.has_named_losses for tally in tallies):  # Names do not fit into a tally.
            reports = self._peers.gather((run.weight, losses))
        loss = self._over_replicas(reports)
        if any(tally.has_output for tally in tallies):
            return loss, output
        return loss, total(loss)

    def _over_replicas(self, reports: list[tuple[float, dict[Any, float]]]) -> Losses | None:
        """Return the weighted mean of the replicas' losses.

        A replica's first stage reports the weight of its batch, and its last stage the losses.
        """
        terms: dict[Any, list[tuple[float, float]]] = {}
        replicas = self._topology.data
        first_stages = reports[:replicas]  # The ranks are ordered by stage, and then by replica.
        last_stages = reports[-replicas:]
        for (weights, _), (_, losses) in zip(first_stages, last_stages, strict=True):
            for name, value in losses.items():
                if weight := weight_of(weights, name):
                    terms.setdefault(name, []).append((weight, value))
        means = {}
        for name, pairs in terms.items():
            mean = sum(weight * value for weight, value in pairs) / sum(weight for weight, _ in pairs)
            means[name] = self._streams.constant([mean], torch.get_default_dtype())[0]
        if None in means:  # The model has one loss, without a name.
            return means[None]
        return means or None


class _Tally(NamedTuple):
    """What a rank tells the others after a batch. It travels as floats, so each flag is 0 or 1."""

    weight: float
    has_loss: float
    loss: float
    has_output: float
    has_named_losses: float


def _joined_output(run: BatchRun) -> Any:
    """Join the micro-batches' outputs into the batch's. Only the last stage has any."""
    results = [result for result in run.results if result.output is not None]
    if not results:
        return None
    rows = [result.micro_batch.rows for result in results]
    return pytrees.join([result.output for result in results], [count / sum(rows) for count in rows])


def _check_targets(run: BatchRun) -> None:
    """Raise if the last stage has read other targets than the first, whose batch is the one that trains."""
    from_first_stage = list(tree.tensors([result.micro_batch.target for result in run.results]))
    read_here = list(tree.tensors(run.own_targets))
    differs = False
    if from_first_stage:
        same_count = len(from_first_stage) == len(read_here)
        differs = not (same_count and all(map(_same, from_first_stage, read_here)))
    if read_here and (differs or len(run.results) != len(run.own_targets)):
        raise BatchError(
            "its target differs from the first stage's. All stages of a replica must read the same rows: use "
            "topology.sampler(dataset), and seed random transforms by topology.data_rank"
        )


def _same(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and (torch.equal(first, second) or torch.allclose(first, second, equal_nan=True))
