"""One file or table of a data set: the seam that every format implements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from batches.errors import MAX_COLUMNS, DataError, shown

PIECE_ROWS = 16_384

Wanted = Callable[[range], bool]  # whether a reader needs any of these rows


class Segment(NamedTuple):
    """Rows that can be read without those before them: a row group, a stripe, or a range of bytes."""

    rows: int
    # In text files only:
    offset: int = 0
    size: int = 0
    line: int = 0
    lines: int = 0
    encoding: str | None = None


class Piece(NamedTuple):
    """Some rows of a part. `load` does the parsing, so that it can run on a worker, or not at all."""

    rows: range
    load: Callable[[], pa.Table]
    locate: Callable[[int], str]  # a row's index in the table -> "clicks.csv, line 12"


class Declared(NamedTuple):
    """What a file's format says of a column."""

    kind: str
    reason: str
    separator: str | None = None
    weighted: bool = False


class Part:
    """A format gives `names`, `find_segments` and `pieces`."""

    separator: str | None = None

    def __init__(self, name: str, names: list[str]) -> None:
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{name}: more than {MAX_COLUMNS:,} columns, which is the limit")
        if doubled := [column for column, count in Counter(names).items() if count > 1]:
            raise DataError(f"{name}: two columns are named {shown(doubled[0])}; rename one")
        self.name = name
        self.names = names
        self.declared: dict[str, Declared] = {}
        self.segments: list[Segment] | None = None  # kept once found, by this rank or by another

    def find_segments(self) -> list[Segment]:
        raise NotImplementedError

    def find_segments_in(self, share: int, shares: int) -> list[Segment] | None:
        """Those in one share of the file's bytes, for `joined_segments`. None if it must be scanned whole."""
        return None

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        """In order: all of them, or those with a wanted row."""
        raise NotImplementedError

    def parsed_piece(self, table: pa.Table, columns: list[str], first: int) -> Piece:
        """For formats that have rows and no lines."""
        rows = range(first, first + table.num_rows)
        return Piece(rows, partial(table.select, columns), lambda at: f"{self.name}, row {rows[at] + 1}")


def joined_segments(shares: list[list[Segment] | None]) -> list[Segment] | None:
    """The segments of a whole file, if those of its shares fit together."""
    joined: list[Segment] = []
    for segments in shares:
        if segments is None:
            return None
        for segment in segments:
            joined.append(segment._replace(line=joined[-1].line + joined[-1].lines) if joined else segment)
    mixed_encodings = len({segment.encoding for segment in joined} - {None}) > 1
    return None if mixed_encodings or not shares[0] else joined


class MemoryTable(Part):
    """An Arrow table, or a pandas or Polars frame."""

    def __init__(self, data: Any) -> None:
        try:
            if type(data).__module__.startswith("pandas"):
                columns = [_from_pandas(series) for _, series in data.items()]
                self.table = pa.table(columns, [str(name) for name in data.columns])
            else:
                self.table = data.to_arrow() if hasattr(data, "to_arrow") else pa.table(data)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"a {type(data).__name__} cannot be read as a table: {error}") from None
        super().__init__("the table", self.table.column_names)

    def find_segments(self) -> list[Segment]:
        return [Segment(len(piece.rows)) for piece in self.pieces([])]

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        for first in range(0, self.table.num_rows, PIECE_ROWS):
            piece = self.parsed_piece(self.table.slice(first, PIECE_ROWS), columns, first)
            if wanted is None or wanted(piece.rows):
                yield piece


def _from_pandas(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
        # Integers beyond 64 bits, or a mix of numbers and text: as text they stay exact.
        return pa.array(series.astype("string"), from_pandas=True)
