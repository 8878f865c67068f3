"""Guesses a column's kind, such as categorical or numeric, from its name and its first values.

Each guess comes with a reason, which `trainpipe inspect` shows. Whole numbers that could be ids or amounts
are left for `fit/ids.py` to decide, once it has seen all rows.
"""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from batches.columns import list_kinds, names
from batches.columns.schema import Column
from batches.errors import BadValue
from batches.files.part import Declared
from batches.values.lists import split_items
from batches.values.numbers import BOOLEAN_WORDS, looks_numeric
from batches.values.text import HIVE_NULL, is_empty, is_list, is_missing, mask, matches, mostly, to_text
from batches.values.times import COUNTS_OF_TIME, hourly_form, looks_like_time, looks_like_time_count


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ID_WORDS = _word_set(
    "id ids uid uuid guid key code hash sku zip zipcode postcode idx type category cat version ip"
)
_AMOUNT_WORDS = _word_set(
    "age year years count counts cnt num n total sum avg mean min max price cost amount revenue spend bid "
    "income salary balance score rating ratings rate ratio percent percentage pct duration time seconds secs "
    "ms minutes hours days weeks months length len size width height weight depth distance quantity qty "
    "views clicks impressions visits purchases orders likes followers votes position rank value temperature "
    "tenure recency frequency dense numeric int float"
)
# Only the name can tell whether 101,102 is a list of two ids or one number.
_LIST_WORDS = _word_set("ids items tags genres categories list history hist seq")
_TIME_WORDS = _word_set("time timestamp ts date datetime day dt at epoch created updated")
_HOUR_WORDS = _word_set("hour hr yymmddhh")
_REASON_RAGGED = "lists of numbers that differ in length"
_REASON_UNDECIDED = "whole numbers"


def guess(name: str, values: pa.Array, declared: Declared | None, list_separator: str | None) -> Column:
    """Return the column with its guessed kind.

    `declared` is what the file's format says of it, if anything.
    """
    if declared is None:
        try:
            kind, reason = _kind(name, values, list_separator)
        except BadValue:  # The pass over all rows will meet the same value, and report it with its line.
            kind = "list"
            reason = "lists"
        column = as_kind(name, values, kind, reason, list_separator)
        # Undecided whole numbers are read both as ids and as amounts, until the pass over all rows decides.
        column.amount = reason == _REASON_UNDECIDED
        return column
    # The RecBole library's format calls its times floats, and lets lists of floats differ in length.
    if declared.kind == "numeric" and (
        time_reason := _time_in_digits(names.words(name), _filled_text(values))
    ):
        return as_kind(name, values, "timestamp", time_reason)
    if declared.kind == "vector" and not list_kinds.has_one_length(values):
        return Column(name, "ignored", _REASON_RAGGED)
    column = as_kind(name, values, declared.kind, declared.reason, declared.separator or list_separator)
    column.weighted |= declared.weighted
    return column


def as_kind(name: str, values: pa.Array, kind: str, reason: str, list_separator: str | None = None) -> Column:
    """Return a column of the given kind, with only the details of its spelling guessed from the values."""
    column = Column(name, kind, reason)
    if column.holds_ids:
        column.null = HIVE_NULL
    try:
        if kind == "list":
            _describe_list(column, values, list_separator)
        elif kind == "categorical":
            column.form = _id_form(_filled_text(values))
        elif kind == "vector":
            column.width = list_kinds.vector_width(values)
        elif kind == "timestamp" and len(text := _filled_text(values)):
            column.form = _hourly_form(names.words(name), text.filter(~is_missing(text)))
    except BadValue:
        # The pass over all rows will meet the same value, and report it with its line.
        column.width = int(kind == "vector")
    return column


def _describe_list(column: Column, values: pa.Array, separator: str | None) -> None:
    """Set a list column's separator, and whether its items are weighted or padded."""
    if not is_list(values.type):
        values = _filled_text(values)
        guessed = list_kinds.find_separator(values) or list_kinds.any_separator(values)
        # A separator that was given yields only to a bar that this column has in its place.
        if separator is None or (
            _occurs_in(values, guessed) and guessed == "|" and not _occurs_in(values, separator)
        ):
            separator = guessed
        column.separator = separator
    items, rows = split_items(values, column.separator)
    column.weighted = list_kinds.is_weighted(items)
    column.padded = list_kinds.is_padded(items, rows)
    column.form = _id_form(items)


def _occurs_in(text: pa.Array, separator: str) -> bool:
    return bool(pc.any(pc.match_substring(text, separator)).as_py())


def _filled_text(values: pa.Array) -> pa.Array:
    text = to_text(values)
    return text.filter(~(is_empty(text) | mask(pc.equal(text, HIVE_NULL))))


def _kind(name: str, values: pa.Array, list_separator: str | None) -> tuple[str, str]:
    """Return the kind and the reason for it, by the Arrow type if that tells, or else by the text."""
    arrow_type = values.type
    if is_list(arrow_type):
        return _kind_of_lists(values)
    if pa.types.is_nested(arrow_type):
        return "ignored", "nested values"
    if pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type):
        return "timestamp", "dates"
    if pa.types.is_duration(arrow_type):
        return "numeric", "durations"
    text = _filled_text(values)
    text = text.filter(~is_missing(text))
    if len(text):
        return _kind_of_text(names.words(name), text, list_separator)
    return ("categorical", "text")


