"""Turns requests into the input arrays of an exported model.

This file needs only NumPy, and `trainpipe export` copies it beside the model. It encodes each value as the
readers of files did in training, so it repeats their rules for ids, numbers and times.

    inputs = Inputs.load("model.inputs.json")
    arrays = inputs({"user_id": 196, "genres": ["Comedy"], "price": None})    # or a list of requests

A request maps each column's name to a plain value: text, a number, a bool, a datetime, a list of those, or
None. The arrays come by name, in the order in which the model takes them.
"""

from __future__ import annotations

import json
import math
import re
import struct
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from os import PathLike
from typing import Any

import numpy as np

VERSION = 1
PADDING = -1

_GOLDEN = 0x9E3779B97F4A7C15
_BITS = 2**64 - 1
_CLIP = 6.0
_HEAVIEST_ITEM = 100.0
_FLOAT32 = struct.Struct("<f")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PLAIN_NUMBER = re.compile(_NUMBER, re.ASCII)
_WEIGHTED = re.compile(rf"(.*[^:]):({_NUMBER})", re.ASCII)
_AMOUNT = re.compile(r"[-+]?(?:\d+(?:\.\d+|,0{1,2})?|(?i:inf|infinity))", re.ASCII)
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}", re.ASCII)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)?)?", re.ASCII)
_FLAGS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
_DIGIT_TIMES = {("yymmddhh", 8): "%y%m%d%H", ("yyyymmddhh", 10): "%Y%m%d%H", ("", 8): "%Y%m%d"}


class RequestError(ValueError):
    """A request lacks a column, or has a value that does not fit it."""


class NotPlain(RequestError):
    """The value is spelled in a way that only the readers of files know, such as `$5` or `Jan 31, 2024`."""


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
    bits &= _BITS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _BITS
    return bits ^ bits >> 31


def id_text(value: Any, form: str = "integer", null: str = "\\N") -> str:
    """Return the text that identifies an id.

    `form` says which spellings are one id: 7.0 and 7, or yes and true.
    """
    text = _text(value)
    if text == null:
        return ""
    if form == "boolean":
        return _FLAGS.get(text.lower(), text)
    if form == "integer" and not text.isdigit() and (whole := _WHOLE.fullmatch(text)):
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
    if (
        isinstance(value, float) and 1e-4 <= abs(value) < 1e9
    ):  # In this range, all programs print floats alike.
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


def _seconds(value: Any, form: str) -> float:
    """Return a time as seconds since 1970 in UTC, or NaN. A time with no zone is taken as UTC."""
    if isinstance(value, datetime):
        if value != value:  # Only pandas' missing time differs from itself.
            return math.nan
        return float(math.floor(value.replace(tzinfo=value.tzinfo or UTC).timestamp()))
    text = ""
    if isinstance(value, date):
        text = value.isoformat()
    if isinstance(value, (float, np.floating)) and math.isfinite(value) and value >= 1e8:
        value = math.floor(value)
    if not (text := text or _text(value)):
        return math.nan
    try:
        if _ISO.fullmatch(text):
            return _seconds(datetime.fromisoformat(text), form)
        if text.isdigit() and (spelling := _DIGIT_TIMES.get((form, len(text)))):
            return _seconds(datetime.strptime(text, spelling), form)
        if text.isdigit() and len(text) <= 19 and (count := float(text)) >= 1e8:
            # The size of a Unix time tells its unit, from seconds to nanoseconds.
            return float(math.floor(count / 1000 ** bisect_left((1e11 - 1, 1e14 - 1, 1e17 - 16), count)))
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
    return max(-_CLIP, min((number - center) / scale, _CLIP))


def _items(value: Any, separator: str) -> list[str]:
    """Return the non-empty items of a list, or of text that is split at `separator`."""
    if not isinstance(value, (list, tuple, np.ndarray)):
        if (text := _text(value)).startswith("["):
            raise NotPlain("is a list printed as text; give the list itself")
        value = text.split(separator)
    return [text for item in value if (text := _text(item))]


class _Row:
    """The values that one request adds to each of the arrays."""

    def __init__(self) -> None:
        self.dense: list[float] = []
        self.ids: list[int] = []
        self.lists: dict[str, list[Any]] = {}


