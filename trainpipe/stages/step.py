"""The dense step of a staged model: one batch through all stages, as micro-batches.

first stage   front (tables) on the whole batch -> cut -> split into parcels
all stages    the schedule: forward and backward of each parcel
first stage   the front's backward, once
all ranks     tell each other the loss
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from batches import tree
from trainpipe.comm.peers import Peers
from trainpipe.dense.step import Copies, DenseStep
from trainpipe.errors import BatchError, RankError
from trainpipe.options import Options
from trainpipe.stages import groups, nests, schedules
from trainpipe.stages.model import StagedModel
from trainpipe.stages.recompute import Checkpoint
from trainpipe.stages.runner import Parcel, Runner, Trip
from trainpipe.streams import Streams
from trainpipe.tables.discover import local, survey


class StagedStep(DenseStep):
    model: StagedModel

    def __init__(
        self,
        model: StagedModel,
        streams: Streams,
        options: Options,
        micro_batches: int,
        schedule: str,
        mode: Checkpoint,
    ) -> None:
        super().__init__(model, streams.device, options)
        self._streams, self._micro_batches, self._schedule = streams, micro_batches, schedule
        topology, layers = model.topology, [layer for stage in model._stages.values() for layer in stage]
        inside = list(nn.ModuleList(layers).modules())
        self.leads = topology.is_first_stage
        self.serves_unsharded = topology.pipe == 1 and not any(map(local.is_local, inside))
        self.recoverable = topology.world_size == 1
        stages = model._stages if topology.pipe > 1 else {0: layers}
        self._runners = [Runner(model, index, stage, mode) for index, stage in stages.items()]
        self._travel: Callable[[Trip], None] = partial(schedules.run_locally, self._runners[0])
        self.predicting = False
        self._has_shards = any(map(survey.is_sharded, model.modules()))

    def connect(self, peers: Peers, parameters: Sequence[nn.Parameter]) -> list[Copies]:
        self._peers, backend = peers, self._streams.backend
        settings = peers.gather((self._micro_batches, self._schedule))
        if len(set(settings)) > 1:
            raise ValueError(
                f"every rank needs the same micro_batches and schedule, but they have {settings}"
            )
        if self.model.topology.pipe > 1:
            links = groups.pipe_groups(self.model, peers, backend)
            self._travel = schedules.connect(
                self._schedule, self._runners, self._micro_batches, links, self.device
            )
        return groups.copies_of(self.model, parameters, peers, backend)

    def idle(self) -> tuple[Tensor | None, Any]:
        return self.run(None, 0, 0.0)

    def run(self, batch: Any, rows: int, scale: float) -> tuple[Tensor | None, Any]:
        trip, topology = Trip(self.training, self.predicting, self.autocast), self.model.topology
        counts = nests.row_counts(rows, min(self._micro_batches, rows)) if rows else []
        strangers = [parameter for parameter in self.model._live_strangers() if parameter.grad is None]
        weight, ends = 0.0, list[tuple[Tensor, Tensor]]()
        with self._without_ddp, torch.set_grad_enabled(trip.training):
            if counts and self.leads:
                weight, weights = self._weigh(batch, counts)
                trip.parcels, ends = self._pack(batch, counts, weights, scale)
            elif counts and topology.is_last_stage and self._needs_target():
                trip.own_targets = nests.split(self.model._unpack(batch)[1], counts)
            if self._has_shards:  # a front may need this rank's rows for a lookup that was not prepared
                self.meet(trip.training)
            self.touched = trip.training
            self._run_schedule(trip)
            if reached := [(output, leaf.grad) for output, leaf in ends if leaf.grad is not None]:
                torch.autograd.backward([output for output, _ in reached], [grad for _, grad in reached])
        _check_targets(trip)
        if any(parameter.grad is not None for parameter in strangers):
            raise RuntimeError(
                "a layer here uses a parameter of another rank's layer without holding it, so the two would "
                "drift apart; make that layer a module with the parameter as an attribute, or a TiedLayerSpec"
            )
        return self._report(trip, weight)

    def _needs_target(self) -> bool:
        return self.model._loss.takes_target and not self.predicting

    def _weigh(self, batch: Any, counts: list[int]) -> tuple[float, list[float]]:
        """The weight of the batch, and those of its micro-batches."""
        weigh, by_rows = self.options.loss_weight, list(map(float, counts))
        if weigh is None or self.predicting:
            return sum(counts), by_rows
        try:
            whole, parts = float(weigh(batch)), [float(weigh(part)) for part in nests.split(batch, counts)]
        except Exception:
            if self.training:
                raise
            return sum(counts), by_rows  # evaluation may have no labels to weigh
        # A weight that does not add up over rows is the batch's importance, and says nothing of its parts.
        return whole, parts if math.isclose(sum(parts), whole, rel_tol=1e-4) else by_rows

    def _pack(
        self, batch: Any, counts: list[int], weights: list[float], scale: float
    ) -> tuple[list[Parcel], list[tuple[Tensor, Tensor]]]:
        """The micro-batches, and where their graphs were cut from the front's."""
        inputs, target = self.model._unpack(batch)
        if self.model.front is not None:
            with self.autocast():
                inputs = self.model.front(inputs)
        if len(counts) > 1 and not nests.has_rows(inputs, sum(counts)):
            raise BatchError(
                f"it has {sum(counts)} rows, but no input of the first layer has that many to split"
            )
        targets = nests.split(target if self._needs_target() else None, counts)
        shares = self.model._loss.shares(targets, weights)
        parcels, ends = [], []
        for index, pair in enumerate(zip(nests.split(inputs, counts), targets, strict=True)):
            # Cut apart: a target that is the input itself must not see what in-place layers do to that.
            (value, value_ends), (own, target_ends) = map(nests.cut, pair)
            parcels.append(
                Parcel(value, {}, own, shares[index], scale, counts[index], index == len(counts) - 1)
            )
            ends += value_ends + target_ends
        return parcels, ends

    def _run_schedule(self, trip: Trip) -> None:
        try:
            self._travel(trip)
        except RuntimeError as error:
            if "gloo" not in str(error) or "Timed out" not in str(error):
                raise
            cause = (
                f"rank {self._peers.rank} heard nothing from a neighbouring stage within the timeout of "
                f"{self._peers.timeout:g} s: a stage is stuck, or no longer calling progress()"
            )
            raise RankError(self._peers.watch.fail(cause)) from error

    def _report(self, trip: Trip, weight: float) -> tuple[Tensor | None, Any]:
        """The loss over all replicas; and that again, unless the last stage has an output to give."""
        losses = [(result.loss, result.parcel.share) for result in trip.results if result.loss is not None]
        outputs = [result.extra for result in trip.results if result.extra is not None]
        own = [weight, len(losses), sum(float(loss) * share for loss, share in losses), len(outputs)]
        told = self._peers.tell([own] * self._peers.size)() if self._peers.others else [own]
        replicas = self.model.topology.data
        ends = zip(told[:replicas], told[-replicas:], strict=True)
        terms = [(first[0], last[2]) for first, last in ends if first[0] and last[1]]
        loss = None
        if terms:
            mean = sum(weight * value for weight, value in terms) / sum(weight for weight, _ in terms)
            loss = self._streams.constant([mean], torch.get_default_dtype())[0]
        if not any(row[3] for row in told):
            return loss, loss
        rows = [result.parcel.rows for result in trip.results if result.extra is not None]
        return loss, nests.join(outputs, [count / sum(rows) for count in rows]) if outputs else None


def _check_targets(trip: Trip) -> None:
    """Only the first stage's rows are trained, so other rows on the last stage would be lost in silence."""
    carried = list(tree.tensors([result.parcel.target for result in trip.results]))
    own = list(tree.tensors(trip.own_targets))
    differs = carried and not (len(carried) == len(own) and all(map(_same, carried, own)))
    if own and (differs or len(trip.results) != len(trip.own_targets)):
        raise BatchError(
            "its target differs from the first stage's. All stages of a replica must read the same rows: use "
            "topology.sampler(dataset), and seed random transforms by topology.data_rank"
        )


def _same(first: Tensor, second: Tensor) -> bool:
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and (torch.equal(first, second) or torch.allclose(first, second, equal_nan=True))
