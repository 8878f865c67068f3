"""Recognises and parses dates and times in the spellings that people and tools write.

A time becomes seconds since 1970 in UTC. One with no zone is taken as UTC.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.values.text import is_missing, mask, matches, refuse, to_text

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r"(?:[ \x{202f}]?(?P<half>[ap])m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_YEAR = r"(?P<year>\d{4}|\d\d)"
_EITHER_ORDER = rf"(?P<first>\d\d?)[-/](?P<next>\d\d?)[-/]{_YEAR}{_CLOCK}"
_SPELLINGS = [
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_CLOCK}",
    rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}(?P<day>\d\d?)[-. ]+{_MONTH}[-, ]+{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}{_MONTH} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}{_CLOCK}",
    _EITHER_ORDER,
]
_COMPACT = r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
_MONTH_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
# These spellings are digits alone and could be read otherwise, so they are used only where `hourly_form` has
# recognised them. The schema stores the key as the column's `form`.
_HOURLY = {"yymmddhh": rf"(\d\d){_MONTH_DAY}{_HOUR}", "yyyymmddhh": rf"(?:20)(\d\d){_MONTH_DAY}{_HOUR}"}
_SPREADSHEET_DAY_OF_1970 = 25_569
COUNTS_OF_TIME = "counts of time"  # A schema gives this as the reason for a column of Unix times or the like.


def looks_like_time(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that are spelled as a date, with or without a time of day."""
    lower = pc.ascii_lower(text)
    # 1.2.10 is more often a version than a day in 2010.
    dates = np.logical_or.reduce([matches(lower, spelling) for spelling in _SPELLINGS])
    return dates & ~matches(lower, r"\d\d?\.\d\d?\.\d\d")


def looks_like_time_count(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that could be Unix times, days like 20240131, or spreadsheet days."""
    # These are Unix times from 1989 to 2039, in seconds or a finer unit. Spreadsheet days from 40000 to 49999
    # are the years 2009 to 2036.
    epoch = r"(?:[6-9]\d{8}|(?:1\d|2[01])\d{8})(?:\d{3}){0,3}(?:[.,]\d+)?"
    return matches(text, rf"{epoch}|4\d{{4}}(?:[.,]\d+)?|(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d")


def hourly_form(text: pa.Array, named_hour: bool) -> str:
    """Return "yymmddhh" or "yyyymmddhh" if the values are spelled so, or else "".

    A value such as 20011012 may also be a day. Then `named_hour`, whether the column is named like an hour,
    decides.
    """
    text = pc.replace_substring_regex(text, r"[.,]0+$", "")
    if matches(text, rf"(?:19|20)\d\d{_MONTH_DAY}").all() and not named_hour:
        return ""
    return next((form for form, pattern in _HOURLY.items() if matches(text, pattern).mean() >= 0.99), "")


def date_order_evidence(text: pa.Array) -> str | None:
    """Return "dmy" or "mdy" by the first date that only one of them fits, as 31/01/2024, or None."""
    parts = pc.extract_regex(pc.ascii_lower(text), f"^{_EITHER_ORDER}$").drop_null()
    days_first = _field(parts, "first") > 12
    days_next = _field(parts, "next") > 12
    if not (days_first | days_next).any():
        return None
    if days_first[np.argmax(days_first | days_next)]:
        return "dmy"
    return "mdy"


def to_seconds(values: pa.Array, date_order: Callable[[], str | None], form: str = "") -> np.ndarray:
    """Return the times as float64 seconds since 1970, with NaN for a missing one.

    `date_order` is called only for dates such as 01/02/2024, and returns "dmy", "mdy" or None. `form` is
    the column's result of `hourly_form`.
    """
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        moments = values.to_numpy(zero_copy_only=False).astype("datetime64[s]")
        return np.where(np.isnat(moments), np.nan, moments.astype(np.int64))
    # Each distinct text is parsed once, and `rows` has each row's place among them.
    coded = pc.ascii_lower(to_text(values)).dictionary_encode()
    text = coded.dictionary
    rows = coded.indices.to_numpy()
    if form:
        text = pc.replace_substring_regex(text, f"^{_HOURLY[form]}(?:[.,]0+)?$", r"20\1-\2-\3 \4:00")
    seconds = np.full(len(text), np.nan)
    pending = ~is_missing(text)
    filled = pending.copy()
    for spelling in (*_SPELLINGS, _COMPACT):
        if pending.any():
            parts = pc.extract_regex(text, f"^{spelling}$")
            if (matched := mask(parts.is_valid()) & pending).any():
                if spelling is _EITHER_ORDER:
                    order = date_order()
                else:
                    order = "ymd"
                if order is None:
                    differing = mask(pc.not_equal(parts.field("first"), parts.field("next")))
                    refuse(
                        (matched & differing)[rows],
                        "may be day first or month first; say which with --date-order dmy or mdy",
                    )
                seconds[matched] = _assemble(parts.filter(matched), order == "dmy")
                pending &= ~matched
    if (counts := pending & matches(text, r"\d{1,19}(?:[.,]\d+)?")).any():
        seconds[counts] = _from_count(pc.replace_substring(text.filter(counts), ",", "."))
    refuse((filled & np.isnan(seconds))[rows], "is not a date or a time; write it as 2024-01-31 13:45:00")
    return seconds[rows]


def looks_like_time_of_day(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that are a time of day with no date, such as 14:05 or 2:05:30 PM."""
    return matches(pc.ascii_lower(_on_first_day(text)), f"1970-01-01{_CLOCK}")


def seconds_of_day(values: pa.Array) -> np.ndarray:
    """Return times of day as float64 seconds since midnight, with NaN for a missing one."""
    text = to_text(values)
    missing = is_missing(text)
    refuse(~(missing | looks_like_time_of_day(text)), "is not a time of day; write it as 13:45:00")
    dated = pc.if_else(missing, "", _on_first_day(text))
    return to_seconds(dated, lambda: None) + fractions_of_seconds(dated).round(6)


def _on_first_day(text: pa.Array) -> pa.Array:
    """Put 1970-01-01 before each time of day, so that it parses as a date."""
    return pc.binary_join_element_wise("1970-01-01", text, " ")


def fractions_of_seconds(values: pa.Array) -> np.ndarray:
    """Return the part of a second that `to_seconds` drops from each time."""
    if pa.types.is_timestamp(values.type):
        moments = values.to_numpy(zero_copy_only=False)
        return np.nan_to_num((moments - moments.astype("datetime64[s]")) / np.timedelta64(1, "s"))
    text = to_text(values)
    # A count has ten digits of seconds. Any that follow them, with or without a point, are the fraction.
    pattern = r"(?::\d\d[.,]|^\d{9,10}[.,])(?P<written>\d+)|^\d{9,10}(?P<counted>(?:\d{3})+)(?:[.,]\d+)?$"
    parts = pc.extract_regex(text, pattern)
    digits = pc.binary_join_element_wise("0.", parts.field("written"), parts.field("counted"), "0", "")
    return np.where(mask(parts.is_valid()), digits.cast(pa.float64()).to_numpy(zero_copy_only=False), 0.0)


def _field(parts: pa.StructArray, name: str) -> np.ndarray:
    """Return a named group of the matched dates as integers, which are 0 where it is absent."""
    if parts.type.get_field_index(name) < 0:
        return np.zeros(len(parts), np.int64)
    return pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.int64()).to_numpy(zero_copy_only=False)


