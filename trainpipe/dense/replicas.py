"""Keeps replicated parameters equal on all ranks, in place of DDP.

It broadcasts them once, and then sums their gradients for each *window*, the batches of one optimizer step.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.comm.peers import Peers, Pending
from trainpipe.dense.early import EarlySums, early_buckets
from trainpipe.streams import Streams


class ReplicaGroup(NamedTuple):
    """Parameters of which each of `ranks` has a replica, in this order."""

    parameters: list[nn.Parameter]
    ranks: tuple[int, ...]
    process_group: dist.ProcessGroup | None = None  # It is None for all ranks, or for this one alone.


class Replicas:
    """Does for this rank's replica groups what DDP would, but lets each rank take its own branches.

    A rank's *mask* is an integer with a bit for each of its parameters, which is set if that may have a
    gradient there. The ranks exchange their masks first, so that all know which gradients to sum.

    `sparse` are the parameters whose gradients are sparse tensors. `may_sum_early` are those whose gradient
    the backward leaves in `.grad`, so that its sum can start while the backward is still running.
    """

    def __init__(
        self,
        groups: list[ReplicaGroup],
        sparse: Collection[Tensor],
        may_sum_early: Collection[Tensor],
        peers: Peers,
        streams: Streams,
    ) -> None:
        self._groups = groups
        self._sparse = sparse
        self._peers = peers
        self._streams = streams
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        # This rank counts these in the gradient norm. Over all ranks, each parameter comes up once.
        self.in_norm = [p for group in groups if group.ranks[0] == peers.rank for p in group.parameters]
        self._first_bits = _first_bits(groups, peers)
        self._early_buckets: list[list[nn.Parameter]] = []
        if peers.others and groups and len(groups[0].ranks) == peers.size:
            self._early_buckets = early_buckets([p for p in groups[0].parameters if p in may_sum_early])
        self.sums_early = bool(self._early_buckets)

    def broadcast(self, excluded: Collection[Tensor]) -> None:
        """Copy the first rank's values to every replica, except for the parameters in `excluded`."""
        for group in self._groups:
            if len(group.ranks) == 1:
                continue
            for alike in _by_dtype(p for p in group.parameters if p not in excluded):
                flat = torch.cat([parameter.detach().reshape(-1) for parameter in alike])
                self._peers.broadcast(flat, group.process_group)
                for parameter, value in zip(alike, flat.split([p.numel() for p in alike]), strict=True):
                    parameter.detach().copy_(value.view_as(parameter))

    def mask(self, trained_earlier: Collection[Tensor]) -> int:
        """Return a mask with a bit set for each parameter that has a gradient here or may yet get one.

        Those in `trained_earlier` count even if they are frozen now, since they got a gradient before that.
        """
        may_have = (p.requires_grad or p.grad is not None or p in trained_earlier for p in self.parameters)
        return sum(1 << bit for bit, is_set in enumerate(may_have) if is_set)

    def early_sums(self, masks: Sequence[int]) -> EarlySums:
        """Return the bucketed sums for the window's last backward. Call this only if `sums_early`."""
        chosen = set(self._with_a_gradient_anywhere(0, masks))
        buckets = [
            [parameter for parameter in bucket if parameter in chosen] for bucket in self._early_buckets
        ]
        start = functools.partial(self._sum, process_group=self._groups[0].process_group)
        return EarlySums([bucket for bucket in buckets if bucket], start, self._peers)

    def _with_a_gradient_anywhere(self, group: int, masks: Sequence[int]) -> list[nn.Parameter]:
        """Return the parameters of the group with this index whose bit is set in any of its ranks' masks."""
        anywhere = 0
        for rank, first_bit in zip(self._groups[group].ranks, self._first_bits[group], strict=True):
            anywhere |= masks[rank] >> first_bit
        return [parameter for n, parameter in enumerate(self._groups[group].parameters) if anywhere >> n & 1]

    def sum_gradients(self, masks: Sequence[int], early: EarlySums | None) -> Pending[None]:
        """Start summing over the ranks, whose masks these are. The result waits, and fills in `.grad`."""
        started = []
        summed_early = set()
        if early is not None:
            started = [early.confirm()]
            summed_early = early.parameters
        for number, group in enumerate(self._groups):
            if len(group.ranks) > 1:
                chosen = [p for p in self._with_a_gradient_anywhere(number, masks) if p not in summed_early]
                started += [self._sum(alike, group.process_group) for alike in _by_dtype(chosen)]

        def finish() -> None:
            for wait in started:
                wait()

        return finish

    def _sum(self, parameters: list[nn.Parameter], process_group: dist.ProcessGroup | None) -> Pending[None]:
        """Start summing these parameters' gradients over the ranks.

        A flag travels with each gradient, so a parameter that no rank used keeps None and is not stepped.
        """
        sparse = [parameter for parameter in parameters if parameter in self._sparse]
        has_gradient = [parameter.grad is not None for parameter in parameters]
        pieces = [
            (torch.zeros_like(p) if p.grad is None else p.grad.to_dense().to(p.dtype)).reshape(-1)
            for p in parameters
        ]
        touched = [_touched_rows(parameter) for parameter in sparse]
        if all(has_gradient):
            flags = pieces[0].new_ones(len(has_gradient))
        else:
            flags = self._streams.constant(has_gradient, pieces[0].dtype)
        wait = self._peers.sum(
            "summing dense gradients", torch.cat([*pieces, *touched, flags]), process_group
        )

        sizes = [*map(len, pieces + touched), len(has_gradient)]

        def finish() -> None:
            *sums, flags = wait().split_with_sizes(sizes)
            touched_rows = dict(zip(sparse, sums[len(parameters) :], strict=True))
            # Only a rank that lacks a gradient has to read the flags, and so to wait for a GPU.
            if all(has_gradient):
                anywhere = has_gradient
            else:
                anywhere = flags.tolist()
            for parameter, flat, used in zip(parameters, sums, anywhere, strict=False):
                if used:
                    parameter.grad = _laid_out_for(
                        parameter, flat.view(parameter.shape), touched_rows.get(parameter)
                    )

        return finish


