"""Parses cells that hold lists: bags of ids, with or without weights, and vectors of numbers.

A list may be an Arrow list, text with a separator such as `a|b`, or a list as Python or NumPy prints it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.errors import MAX_LIST_LENGTH, BadValue
from batches.values.ids import to_ids
from batches.values.numbers import to_numbers
from batches.values.text import holds, is_empty, is_list, is_missing, mask, plain, refuse, to_text

WEIGHTED_ITEM = r"(?P<id>.*[^:]):(?P<weight>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
PADDING = r"0(?:\.0+)?"  # Some files fill their lists up to one length with zeros, which are not ids.


class Bags(NamedTuple):
    """A column's hashed ids in order, the number of them in each row, and each id's weight if it has one."""

    ids: np.ndarray
    lengths: np.ndarray | None = None  # None means that each row has one id.
    weights: np.ndarray | None = None


def split_items(values: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the items of all the lists as text, and the row of each. Empty items are dropped."""
    if is_list(values.type):
        lists = values
    else:
        lists = _split(to_text(values), separator)
    rows = np.repeat(np.arange(len(lists)), _lengths(lists))
    try:
        items = to_text(plain(lists.flatten()))
    except BadValue as bad:
        raise BadValue(rows[bad.index], "is not a flat list of ids") from None
    filled = ~is_empty(items)
    return items.filter(filled), rows[filled]


def _lengths(lists: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    refuse(lengths > MAX_LIST_LENGTH, f"has more than {MAX_LIST_LENGTH:,} items, which is the limit")
    return lengths


def _split(text: pa.Array, separator: str) -> pa.Array:
    """Split each cell at the separator, or at the commas or spaces of a printed list such as `[1, 2]`."""
    if holds(text, b"["):
        printed = mask(pc.match_substring_regex(text, r"(?s)^\[.*\]$"))
        # Python prints commas between the items, NumPy only spaces. Either becomes the control character \x1f
        # first, and then the separator.
        inner = pc.replace_substring_regex(text, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        inner = pc.replace_substring_regex(inner, r"""['"]?\s*,\s*['"]?|['"]\s+['"]""", "\x1f")
        spaced = pc.match_substring_regex(text, r"^\[[-\d\s]+\]$")
        inner = pc.if_else(spaced, pc.replace_substring_regex(inner, r"\s+", "\x1f"), inner)
        text = pc.if_else(printed, pc.replace_substring(inner, "\x1f", separator), text)
    return pc.split_pattern(text, separator, max_splits=MAX_LIST_LENGTH)


def bag_items(
    values: pa.Array, separator: str, null: str = "", padded: bool = False, weighted: bool = False
) -> tuple[pa.Array, np.ndarray, np.ndarray | None]:
    """Return the lists' ids as text, the row of each, and the weight of each if the lists are `weighted`.

    The text `null` is dropped, and so is 0 if the lists are `padded`. An item without a weight weighs 1.
    """
    items, rows = split_items(values, separator)
    if null or padded:
        real = ~mask(pc.equal(items, null))
        if padded:
            real &= ~mask(pc.match_substring_regex(items, f"^{PADDING}$"))
        items = items.filter(real)
        rows = rows[real]
    weights = None
    if weighted:
        pairs = pc.extract_regex(items, f"^{WEIGHTED_ITEM}$")
        has_weight = pairs.is_valid()
        items = pc.if_else(has_weight, pairs.field("id"), items)
        weights = pc.if_else(has_weight, pairs.field("weight"), "1").cast(pa.float64()).to_numpy()
    return items, rows, weights


def to_bags(
    values: pa.Array,
    separator: str,
    form: str = "",
    null: str = "",
    padded: bool = False,
    weighted: bool = False,
) -> Bags:
    """Parse a column of lists into hashed ids, as `bag_items` and `to_ids` describe."""
    items, rows, weights = bag_items(values, separator, null, padded, weighted)
    return Bags(to_ids(items, form), np.bincount(rows, minlength=len(values)), weights)


def vector_items(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of Arrow lists, of `[0.1, 0.2]` or of `0.1 0.2`, and the number in each row."""
    if not is_list(values.type):
        text = to_text(values)
        # Brackets and any separator become spaces. Hive separates with the bytes 2 and 3.
        text = pc.replace_substring_regex(text, r"[\s\x02\x03,;|^\[\](){}]+", " ")
        text = pc.ascii_trim_whitespace(text)
        values = pc.split_pattern(pc.if_else(is_missing(text), None, text), " ", max_splits=MAX_LIST_LENGTH)
    return plain(values.flatten()), _lengths(values)


def to_vectors(values: pa.Array, width: int) -> np.ndarray:
    """Return the vectors as `[rows, width]` of float64. An empty cell or an empty list gives a row of NaN."""
    items, lengths = vector_items(values)
    refuse((lengths != 0) & (lengths != width), f"is not a vector of {width} numbers, as the others are")
    filled = np.flatnonzero(lengths)
    try:
        numbers = to_numbers(items, decimal=lambda _: ".")
    except BadValue as bad:
        raise BadValue(filled[bad.index // width], "is not a vector of numbers") from None
    vectors = np.full((len(values), width), np.nan)
    vectors[filled] = numbers.reshape(len(filled), width)
    return vectors