def _field_equals(parts: pa.StructArray, name: str, value: str) -> np.ndarray:
    """Return whether a named group of the matched dates has this value, which an absent one has not."""
    if parts.type.get_field_index(name) < 0:
        return np.zeros(len(parts), bool)
    return mask(pc.equal(parts.field(name), value))


def _assemble(parts: pa.StructArray, day_first: bool) -> np.ndarray:
    """Return the seconds of the matched dates, with NaN for an impossible one such as 30 February."""
    year, month, day = (_field(parts, name) for name in ("year", "month", "day"))
    if parts.type.get_field_index("name") >= 0:
        month = pc.index_in(parts.field("name"), pa.array(_MONTHS)).to_numpy() + 1
    elif parts.type.get_field_index("first") >= 0:
        first = _field(parts, "first")
        following = _field(parts, "next")
        if day_first:
            day = first
            month = following
        else:
            day = following
            month = first
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))  # as strptime's %y
    start = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = start.astype("datetime64[D]") + (day - 1)
    hour, minute, second = (_field(parts, name) for name in ("hour", "minute", "second"))
    is_valid = (date.astype("datetime64[M]") == start) & (month >= 1) & (month <= 12)
    is_valid &= (hour < 24) & (minute < 60) & (second <= 60)
    hour = np.where(
        _field_equals(parts, "half", "a"),
        hour % 12,
        np.where(_field_equals(parts, "half", "p"), hour % 12 + 12, hour),
    )
    zone = (_field(parts, "zone_hour") * 60 + _field(parts, "zone_minute")) * 60
    clock = hour * 3600 + minute * 60 + second - np.where(_field_equals(parts, "sign", "-"), -zone, zone)
    return np.where(is_valid, date.astype(np.int64) * 86_400 + clock, np.nan)


def _from_count(text: pa.Array) -> np.ndarray:
    """Return the seconds of times that are plain numbers.

    Their size tells the unit, from days to nanoseconds.
    """
    count = text.cast(pa.float64()).to_numpy()
    seconds = np.floor(count / np.select([count < 1e11, count < 1e14, count < 1e17], [1, 1e3, 1e6], 1e9))
    days = (count > 20_000) & (count < 80_000)  # As a spreadsheet counts days, these are 1954 to 2119.
    seconds = np.where(days, np.round((count - _SPREADSHEET_DAY_OF_1970) * 86_400), seconds)
    # Any other count below 1e8, which is in 1973, is not taken for a time, except for 0.
    return np.where(days | (count >= 1e8) | (count == 0), seconds, np.nan)