def _touched_rows(parameter: Tensor) -> Tensor:
    """Return a flag for each row, which is 1 if the row is in the parameter's gradient.

    SparseAdam moves those rows even if their gradient is zero.
    """
    flags = parameter.new_zeros(len(parameter))
    gradient = parameter.grad
    if gradient is None:
        return flags
    if gradient.is_sparse:
        return flags.index_fill_(0, gradient.coalesce().indices()[0], 1)
    return flags.fill_(1)


def _laid_out_for(parameter: Tensor, gradient: Tensor, touched: Tensor | None) -> Tensor:
    """Return the gradient in the layout that autograd would have given it, which optimizers require."""
    if touched is not None:
        rows = touched.nonzero().t()
        return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False)
    if parameter.is_contiguous():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _by_dtype(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    alike = defaultdict(list)
    for parameter in parameters:
        alike[parameter.dtype].append(parameter)
    return list(alike.values())


def _first_bits(groups: list[ReplicaGroup], peers: Peers) -> list[list[int]]:
    """Return, for each of this rank's groups, where its bits start in the mask of each of its ranks."""
    if not peers.others:  # A single rank's parameters may be lazy, with no shape yet.
        return [[0] for _ in groups]
    reports = peers.gather([(g.ranks, [(tuple(p.shape), p.dtype) for p in g.parameters]) for g in groups])
    first_bit: dict[object, int] = {}
    shapes: dict[object, object] = {}
    for rank, report in enumerate(reports):
        bit = 0
        for ranks, layout in report:
            if shapes.setdefault(ranks, layout) != layout:
                raise ValueError(
                    f"ranks {ranks[0]} and {rank} have different dense parameters; build one model on all"
                )
            first_bit[ranks, rank] = bit
            bit += len(layout)
    return [[first_bit[group.ranks, rank] for rank in group.ranks] for group in groups]
