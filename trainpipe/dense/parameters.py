"""The parameters that take whole gradients: keeping them, summing them over ranks, and stepping."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.peers import Peers, Pending
from trainpipe.dense.step import Copies, DenseStep
from trainpipe.streams import Streams
from trainpipe.tables.optimizers import declared
from trainpipe.tables.spec import Placed


class Dense:
    def __init__(
        self, step: DenseStep, optimizer: Any, tables: Sequence[Placed], peers: Peers, streams: Streams
    ) -> None:
        self._optimizer, self._peers, self._streams = optimizer, peers, streams
        self.names = {parameter: name for name, parameter in step.model.named_parameters()}
        held = _held_by(optimizer)
        apart = {placed.parameter for placed in tables if not placed.replicated}
        parameters = [p for p in dict.fromkeys([*self.names, *held]) if p not in apart]
        self.copies = step.connect(peers, parameters)
        self._offsets = _mask_offsets(self.copies, peers)
        # Tables that live on one rank and train by an ordinary optimizer.
        self._owned = [p.parameter for p in tables if p.sparse is None and not p.replicated and p.shards]
        self.parameters = [p for copies in self.copies for p in copies.parameters] + self._owned
        self._everything = list({*self.parameters, *apart})
        self._declared = [p for p in self.parameters if declared(p)]
        self._rates = {placed.parameter: placed.rate for placed in tables if placed.rate is not None}
        self._sparse = {
            m.weight
            for m in step.model.modules()
            if getattr(m, "sparse", None) is True and hasattr(m, "weight")
        }
        self.stash = _Stash(p for p in self._everything if declared(p) and p.is_leaf)
        settled = {*held, *self._declared, *(p.parameter for p in tables if not p.parameter.requires_grad)}
        self.untrained = [p for p in self.parameters if p.requires_grad and p not in settled]
        self._report(held, tables)
        self._broadcast()

    def _report(self, held: dict[Tensor, None], tables: Sequence[Placed]) -> None:
        if self.untrained and self._optimizer is not None:
            names = [self.names[parameter] for parameter in self.untrained]
            warnings.warn(
                f"no optimizer trains {', '.join(names[:8])}{' and more' * (len(names) > 8)}; "
                "give them to the optimizer, or freeze them with requires_grad_(False)",
                stacklevel=5,
            )
        if names := [p.table.name for p in tables if p.by_default and p.parameter in held]:
            warnings.warn(
                f"the tables {names} train by the default, SGD at 0.01, and not by the optimizer that holds "
                "them; choose theirs with trainpipe.shard(table_optimizer=...)",
                stacklevel=5,
            )

    def _broadcast(self) -> None:
        """Start every copy from the first rank's values, as DDP does."""
        for copies in self.copies:
            for alike in _by_dtype(copies.parameters) if len(copies.ranks) > 1 else ():
                flat = torch.cat([parameter.detach().reshape(-1) for parameter in alike])
                self._peers.broadcast(flat, 0, copies.group)
                for parameter, value in zip(alike, flat.split([p.numel() for p in alike]), strict=True):
                    parameter.detach().copy_(value.view_as(parameter))

    @property
    def bits(self) -> int:
        return sum(len(copies.parameters) for copies in self.copies)

    def clear(self) -> None:
        self.stash.gradients.clear()
        for parameter in self._everything:
            parameter.grad = None

    def mask(self) -> int:
        """A bit for each parameter that has a gradient here, or may yet get one."""
        parameters = (p for copies in self.copies for p in copies.parameters)
        return sum(1 << n for n, p in enumerate(parameters) if p.requires_grad or p.grad is not None)

    def reduce(self, masks: Sequence[int]) -> Pending[None]:
        """Start summing the gradients over the ranks, whose masks these are."""
        started = []
        for copies, offsets in zip(self.copies, self._offsets, strict=True):
            if len(copies.ranks) > 1:
                mask = 0
                for rank, offset in zip(copies.ranks, offsets, strict=True):
                    mask |= masks[rank] >> offset
                chosen = (p for n, p in enumerate(copies.parameters) if mask >> n & 1)
                started += [self._sum(alike, copies) for alike in _by_dtype(chosen)]

        def finish() -> None:
            for wait in started:
                wait()

        return finish

    def _sum(self, parameters: list[nn.Parameter], copies: Copies) -> Pending[None]:
        """A flag travels with each gradient: a parameter that no rank used keeps None, and is not stepped."""
        own = [parameter.grad for parameter in parameters]
        here = [gradient is not None for gradient in own]
        pieces = [
            torch.zeros_like(p) if g is None else g.to_dense() for p, g in zip(parameters, own, strict=True)
        ]
        flags = pieces[0].new_ones(len(here)) if all(here) else self._streams.constant(here, pieces[0].dtype)
        wait = self._peers.sum(
            "summing dense gradients", torch.cat([*(p.reshape(-1) for p in pieces), flags]), copies.group
        )

        def finish() -> None:
            *sums, flags = wait().split_with_sizes([*(p.numel() for p in parameters), len(here)])
            # Only a rank that lacks a gradient has to read the flags, and so to wait for a GPU.
            for parameter, flat, used in zip(
                parameters, sums, here if all(here) else flags.tolist(), strict=True
            ):
                if used:
                    parameter.grad = self._shaped(parameter, flat.view(parameter.shape))

        return finish

    def _shaped(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        if parameter in self._sparse:
            return gradient.to_sparse(1)
        return gradient if parameter.is_contiguous() else torch.empty_like(parameter).copy_(gradient)

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def counted_gradients(self) -> list[Tensor]:
        """Over all ranks, these hold each gradient once."""
        first = [
            p for copies in self.copies if copies.ranks[0] == self._peers.rank for p in copies.parameters
        ]
        found = [parameter.grad for parameter in first + self._owned if parameter.grad is not None]
        return [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in found]

    def step(self) -> None:
        """A parameter with a declared optimizer is stepped by that alone."""
        for parameter in self._declared:
            if parameter.grad is not None:
                if (rate := self._rates.get(parameter)) is not None:
                    declared(parameter)[0].param_groups[0]["lr"] = lr = rate()
                    rate.settle(lr)  # or it would take that for a change
                for optimizer in declared(parameter):
                    optimizer.step()
                parameter.grad = None
        if self._optimizer is not None:
            self._optimizer.step()


class _Stash:
    """Takes gradients away from `apply_optimizer_in_backward`'s hook, which would step after every batch."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.active = False
        self.gradients: dict[Tensor, Tensor] = {}
        self._handles = []
        for parameter in parameters:
            trains = parameter.requires_grad  # a frozen one takes no hook, but may thaw later
            self._handles.append(parameter.requires_grad_().register_post_accumulate_grad_hook(self._take))
            parameter.requires_grad_(trains)

    def _take(self, parameter: Tensor) -> None:
        if self.active and parameter.grad is not None:
            earlier = self.gradients.get(parameter)
            self.gradients[parameter] = parameter.grad if earlier is None else earlier + parameter.grad
            parameter.grad = None

    def give_back(self) -> None:
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        self.gradients.clear()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _held_by(optimizer: Any) -> dict[Any, None]:
    groups = [] if optimizer is None else optimizer.param_groups
    return dict.fromkeys(
        p for group in groups for p in group["params"] if isinstance(p, nn.Parameter) or type(p) is Tensor
    )


def _by_dtype(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    alike = defaultdict(list)
    for parameter in parameters:
        alike[parameter.dtype].append(parameter)
    return list(alike.values())


def _mask_offsets(own: list[Copies], peers: Peers) -> list[list[int]]:
    """For each of `own`: where its bits start in the mask of each of its ranks."""
    if not peers.others:  # and the parameters may be lazy, with no shape yet
        return [[0] for _ in own]
    reports = peers.gather([(c.ranks, [(tuple(p.shape), p.dtype) for p in c.parameters]) for c in own])
    start: dict[object, int] = {}
    shapes: dict[object, object] = {}
    for rank, report in enumerate(reports):
        offset = 0
        for ranks, held in report:
            if shapes.setdefault(ranks, held) != held:
                raise ValueError(
                    f"ranks {ranks[0]} and {rank} have different dense parameters; build one model on all"
                )
            start[ranks, rank], offset = offset, offset + len(held)
    return [[start[copies.ranks, rank] for rank in copies.ranks] for copies in own]
