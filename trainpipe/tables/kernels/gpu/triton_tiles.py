"""The helpers that the Triton programs share, for laying out their work and reading rows.

A program is one warp, and works on a *tile* of `TILE` items, which are bags or runs of equal ids. Whatever
belongs to an item has the shape `[TILE, 1]`. Every index into a table is an int64.

The items' rows are a tuple of `STRIPES` tensors of the shape `[TILE, STRIPE]`. A *stripe* is one cache line,
which eight threads read, so a warp serves four items with each instruction. If the rows were one tensor, all
32 threads would work on one item, and each of them would repeat that item's index arithmetic.

`DEPTH` rows of each item are read before any is used. The programs are bound by the latency of memory, and so
by how many reads they have in flight.

Loops over loaded bounds are `while` loops, because the interpreter of Triton 3.6 has no `range` for those.
"""

import triton
import triton.language as tl

FLOAT32 = tl.constexpr(0)
FLOAT16 = tl.constexpr(1)
BFLOAT16 = tl.constexpr(2)

# One compiled program serves all values of these, so the check at first use sees the very code that runs.
_NUMBERS = ["bags", "features", "count", "slots", "runs", "shards", "pieces", "weighted", "keyed", "scaled"]
_SMALL_ARRAYS = ["ids", "lengths", "id_weights", "keys", "second_by_row", "device_scale"]
program = triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=_SMALL_ARRAYS)


@triton.jit
def items_of(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return the numbers of a tile's items."""
    return tile.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]


@triton.jit
def stripes_from(first: tl.tensor, STRIPES: tl.constexpr, STRIPE: tl.constexpr) -> tl.tuple:
    """Return the columns of each stripe of the block that starts at column `first`."""
    stripes: tl.tuple = ()
    for n in tl.static_range(STRIPES):
        stripes += (first + n * STRIPE + tl.arange(0, STRIPE)[None, :],)
    return stripes


@triton.jit
def zero_rows(TILE: tl.constexpr, stripes: tl.tuple) -> tl.tuple:
    return [tl.zeros([TILE, columns.shape[1]], tl.float32) for columns in stripes]


@triton.jit
def add_scaled(rows: tl.tuple, factor: tl.tensor, others: tl.tuple) -> tl.tuple:
    """Return `rows + factor * others`."""
    sums: tl.tuple = ()
    for n in tl.static_range(len(rows)):
        sums += (rows[n] + factor * others[n],)
    return sums


@triton.jit
def squared_norm(rows: tl.tuple) -> tl.tensor:
    squares = rows[0] * rows[0]
    for n in tl.static_range(1, len(rows)):
        squares += rows[n] * rows[n]
    return tl.sum(squares, 1, keep_dims=True)


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & flag`. It goes through integers, as the interpreter cannot broadcast one boolean."""
    return mask.to(tl.int32) * flag.to(tl.int32) != 0


@triton.jit
def _widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == FLOAT16:
        values = values.to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == BFLOAT16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_rows(
    first: tl.tensor, stripes: tl.tuple, mask: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Read the rows that start at the addresses `first`, as float32. Half precision is given as int16."""
    return [_widen(tl.load(first + columns, mask & (columns < WIDTH), 0), DTYPE) for columns in stripes]


@triton.jit
def store_rows(
    first: tl.tensor, stripes: tl.tuple, rows: tl.tuple, mask: tl.tensor, WIDTH: tl.constexpr
) -> None:
    for n in tl.static_range(len(rows)):
        tl.store(first + stripes[n], rows[n], mask & (stripes[n] < WIDTH))


@triton.jit
def load_next(
    values: tl.tensor, at: tl.tensor, end: tl.tensor, other: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """Read each item's next `DEPTH` values. Those from its `end` on are `other`."""
    found: tl.tuple = ()
    for n in tl.static_range(DEPTH):
        found += (tl.load(values + at + n, at + n < end, other),)
    return found


@triton.jit
def find_range(index: tl.tensor, records: tl.tensor, count: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """Return the address of the record whose range has `index`. A record's first field is its range's end."""
    found = tl.zeros_like(index)
    left = count
    while left > 1:
        half = left // 2
        is_beyond = index >= tl.load(records + (found + half - 1) * FIELDS)
        found = tl.where(is_beyond, found + half, found)
        left -= half
    return records + found * FIELDS
