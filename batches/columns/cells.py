"""Reads one column of a chunk, which is some rows of a file, in the way that the schema describes it.

These functions choose the parser of `batches.values` and its options, so that fitting a schema and encoding
rows always read a cell alike.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import pyarrow as pa

from batches.columns.schema import Column
from batches.files.chunk import Chunk
from batches.values.ids import id_text, mix, to_ids
from batches.values.lists import Bags, bag_items, to_bags, to_vectors
from batches.values.numbers import DecimalFinder, to_numbers, to_weights, to_whole_numbers
from batches.values.text import holds, is_text, to_text
from batches.values.times import seconds_of_day, to_seconds


def read_numbers(chunk: Chunk, column: Column, exact: bool = False) -> np.ndarray:
    """Return the values as float64, with NaN for a missing one. A vector column gives `[rows, width]`.

    They are rounded to the precision of float32, unless they are times or `exact` is set.
    """
    if column.kind == "timestamp":
        conventions, name_in_file = chunk.conventions_of(column.name)
        order = partial(conventions.date_order, name_in_file)
        return chunk.parse(column.name, partial(to_seconds, date_order=order, form=column.form))
    if column.kind == "vector":
        numbers = chunk.parse(column.name, partial(to_vectors, width=column.width))
    elif column.kind == "categorical":
        numbers = chunk.parse(column.name, to_whole_numbers)
    else:
        numbers = chunk.parse(column.name, partial(to_numbers, decimal=_decimal(chunk, column.name)))
    if exact:
        return numbers
    # A float32 in a Parquet file and its text in a CSV file must fall into the same bucket.
    with np.errstate(over="ignore"):  # A number too large for float32 becomes infinite.
        return numbers.astype(np.float32).astype(np.float64)


def read_order(chunk: Chunk, column: Column) -> np.ndarray:
    """Return the numbers by which a column orders the rows. It holds dates, times of day or any numbers."""
    values = chunk.column(column.name)
    has_colons = is_text(values.type) and holds(to_text(values), b":")
    if column.kind != "timestamp" and (has_colons or pa.types.is_time(values.type)):
        return chunk.parse(column.name, seconds_of_day)
    return read_numbers(chunk, column, exact=True)


def read_ids(chunk: Chunk, column: Column) -> Bags:
    """Return the hashes of a column's ids, and for a column of lists their lengths and weights."""
    if column.kind != "list":
        return Bags(chunk.parse(column.name, partial(to_ids, form=column.form, null=column.null)))
    parser = partial(
        to_bags,
        separator=column.separator,
        form=column.form,
        null=column.null,
        padded=column.padded,
        weighted=column.weighted,
    )
    return chunk.parse(column.name, parser)


def read_value_hashes(chunk: Chunk, column: Column) -> np.ndarray:
    """Return a hash of each row's value, which does not depend on how the file spells it."""
    if not column.holds_ids:
        # NaN has many bit patterns, so a missing number is hashed as one that no file is likely to have.
        numbers = np.nan_to_num(read_numbers(chunk, column), nan=-np.pi).reshape(len(chunk), -1)
        return mix(numbers.view(np.uint64)).sum(1)
    bags = read_ids(chunk, column)
    if bags.lengths is None:
        return bags.ids
    sums = np.zeros(len(chunk), np.uint64)
    np.add.at(sums, np.repeat(np.arange(len(chunk)), bags.lengths), bags.ids)
    return sums


def read_id_texts(chunk: Chunk, column: Column) -> pa.Array:
    """Return the text of each id that `read_ids` hashes."""
    if column.kind != "list":
        return chunk.parse(column.name, partial(id_text, form=column.form, null=column.null))
    parser = partial(
        bag_items,
        separator=column.separator,
        null=column.null,
        padded=column.padded,
        weighted=column.weighted,
    )
    items, _, _ = chunk.parse(column.name, parser)
    return id_text(items, column.form)


def read_groups(chunk: Chunk, name: str) -> np.ndarray:
    """Return a hash of each row's group, such as its user or its query."""
    return chunk.parse(name, partial(to_ids, form="integer"))


def read_weights(chunk: Chunk, name: str) -> np.ndarray:
    """Return each row's weight."""
    return chunk.parse(name, partial(to_weights, decimal=_decimal(chunk, name)))


def _decimal(chunk: Chunk, name: str) -> DecimalFinder:
    """Return a function that finds the column's decimal mark, from how its file writes numbers."""
    conventions, name_in_file = chunk.conventions_of(name)
    return partial(conventions.decimal, name_in_file)
