"""A chunk's cells as values, read the way that the schema describes their column."""

from __future__ import annotations

from functools import partial

import numpy as np

from batches.files.chunk import Chunk
from batches.schema import Column
from batches.values.ids import to_ids
from batches.values.lists import Bags, to_bags, to_vectors
from batches.values.numbers import Decimal, to_numbers, to_weights, to_whole_numbers
from batches.values.times import to_seconds


def read_numbers(chunk: Chunk, column: Column, exact: bool = False) -> np.ndarray:
    """float64, with NaN for a missing value. A vector gives `[rows, width]`. `exact` keeps all digits."""
    if column.kind == "timestamp":
        order = partial(chunk.conventions.date_order, chunk.spelling[column.name])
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
    with np.errstate(over="ignore"):  # what float32 cannot hold is infinite
        return numbers.astype(np.float32).astype(np.float64)


def read_ids(chunk: Chunk, column: Column) -> Bags:
    """The ids' hashes."""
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


def read_groups(chunk: Chunk, name: str) -> np.ndarray:
    return chunk.parse(name, partial(to_ids, form="integer"))


def read_weights(chunk: Chunk, name: str) -> np.ndarray:
    return chunk.parse(name, partial(to_weights, decimal=_decimal(chunk, name)))


def _decimal(chunk: Chunk, name: str) -> Decimal:
    return partial(chunk.conventions.decimal, chunk.spelling[name])
