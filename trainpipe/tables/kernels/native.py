"""The kernel in C, for a CPU. This file checks the tensors, and passes their addresses to _native.c."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.kernels.base import BagGradients, Bags
from trainpipe.tables.kernels.reference import pool_bags
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.store.row_store import Slots

try:
    extension: Any = import_module("trainpipe.tables.kernels._native")
except ImportError:  # installed without a C compiler
    extension = None

# As in _native.c.
_NORM_ONLY = 0
_RULES = {"sgd": 1, "adagrad": 2, "rowwise_adagrad": 3}


class _Runs(NamedTuple):
    """`keys` are in ascending order. Each holds an id in its upper half, and that id's place in the lower."""

    keys: Tensor
    bags: Bags
    slots: int  # every id is below this


class NativeKernel:
    """Sums each row's gradients and steps the row while it is in the cache. One seed gives one result."""

    @staticmethod
    def can_train(slots: Slots, optimizer: RowOptimizer | None) -> bool:
        has_rule = optimizer is None or optimizer.kind in _RULES
        return extension is not None and has_rule and len(slots.weight) < 2**32  # an id has half of a key

    def pool(self, weight: Tensor, bags: Bags) -> Tensor:
        return pool_bags(weight, bags)  # on a CPU, torch's is vectorised already

    def prepare(self, bags: Bags, slots: int) -> _Runs:
        assert all(tensor is None or tensor.is_contiguous() for tensor in bags)
        keys = torch.empty_like(bags.ids)
        extension.sort(bags.ids.data_ptr(), len(keys), slots, keys.data_ptr())
        return _Runs(keys, bags, slots)

    def squared_norms(self, runs: _Runs, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        assert ends[-1] == runs.slots
        squares = torch.zeros(len(ends), dtype=torch.float64, device="cpu")
        _visit(
            runs, gradients, (_NORM_ONLY, 0.0, 1.0, squares.data_ptr(), 0, array("q", ends).tobytes(), b"")
        )
        return squares

    def update(
        self,
        runs: _Runs,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        rates: Sequence[float],
        scale: Tensor | float = 1.0,
    ) -> None:
        assert slots.weight.shape == (runs.slots, gradients[0].values.shape[1])
        memory = slots.weight.data_ptr(), _address(slots.state.get("sum"))
        by_shard = array("q", slots.ends).tobytes(), array("f", rates).tobytes()
        _visit(runs, gradients, (_RULES[optimizer.kind], optimizer.eps, float(scale), *memory, *by_shard))


def _visit(runs: _Runs, gradients: Sequence[BagGradients], step: tuple[Any, ...]) -> None:
    bags, width = runs.bags, gradients[0].values.shape[1]
    # The list keeps these tensors alive while C reads them.
    pieces = [
        (_floats(values), None if reached is None else _floats(reached)) for values, reached in gradients
    ]
    assert sum(values.numel() for values, _ in pieces) == len(bags.lengths) * width
    table = [n for values, reached in pieces for n in (values.data_ptr(), _address(reached), len(values))]
    ids = runs.keys.data_ptr(), len(runs.keys), _address(bags.weights)
    lengths = bags.lengths.data_ptr(), len(bags.lengths)
    extension.visit(*ids, *lengths, array("q", table).tobytes(), width, *step, torch.get_num_threads())


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
