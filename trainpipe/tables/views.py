"""Views of a table, and the functions by which a rank applies an operator to the rows that it owns.

operators.py decides which of them one of torch's operators needs. A *lazy* table stores only the rows that
have been used, and has an `initializer` for the others. A *mapped* table (`ids="map"`) is a lazy one that
gives each raw id a row of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables import random
from trainpipe.tables.store import memory
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.initializer import MOST_STEPS, STEPS, Initializer
from trainpipe.tables.store.placement import overlap, within
from trainpipe.tables.store.rows import WEIGHT, Ids, RowBlock, Rows, as_tensor

Operator = Callable[..., Any]  # It takes a view's operands in order, with a tensor in place of each View.


class View(NamedTuple):
    """A rectangle of a table's weights, or of one tensor of its state. `dims` are those that it keeps."""

    rows: Any  # This is the table's Rows object, which stores this rank's part of it.
    name: str  # This is "weight", or the name of a tensor of the state.
    ranges: tuple[range, ...]  # These are its rows and its columns.
    dims: tuple[int, ...] = (0, 1)

    @classmethod
    def of(cls, rows: Rows, name: str) -> View:
        return cls(rows, name, tuple(map(range, rows.shape_of(name))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.ranges[dim]) for dim in self.dims)

    @property
    def is_full(self) -> bool:
        """Whether the view has all rows and columns of its matrix."""
        rows, columns = self.ranges
        return len(self.dims) == 2 and (len(rows), len(columns)) == self.rows.shape_of(self.name)

    @property
    def has_every_mapped_id(self) -> bool:
        """Whether this is a view of all rows of a mapped table, and not of the row of one id."""
        return self.rows.is_mapped and 0 in self.dims

    def narrowed(self, dim: int, index: slice | int) -> View:
        """Apply one index. A number removes the dimension; among a mapped table's rows, it is an id."""
        dim = self.dims[dim]
        ranges = list(self.ranges)
        if isinstance(index, slice):
            ranges[dim] = ranges[dim][index]
            return self._replace(ranges=tuple(ranges))
        if self.rows.is_mapped and dim == 0:
            number = index
        else:
            number = ranges[dim][index]
        ranges[dim] = range(number, number + 1)
        return self._replace(ranges=tuple(ranges), dims=tuple(each for each in self.dims if each != dim))

    def lines_up_with(self, other: View) -> bool:
        """Say whether each rank owns the same elements of both."""
        same_owners = (self.rows.placement, self.rows.is_mapped) == (
            other.rows.placement,
            other.rows.is_mapped,
        )
        return same_owners and (self.ranges, self.dims) == (other.ranges, other.dims)

    def own_regions(self) -> Iterator[tuple[range, range]]:
        """Yield the rows and columns of each part that this rank owns."""
        ids, columns = self.ranges
        for own in self.rows.placement.own:
            if not self.rows.is_mapped:
                region = overlap(ids, own.rows), overlap(columns, own.columns)
                if all(region):
                    yield region
            elif self.rows.owns(as_tensor(ids)).all():
                yield ids, columns

    def read(self, ids: Ids, columns: range) -> Tensor:
        """Return a region that lies in one of this rank's shards."""
        blocks = self.rows.read([self.name], ids)
        block = next(each for each in blocks if columns.start in each.columns(self.name))
        return block.values[self.name][:, within(columns, block.first_column)]

    def write(self, ids: Ids, columns: range, values: Tensor) -> None:
        self.rows.write(RowBlock(ids, {self.name: values}, columns.start))

    def read_all(self) -> Tensor:
        """Return the view as an ordinary tensor. All of its rows must be in this process."""
        ids, columns = self.ranges
        if ids and columns:
            return self.read(ids, columns).view(self.shape)
        return self.empty_matrix().new_empty(self.shape)

    def empty_matrix(self) -> Tensor:
        """Return a matrix of no rows, for finding the dtype and the device of an operator's result."""
        dtype = self.rows.columns[self.name].dtype
        return torch.empty(0, len(self.ranges[1]), dtype=dtype, device=self.rows.storage_device)

    def part_of(self, operand: Any, ids: Ids, columns: range) -> Any:
        """Return what an element-wise operator needs of one operand, for a region of this view."""
        if isinstance(operand, View):
            if len(ids):
                return operand.read(ids, columns)
            return operand.empty_matrix()
        if not isinstance(operand, Tensor) or not operand.dim():
            return operand
        matrix = operand.to(self.rows.storage_device).broadcast_to(self.shape)
        for dim in sorted({0, 1} - set(self.dims)):
            matrix = matrix.unsqueeze(dim)
        matrix = matrix[:, within(columns, self.ranges[1].start)]
        if isinstance(ids, range):
            return matrix[within(ids, self.ranges[0].start)]
        if matrix.stride(0) == 0:
            return matrix[:1].expand(len(ids), -1)
        return matrix[ids.to(matrix.device)]


def with_defaults(arguments: Sequence[Any], *defaults: Any) -> list[Any]:
    """Append the last arguments that the dispatcher leaves out when they have their default values."""
    return [*arguments, *defaults[len(arguments) :]]


def _stored_ids(views: Sequence[View]) -> Tensor:
    return torch.cat([view.rows.ids for view in views]).unique()


