"""The Triton program that steps a table's rows, by the formula of optim/base.py.

It takes a step's ids in sorted order. A *run* is all occurrences of one id, whose gradients are summed.
"""

import triton
import triton.language as tl

from trainpipe.tables.kernels.gpu.triton_sums import sum_terms, terms_of_runs
from trainpipe.tables.kernels.gpu.triton_tiles import (
    BFLOAT16,
    FLOAT32,
    add_scaled,
    find_range,
    items_of,
    load_rows,
    only_if,
    program,
    squared_norm,
    stripes_from,
)

# Each shard has a record of seven int64: the row of the fused table at which the shard ends, and then the
# fields of its ShardStep, with the factors as float64.
STEP_FIELDS = tl.constexpr(7)
_SALT = tl.constexpr(1)
_KEY_SHIFT = tl.constexpr(2)
_COLUMN = tl.constexpr(3)
_RATE = tl.constexpr(4)
_ROOT_SCALE = tl.constexpr(5)
_SHRINK = tl.constexpr(6)


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    """Scramble uint64 values, as tables/random.py does."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB
    return value ^ (value >> 31)


@triton.jit
def _round(values: tl.tensor, salted_key: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round stochastically to the bits of a half-precision number, as tables/random.py does."""
    mixed = _mix(salted_key.to(tl.uint64)) + column.to(tl.uint64) * 0x9E3779B97F4A7C15
    drawn = (_mix(mixed) >> 40).to(tl.int32)
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF  # This drops the sign. Above 0x7F800000, which is infinity, it is a NaN.
    if DTYPE == BFLOAT16:
        rounded = tl.where(size > 0x7F800000, 0x7FC0, (bits + (drawn >> 8)) >> 16)
    else:
        # Below 2^-14, float16's numbers are all 2^-24 apart. For a larger number, random bits are added to
        # the 13 bits that will be cut off, so that a carry rounds it up.
        # float32's exponents 113 and 143 are 2^-14 and 2^16, and its bias exceeds float16's by 112.
        chance = drawn >> 11
        is_small = size < (113 << 23)
        small = tl.where(is_small, tl.abs(values), 0.0) * 2.0**24 + chance.to(tl.float32) * 2.0**-13
        normal = tl.where(size >= (143 << 23), 0x7C00, (size + chance - (112 << 23)) >> 13)
        rounded = tl.where(is_small, small.to(tl.int32), tl.where(size > 0x7F800000, 0x7E00, normal))
        rounded = rounded | ((bits >> 16) & 0x8000)
    return rounded.to(tl.int16)


@triton.jit
def _load_factor(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _gradient(
    sums: tl.tuple, scale: tl.tensor, weights: tl.tuple, l2: tl.tensor, L2: tl.constexpr
) -> tl.tuple:
    """Return each row's gradient, which is its scaled sum plus any L2 term."""
    gradient = [stripe * scale for stripe in sums]
    if L2:
        gradient = add_scaled(gradient, l2, weights)
    return gradient


@program
def step_runs(
    rows: tl.tensor,
    first_moment: tl.tensor,
    second_moment: tl.tensor,
    second_by_row: tl.tensor,
    keys: tl.tensor,
    keyed: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    shards: tl.tensor,
    scale: tl.tensor,
    device_scale: tl.tensor,
    scaled: tl.tensor,
    l2: tl.tensor,
    take_first: tl.tensor,
    keep: tl.tensor,
    take: tl.tensor,
    eps: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    addresses: tl.tensor,
    id_weights: tl.tensor,
    count: tl.tensor,
    weighted: tl.tensor,
    MOMENTS: tl.constexpr,
    ROW_WISE: tl.constexpr,
    L2: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIPES: tl.constexpr,
    TILE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Sum each run's gradient in registers, and step its row once.

    The host does not know how many runs there are. So it starts as many programs as fill the device, and they
    take tiles in turn until the runs end.
    """
    BLOCK: tl.constexpr = STRIPES * STRIPE
    terms = addresses, id_weights, count, weighted
    if scaled != 0:
        scale = tl.load(device_scale)
    tile = tl.program_id(0).to(tl.int64)
    while tl.load(starts + tl.minimum(tile * TILE, runs)) < count:
        run = items_of(tile, TILE)
        start = tl.load(starts + run, run < runs, 0)
        end = tl.load(starts + run + 1, run < runs, 0)
        first_term, end_term = terms_of_runs(start, end, count)
        row = tl.load(ids + start, start < end, -1).to(tl.int64)
        present = (row >= 0) & (row < slots)
        step = find_range(row, steps, shards, STEP_FIELDS)

        square = tl.zeros([TILE, 1], tl.float32)
        if ROW_WISE:
            second_before = tl.load(second_by_row + row, present, 0.0)
        if ROW_WISE and WIDTH > BLOCK:  # The whole row decides on the step of each of its blocks.
            for first in range(0, WIDTH, BLOCK):
                stripes = stripes_from(first, STRIPES, STRIPE)
                weights = load_rows(rows + row * WIDTH, stripes, present, WIDTH, DTYPE)
                sums, _ = sum_terms(first_term, end_term, stripes, terms, WIDTH, DEPTH)
                square += squared_norm(_gradient(sums, scale, weights, l2, L2))

        for first in range(0, WIDTH, BLOCK):
            stripes = stripes_from(first, STRIPES, STRIPE)
            # The weights are asked for first, so that they arrive from memory while the gradients are summed.
            weights = load_rows(rows + row * WIDTH, stripes, present, WIDTH, DTYPE)
            sums, touched = sum_terms(first_term, end_term, stripes, terms, WIDTH, DEPTH)
            gradients = _gradient(sums, scale, weights, l2, L2)
            touched &= present
            if ROW_WISE:
                if WIDTH <= BLOCK:
                    square = squared_norm(gradients)
                second = keep * second_before + take * (square * (1.0 / WIDTH))
                tl.debug_barrier()  # Every thread has read the row's state before one of them writes it.
                tl.store(second_by_row + row, second, touched)
            rate = _load_factor(step + _RATE)
            root_scale = _load_factor(step + _ROOT_SCALE)
            shrink = _load_factor(step + _SHRINK)
            if DTYPE != FLOAT32:
                has_key = only_if(keyed, present)
                key = tl.where(has_key, tl.load(keys + row, has_key, 0), row + tl.load(step + _KEY_SHIFT))
                salted_key = key ^ tl.load(step + _SALT)
                first_column = tl.load(step + _COLUMN)

            for n in tl.static_range(STRIPES):
                gradient = gradients[n]
                place = row * WIDTH + stripes[n]
                mask = touched & (stripes[n] < WIDTH)
                if MOMENTS > 0 and not ROW_WISE:
                    second = keep * tl.load(second_moment + place, mask, 0.0) + take * (gradient * gradient)
                    tl.store(second_moment + place, second, mask)
                if MOMENTS == 2:
                    before = tl.load(first_moment + place, mask, 0.0)
                    gradient = before + take_first * (gradient - before)
                    tl.store(first_moment + place, gradient, mask)
                if MOMENTS > 0:
                    gradient = gradient / (root_scale * tl.sqrt_rn(second) + eps)
                stepped = shrink * weights[n] - rate * gradient
                if DTYPE != FLOAT32:
                    stepped = _round(stepped, salted_key, first_column + stripes[n], DTYPE)
                tl.store(rows + place, stepped, mask)
        tile += tl.num_programs(0)
