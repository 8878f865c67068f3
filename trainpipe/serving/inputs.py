"""Turns requests into the input arrays of an exported model.

`trainpipe export` copies this file beside the model, so it must stay one file that needs only NumPy. It
encodes each value as training did, and so repeats the rules of `batches.values` for ids, numbers and times.

    inputs = Inputs.load("model.inputs.json")
    arrays = inputs({"user_id": 196, "genres": ["Comedy"], "price": None})    # or a list of requests

A request maps each column's name to a plain value: text, a number, a bool, a datetime, a list of those, or
None. The arrays come by name, in the order in which the model takes them.

There are two kinds of model. One that predicts a label, such as a click, reads the description's `columns`.
One that ranks the next item also reads `history`, the user's items with the oldest first, and its description
lists all its `items`.
"""

from __future__ import annotations

import json
import math
import re
import struct
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from os import PathLike
from typing import Any

import numpy as np

VERSION = 1
PADDING = -1  # In the arrays, this id fills up the shorter lists.

_GOLDEN = 0x9E3779B97F4A7C15
_MASK_64 = 2**64 - 1
_MAX_DEVIATIONS = 6.0  # A standardised number is clipped at this many standard deviations.
_MAX_ITEM_WEIGHT = 100.0  # In a list of `id:weight` items, a weight is clipped at this size.
_FLOAT32 = struct.Struct("<f")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PLAIN_NUMBER = re.compile(_NUMBER, re.ASCII)
_ID_AND_WEIGHT = re.compile(rf"(.*[^:]):({_NUMBER})", re.ASCII)
_NUMBER_IN_ID_COLUMN = re.compile(r"[-+]?(?:\d+(?:\.\d+|,0{1,2})?|(?i:inf|infinity))", re.ASCII)
_WHOLE_WITH_ZERO_FRACTION = re.compile(r"(-?\d+)[.,]0{1,2}", re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?)?", re.ASCII)
_BOOLEANS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
# For a time in digits alone, this gives strptime's format by the column's layout and the number of digits.
_DIGIT_TIMES = {("yymmddhh", 8): "%y%m%d%H", ("yyyymmddhh", 10): "%Y%m%d%H", ("", 8): "%Y%m%d"}
_EARLIEST_UNIX_TIME = 1e8  # This is in 1973. A smaller number is not taken for a Unix time.
# From each of these sizes on, a Unix time is in the next finer unit: milli-, micro- and nanoseconds.
_FINER_UNIT_FROM = (1e11, 1e14, 1e17)
# A vector's numbers lie between brackets and separators. Hive separates with the bytes 2 and 3.
_VECTOR_ELEMENT = re.compile(r"[^\s\x02\x03,;|^\[\](){}]+")


class RequestError(ValueError):
    """A request lacks a column, or has a value that does not fit it."""


class NotPlain(RequestError):
    """A value is written in a way that only the parsers of files accept, such as `$5` or `Jan 31, 2024`."""


def hash_text(text: str) -> int:
    """Return the 64-bit hash by which a vocabulary stores an id.

    It is `mix(length * G + sum(mix(word + position * G)))`, over the 8-byte little-endian words of the UTF-8
    text. G is the golden ratio constant.
    """
    data = text.encode()
    total = len(data) * _GOLDEN
    for position, start in enumerate(range(0, len(data) or 1, 8)):
        total += _mix(int.from_bytes(data[start : start + 8], "little") + position * _GOLDEN)
    return _mix(total)


def _mix(bits: int) -> int:
    """Scramble 64 bits with the finaliser of SplitMix64."""
    bits &= _MASK_64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK_64
    return bits ^ bits >> 31


def id_text(value: Any, form: str = "integer", null: str = "\\N") -> str:
    """Return the text that identifies an id. The text `null`, by default Hive's, is a missing id.

    `form` says which spellings are one id. Under "integer" those are 7.0 and 7, and under "boolean" TRUE, yes
    and 1. Under "integer" and "text", a no-break space is a space. Older models have "" for "text", under
    which it is not.
    """
    text = _text(value)
    if text == null:
        return ""
    if form == "boolean":
        return _BOOLEANS.get(text.lower(), text)
    if form == "integer" and not text.isdigit() and (whole := _WHOLE_WITH_ZERO_FRACTION.fullmatch(text)):
        return whole[1]
    if text.isascii():
        return text
    if form:
        text = re.sub("[\u00a0\u2007\u202f]", " ", text)  # A no-break space is a space.
    return unicodedata.normalize("NFC", text)