def compute(operator: Operator, operands: Sequence[Any], view: View) -> Rows:
    """Apply an element-wise operator to full views that line up with `view`, and return its result.

    A mapped result has a row for each id that has one in any operand.
    """

    def on(ids: Ids, columns: range) -> Tensor:
        return operator(*(view.part_of(each, ids, columns) for each in operands))

    like = on(range(0), view.ranges[1])
    if not view.rows.is_mapped:
        return DenseRows.placed_like(view.rows, view.name, [on(*each) for each in view.own_regions()], like)
    result = view.rows.copy(view.name, like.device, like.dtype)
    ids = _stored_ids([each for each in operands if isinstance(each, View)])
    result.write(RowBlock(ids, {WEIGHT: on(ids, view.ranges[1])}))
    return result


def update(operator: Operator, name: str, operands: Sequence[Any], written: Sequence[View]) -> None:
    """Apply the element-wise operator of this name in place. It changes the views in `written`."""
    view = written[0]
    views = [each for each in operands if isinstance(each, View)]
    ids: Ids
    regions: list[tuple[Ids, range]]
    if view.has_every_mapped_id:
        _note_in_initializer(view, name, operands)
        # A copy or an average of another table drops the ids that the other has evicted.
        follows_another = name in ("copy_", "lerp_") and len(views) > 1
        ids = _stored_ids(views[1:] if follows_another else views)
        view.rows.keep_only(ids)
        regions = [(ids, view.ranges[1])]
    elif view.rows.is_lazy and (
        _note_in_initializer(view, name, operands) or _keeps_unused_rows(name, operands)
    ):
        regions = [(_stored_ids(views), view.ranges[1])]
    else:
        regions = list(view.own_regions())
    for ids, columns in regions:
        for rows in memory.blocks(len(ids), 4 * len(columns)):
            parts = [view.part_of(each, ids[rows], columns) for each in operands]
            operator(*parts)
            for operand, part in zip(operands, parts, strict=True):
                if any(operand is each for each in written):
                    operand.write(ids[rows], columns, part)


def _note_in_initializer(view: View, name: str, operands: Sequence[Any]) -> bool:
    """Record an operator with plain numbers in the initializer, for the rows that are not initialised yet.

    Return whether that could be done.

    The first values of a mapped table change in this way only until it has trained.
    """
    numbers = operands[1:]
    rows = view.rows
    if name not in STEPS or not all(isinstance(each, int | float | None) for each in numbers):
        return False
    if not view.is_full or view.name != WEIGHT or len(rows.initializer.steps) >= MOST_STEPS:
        return False
    if rows.is_mapped and rows.windows:
        return False
    # The stored rows are read next, and those are not affected by this.
    rows.initializer = rows.initializer.then(name, *numbers)
    return True


def _keeps_unused_rows(name: str, operands: Sequence[Any]) -> bool:
    """Return whether the operator leaves uninitialised rows as they are.

    A copy or an average of two lazy tables with the same initializer does.
    """
    if name not in ("copy_", "lerp_") or not isinstance(operands[1], View):
        return False
    pair = operands[:2]
    if not all(each.rows.is_lazy and each.is_full and each.name == WEIGHT for each in pair):
        return False
    return pair[0].rows.initializer == pair[1].rows.initializer


def reinitialise(view: View, name: str, numbers: Sequence[Any]) -> bool:
    """Give a lazy or mapped table another distribution to start from, and say whether that was done."""
    if not (view.rows.is_lazy and view.is_full and view.name == WEIGHT):
        return False
    seed = random.salt_of(view.rows.initializer.seed, step=1) % 2**62  # It is the same on every rank.
    if name == "uniform_":
        low, high = with_defaults(numbers, 0.0, 1.0)
        initializer = Initializer(seed, (low, high))
    elif name == "normal_":
        mean, std = with_defaults(numbers, 0.0, 1.0)
        initializer = Initializer(seed, None).then("mul_", std).then("add_", mean)
    elif name in ("zero_", "fill_"):
        initializer = Initializer.constant(float(numbers[0]) if numbers else 0.0, seed)
    else:
        return False
    view.rows.reset(WEIGHT, initializer)
    return True


def draw(operator: Operator, view: View) -> None:
    """Fill a view with random numbers. Every rank draws all of them, and keeps those of its own rows.

    That gives the numbers of a single process. It works in blocks of a multiple of 16 rows, because torch
    draws normal numbers 16 at a time.
    """
    ids, columns = view.ranges
    like = view.empty_matrix()
    for sixteens in memory.blocks(-(-len(ids) // 16), 16 * 4 * len(columns)):
        some = ids[16 * sixteens.start : 16 * sixteens.stop]
        view.write(some, columns, operator(like.new_empty(len(some), len(columns))))


def write_rows(operator: Operator, view: View, index: Tensor) -> None:
    """Apply an operator that writes to the rows in `index`.

    The operator is called with a copy of the distinct rows, and with `index` renumbered to match that copy.
    """
    index = index.cpu()
    if index.dtype == torch.bool:
        ids = index.nonzero()[:, 0]
    else:
        ids = index.long()
    rows, columns = view.ranges
    if not view.rows.is_mapped:
        if len(bad := ids[(ids < -len(rows)) | (ids >= len(rows))]):
            raise IndexError(
                f'index {bad[0]} is out of bounds for {len(rows)} rows of table "{view.rows.name}"'
            )
        ids = ids % len(rows) + rows.start
    distinct, places = ids.unique(return_inverse=True)
    values = view.rows.own_part(view.name, distinct)[:, within(columns, 0)]
    operator(values if 1 in view.dims else values[:, 0], places)
    view.write(distinct, columns, values)
