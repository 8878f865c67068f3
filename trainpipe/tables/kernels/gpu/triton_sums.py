"""The Triton programs that sum rows: a table's rows for each bag, and the bags' gradients for each row.

No program adds to memory that another one writes. So there are no atomics, and every sum has one order.

The ids have been sorted, and a *run* is all occurrences of one id. A run's gradient is a sum of *terms*, each
of which is given by its address, or by 0 if the backward did not reach it. One array holds three kinds:

    addresses   | each id's bag's gradient | the sum of each chunk | the sum of each long run |

A run may be half of all ids, which one program must not add up alone. So `sum_chunks` first sums each aligned
chunk of ids that lies within one run. A run that has such a chunk is *long*. `sum_long_runs` adds up its
chunks and the ids on either side of them, after which the run is a single term:

    ids      . . .|. . . .|. . . .|. . . .|. .        (with chunks of 4)
    terms    1 1 1|   4   |   4   |   4   |1 1
"""

import triton
import triton.language as tl

from trainpipe.tables.kernels.gpu.triton_tiles import (
    FLOAT32,
    add_scaled,
    find_range,
    items_of,
    load_next,
    load_rows,
    only_if,
    program,
    squared_norm,
    store_rows,
    stripes_from,
    zero_rows,
)

CHUNK = tl.constexpr(32)
# A piece of the gradients is five int64: the end and the start of its range of bags, its address, the bytes
# from one of its rows to the next, and the address of its flags, or 0 if it has none.
PIECE_FIELDS = tl.constexpr(5)