def _kind_of_lists(values: pa.Array) -> tuple[str, str]:
    item = values.type.value_type
    if pa.types.is_nested(item) or pa.types.is_temporal(item):
        return "ignored", f"a list of {item}, not of ids"
    if pa.types.is_floating(item):
        if list_kinds.has_one_length(values):
            return ("vector", "lists of floats")
        return ("ignored", _REASON_RAGGED)
    if list_kinds.is_vector(values):
        return ("vector", "lists of numbers")
    return ("list", "lists")


def _time_in_digits(words: list[str], text: pa.Array) -> str | None:
    """Return how values of digits alone spell a time, or None. They count only under the name of a time."""
    if _is_named_as_ids(words) or not (_TIME_WORDS | _HOUR_WORDS).intersection(words):
        return None
    if form := _hourly_form(words, text):
        return form
    if _TIME_WORDS.intersection(words) and mostly(looks_like_time_count(text)):
        return COUNTS_OF_TIME
    return None


def _hourly_form(words: list[str], text: pa.Array) -> str:
    """Return "yymmddhh" or "yyyymmddhh" if the column writes its times so, and otherwise ""."""
    if len(text):
        return hourly_form(text, bool(_HOUR_WORDS.intersection(words)))
    return ""


def _kind_of_text(words: list[str], text: pa.Array, list_separator: str | None) -> tuple[str, str]:
    """Return the kind and the reason for it, from the `words` of the column's name and its values."""
    if mostly(looks_like_time(text)):
        return "timestamp", "dates"
    if reason := _time_in_digits(words, text):
        return "timestamp", reason
    if list_kinds.is_vector(text):
        return "vector", "lists of numbers"
    numeric = looks_numeric(text)
    named_as_list = bool(_LIST_WORDS.intersection(words))
    separator = list_kinds.find_separator(text, named_as_list)
    if list_separator is not None and _occurs_in(text, list_separator):
        separator = list_separator
    if mostly(numeric) and not _lists_of_numbers(separator, named_as_list, bool(numeric.all())):
        return _kind_of_numbers(words, text.filter(numeric))
    if separator:
        return "list", f"split at {separator.encode('unicode_escape').decode().replace(' ', 'spaces')}"
    if _is_named_as_amount(words) and not _is_named_as_ids(words) and numeric.mean() > 0.5:
        return "numeric", "amounts, by the name"
    return "categorical", "text"


def _lists_of_numbers(separator: str | None, named_as_list: bool, all_numbers: bool) -> bool:
    """Return whether values that mostly read as single numbers are lists all the same."""
    if separator in (",", " "):  # These also mark thousands.
        return named_as_list or not all_numbers
    return separator is not None and named_as_list


def _kind_of_numbers(words: list[str], text: pa.Array) -> tuple[str, str]:
    """Return the kind of a column of numbers.

    Whole ones stay undecided unless the name or the spelling tells.
    """
    if _is_named_as_ids(words):
        return "categorical", "ids, by the name"
    if not mostly(matches(text, r"[-+]?\d+(?:[.,]0{1,2})?")):
        return "numeric", "fractions"
    if matches(text, r"0\d+|-?\d{16,}").any():
        return "categorical", "leading zeros or long numbers"
    if _is_named_as_amount(words):
        return "numeric", "amounts, by the name"
    if matches(text, r"-?\d+[.,]\d*[1-9]\d*").any():
        return "numeric", "fractions"
    # -1 often stands for "none" among ids, and signed hashes are long.
    if len(pc.unique(text.filter(matches(text, r"-\d{1,6}(?:[.,]0+)?")))) > 1:
        return "numeric", "negative numbers"
    return "categorical", _REASON_UNDECIDED


def _is_named_as_ids(words: list[str]) -> bool:
    named = [word for word in words if not word.isdigit()]
    if not named:
        return False
    glued = re.fullmatch(r"(?:user|item|movie|product|session|ad|site|app|device|campaign)ids?", named[-1])
    return named[-1] in _ID_WORDS or named[0] == "id" or bool(glued)


def _is_named_as_amount(words: list[str]) -> bool:
    if len(words) > 1 and words[-1] == "num":  # num_stores is a count, but store_num is an id.
        return False
    # Click logs with secret columns call the counts I1, I2, ... and the ids C1, C2, ...
    return bool(_AMOUNT_WORDS.intersection(words)) or (
        len(words) == 2 and words[0] == "i" and words[1].isdigit()
    )


def _id_form(text: pa.Array) -> str:
    """Return which spellings of the column's ids are one id.

    Under "boolean" those are TRUE, yes and 1, and under "integer" 7.0 and 7. "text" keeps them apart.
    """
    if not len(text):
        return "text"
    if mask(pc.is_in(pc.utf8_lower(text), pa.array(BOOLEAN_WORDS))).all():
        return "boolean"
    if matches(text, r"-?\d+(?:[.,]0{1,2})?").all():
        return "integer"
    return "text"
