"""Guesses from a column's first values whether its cells are lists, and how they are written.

`kinds.py` asks here for the separator, and whether the items are weighted ids, padded ids or a vector's
numbers.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.values.lists import PADDING, WEIGHTED_ITEM, vector_items
from batches.values.numbers import looks_numeric
from batches.values.text import is_list, is_missing, mask, matches, mostly, to_text

_SURE_SEPARATORS = "\x03\x02|"  # These do not occur in prose. Hive separates with the bytes 3 and 2.
_SEPARATORS = _SURE_SEPARATORS + ";,^ "
_SAMPLE_CELLS = 5000


def find_separator(text: pa.Array, named_as_list: bool = False) -> str | None:
    """Return the separator if the cells are lists, or else None.

    A bar always means a list. Commas, spaces and the like also occur in prose, so they count only if the
    items recur.
    """
    if not len(text):
        return None
    if mostly(matches(text, r"(?s)\[.*\]")):
        return "|"
    for separator in _SEPARATORS:
        share = mask(pc.match_substring(text, separator)).mean()
        if separator in _SURE_SEPARATORS and share >= 0.01:
            return separator
        if share >= 0.2 and _splits_into_items(text.slice(0, _SAMPLE_CELLS), separator, named_as_list):
            return separator
    return None


def _splits_into_items(text: pa.Array, separator: str, named_as_list: bool) -> bool:
    """Return whether the separator divides the items of a list, and not the words of a name or phrase."""
    lists = pc.split_pattern(text, separator, max_splits=1000)
    items = pc.utf8_trim_whitespace(lists.flatten())
    if is_weighted(items):
        return True
    items_have_digits = mostly(matches(items, r"\w*\d\w*"))
    if separator == " " and not mostly(matches(text, r"\w*\d\w*(?: \w*\d\w*)*")):
        return False
    lengths = pc.unique(pc.list_value_length(lists)).to_pylist()
    # "Smith, John" always has two parts. A history of a fixed length has more, or says so by its name.
    fixed_length_list = items_have_digits and (max(lengths) > 2 or named_as_list)
    # The items of lists come from a limited set, so few of them are distinct.
    recurring = len(pc.unique(items)) < max(len(pc.unique(text)), len(items) / 3)
    return (len(lengths) > 2 or fixed_length_list) and recurring


def any_separator(text: pa.Array) -> str:
    """Return the likeliest separator of a column that is known to hold lists."""
    return next((mark for mark in _SEPARATORS if pc.any(pc.match_substring(text, mark)).as_py()), "|")


def is_weighted(items: pa.Array) -> bool:
    """Return whether the items are `id:weight`, and not clock times (12:30) or prefixed ids (genre:12)."""
    if not mostly(matches(items, WEIGHTED_ITEM)) or matches(items, r"\d\d:\d\d(?::\d\d)?").all():
        return False
    pairs = pc.extract_regex(items, f"^{WEIGHTED_ITEM}$").drop_null()
    ids, weights = (pc.unique(pairs.field(name)) for name in ("id", "weight"))
    return len(ids) >= len(weights) or not matches(weights, r"\d+").all()


def is_padded(items: pa.Array, rows: np.ndarray) -> bool:
    """Return whether the lists have one length, and zeros stand only at their ends or only in front.

    `rows` has the row that each item comes from.
    """
    lengths = np.unique(np.unique(rows, return_counts=True)[1])
    if len(lengths) != 1 or lengths[0] < 2:
        return False
    zeros = matches(items, PADDING).reshape(-1, lengths[0])
    steps = np.diff(zeros.astype(np.int8), axis=1)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def vector_width(values: pa.Array) -> int:
    """Return the most common length of the lists that are not empty."""
    lengths = vector_items(values)[1]
    return int(np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax()) + 1


def has_one_length(values: pa.Array) -> bool:
    """Return whether nearly all the lists that are not empty have the same length."""
    lengths = vector_items(values)[1]
    return mostly(lengths[lengths > 0] == vector_width(values))


def is_vector(values: pa.Array) -> bool:
    """Return whether the lists have one length, and have fractions or only 0 and 1, so are not ids."""
    values = values.slice(0, 500)
    if not is_list(values.type):
        # Values such as 1,5 and 1.234,5 have a comma, but are single numbers.
        has_separator = matches(values, r"(?s)[\[({].*[\])}]|.*[\s\x02\x03,;|^].*")
        if not mostly(has_separator) or not mostly(has_separator & ~looks_numeric(values)):
            return False
    if not has_one_length(values):
        return False
    items, lengths = vector_items(values)
    text = to_text(items)
    text = text.filter(~is_missing(text))
    if not len(text) or not mostly(matches(text, r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")):
        return False
    only_zeros_and_ones = lengths.max() > 2 and matches(text, r"[01](?:\.0*)?").all()
    return bool(only_zeros_and_ones or matches(text, r".*\.\d*[1-9].*|.*[eE]-\d+").any())
