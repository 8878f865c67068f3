"""From requests to the inputs of an exported model. This file needs NumPy alone, and is copied beside it.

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

_GOLDEN, _BITS = 0x9E3779B97F4A7C15, 2**64 - 1
_CLIP, _HEAVIEST_ITEM = 6.0, 100.0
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
    """mix(length * G + the sum of mix(word + position * G) over the UTF-8's 8-byte little-endian words)."""
    data = text.encode()
    total = len(data) * _GOLDEN
    for position, start in enumerate(range(0, len(data) or 1, 8)):
        total += _mix(int.from_bytes(data[start : start + 8], "little") + position * _GOLDEN)
    return _mix(total)


def _mix(bits: int) -> int:
    """SplitMix64's finaliser."""
    bits &= _BITS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _BITS
    return bits ^ bits >> 31


def id_text(value: Any, form: str = "integer", null: str = "\\N") -> str:
    """An id is its text. `form` names the spellings that mean one id: 7.0 and 7, or yes and true."""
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
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, (bool, np.bool_)):
        return "true" if value else "false"
    if isinstance(value, (int, np.integer)):
        return str(value)
    if isinstance(value, (float, np.floating)) and (math.isnan(value) or _is_whole(float(value))):
        return "" if math.isnan(value) else str(int(value))
    if isinstance(value, float) and 1e-4 <= abs(value) < 1e9:  # where all printers of floats agree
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
    """Since 1970 in UTC. A time with no zone is taken as it is written."""
    if isinstance(value, datetime):
        if value != value:  # pandas' missing time
            return math.nan
        return float(math.floor(value.replace(tzinfo=value.tzinfo or UTC).timestamp()))
    text = value.isoformat() if isinstance(value, date) else ""
    if isinstance(value, (float, np.floating)) and math.isfinite(value):
        value = math.floor(value) if value >= 1e8 else value
    if not (text := text or _text(value)):
        return math.nan
    try:
        if _ISO.fullmatch(text):
            return _seconds(datetime.fromisoformat(text), form)
        if text.isdigit() and (spelling := _DIGIT_TIMES.get((form, len(text)))):
            return _seconds(datetime.strptime(text, spelling), form)
        if text.isdigit() and len(text) <= 19 and (count := float(text)) >= 1e8:  # seconds to nanoseconds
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
    return 0.0 if math.isnan(number) else max(-_CLIP, min((number - center) / scale, _CLIP))


def _items(value: Any, separator: str) -> list[str]:
    if not isinstance(value, (list, tuple, np.ndarray)):
        if (text := _text(value)).startswith("["):
            raise NotPlain("is a list printed as text; give the list itself")
        value = text.split(separator)
    return [text for item in value if (text := _text(item))]


class _Row:
    """One request's part of the arrays."""

    def __init__(self) -> None:
        self.dense: list[float] = []
        self.ids: list[int] = []
        self.lists: dict[str, list[Any]] = {}


