"""Finds the columns that put a log's events in order, and reads them as numbers that can be compared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.columns import kinds, names
from batches.columns.cells import read_order
from batches.columns.infer import first_values
from batches.columns.schema import Column
from batches.errors import DataError, listed
from batches.eventlog.events import no_times
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.values.numbers import looks_numeric
from batches.values.text import is_missing, mostly, to_text
from batches.values.times import fractions_of_seconds, looks_like_time_of_day

# A column's name suggests a time if it has a word of _TIME_WORDS, and all its other words are in one of the
# two sets. So `event_time` does, while durations such as `watch_time` and `days_since` do not.
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "day", "week"}
_FILLER_WORDS = {"event", "order", "purchase", "click", "unix", "utc", "stamp", "step", "index", "no", "ms"}
_WEEKS_A_YEAR = 53


def time_columns(source: Source, asked: Sequence[str] = (), others: Sequence[str] = ()) -> list[Column]:
    """Return the columns to sort the log by: the `asked` ones, or else those that are found to hold its time.

    The search skips the columns in `others`. It takes a column of dates, or else one of numbers under a name
    such as `timestamp`. If the time of day has a column of its own, that comes second in the result.
    """
    sample = first_values(source)

    def column_of(name: str) -> Column:
        return as_time(kinds.guess(name, sample[name], source.declared.get(name), list_separator=None))

    if asked:
        return [column_of(name) for name in names.match(asked, source.names, source.name)]
    # Only the log's own columns count: a joined one, such as a film's release date, is not the event's time.
    columns = [column_of(name) for name in source.parts[0].names if name not in others]
    times = [column for column in columns if column.kind == "timestamp"]
    if not times:
        times = [column for column in columns if _is_numeric_time(column.name, sample[column.name])]
    if len(times) > 1:
        found = listed([column.name for column in times])
        raise DataError(f"{source.name}: {found} all hold times; name those to order by with --time")
    clocks = [column for column in columns if _is_time_of_day(column.name, sample[column.name])]
    if times and len(clocks) == 1:
        return times + clocks
    return times


def as_time(column: Column) -> Column:
    """Return how to read a column that orders the rows: as dates if it holds them, or else as numbers."""
    if column.kind == "timestamp":
        return column
    return Column(column.name, "numeric")


def _values_if_named_as_time(name: str, values: pa.Array) -> pa.Array:
    """Return a column's filled values as text if it has the name of a time, and otherwise no values."""
    words = set(names.words(name))
    if not words & _TIME_WORDS or words - _TIME_WORDS - _FILLER_WORDS or pa.types.is_nested(values.type):
        return pa.array([], pa.string())
    text = to_text(values)
    return text.filter(~is_missing(text))


def _is_time_of_day(name: str, values: pa.Array) -> bool:
    """Return whether the column holds times of day under the name of a time."""
    return mostly(looks_like_time_of_day(_values_if_named_as_time(name, values)))


def _is_numeric_time(name: str, values: pa.Array) -> bool:
    """Return whether the column holds plain numbers under the name of a time."""
    text = _values_if_named_as_time(name, values)
    # A few bad values must not hide the column. Reading it reports them.
    if not mostly(looks_numeric(text)):
        return False
    # With few distinct values, this may be the day of the week or the week of the year, which wrap around.
    return not {"day", "week"}.intersection(names.words(name)) or len(pc.unique(text)) > _WEEKS_A_YEAR


def read_times(chunk: Chunk, columns: Sequence[Column]) -> np.ndarray:
    """Return the chunk's sort keys, as an array of shape `[rows, columns]`.

    A missing value is NaN in the first column, where it means that the row has no time. In a later column it
    is -inf, and so sorts first.
    """
    if not columns:
        return no_times(len(chunk))
    times = np.stack([_read(chunk, column) for column in columns], axis=1)
    finer = times[:, 1:]
    finer[np.isnan(finer)] = -np.inf
    return times


def _read(chunk: Chunk, column: Column) -> np.ndarray:
    """Return one column's times.

    A date becomes seconds since 1970, so that two files' times can be compared.
    """
    numbers = read_order(chunk, column)
    if column.kind != "timestamp":
        return numbers
    return numbers + chunk.parse(column.name, fractions_of_seconds).round(6)
