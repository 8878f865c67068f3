"""The kernel in Triton, for a GPU. This file lays the work out, and launches the programs beside it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep, sort_by_row
from trainpipe.tables.kernels.gpu import triton_step, triton_sums, triton_tiles
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.store.row_store import Slots

# Fused multiply-add is off, so that results do not depend on what a release of Triton chooses to fuse.
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}

_DTYPES = {
    torch.float32: triton_tiles.FLOAT32.value,
    torch.float16: triton_tiles.FLOAT16.value,
    torch.bfloat16: triton_tiles.BFLOAT16.value,
}
_PIECE = struct.Struct("5q")  # triton_sums.PIECE_FIELDS describes it.
_STEP = struct.Struct("4q3d")  # triton_step.STEP_FIELDS describes it.
_STRIPE = 32  # This many float32 columns are one cache line.
_FLAT_BLOCK = 256  # A program with no columns takes this many numbers.
_SUMS_A_SHARD = 64  # This many programs share a shard's part of the norm.
_PROGRAMS_A_PROCESSOR = 32  # A multiprocessor runs at most this many at a time.


class Tuning(NamedTuple):
    """How much one program works on at a time. More takes more registers, so fewer programs run at once."""

    depth: int  # A program reads this many rows of each item at once.
    columns: int  # It takes at most this many columns of each item.
    elements: int  # This limits the items times their columns.

    def tiling(self, width: int) -> dict[str, int]:
        """Return the constants of triton_tiles.py for rows of this width."""
        block = min(1 << (width - 1).bit_length(), self.columns)
        stripe = min(block, _STRIPE)
        items = min(self.elements // block, 32)
        return {
            "WIDTH": width,
            "DEPTH": self.depth,
            "STRIPES": block // stripe,
            "TILE": items,
            "STRIPE": stripe,
        }


POOL = Tuning(depth=2, columns=128, elements=512)
CHUNKS = Tuning(depth=2, columns=128, elements=512)
LONG_RUNS = Tuning(depth=3, columns=32, elements=512)
RUNS = Tuning(depth=2, columns=128, elements=512)


class _Runs(NamedTuple):
    """The ids in ascending order, and the runs of equal ids among them."""

    ids: Tensor
    bag: Tensor  # This has the bag of each id.
    weights: Tensor | None
    starts: Tensor  # This has each run's start. After the last run, it is filled with the number of ids.
    chunk_starts: Tensor  # For each chunk, this has the start of the run of its first id.
    chunk_ends: Tensor  # This has the end of that run.


class _Terms(NamedTuple):
    """The terms that the runs' gradients are summed from, as triton_sums.py describes them."""

    arguments: tuple[Tensor, Tensor, int, int]
    memory: list[Any]  # The addresses point into these tensors, which must live until the last launch.


