"""Parses a column's raw values as numbers, labels or weights, in the spellings that people and tools write.

Each function works on a whole Arrow array. A value that does not parse raises BadValue with its index, and
the chunk that it came from turns that into a message with the file, line and column.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.values.text import holds, is_empty, is_missing, is_text, mask, matches, refuse, to_text

# Such a function takes a column's text, and returns its decimal mark, or None if that is ambiguous.
DecimalFinder = Callable[[pa.Array], "str | None"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INFINITY = r"[-+]?(?i:inf|infinity|∞)"
_POSITIVE = ["1", "+1", "true", "yes", "t", "y"]
_NEGATIVE = ["0", "-1", "false", "no", "f", "n"]
BOOLEAN_WORDS = ("true", "false", "yes", "no")


def _pattern(point: str, thousands: str, exponent: str = r"[eE][-+]?\d+") -> str:
    """Return a regular expression for a number with this decimal point and this thousands mark."""
    # Groups of two digits are Indian, as in 12,34,567.
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{2,3}})*{thousands}\d{{3}})"
    return rf"[-+]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:{exponent})?"


# For each decimal mark, these are the patterns of the mark itself and of the thousands mark beside it.
_MARK_PATTERNS = {".": (r"\.", ","), ",": (",", r"\.")}


def _undecorated(text: pa.Array) -> pa.Array:
    """Remove what spreadsheets add: currency and percent signs, spaces in thousands, other minus signs."""
    for pattern, replacement in (
        (r"\x{2212}", "-"),  # Unicode's minus sign
        (r"^(-?)[$€£¥]\s?|[\s\x{a0}]?[$€£¥%]$", r"\1"),
        (r"(\d)[ '\x{a0}\x{202f}\x{2019}](\d\d\d)", r"\1\2"),
        # Matches cannot overlap, so the pattern above has left every second gap of a long number.
        (r"(\d\d\d)[ '\x{a0}\x{202f}\x{2019}](\d\d\d)", r"\1\2"),
        (r"^\(([\d.,]+)\)$", r"-\1"),  # Accountants write -5 as (5),
        (r"^([\d.,]+)-$", r"-\1"),  # or as 5-.
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def looks_numeric(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that suggest a column of numbers.

    This is stricter than the parser about exponents, since 12e45678 is far more often a hexadecimal id.
    """
    bare = _undecorated(text)
    spelled = "|".join(_pattern(*marks, exponent=r"[eE][-+]\d{1,3}") for marks in _MARK_PATTERNS.values())
    return matches(bare, rf"{spelled}|[-+]?\d[.,]\d+[eE]\d{{1,3}}|{_INFINITY}")


def decimal_evidence(text: pa.Array) -> str | None:
    """Return the decimal mark that more values need, if any: 1,5 needs a comma, but 1,500 fits both."""
    if not holds(text, b".,"):
        return None
    bare = _undecorated(text.slice(0, 20_000))
    fits_point = matches(bare, _pattern(*_MARK_PATTERNS["."]))
    fits_comma = matches(bare, _pattern(*_MARK_PATTERNS[","]))
    need_point = (fits_point & ~fits_comma).sum()
    need_comma = (fits_comma & ~fits_point).sum()
    if need_point == need_comma:
        return None
    if need_point > need_comma:
        return "."
    return ","


def to_numbers(values: pa.Array, decimal: DecimalFinder) -> np.ndarray:
    """Return the values as float64, with NaN for a missing one.

    An infinite value stays so, and one that overflows, such as 1e310, becomes infinite as it does in Python.
    Features clip and count these, whereas labels and weights refuse them.
    """
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    elif pa.types.is_duration(kind):
        numbers = values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    elif is_text(kind):
        numbers = _parse(to_text(values), decimal)
    else:
        numbers = _parse(to_text(values), decimal=lambda _: ".")
    return numbers