def _text(value: Any) -> str:
    """Return a plain value as a file would spell it. A missing value is the empty text."""
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, (bool, np.bool_)):
        if value:
            return "true"
        return "false"
    if isinstance(value, (int, np.integer)):
        return str(value)
    if isinstance(value, (float, np.floating)) and (math.isnan(value) or _is_whole(float(value))):
        if math.isnan(value):
            return ""
        return str(int(value))
    # In this range, all programs print floats alike.
    if isinstance(value, float) and 1e-4 <= abs(value) < 1e9:
        return repr(float(value))
    raise NotPlain("is not text or a whole number")


def _is_whole(number: float) -> bool:
    return number.is_integer() and abs(number) < 2**63


def _number(value: Any) -> float:
    if isinstance(value, (int, float, np.number, np.bool_)):
        return float(value)
    if not (text := _text(value)):
        return math.nan
    if not _PLAIN_NUMBER.fullmatch(text):
        raise NotPlain("is not a number")
    return float(text)


def _seconds(value: Any, layout: str) -> float:
    """Return a time as seconds since 1970 in UTC, or NaN. A time with no zone is taken as UTC.

    `layout` is "yymmddhh" or "yyyymmddhh" if the column writes its times so, and otherwise "".
    """
    if isinstance(value, datetime):
        if value != value:  # Only pandas' missing time differs from itself.
            return math.nan
        return float(math.floor(value.replace(tzinfo=value.tzinfo or UTC).timestamp()))
    text = ""
    if isinstance(value, date):
        text = value.isoformat()
    if isinstance(value, (float, np.floating)) and math.isfinite(value) and value >= _EARLIEST_UNIX_TIME:
        value = math.floor(value)
    if not (text := text or _text(value)):
        return math.nan
    try:
        if _ISO.fullmatch(text):
            return _seconds(datetime.fromisoformat(text), layout)
        if text.isdigit() and (time_format := _DIGIT_TIMES.get((layout, len(text)))):
            return _seconds(datetime.strptime(text, time_format), layout)
        if text.isdigit() and len(text) <= 19 and (count := float(text)) >= _EARLIEST_UNIX_TIME:
            units_a_second = 1000 ** bisect_right(_FINER_UNIT_FROM, count)
            return float(math.floor(count / units_a_second))
    except ValueError:
        pass
    raise NotPlain("is not a time; give a datetime, ISO 8601 text or Unix seconds")


