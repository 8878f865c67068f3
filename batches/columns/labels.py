"""Finds and reads the labels, which are what a model predicts.

A label is a column of yes or no, a column of numbers, or a comparison such as `rating>=4`.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from batches.columns import names
from batches.columns.cells import read_numbers
from batches.columns.schema import Column, Target
from batches.errors import DataError, shown
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.values.ids import MISSING, to_ids
from batches.values.numbers import label_signs, looks_numeric, to_signs
from batches.values.text import is_missing, mostly, refuse, to_text

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARED = r"(.+?)\s*(>=|<=|==|!=|>|<|=)\s*(.+?)\s*"
_ENOUGH_VALUES = 10_000  # At least this many values are read to tell a yes or no from a number.


def find_targets(source: Source, labels: Sequence[str]) -> list[Target]:
    """Return a target for each label. Its first values tell whether it is a yes or no, or a number.

    `fit/labels.py` decides later, from all rows, which numbers are soft labels or counts.
    """
    targets = [_target(source, label) for label in labels]
    if len({target.name for target in targets}) < len(targets):
        raise DataError(f"a label is given twice among {', '.join(map(shown, labels))}")
    return targets


def _target(source: Source, label: str) -> Target:
    target = comparison_in(label, source.names, source.name)
    if not target.comparison and _holds_amounts(source, target.column):
        target.kind = "regression"
    return target


def comparison_in(label: str, columns: Sequence[str], source_name: str) -> Target:
    """Return the yes or no that `label` spells: one of the `columns`, or a comparison of it with a value."""
    compared = re.fullmatch(_COMPARED, label)
    if compared is None or names.key(label) in map(names.key, columns):
        (column,) = names.match([label], columns, source_name)
        return Target(column, column)
    (column,) = names.match([compared[1]], columns, source_name)
    if compared[2] == "=":
        comparison = "=="
    else:
        comparison = compared[2]
    value = compared[3]
    if comparison in _COMPARISONS and not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        raise DataError(f"the label {shown(label)} compares with {shown(value)}, which is not a number")
    return Target(f"{column}{comparison}{value}", column, "binary", comparison, value)


def _holds_amounts(source: Source, column: str) -> bool:
    """Return whether a label column holds numbers, and not just yes or no.

    It reads on while the values leave that open, as they do at the top of a file that is sorted by its label.
    """
    counts: dict[str, int] = {}
    for chunk in source.chunks([column]):
        text = chunk.parse(column, to_text)
        for entry in text.filter(~is_missing(text)).value_counts().to_pylist():
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
        if sum(counts.values()) >= _ENOUGH_VALUES:
            signs = label_signs(pa.array(counts))
            if len(counts) > 2 or sorted(signs.clip(0)) == [0, 1]:
                break
    if len(counts) <= 2:
        return False
    values = pa.array(counts)
    rows = np.array(list(counts.values()))
    not_yes_or_no = np.isnan(label_signs(values))
    # A stray value among zeros and ones is a mistake to report, not a third grade.
    stray = not_yes_or_no.sum() <= 1 and rows[not_yes_or_no].sum() <= max(1, rows.sum() // 1000)
    return not stray and mostly(np.repeat(looks_numeric(values), rows))


def read_labels(chunk: Chunk, targets: Sequence[Target]) -> np.ndarray:
    """Return the labels as `[rows, targets]` of float32.

    An empty cell is NaN, or an error with only one target.
    """
    return np.stack(
        [read_label(chunk, target, len(targets) > 1) for target in targets], axis=1, dtype=np.float32
    )


def read_label(chunk: Chunk, target: Target, optional: bool) -> np.ndarray:
    """Return one label for each row. If it is `optional`, an empty cell is NaN."""
    if target.kind == "binary" and not target.comparison:
        return read_signs(chunk, target.column, optional).clip(0)
    if target.comparison in ("==", "!="):
        ids = chunk.parse(target.column, partial(to_ids, form="integer"))
        equal = ids == to_ids(pa.array([target.value]), "integer")
        labels = np.where(ids == MISSING, np.nan, equal == (target.comparison == "=="))
    else:
        chunk.parse(target.column, _refuse_text)
        labels = read_numbers(chunk, Column(target.column, "numeric"))
        _refuse(chunk, target, np.isinf(labels), "is infinite or too large for a label")
    if not optional:
        _refuse(chunk, target, np.isnan(labels), "is not a label; drop the rows that have none")
    if target.comparison in _COMPARISONS:
        # The threshold is rounded as the values were, or 0.1 would not be at most 0.1.
        is_true = _COMPARISONS[target.comparison](labels, np.float32(target.value))
        return np.where(np.isnan(labels), np.nan, is_true)
    if target.kind == "count":
        _refuse(chunk, target, labels < 0, "is negative, but the training labels were counts")
    if target.kind == "soft":
        _refuse(chunk, target, (labels < 0) | (labels > 1), "is not from 0 to 1, as the training labels were")
    return labels


def read_signs(chunk: Chunk, column: str, optional: bool) -> np.ndarray:
    """Return a yes-or-no column as 1 for yes, and 0 or -1 for no."""
    return chunk.parse(column, partial(to_signs, optional=optional))


def _refuse_text(values: pa.Array) -> None:
    """Refuse words in a numeric label, before the parser of numbers gives advice meant for features."""
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        coded = to_text(values).dictionary_encode()
        is_word = ~(looks_numeric(coded.dictionary) | is_missing(coded.dictionary))
        has_digit = np.array(
            [any(map(str.isdigit, word)) for word in coded.dictionary.filter(is_word).to_pylist()], bool
        )
        # Text with a digit may still be a number, such as 1e5, so it is left to the parser.
        is_word[is_word] = ~has_digit
        refuse(is_word[coded.indices.to_numpy()], "is not a number, as this label must be")


def _refuse(chunk: Chunk, target: Target, bad: np.ndarray, problem: str) -> None:
    """Raise a DataError with the file and line of the first `bad` row, if there is one."""
    chunk.parse(target.column, lambda _: refuse(bad, problem))