def to_whole_numbers(values: pa.Array) -> np.ndarray:
    """Return the numbers of a column that is also read as ids. Other text is a valid id, and gives NaN."""
    if pa.types.is_integer(values.type):
        return to_numbers(values, decimal=lambda _: ".")
    text = to_text(values)
    digits = mask(pc.ascii_is_decimal(text))
    if (digits | is_empty(text)).all():
        return _cast(text, ~digits)
    amounts = matches(text, r"[-+]?(?:\d+(?:\.\d+|,0{1,2})?|(?i:inf|infinity))")
    return _cast(pc.replace_substring(text, ",", "."), ~amounts)


def signed_log(values: np.ndarray) -> np.ndarray:
    """Compress large values of either sign, and leave those near zero almost as they are."""
    return np.sign(values) * np.log1p(np.abs(values))


def _parse(text: pa.Array, decimal: DecimalFinder) -> np.ndarray:
    """Parse text as numbers. Plain ones take pyarrow's cast alone, and only others pay for the cleaning."""
    mark: str | None = "."
    if holds(text, b".,"):
        mark = decimal(text)
    if mark == ".":
        try:
            return _cast(text, is_empty(text))
        except pa.ArrowInvalid:
            pass
    missing = is_missing(text)
    bare = _undecorated(text)
    if mark is None:
        ambiguous = matches(bare, r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
        refuse(
            ambiguous,
            "may have a decimal mark or a thousands mark; say which with --decimal . or --decimal ,",
        )
        mark = "."
    advice = ""
    if mark == ",":
        advice = " with a decimal comma"
    is_number = matches(bare, f"{_pattern(*_MARK_PATTERNS[mark])}|{_INFINITY}")
    refuse(
        ~(is_number | missing),
        f"is not a number{advice}; correct it, or read the column as ids with --categorical",
    )
    thousands_mark = "."
    if mark == ".":
        thousands_mark = ","
    bare = pc.replace_substring(bare, thousands_mark, "")
    bare = pc.replace_substring(bare, ",", ".")
    bare = pc.replace_substring(bare, "∞", "inf")
    is_percentage = mask(pc.ends_with(text, "%"))
    return _cast(bare, missing) * np.where(is_percentage, 0.01, 1.0)


def _cast(text: pa.Array, missing: np.ndarray) -> np.ndarray:
    """Cast text to float64, with NaN where `missing` is set."""
    if missing.any():
        text = pc.if_else(missing, pa.scalar(None, pa.string()), text)
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def label_signs(values: pa.Array) -> np.ndarray:
    """Return 1 for a positive label, 0 or -1 (as it is written) for a negative one, and NaN for any other."""
    # A column has few distinct labels, so each is parsed once.
    coded = to_text(values).dictionary_encode()
    # 1.0 and 1.000e+00 become 1.
    words = pc.replace_substring_regex(pc.utf8_lower(coded.dictionary), r"(?:[.,]0+|(?:[.,]0+)?e\+00)$", "")
    words = pc.replace_substring(words, "\u2212", "-")
    signs = np.full(len(words), np.nan, np.float32)
    signs[mask(pc.is_in(words, pa.array(_POSITIVE)))] = 1
    signs[mask(pc.is_in(words, pa.array(_NEGATIVE)))] = 0
    signs[mask(pc.equal(words, "-1"))] = -1
    return signs[coded.indices.to_numpy()]


def to_signs(values: pa.Array, optional: bool = False) -> np.ndarray:
    """Return `label_signs`, and refuse what is not a label. An `optional` one may be missing, and is NaN."""
    signs = label_signs(values)
    bad = np.isnan(signs)
    if optional and bad.any():
        bad &= ~is_missing(to_text(values))
    refuse(bad, "is not a label; labels are 0/1, -1/1, true/false or yes/no, or numbers of over two values")
    return signs


def to_weights(values: pa.Array, decimal: DecimalFinder) -> np.ndarray:
    """Return the rows' weights as float32, and refuse one that is missing, negative or too large."""
    weights = to_numbers(values, decimal)
    refuse(weights > _FLOAT32_MAX, "is infinite or too large for a weight")
    refuse(~(weights >= 0), "is not a weight; weights are numbers from 0 up")
    return weights.astype(np.float32)