class _Column:
    """Encodes the values of one of the description's `columns`."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.described = described
        self.name = described["name"]
        self.kind = described["kind"]
        self._spelling = described["form"], described["null"]
        self._hashes = np.ascontiguousarray(described["vocabulary"], np.uint64).data
        self._rows = np.ascontiguousarray(described["vocabulary_rows"], np.int64).data

    def add(self, value: Any, row: _Row) -> None:
        """Append the value's numbers and ids to the row, in the order of the model's features."""
        if self.kind == "categorical":
            row.ids.append(self._table_row(id_text(value, *self._spelling)))
            if self.described["amount"]:
                amount = _AMOUNT.fullmatch(_text(value))
                number = math.nan
                if amount:
                    number = float(amount[0].replace(",", "."))
                self._add_number(number, row)
        elif self.kind == "numeric":
            self._add_number(_number(value), row)
        elif self.kind == "timestamp":
            seconds = self._add_number(_seconds(value, self._spelling[0]), row)
            # 1970 began on a Thursday.
            hour = seconds // 3600 % 24
            weekday = (seconds // 86_400 + 3) % 7
            if math.isnan(seconds):
                row.ids += [0, 0]
            else:
                row.ids += [int(hour) + 1, int(weekday) + 1]
        elif self.kind == "vector":
            self._add_vector(value, row)
        else:
            self._add_list(value, row)

    def _table_row(self, text: str) -> int:
        """Return an id's row in its table. Ids that are not in the vocabulary share row 0."""
        hashed = hash_text(text)
        if rows := self.described["hashed_rows"]:
            return int(hashed % rows)
        place = bisect_left(self._hashes, hashed)
        if place < len(self._hashes) and self._hashes[place] == hashed:
            return self._rows[place]
        return 0

    def _add_number(self, number: float, row: _Row) -> float:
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
        row.dense.append(_standardised(amount, column["center"], column["scale"]))
        if column["edges"] and math.isnan(number):
            row.ids.append(0)
        elif column["edges"]:
            row.ids.append(bisect_left(column["edges"], number) + 1)
        return number

    def _add_vector(self, value: Any, row: _Row) -> None:
        width = self.described["width"]
        if not isinstance(value, (list, tuple, np.ndarray)):
            value = re.findall(r"[^\s\x02\x03,;|^\[\](){}]+", _text(value))
        numbers = [_as_float32(_number(item)) for item in value] or [math.nan] * width
        if len(numbers) != width:
            raise NotPlain(f"is not a vector of {width} numbers")
        row.dense += map(_standardised, numbers, self.described["centers"], self.described["scales"])
        row.ids.append(int(not all(map(math.isnan, numbers))))

    def _add_list(self, value: Any, row: _Row) -> None:
        column = self.described
        form, null = self._spelling
        items = [item for item in _items(value, column["separator"]) if item != null]
        if column["padded"]:
            items = [item for item in items if not re.fullmatch(r"0(?:\.0+)?", item)]
        if column["history_length"]:
            items = items[::-1][: column["history_length"]]
        pairs = [(column["weighted"] and _WEIGHTED.fullmatch(item)) or (item, item, "1") for item in items]
        row.lists[column["key"]] = [self._table_row(id_text(pair[1], form, "")) for pair in pairs]
        if column["weighted"] and not column["history_length"]:
            weights = [float(pair[2]) for pair in pairs]
            if column["log"]:
                weights = [_signed_log(weight) for weight in weights]
            clipped = [max(-_HEAVIEST_ITEM, min(weight, _HEAVIEST_ITEM)) for weight in weights]
            row.lists[f"{column['key']}_weights"] = clipped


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
        self._item_rows = {id_text(item): row for row, item in enumerate(description.get("items", ()))}
        self._wanted = [column.name for column in self._columns] + ["history"] * ("items" in description)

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
        rows = [self._row(request, number) for number, request in enumerate(listed, 1)]
        arrays = {}
        for name in self.names:
            if name == "dense":
                arrays[name] = np.array([row.dense for row in rows], np.float32)
            elif name == "ids":
                arrays[name] = np.array([row.ids for row in rows], np.int64)
            else:
                arrays[name] = _padded([row.lists[name] for row in rows], self.description["inputs"][name])
        return arrays

    def _row(self, request: Mapping[str, Any], number: int) -> _Row:
        values = self._completed(request, number)
        row = _Row()
        name = "history"
        try:
            if self._item_rows:
                rows = (self._item_rows.get(id_text(item)) for item in _items(values[name], "|"))
                known = [each for each in rows if each is not None]
                row.lists[name] = known[::-1][: self.description["length"]]
            for column in self._columns:
                name = column.name
                column.add(values[name], row)
        except NotPlain as problem:
            raise NotPlain(f"request {number}, column {name!r}: {values[name]!r:.60} {problem}") from None
        return row

    def _completed(self, request: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        """Return the request's values under the model's column names, with side tables filling the gaps."""
        if not isinstance(request, Mapping):
            raise RequestError(f"request {number} is a {type(request).__name__}, not a dict")
        if all(name in request for name in self._wanted):
            return request
        values = {_name_key(name): value for name, value in request.items()}
        for join in self.description["joins"]:
            if _name_key(join["key"]) in values:
                key = id_text(values[_name_key(join["key"])])
                found = join["rows"].get(key) or [None] * len(join["columns"])
                values = dict(zip(map(_name_key, join["columns"]), found, strict=True)) | values
        if missing := [name for name in self._wanted if _name_key(name) not in values]:
            keys = {name: join["key"] for join in self.description["joins"] for name in join["columns"]}
            lacking = ", ".join(map(repr, dict.fromkeys(keys.get(name, name) for name in missing)))
            raise RequestError(f"request {number} has no column {lacking}; give None for a missing value")
        return {name: request.get(name, values[_name_key(name)]) for name in self._wanted}


def _name_key(name: str) -> str:
    """Return the form in which column names are compared, so that `User ID` matches `user_id`."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _padded(lists: list[list[Any]], dtype: str) -> np.ndarray:
    """Return the lists as one array. Ids are padded with -1, and weights with 0."""
    width = max(1, *map(len, lists))
    filler = 0.0
    if dtype == "int64":
        filler = PADDING
    return np.array([own + [filler] * (width - len(own)) for own in lists], dtype)
