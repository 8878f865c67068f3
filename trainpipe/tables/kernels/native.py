"""The kernel in C, for a CPU. This file checks the tensors, and passes their addresses to those in c/."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.extension import extension
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.store.row_store import Slots

# These mirror the dtypes of c/native.h, and the structs Step and Table of c/update.c.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_STEP = struct.Struct("4q3d")
_TABLE = struct.Struct("6q6f")
_MOST_SLOTS = 2**32  # A slot's number must fit in half of a sort key.


class _Runs(NamedTuple):
    """A window's ids, sorted by row. Each key has an id in its upper half and its place in the lower."""

    keys: Tensor
    bags: Bags
    slots: int  # Every id is below this.


class NativeKernel:
    """The C kernel. It sums a row's gradients and steps it in one pass, with the same result every run."""

    name = "C"

    @staticmethod
    def can_train(slots: Slots, optimizer: RowOptimizer | None) -> bool:
        has_rule = optimizer is None or optimizer.follows_the_formula
        return extension is not None and has_rule and len(slots.weight) < _MOST_SLOTS

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        rows, width = weight.shape
        count = bags.lengths.numel()
        assert count % features == 0
        sums = weight.new_empty(count // features, features * width, dtype=torch.float32)
        table = _address(weight), rows, _DTYPES[weight.dtype], width
        ids = _address(bags.ids), bags.ids.numel(), _address(bags.weights)
        lengths = _address(bags.lengths), count, features
        extension.pool(*table, *ids, *lengths, sums.data_ptr(), torch.get_num_threads())
        return sums

    def prepare(self, bags: Bags, slots: int) -> _Runs:
        if slots >= _MOST_SLOTS:  # Only a table that has grown since `can_train` can be so large.
            raise NotImplementedError(
                f"the mapped tables of one width have grown to {slots} rows on this rank, with their spare "
                "rows, which is more than the C kernel can sort; shard them over more ranks"
            )
        keys = torch.empty_like(bags.ids)
        extension.sort(_address(bags.ids), keys.numel(), slots, keys.data_ptr())
        return _Runs(keys, bags, slots)

    def squared_norms(self, runs: _Runs, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        assert ends[-1] == runs.slots
        squares = torch.zeros(len(ends), dtype=torch.float64, device="cpu")
        shards = b"".join([_STEP.pack(end, *[0] * 6) for end in ends])
        _visit(runs, gradients, (shards, squares.data_ptr(), bytes(_TABLE.size)))
        return squares

    def update(
        self,
        runs: _Runs,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        steps: Sequence[ShardStep],
        scale: Tensor | float = 1.0,
    ) -> None:
        assert slots.weight.shape == (runs.slots, gradients[0].values.shape[1])
        shards = [
            _STEP.pack(end, step.salt, step.key_shift, step.column, *step.factors)
            for end, step in zip(slots.ends, steps, strict=True)
        ]
        # Adam has a first and a second moment, Adagrad has only a second, and SGD has neither.
        first, second = [None, None, *(slots.state[each.name] for each in optimizer.state)][-2:]
        table = _TABLE.pack(
            *map(_address, (slots.weight, first, second, slots.keys)),
            _DTYPES[slots.weight.dtype],
            optimizer.needs_whole_rows(),
            *(float(scale), optimizer.l2, 1 - optimizer.betas[0], *optimizer.keep_and_take, optimizer.eps),
        )
        _visit(runs, gradients, (b"".join(shards), 0, table))


def _visit(runs: _Runs, gradients: Sequence[BagGradients], step: tuple[Any, ...]) -> None:
    """Have C sum each row's gradients, and then either step the row or add up the squares.

    `step` has the packed Steps, the address for the squares or 0, and the packed Table.
    """
    bags = runs.bags
    width = gradients[0].values.shape[1]
    table: list[int] = []
    copies = []  # This list keeps them alive while C reads them.
    for values, reached in gradients:
        # A matrix is read in place even if it is some columns of a wider one.
        if values.dtype is not torch.float32 or (width > 1 and values.stride(1) != 1):
            values = values.float().contiguous()
            copies.append(values)
        if reached is not None:
            reached = reached.float().contiguous()
            copies.append(reached)
        count, columns = values.shape
        assert columns == width
        table += values.data_ptr(), values.stride(0), 0 if reached is None else reached.data_ptr(), count
    assert sum(table[3::4]) == bags.lengths.numel()
    ids = runs.keys.data_ptr(), runs.keys.numel(), _address(bags.weights)
    lengths = _address(bags.lengths), bags.lengths.numel()
    extension.visit(*ids, *lengths, array("q", table).tobytes(), width, *step, torch.get_num_threads())


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    assert tensor.is_contiguous()
    return tensor.data_ptr()