class _Column:
    """One entry of the description's `columns`. It adds to a row in the order of the model's features."""

    def __init__(self, described: Mapping[str, Any]) -> None:
        self.described, self.name, self.kind = described, described["name"], described["kind"]
        self._spelling = described["form"], described["null"]
        self._hashes = np.ascontiguousarray(described["vocabulary"], np.uint64).data
        self._rows = np.ascontiguousarray(described["vocabulary_rows"], np.int64).data

    def add(self, value: Any, row: _Row) -> None:
        if self.kind == "categorical":
            row.ids.append(self._table_row(id_text(value, *self._spelling)))
            if self.described["amount"]:
                amount = _AMOUNT.fullmatch(_text(value))
                self._add_number(float(amount[0].replace(",", ".")) if amount else math.nan, row)
        elif self.kind == "numeric":
            self._add_number(_number(value), row)
        elif self.kind == "timestamp":
            seconds = self._add_number(_seconds(value, self._spelling[0]), row)
            # 1970 began on a Thursday.
            hour, weekday = seconds // 3600 % 24, (seconds // 86_400 + 3) % 7
            row.ids += [0, 0] if math.isnan(seconds) else [int(hour) + 1, int(weekday) + 1]
        elif self.kind == "vector":
            self._add_vector(value, row)
        else:
            self._add_list(value, row)

    def _table_row(self, text: str) -> int:
        """Row 0 is for the ids that the vocabulary lacks."""
        hashed = hash_text(text)
        if rows := self.described["hashed_rows"]:
            return int(hashed % rows)
        place = bisect_left(self._hashes, hashed)
        return self._rows[place] if place < len(self._hashes) and self._hashes[place] == hashed else 0

    def _add_number(self, number: float, row: _Row) -> float:
        """As an amount, and as a bucket; bucket 0 is for a missing one. A time keeps all its digits."""
        column = self.described
        number = number if self.kind == "timestamp" else _as_float32(number)
        amount = _signed_log(number) if column["log"] else number
        row.dense.append(_standardised(amount, column["center"], column["scale"]))
        if column["edges"]:
            row.ids.append(0 if math.isnan(number) else bisect_left(column["edges"], number) + 1)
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
        column, (form, null) = self.described, self._spelling
        items = [item for item in _items(value, column["separator"]) if item != null]
        if column["padded"]:
            items = [item for item in items if not re.fullmatch(r"0(?:\.0+)?", item)]
        if column["history_length"]:
            items = items[::-1][: column["history_length"]]
        pairs = [(column["weighted"] and _WEIGHTED.fullmatch(item)) or (item, item, "1") for item in items]
        row.lists[column["key"]] = [self._table_row(id_text(pair[1], form, "")) for pair in pairs]
        if column["weighted"] and not column["history_length"]:
            weights = (_signed_log(float(pair[2])) if column["log"] else float(pair[2]) for pair in pairs)
            clipped = [max(-_HEAVIEST_ITEM, min(weight, _HEAVIEST_ITEM)) for weight in weights]
            row.lists[f"{column['key']}_weights"] = clipped


class Inputs:
    """A function from requests to arrays. `description` is the content of `model.inputs.json`."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        if (version := description.get("version")) != VERSION:
            raise RequestError(
                f"the description has version {version}, but this file reads version {VERSION}"
            )
        self.description, self.names = description, list(description["inputs"])
        self._columns = [_Column(described) for described in description["columns"]]
        self._item_rows = {id_text(item): row for row, item in enumerate(description.get("items", ()))}
        self._wanted = [column.name for column in self._columns] + ["history"] * ("items" in description)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Inputs:
        with open(path, encoding="utf-8") as file:
            return cls(json.load(file))

    def __call__(self, requests: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        listed = [requests] if isinstance(requests, Mapping) else requests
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
        values, row, name = self._completed(request, number), _Row(), "history"
        try:
            if self._item_rows:
                rows = (self._item_rows.get(id_text(item)) for item in _items(values[name], "|"))
                row.lists[name] = [each for each in rows if each is not None][::-1][
                    : self.description["length"]
                ]
            for column in self._columns:
                name = column.name
                column.add(values[name], row)
        except NotPlain as problem:
            raise NotPlain(f"request {number}, column {name!r}: {values[name]!r:.60} {problem}") from None
        return row

    def _completed(self, request: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        """With the columns of side tables that it lacks, and under the model's spelling of each name."""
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
        return {name: request[name] if name in request else values[_name_key(name)] for name in self._wanted}


def _name_key(name: str) -> str:
    """`User ID` is `user_id`."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _padded(lists: list[list[Any]], dtype: str) -> np.ndarray:
    width = max(1, *map(len, lists))
    filler = PADDING if dtype == "int64" else 0.0
    return np.array([own + [filler] * (width - len(own)) for own in lists], dtype)