def _as_float32(number: float) -> float:
    try:
        return float(_FLOAT32.unpack(_FLOAT32.pack(number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def _signed_log(number: float) -> float:
    return math.copysign(math.log1p(abs(number)), number)


def _standardised(number: float, center: float, scale: float) -> float:
    if math.isnan(number):
        return 0.0
    return max(-_MAX_DEVIATIONS, min((number - center) / scale, _MAX_DEVIATIONS))


def _split_list(value: Any, separator: str) -> list[str]:
    """Return the non-empty items of a list, or of text that is split at `separator`."""
    if not isinstance(value, (list, tuple, np.ndarray)):
        if (text := _text(value)).startswith("["):
            raise NotPlain("is a list printed as text; give the list itself")
        value = text.split(separator)
    return [text for item in value if (text := _text(item))]


class _Encoded:
    """The values that one request adds to each of the arrays."""

    def __init__(self) -> None:
        self.dense: list[float] = []
        self.ids: list[int] = []
        self.lists: dict[str, list[Any]] = {}


class _Column:
    """Encodes the values of one of the description's `columns`.

    `described` has the fields of `batches.columns.schema.Column`, which explains them all.
    """

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.described = described
        self.name = described["name"]
        self.kind = described["kind"]
        self._null = described["null"]
        # The description has one key for how ids are spelled and for how times are laid out.
        self._id_form = self._time_layout = described["form"]
        # Memory views give Python ints, which `bisect` compares much faster than NumPy's scalars.
        self._hashes = np.ascontiguousarray(described["vocabulary"], np.uint64).data
        self._table_rows = np.ascontiguousarray(described["vocabulary_rows"], np.int64).data

    def add(self, value: Any, encoded: _Encoded) -> None:
        """Append the value's numbers and ids to `encoded`, in the order of the model's features."""
        if self.kind == "categorical":
            encoded.ids.append(self._table_row(id_text(value, self._id_form, self._null)))
            # Whole numbers that could be ids or amounts are given to the model as both.
            if self.described["amount"]:
                amount = _NUMBER_IN_ID_COLUMN.fullmatch(_text(value))
                number = math.nan
                if amount:
                    number = float(amount[0].replace(",", "."))
                self._add_number(number, encoded)
        elif self.kind == "numeric":
            self._add_number(_number(value), encoded)
        elif self.kind == "timestamp":
            seconds = self._add_number(_seconds(value, self._time_layout), encoded)
            hour = seconds // 3600 % 24
            weekday = (seconds // 86_400 + 3) % 7  # Monday is 0, and 1970 began on a Thursday.
            # The hour and the weekday each have a table, whose row 0 is for a missing time.
            if math.isnan(seconds):
                encoded.ids += [0, 0]
            else:
                encoded.ids += [int(hour) + 1, int(weekday) + 1]
        elif self.kind == "vector":
            self._add_vector(value, encoded)
        else:
            self._add_list(value, encoded)

    def _table_row(self, text: str) -> int:
        """Return an id's row in its table. Ids that are not in the vocabulary share row 0."""
        hashed = hash_text(text)
        # A column with too many ids for a vocabulary is hashed into a fixed number of rows.
        if rows := self.described["hashed_rows"]:
            return int(hashed % rows)
        place = bisect_left(self._hashes, hashed)
        if place < len(self._hashes) and self._hashes[place] == hashed:
            return self._table_rows[place]
        return 0

    def _add_number(self, number: float, encoded: _Encoded) -> float:
        """Append a number's standardised value and its bucket, and return the number.

        Bucket 0 is for a missing number. Numbers are rounded to float32 as in training, except for times.
        """
        column = self.described
        if self.kind != "timestamp":
            number = _as_float32(number)
        if column["log"]:
            amount = _signed_log(number)
        else:
            amount = number
        encoded.dense.append(_standardised(amount, column["center"], column["scale"]))
        if column["edges"] and math.isnan(number):
            encoded.ids.append(0)
        elif column["edges"]:
            encoded.ids.append(bisect_left(column["edges"], number) + 1)
        return number

    def _add_vector(self, value: Any, encoded: _Encoded) -> None:
        """Append a vector's standardised numbers, and an id that is 0 if the vector is missing and else 1."""
        width = self.described["width"]
        if not isinstance(value, (list, tuple, np.ndarray)):
            value = _VECTOR_ELEMENT.findall(_text(value))
        numbers = [_as_float32(_number(item)) for item in value] or [math.nan] * width
        if len(numbers) != width:
            raise NotPlain(f"is not a vector of {width} numbers")
        encoded.dense += map(_standardised, numbers, self.described["centers"], self.described["scales"])
        encoded.ids.append(int(not all(map(math.isnan, numbers))))

    def _add_list(self, value: Any, encoded: _Encoded) -> None:
        """Set the table rows of a list's ids, and their weights if the column has any."""
        column = self.described
        items = [item for item in _split_list(value, column["separator"]) if item != self._null]
        if column["padded"]:  # The training data filled its lists up with zeros, which are not ids.
            items = [item for item in items if not re.fullmatch(r"0(?:\.0+)?", item)]
        if column["history_length"]:
            latest_first = items[::-1]  # A request has the oldest first, but the model takes the latest.
            items = latest_first[: column["history_length"]]
        table_rows = []
        weights = []
        for item in items:
            weight = 1.0
            if column["weighted"] and (pair := _ID_AND_WEIGHT.fullmatch(item)):
                item = pair[1]
                weight = float(pair[2])
            table_rows.append(self._table_row(id_text(item, self._id_form, null="")))
            weights.append(weight)
        encoded.lists[column["key"]] = table_rows
        if column["weighted"] and not column["history_length"]:
            if column["log"]:
                weights = [_signed_log(weight) for weight in weights]
            clipped = [max(-_MAX_ITEM_WEIGHT, min(weight, _MAX_ITEM_WEIGHT)) for weight in weights]
            encoded.lists[f"{column['key']}_weights"] = clipped


class Inputs:
    """A function from requests to arrays. `description` is the content of `model.inputs.json`."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        if (version := description.get("version")) != VERSION:
            raise RequestError(
                f"the description has version {version}, but this file reads version {VERSION}"
            )
        self.description = description
        self.names = list(description["inputs"])
        self._columns = [_Column(described) for described in description["columns"]]
        # Only a next-item model has `items`. An item's place there is its row in the model's table.
        self._item_rows = {id_text(item): row for row, item in enumerate(description.get("items", ()))}
        self._required = [column.name for column in self._columns]
        if "items" in description:
            self._required.append("history")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Inputs:
        """Read the description from the `model.inputs.json` at this path."""
        with open(path, encoding="utf-8") as file:
            return cls(json.load(file))

    def __call__(self, requests: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        if isinstance(requests, Mapping):
            listed: Sequence[Mapping[str, Any]] = [requests]
        else:
            listed = requests
        if not listed:
            raise RequestError("there is no request")
        encoded = [self._encode(request, number) for number, request in enumerate(listed, 1)]
        arrays = {}
        for name in self.names:
            if name == "dense":
                arrays[name] = np.array([each.dense for each in encoded], np.float32)
            elif name == "ids":
                arrays[name] = np.array([each.ids for each in encoded], np.int64)
            else:
                arrays[name] = _padded(
                    [each.lists[name] for each in encoded], self.description["inputs"][name]
                )
        return arrays

    def _encode(self, request: Mapping[str, Any], number: int) -> _Encoded:
        """Encode one request. `number` counts the requests from 1, for error messages."""
        values = self._with_joined_columns(request, number)
        encoded = _Encoded()
        name = "history"  # This is always the column at hand, which an error names.
        try:
            if self._item_rows:
                rows = (self._item_rows.get(id_text(item)) for item in _split_list(values[name], "|"))
                known_rows = [each for each in rows if each is not None]
                latest_first = known_rows[::-1]
                encoded.lists[name] = latest_first[: self.description["length"]]
            for column in self._columns:
                name = column.name
                column.add(values[name], encoded)
        except NotPlain as problem:
            raise NotPlain(f"request {number}, column {name!r}: {values[name]!r:.60} {problem}") from None
        return encoded

    def _with_joined_columns(self, request: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        """Return the request's values under the model's column names.

        If training joined a file of users or items, the description has its rows under `joins`. They supply
        the columns that the request lacks.
        """
        if not isinstance(request, Mapping):
            raise RequestError(f"request {number} is a {type(request).__name__}, not a dict")
        if all(name in request for name in self._required):
            return request
        values = {_name_key(name): value for name, value in request.items()}
        for join in self.description["joins"]:
            if _name_key(join["key"]) in values:
                key = id_text(values[_name_key(join["key"])])
                joined_values = join["rows"].get(key) or [None] * len(join["columns"])
                values = dict(zip(map(_name_key, join["columns"]), joined_values, strict=True)) | values
        if missing := [name for name in self._required if _name_key(name) not in values]:
            join_key_of = {
                name: join["key"] for join in self.description["joins"] for name in join["columns"]
            }
            lacking = ", ".join(map(repr, dict.fromkeys(join_key_of.get(name, name) for name in missing)))
            raise RequestError(f"request {number} has no column {lacking}; give None for a missing value")
        return {name: request.get(name, values[_name_key(name)]) for name in self._required}


def _name_key(name: str) -> str:
    """Normalise a column's name for comparison, so that `User ID` matches `user_id`."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _padded(lists: list[list[Any]], dtype: str) -> np.ndarray:
    """Return the lists as one array. Ids are padded with -1, and weights with 0."""
    width = max(1, *map(len, lists))
    filler = 0.0
    if dtype == "int64":
        filler = PADDING
    return np.array([values + [filler] * (width - len(values)) for values in lists], dtype)