@program
def pool(
    sums: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    id_weights: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    bags: tl.tensor,
    features: tl.tensor,
    slots: tl.tensor,
    weighted: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIPES: tl.constexpr,
    TILE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Write the weighted sum of each bag's rows, with the features side by side."""
    bag = items_of(tl.program_id(0), TILE)
    stripes = stripes_from(tl.program_id(1) * STRIPES * STRIPE, STRIPES, STRIPE)
    end = tl.load(ends + bag, bag < bags, 0)
    length = tl.load(lengths + bag, bag < bags, 0)
    at = end - length
    next_rows = load_next(ids, at, end, -1, DEPTH)
    total = zero_rows(TILE, stripes)
    left = tl.max(length.to(tl.int32))
    while left > 0:
        values: tl.tuple = ()
        for n in tl.static_range(DEPTH):
            row = next_rows[n]
            present = (row >= 0) & (row < slots)  # An id that nobody has checked must not leave the table.
            values += (load_rows(rows + row * WIDTH, stripes, present, WIDTH, DTYPE),)
        weights = load_next(id_weights, at, end * weighted, 1.0, DEPTH)
        at += DEPTH
        next_rows = load_next(ids, at, end, -1, DEPTH)  # These ids travel beside the rows.
        for n in tl.static_range(DEPTH):
            total = add_scaled(total, weights[n], values[n])
        left -= DEPTH
    batch = bags // features
    place = bag % batch * features + bag // batch
    store_rows(sums + place * WIDTH, stripes, total, bag < bags, WIDTH)


@program
def locate_gradients(
    addresses: tl.tensor,
    bag_of_id: tl.tensor,
    count: tl.tensor,
    records: tl.tensor,
    pieces: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write the address of each id's gradient, so that the gradients are read where autograd left them."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bag = tl.load(bag_of_id + at, at < count, 0)
    piece = find_range(bag, records, pieces, PIECE_FIELDS)
    index = bag - tl.load(piece + 1)
    address = tl.load(piece + 2) + index * tl.load(piece + 3)
    flags = tl.load(piece + 4)
    reached = tl.load(flags.to(tl.pointer_type(tl.float32)) + index, (flags != 0) & (at < count), 1.0)
    tl.store(addresses + at, tl.where(reached != 0, address, 0), at < count)


@triton.jit
def sum_terms(
    start: tl.tensor,
    end: tl.tensor,
    stripes: tl.tuple,
    terms: tl.tuple,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """Return the sum of each item's range of terms, and whether the backward reached any of them."""
    addresses, id_weights, count, weighted = terms
    at = start
    end_of_weights = tl.minimum(end, count) * weighted  # A term that is a sum has no weight.
    next_addresses = load_next(addresses, at, end, 0, DEPTH)
    total = zero_rows(start.shape[0], stripes)
    touched = start < 0
    left = tl.max((end - start).to(tl.int32))
    while left > 0:
        values: tl.tuple = ()
        reached: tl.tuple = ()
        for n in tl.static_range(DEPTH):
            first = next_addresses[n].to(tl.pointer_type(tl.float32))
            if WIDTH % 4 == 0:
                first = tl.multiple_of(first, [16, 16])
            reached += (next_addresses[n] != 0,)
            values += (load_rows(first, stripes, reached[n], WIDTH, FLOAT32),)
        weights = load_next(id_weights, at, end_of_weights, 1.0, DEPTH)
        at += DEPTH
        next_addresses = load_next(addresses, at, end, 0, DEPTH)  # These travel beside the gradients.
        for n in tl.static_range(DEPTH):
            total = add_scaled(total, tl.where(reached[n], weights[n], 0.0), values[n])
            touched |= reached[n]
        left -= DEPTH
    return total, touched


@triton.jit
def _store_term(
    term: tl.tensor,
    total: tl.tuple,
    touched: tl.tensor,
    mask: tl.tensor,
    stripes: tl.tuple,
    partial_sums: tl.tensor,
    terms: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """Make a sum a term. The terms that are sums are numbered from 0, and follow those of the ids."""
    addresses, _, count, _ = terms
    first = partial_sums + term * WIDTH
    store_rows(first, stripes, total, mask, WIDTH)
    address = tl.where(touched, first.to(tl.int64), 0)
    tl.store(addresses + count + term, address, only_if(tl.program_id(1) == 0, mask))


@program
def sum_chunks(
    partial_sums: tl.tensor,
    run_ends: tl.tensor,
    addresses: tl.tensor,
    id_weights: tl.tensor,
    count: tl.tensor,
    weighted: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIPES: tl.constexpr,
    TILE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Sum each chunk that lies within one run. `run_ends` are those of the runs of the chunks' first ids."""
    terms = addresses, id_weights, count, weighted
    chunk = items_of(tl.program_id(0), TILE)
    stripes = stripes_from(tl.program_id(1) * STRIPES * STRIPE, STRIPES, STRIPE)
    start = chunk * CHUNK
    in_one_run = tl.load(run_ends + chunk, start < count, 0) >= start + CHUNK
    end = tl.where(in_one_run, start + CHUNK, start)
    total, touched = sum_terms(start, end, stripes, terms, WIDTH, DEPTH)
    _store_term(chunk, total, touched, in_one_run, stripes, partial_sums, terms, WIDTH)


@triton.jit
def _sum_one_range(
    start: tl.tensor,
    end: tl.tensor,
    stripes: tl.tuple,
    terms: tl.tuple,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Sum one range of terms with the whole tile. Each item takes a part, and the caller adds those up."""
    part = tl.cdiv(end - start, TILE)
    own_start = start + tl.arange(0, TILE)[:, None] * part
    return sum_terms(own_start, tl.minimum(own_start + part, end), stripes, terms, WIDTH, DEPTH)


@program
def sum_long_runs(
    partial_sums: tl.tensor,
    run_starts: tl.tensor,
    run_ends: tl.tensor,
    addresses: tl.tensor,
    id_weights: tl.tensor,
    count: tl.tensor,
    weighted: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIPES: tl.constexpr,
    TILE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Sum each long run. The program that meets a run's first chunk does it."""
    terms = addresses, id_weights, count, weighted
    stripes = stripes_from(tl.program_id(1) * STRIPES * STRIPE, STRIPES, STRIPE)
    chunks = count // CHUNK
    chunk = tl.program_id(0).to(tl.int64)
    while chunk < chunks:
        start = tl.load(run_starts + chunk)
        end = tl.load(run_ends + chunk)
        end_chunk = end // CHUNK
        if (tl.cdiv(start, CHUNK) == chunk) & (end_chunk > chunk):
            head, in_head = _sum_one_range(start, chunk * CHUNK, stripes, terms, WIDTH, DEPTH, TILE)
            body, in_body = _sum_one_range(
                count + chunk, count + end_chunk, stripes, terms, WIDTH, DEPTH, TILE
            )
            tail, in_tail = _sum_one_range(end_chunk * CHUNK, end, stripes, terms, WIDTH, DEPTH, TILE)
            parts = add_scaled(add_scaled(head, 1.0, body), 1.0, tail)
            total = [tl.sum(stripe, 0, keep_dims=True) for stripe in parts]
            touched = tl.max((in_head | in_body | in_tail).to(tl.int32), 0, keep_dims=True) != 0
            term = chunks + chunk + tl.zeros([1, 1], tl.int64)
            _store_term(term, total, touched, term >= 0, stripes, partial_sums, terms, WIDTH)
        chunk += tl.num_programs(0)


@triton.jit
def terms_of_runs(start: tl.tensor, end: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Return the range of terms of the runs that span these sorted ids."""
    chunk = (start + (CHUNK - 1)) // CHUNK
    is_long = (chunk + 1) * CHUNK <= end
    total = count + count // CHUNK + chunk
    return tl.where(is_long, total, start), tl.where(is_long, total + 1, end)


@program
def square_runs(
    squares: tl.tensor,
    starts: tl.tensor,
    runs: tl.tensor,
    addresses: tl.tensor,
    id_weights: tl.tensor,
    count: tl.tensor,
    weighted: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIPES: tl.constexpr,
    TILE: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """Write the squared norm of each run's gradient at the place of the run's first id."""
    terms = addresses, id_weights, count, weighted
    tile = tl.program_id(0).to(tl.int64)
    while tl.load(starts + tl.minimum(tile * TILE, runs)) < count:
        run = items_of(tile, TILE)
        start = tl.load(starts + run, run < runs, 0)
        end = tl.load(starts + run + 1, run < runs, 0)
        first_term, end_term = terms_of_runs(start, end, count)
        square = tl.zeros([TILE, 1], tl.float32)
        for first in range(0, WIDTH, STRIPES * STRIPE):
            stripes = stripes_from(first, STRIPES, STRIPE)
            total, _ = sum_terms(first_term, end_term, stripes, terms, WIDTH, DEPTH)
            square += squared_norm(total)
        tl.store(squares + start, square, start < end)
        tile += tl.num_programs(0)


@triton.jit
def sum_ranges(sums: tl.tensor, values: tl.tensor, bounds: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Sum ranges in float64. The programs of the second axis share a range, and write a sum each."""
    at = tl.load(bounds + tl.program_id(0)) + tl.program_id(1) * BLOCK
    end = tl.load(bounds + tl.program_id(0) + 1)
    total = tl.zeros([BLOCK], tl.float64)
    while at < end:
        places = at + tl.arange(0, BLOCK)
        total += tl.load(values + places, places < end, 0.0).to(tl.float64)
        at += tl.num_programs(1) * BLOCK
    tl.store(sums + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.sum(total, 0))
