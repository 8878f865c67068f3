"""The asker's side of a table: from a module's input to bags for each bank, and back to its output.

A *slot* is one feature read through one range of a table's columns. Slots that go to one bank form a
*lane* and travel as one tensor. Row-wise slots of one width form a lane too, which is dealt out by id.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches import tree
from trainpipe.errors import BatchError
from trainpipe.tables.exchange.features import Features, select
from trainpipe.tables.exchange.layout import Address, Block, Layout
from trainpipe.tables.fused import has_weights
from trainpipe.tables.kernels import Bags
from trainpipe.tables.modules import outputs_of
from trainpipe.tables.spec import Collection, Placed


class Part(NamedTuple):
    """What one bank is asked for."""

    address: Address
    lane: int
    bags: Bags
    positions: Tensor | None = None  # which of the lane's bags these are; None for all


class Request(NamedTuple):
    parts: list[Part]
    sizes: tuple[int, ...]  # bags a slot
    per_id: bool  # every id is a bag of its own
    by_row: bool  # the bags go row by row, not slot by slot, so that the answer is laid out like the output

    def same_as(self, other: Request) -> bool:
        pairs = zip(tree.tensors(self.parts), tree.tensors(other.parts), strict=True)
        return self[1:] == other[1:] and all(torch.equal(*pair) for pair in pairs)


class _Slot(NamedTuple):
    output: int
    feature: str
    placed: Placed
    width: int
    blocks: list[Block]


def _split(tensor: Tensor | None, sizes: list[int]) -> Sequence[Tensor | None]:
    return [None] * len(sizes) if tensor is None else tensor.split_with_sizes(sizes)


def _transposed(values: Tensor, rows: int) -> Tensor:
    return values.view(-1, rows).t().contiguous().view(-1)


class _Lane:
    def __init__(self, slots: list[_Slot], first: int) -> None:
        self.slots, self.width = slice(first, first + len(slots)), slots[0].width
        self.dealt = len(slots[0].blocks) > 1
        if not self.dealt:
            self.addresses = [slots[0].blocks[0].address]
            self.shifts = [slot.blocks[0].start for slot in slots]
            return
        # Each slot gets a range of keys of its own, so that one search finds the block of any id.
        self.shifts = list(accumulate((slot.placed.table.rows for slot in slots[:-1]), initial=0))
        blocks = [
            (shift + b.row, b) for shift, slot in zip(self.shifts, slots, strict=True) for b in slot.blocks
        ]
        self.addresses = sorted({block.address for _, block in blocks})
        self._edges = torch.tensor([key for key, _ in blocks[1:]])
        self._to_bank = torch.tensor([block.start - key for key, block in blocks])
        self._owner = torch.tensor([self.addresses.index(block.address) for _, block in blocks])

    def parts(self, lane: int, bags: Bags) -> Iterator[Part]:
        if not self.dealt:
            yield Part(self.addresses[0], lane, bags)
            return
        block = torch.bucketize(bags.ids, self._edges, right=True)
        owner, order = self._owner[block].sort(stable=True)
        counts = owner.bincount(minlength=len(self.addresses)).tolist()
        ids = (bags.ids + self._to_bank[block])[order].split_with_sizes(counts)
        in_bag = torch.repeat_interleave(bags.lengths)[order].split_with_sizes(counts)
        weights = _split(None if bags.weights is None else bags.weights[order], counts)
        for index, address in enumerate(self.addresses):
            positions, lengths = in_bag[index].unique_consecutive(return_counts=True)
            yield Part(address, lane, Bags(ids[index], lengths, weights[index]), positions)


class Router:
    def __init__(self, collection: Collection, number: int, layout: Layout, check: bool) -> None:
        self.collection, self._check = collection, check
        placed = {each.table.name: each for each in collection.tables}
        self.outputs = outputs_of([each.table for each in collection.tables])
        slots = [
            _Slot(index, feature, placed[table.name], width, blocks)
            for index, (_, feature, table) in enumerate(self.outputs)
            for width, blocks in layout.columns(number, table.name)
        ]
        lanes: dict[Address | int, list[int]] = defaultdict(list)
        for index, slot in enumerate(slots):
            lanes[slot.width if len(slot.blocks) > 1 else slot.blocks[0].address].append(index)
        order = [index for lane in lanes.values() for index in lane]
        firsts = accumulate(map(len, lanes.values()), initial=0)
        self._lanes = [
            _Lane([slots[i] for i in lane], at) for lane, at in zip(lanes.values(), firsts, strict=False)
        ]
        self._slots = [slots[index] for index in order]  # in the order of travel
        self._left_to_right = sorted(range(len(order)), key=order.__getitem__)
        self._of_output = [
            [s for s in self._left_to_right if self._slots[s].output == o] for o in range(len(self.outputs))
        ]
        self.features = [slot.feature for slot in self._slots]
        self._shifts = torch.tensor([shift for lane in self._lanes for shift in lane.shifts])
        self._limits = torch.tensor([slot.placed.table.rows for slot in self._slots])
        self._fewest_rows = int(self._limits.min())
        self._means = torch.tensor([slot.placed.table.pooling == "mean" for slot in self._slots])[:, None]
        self._one_block = len(self._lanes) == 1 and not self._lanes[0].dealt
        self._has_weights = has_weights(collection)

    def route(self, jagged: Any, per_id: bool) -> Request:
        """Needs no weights and no other rank, so it can run ahead. Raises BatchError."""
        features = select(jagged, self.features, self.collection.weighted and not per_id)
        if self._check and not self._in_range(features):
            self._refuse(features)
        ids, lengths, weights = self._shift(features), features.lengths, features.weights
        sizes = features.counts if per_id else [lengths.shape[1]] * len(self._slots)
        if self._has_weights and per_id:
            weights = torch.ones(len(ids))
        elif self._has_weights and weights is None:
            weights = (1 / lengths).where(self._means, 1.0).view(-1).repeat_interleave(lengths.view(-1))
        lengths = torch.ones_like(ids) if per_id else lengths.view(-1)
        if by_row := self._one_block and features.single and not per_id:
            ids = _transposed(ids, sizes[0])
            weights = None if weights is None else _transposed(weights, sizes[0])
        in_ids, in_bags = (
            [sum(each[lane.slots]) for lane in self._lanes] for each in (features.counts, sizes)
        )
        columns = zip(
            ids.split_with_sizes(in_ids),
            lengths.split_with_sizes(in_bags),
            _split(weights, in_ids),
            strict=True,
        )
        parts = [part for n, bags in enumerate(columns) for part in self._lanes[n].parts(n, Bags(*bags))]
        return Request(parts, tuple(sizes), per_id, by_row)

    def _shift(self, features: Features) -> Tensor:
        """Each id as a row of its bank, or as a key of its lane."""
        if features.single:
            return (features.ids.view(features.lengths.shape) + self._shifts[:, None]).view(-1)
        slot = torch.repeat_interleave(torch.tensor(features.counts))
        return self._shifts.index_select(0, slot).add_(features.ids)

    def _in_range(self, features: Features) -> bool:
        lowest, highest = map(int, features.ids.aminmax()) if features.ids.numel() else (0, 0)
        if lowest < 0 or highest < self._fewest_rows:
            return lowest >= 0
        if features.single:
            return bool((features.ids.view(features.lengths.shape).amax(1) < self._limits).all())
        return int((features.ids - self._limits.repeat_interleave(torch.tensor(features.counts))).max()) < 0

    def _refuse(self, features: Features) -> None:
        for slot, ids in zip(self._slots, features.ids.split_with_sizes(features.counts), strict=True):
            table = slot.placed.table
            if len(bad := ids[(ids < 0) | (ids >= table.rows)]):
                advice = "ids cannot be negative" if bad[0] < 0 else "hash the ids or enlarge the table"
                raise BatchError(
                    f'feature "{slot.feature}" has id {int(bad[0])}, '
                    f'but table "{table.name}" has {table.rows} rows; {advice}'
                )

    def assemble(self, request: Request, answers: Sequence[Tensor]) -> list[Tensor]:
        """New tensors: `[rows, total dim]`, or one `[ids, dim]` an output if the request is per id."""
        if request.by_row:
            return [answers[0].view(request.sizes[0], -1).clone()]
        wholes: dict[int, Tensor] = {}
        for part, answer in zip(request.parts, answers, strict=True):
            if part.positions is None:
                wholes[part.lane] = answer
                continue
            if part.lane not in wholes:
                wholes[part.lane] = answer.new_zeros(
                    sum(request.sizes[self._lanes[part.lane].slots]), answer.shape[1]
                )
            wholes[part.lane].index_add_(0, part.positions, answer)
        pieces = [
            piece
            for n, lane in enumerate(self._lanes)
            for piece in wholes[n].split_with_sizes(request.sizes[lane.slots])
        ]
        layout = self._of_output if request.per_id else [self._left_to_right]
        return [torch.cat([pieces[slot] for slot in slots], dim=1) for slots in layout]

    def scatter(
        self, request: Request, gradients: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], set[Placed]]:
        """The reverse of `assemble`: a gradient for each part, and the tables that have one."""
        if request.by_row and gradients[0] is not None:
            return self._scatter_by_row(gradients[0])
        pieces: dict[int, Tensor] = {}
        for slots, gradient in zip(
            self._of_output if request.per_id else [self._left_to_right], gradients, strict=True
        ):
            if gradient is not None:
                like = gradient
                columns = gradient.split_with_sizes([self._slots[slot].width for slot in slots], dim=1)
                pieces.update(
                    pair
                    for pair in zip(slots, columns, strict=True)
                    if self._slots[pair[0]].placed.parameter.requires_grad
                )
        filled = [
            pieces[n] if n in pieces else like.new_zeros(request.sizes[n], slot.width)
            for n, slot in enumerate(self._slots)
        ]
        wholes = [torch.cat(filled[lane.slots]) for lane in self._lanes]
        parts = [
            wholes[p.lane] if p.positions is None else wholes[p.lane].index_select(0, p.positions)
            for p in request.parts
        ]
        return parts, {self._slots[slot].placed for slot in pieces}

    def _scatter_by_row(self, gradient: Tensor) -> tuple[list[Tensor], set[Placed]]:
        gradient = gradient.unflatten(1, (len(self._slots), -1))
        used = {placed for placed in self.collection.tables if placed.parameter.requires_grad}
        if len(used) < len(self.collection.tables):
            pairs = zip(self._slots, gradient.unbind(1), strict=True)
            gradient = torch.stack(
                [g if slot.placed in used else g.new_zeros(g.shape) for slot, g in pairs], 1
            )
        return [gradient.flatten(0, 1)], used
