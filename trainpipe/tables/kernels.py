"""Summing gradients by row and stepping those rows: in plain torch anywhere, and in C on a CPU."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.peers import join
from trainpipe.streams import Streams
from trainpipe.tables.optimizers import TableOptimizer

try:
    _kernel: Any = import_module("trainpipe.tables._kernel")
except ImportError:  # installed without a C compiler
    _kernel = None

_RULES = {None: 0, "sgd": 1, "adagrad": 2, "rowwise_adagrad": 3}  # as in _kernel.c


class Bags(NamedTuple):
    """Rows of a bank, to be summed in runs of `lengths`. Every lookup is reduced to this."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None


def join_bags(parts: Sequence[Bags]) -> Bags:
    weights = [part.weights for part in parts if part.weights is not None]
    return Bags(
        join([p.ids for p in parts]), join([p.lengths for p in parts]), join(weights) if weights else None
    )


class Gradient(NamedTuple):
    """The gradient of each bag, in one or more `[bags, width]` pieces."""

    bags: Bags
    pieces: list[Tensor]
    summed: bool = False  # each bag is one id, and a row's whole sum stands at its first


def _summed(ids: Tensor, sums: Tensor) -> Gradient:
    return Gradient(Bags(ids, torch.ones_like(ids)), [sums], summed=True)


class TorchKernel:
    """No shape here depends on a value, so the host never waits for a GPU."""

    def __init__(
        self,
        weight: Tensor,
        state: Tensor | None,
        rule: TableOptimizer | None,
        ends: list[int],
        streams: Streams,
    ) -> None:
        self._weight, self._state, self._rule, self._streams = weight, state, rule, streams
        self._ends = streams.constant(ends, torch.int64)  # of the bank's tables, in rows

    def sum_rows(self, gradient: Gradient) -> Gradient:
        if gradient.summed:
            return gradient
        ids, order = gradient.bags.ids.sort(stable=True)
        bag = torch.repeat_interleave(gradient.bags.lengths, output_size=len(ids))[order]
        spread = join(gradient.pieces).index_select(0, bag)
        if gradient.bags.weights is not None:
            spread *= gradient.bags.weights[order, None]
        return _summed(ids, torch.zeros_like(spread).index_add_(0, torch.searchsorted(ids, ids), spread))

    def update(self, gradient: Gradient, rates: list[float]) -> None:
        """One step, at each table's learning rate. A repeated row has zeros, which change nothing."""
        assert self._rule is not None
        (ids, _, _), (step,), _ = self.sum_rows(gradient)
        if self._state is not None:
            squares = step.square()
            self._state.index_add_(0, ids, squares if self._rule.kind == "adagrad" else squares.mean(1, True))
            step /= self._state.index_select(0, ids).sqrt_().add_(self._rule.eps)
        if len(set(rates)) > 1:
            step *= self._streams.constant(rates, step.dtype)[
                torch.bucketize(ids, self._ends, right=True), None
            ]
            rates = [1.0]
        self._weight.index_add_(0, ids, step, alpha=-rates[0])


class NativeKernel(TorchKernel):
    def sum_rows(self, gradient: Gradient) -> Gradient:
        ids = torch.empty_like(gradient.bags.ids)
        sums = self._weight.new_empty(
            len(ids), self._weight.shape[1]
        )  # pages past the last row stay untouched
        count = self._run(gradient, None, sums, ids, [])
        return _summed(ids[:count], sums[:count])

    def update(self, gradient: Gradient, rates: list[float]) -> None:
        self._run(gradient, self._rule, self._weight, None, rates)

    def _run(
        self,
        gradient: Gradient,
        rule: TableOptimizer | None,
        target: Tensor,
        ids: Tensor | None,
        rates: list[float],
    ) -> int:
        bags, (rows, width) = gradient.bags, self._weight.shape
        pieces = [piece.float().contiguous() for piece in gradient.pieces]
        assert sum(piece.numel() for piece in pieces) == bags.lengths.numel() * width
        assert all(tensor is None or tensor.is_contiguous() for tensor in bags)
        return _kernel.run(
            *(bags.ids.numel(), bags.lengths.numel(), rows, width, *map(_address, bags)),
            array("q", [n for piece in pieces for n in (piece.data_ptr(), piece.shape[0])]).tobytes(),
            *(
                _RULES[rule.kind if rule else None],
                rule.eps if rule else 0.0,
                *map(_address, (target, self._state, ids)),
            ),
            array("q", self._ends.tolist()).tobytes(),
            array("f", rates).tobytes(),
            torch.get_num_threads(),
        )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def kernel_for(weight: Tensor, streams: Streams) -> type[TorchKernel]:
    fits = len(weight) < 2**32  # the C kernel sorts a row and a position in one 64-bit key
    return NativeKernel if _kernel is not None and streams.on_host and fits else TorchKernel