def launch(program: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run a program on the current stream of its first argument's device."""
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            program[grid](*arguments, **constants, **OPTIONS)


class TritonKernel:
    """A kernel that reads each gradient and each touched row about once, and copies neither.

    A tensor that a call lacks is passed as a flag of 0, beside any tensor of that dtype.
    """

    name = "Triton"

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        processors = 1
        if streams.device.type == "cuda":
            processors = torch.cuda.get_device_properties(streams.device).multi_processor_count
        self._programs = processors * _PROGRAMS_A_PROCESSOR

    def pool(self, weight: Tensor, bags: Bags, features: int = 1) -> Tensor:
        slots, width = weight.shape
        count = len(bags.lengths)
        sums = weight.new_empty(count // features, features * width, dtype=torch.float32)
        if not (len(bags.ids) and slots):
            return sums.zero_()
        tiling = POOL.tiling(width)
        lengths = bags.lengths.contiguous()
        if bags.weights is None:
            id_weights = sums
        else:
            id_weights = bags.weights.contiguous()
        launch(
            triton_sums.pool,
            _grid(count, tiling),
            *(sums, _as_bits(weight), bags.ids.contiguous(), id_weights, lengths, lengths.cumsum(0)),
            *(count, features, slots, int(bags.weights is not None)),
            DTYPE=_DTYPES[weight.dtype],
            **tiling,
        )
        return sums

    def prepare(self, bags: Bags, slots: int) -> _Runs:
        # A radix sort takes half as long for half the bits.
        ids, bag, weights = sort_by_row(bags, torch.int32 if slots < 2**31 else torch.int64)
        count = len(ids)
        begins = ids.diff(prepend=ids[:1] - 1) != 0
        starts = begins.nonzero_static(size=min(count, slots) + 1, fill_value=count)[:, 0]
        first_ids = ids[:: triton_sums.CHUNK.value].contiguous()
        chunk_starts = torch.searchsorted(ids, first_ids)
        chunk_ends = torch.searchsorted(ids, first_ids, right=True)
        return _Runs(ids, bag, weights, starts.contiguous(), chunk_starts, chunk_ends)

    def squared_norms(self, runs: _Runs, gradients: Sequence[BagGradients], ends: list[int]) -> Tensor:
        sums = runs.ids.new_zeros(len(ends), _SUMS_A_SHARD, dtype=torch.float64)
        if not len(runs.ids):
            return sums.sum(1)
        tiling = RUNS.tiling(gradients[0].values.shape[1])
        most_runs = len(runs.starts) - 1
        squares = runs.ids.new_zeros(len(runs.ids), dtype=torch.float32)
        terms = self._terms(runs, gradients)
        grid = self._grid_over_runs(most_runs, tiling)
        launch(triton_sums.square_runs, grid, squares, runs.starts, most_runs, *terms.arguments, **tiling)
        bounds = torch.searchsorted(runs.ids, self._streams.constant([0, *ends], runs.ids.dtype))
        launch(triton_sums.sum_ranges, tuple(sums.shape), sums, squares, bounds, BLOCK=_FLAT_BLOCK)
        return sums.sum(1)

    def update(
        self,
        runs: _Runs,
        gradients: Sequence[BagGradients],
        slots: Slots,
        optimizer: RowOptimizer,
        steps: Sequence[ShardStep],
        scale: Tensor | float = 1.0,
    ) -> None:
        if not len(runs.ids):
            return
        tiling = RUNS.tiling(slots.weight.shape[1])
        most_runs = len(runs.starts) - 1
        terms = self._terms(runs, gradients)
        by_shard = self._upload(_packed_steps(steps, slots))
        any_floats = terms.arguments[1]
        # These are the two moments. The last state is the second one, and `any_floats` fills in for others.
        first, second = [any_floats, any_floats, *(slots.state[each.name] for each in optimizer.state)][-2:]
        row_wise = optimizer.needs_whole_rows()
        if row_wise:
            moments = (first, any_floats, second)
        else:
            moments = (first, second, any_floats)
        if slots.keys is None:
            keys = (by_shard, 0)
        else:
            keys = (slots.keys, 1)
        if isinstance(scale, Tensor):
            scales = (1.0, scale.float(), 1)
        else:
            scales = (float(scale), any_floats, 0)
        formula = optimizer.l2, 1 - optimizer.betas[0], *optimizer.keep_and_take, optimizer.eps
        launch(
            triton_step.step_runs,
            self._grid_over_runs(most_runs, tiling),
            *(_as_bits(slots.weight), *moments, *keys, len(slots.weight), by_shard, len(by_shard)),
            *(*scales, *map(float, formula)),
            *(runs.ids, runs.starts, most_runs, *terms.arguments),
            MOMENTS=len(optimizer.state),
            ROW_WISE=row_wise,
            L2=bool(optimizer.l2),
            DTYPE=_DTYPES[slots.weight.dtype],
            **tiling,
        )

    def _grid_over_runs(self, most_runs: int, tiling: dict[str, int]) -> tuple[int]:
        tiles, _ = _grid(most_runs, tiling)
        return (min(tiles, self._programs),)

    def _terms(self, runs: _Runs, gradients: Sequence[BagGradients]) -> _Terms:
        """Find each id's gradient, and sum the long runs."""
        pieces = [_readable(piece) for piece in gradients if len(piece.values)]
        width = pieces[0].values.shape[1]
        count = len(runs.ids)
        chunks = count // triton_sums.CHUNK.value
        records = self._upload(_packed_pieces(pieces))
        addresses = records.new_empty(count + 2 * chunks)
        partial_sums = records.new_empty(2 * chunks + 1, width, dtype=torch.float32)
        if runs.weights is None:
            id_weights = partial_sums
        else:
            id_weights = runs.weights
        arguments = addresses, id_weights, count, int(runs.weights is not None)

        flat_grid = (-(-count // _FLAT_BLOCK),)
        located = addresses, runs.bag, count, records, len(pieces)
        launch(triton_sums.locate_gradients, flat_grid, *located, BLOCK=_FLAT_BLOCK)

        # These run even with no chunk, so that a tiny table compiles all that a large one needs.
        chunks = max(chunks, 1)
        tiling = CHUNKS.tiling(width)
        launch(
            triton_sums.sum_chunks, _grid(chunks, tiling), partial_sums, runs.chunk_ends, *arguments, **tiling
        )
        tiling = LONG_RUNS.tiling(width)
        _, blocks = _grid(chunks, tiling)
        bounds = runs.chunk_starts, runs.chunk_ends
        grid = min(chunks, self._programs), blocks
        launch(triton_sums.sum_long_runs, grid, partial_sums, *bounds, *arguments, **tiling)
        return _Terms(arguments, [pieces, partial_sums])

    def _upload(self, records: list[bytes]) -> Tensor:
        """Return records of int64 on the device, one in each row."""
        fields = torch.frombuffer(bytearray(b"".join(records)), dtype=torch.int64)
        return self._streams.put(fields.view(len(records), -1))


def _grid(items: int, tiling: dict[str, int]) -> tuple[int, int]:
    """Return the tiles that cover the items, and the blocks that cover their columns."""
    block = tiling["STRIPES"] * tiling["STRIPE"]
    return -(-items // tiling["TILE"]), -(-tiling["WIDTH"] // block)


def _readable(piece: BagGradients) -> BagGradients:
    """Return the piece as the programs need it. Some columns of a wider matrix are read in place."""
    values, reached = piece
    row_stride, column_stride = values.stride()
    is_aligned = values.shape[1] % 4 != 0 or (values.data_ptr() % 16 == 0 and row_stride % 4 == 0)
    if not (values.dtype is torch.float32 and column_stride == 1 and is_aligned):
        values = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if reached is not None:
        reached = reached.float().contiguous()
    return BagGradients(values, reached)


def _packed_pieces(pieces: Sequence[BagGradients]) -> list[bytes]:
    records = []
    start = 0
    for values, reached in pieces:
        end = start + values.shape[0]
        if reached is None:
            flags = 0
        else:
            flags = reached.data_ptr()
        records.append(_PIECE.pack(end, start, values.data_ptr(), 4 * values.stride(0), flags))
        start = end
    return records


def _packed_steps(steps: Sequence[ShardStep], slots: Slots) -> list[bytes]:
    """Return a record for each shard. Neighbours that step alike count as one, which spares the search."""
    if slots.weight.dtype == torch.float32:
        steps = [ShardStep(step.factors) for step in steps]
    return [
        _STEP.pack(end, step.salt, step.key_shift, step.column, *step.factors)
        for end, step, following in zip(slots.ends, steps, [*steps[1:], None], strict=True)
        if step != following
    ]


def _as_bits(weight: Tensor) -> Tensor:
    assert weight.is_contiguous()
    if weight.dtype == torch.float32:
        return weight
    return weight.view(torch.int16)
