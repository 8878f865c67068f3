"""`Part`, the interface that every file format implements, and the part for a table in memory.

A part is one file or table of a data set. It lists its *segments*, by which rows are divided among ranks
without being parsed, and it gives out its rows in *pieces*, which `Source` turns into chunks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from batches.errors import MAX_COLUMNS, DataError, shown

PIECE_ROWS = 16_384

# Such a function says whether a reader needs any of the rows in a range.
Wanted = Callable[[range], bool]


class Segment(NamedTuple):
    """Rows that can be read without those before them: a row group, a stripe, or a range of bytes.

    Only text files set the attributes after `rows`.

    Attributes:
        rows: The number of rows.
        offset: Where the segment's bytes begin in the text.
        size: The number of its bytes.
        line: The number of its first line.
        lines: The number of its lines.
        encoding: Its encoding, or None if it is ASCII.
    """

    rows: int
    offset: int = 0
    size: int = 0
    line: int = 0
    lines: int = 0
    encoding: str | None = None


class Piece(NamedTuple):
    """Some consecutive rows of a part, not yet parsed.

    Attributes:
        rows: The rows' numbers within the part.
        load: A function that parses them. It can run on a worker thread, or not at all.
        locate: A function from a row's index in the piece to a text such as "clicks.csv, line 12".
    """

    rows: range
    load: Callable[[], pa.Table]
    locate: Callable[[int], str]


class Declared(NamedTuple):
    """What a file's format says about a column's kind, which then need not be guessed from its values."""

    kind: str
    reason: str
    separator: str | None = None
    weighted: bool = False


class Part:
    """One file or table. A format passes its column names, and implements `find_segments` and `pieces`.

    Attributes:
        name: The part's name for messages.
        names: The names of its columns.
        declared: What the format says about some columns.
        segments: The result of `find_segments`, once this rank or another has called that.
        separator: What stands between the cells, if the part is delimited text.
    """

    separator: str | None = None

    def __init__(self, name: str, names: list[str]) -> None:
        if len(names) > MAX_COLUMNS:
            raise DataError(f"{name}: more than {MAX_COLUMNS:,} columns, which is the limit")
        if doubled := [column for column, count in Counter(names).items() if count > 1]:
            raise DataError(f"{name}: two columns are named {shown(doubled[0])}; rename one")
        self.name = name
        self.names = names
        self.declared: dict[str, Declared] = {}
        self.segments: list[Segment] | None = None

    def find_segments(self) -> list[Segment]:
        """Return all segments, in order. For text this takes a scan of the whole file."""
        raise NotImplementedError

    def find_segments_in(self, share: int, shares: int) -> list[Segment] | None:
        """Return the segments in one of `shares` equal ranges of bytes, so that ranks can share a scan.

        `joined_segments` puts the results together. None says that the file can only be scanned whole.
        """
        return None

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        """Yield these columns in pieces, in order: all pieces, or only those that have a `wanted` row."""
        raise NotImplementedError

    def parsed_piece(self, table: pa.Table, columns: list[str], first: int) -> Piece:
        """Return a piece for rows that are parsed already, and that messages locate by row, not by line."""
        rows = range(first, first + table.num_rows)
        return Piece(rows, partial(table.select, columns), lambda at: f"{self.name}, row {rows[at] + 1}")


def joined_segments(by_byte_range: list[list[Segment] | None]) -> list[Segment] | None:
    """Return a whole file's segments from the results of `find_segments_in`, or None if they do not fit."""
    joined: list[Segment] = []
    for segments in by_byte_range:
        if segments is None:
            return None
        for segment in segments:
            if joined:
                # Each range counts its lines from its own start.
                previous = joined[-1]
                segment = segment._replace(line=previous.line + previous.lines)
            joined.append(segment)
    encodings = {segment.encoding for segment in joined} - {None}
    if len(encodings) > 1 or not by_byte_range[0]:
        return None
    return joined


class MemoryTable(Part):
    """A part whose rows are in memory: an Arrow table, or a pandas or Polars frame."""

    def __init__(self, data: Any) -> None:
        try:
            if type(data).__module__.startswith("pandas"):
                columns = [_from_pandas(series) for _, series in data.items()]
                self.table = pa.table(columns, [str(name) for name in data.columns])
            elif hasattr(data, "to_arrow"):
                self.table = data.to_arrow()
            else:
                self.table = pa.table(data)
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
        # The column has integers beyond 64 bits, or a mix of numbers and text. As text they stay exact.
        return pa.array(series.astype("string"), from_pandas=True)
