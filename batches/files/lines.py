"""`LineFile`, the base class of the text formats, which cuts a file into segments without parsing it.

A *segment* is a range of bytes that has whole rows. pyarrow then parses a segment at a time. Its own
streaming readers read far ahead on other threads, cannot start in the middle of a file, and cannot say on
which line a row began.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.errors import MAX_LINE_BYTES, DataError
from batches.files import part, stream
from batches.files.location import Location
from batches.files.part import Part, Piece, Segment, Wanted
from batches.files.stream import EncodingCheck, count_lines, read_blocks, start_of_plain_text

HEAD_BYTES = 2**18  # A file's format is detected from about this much of its beginning.


class LineFile(Part):
    """The base class for text formats that are parsed in whole lines.

    By default, every line that is neither blank nor a comment is one row.
    """

    def __init__(self, location: Location, names: list[str], skip: int = 0) -> None:
        super().__init__(location.name, names)
        self.location = location
        self._header_bytes = skip  # This many bytes come before the first row.

    def _parse(self, block: bytes, line: int) -> pa.Table:
        """Parse a block of UTF-8 text into a table. `line` is the number of the block's first line."""
        raise NotImplementedError

    def _each_line_is_a_row(self, lines: pa.Array, text: bytes) -> bool:
        """Return whether each line is one row. False is safe, as the rows are then counted by parsing."""
        return not any_matches(lines, r"^\s*(?:$|#|//)")

    def _end_of_rows(self, text: bytes) -> int:
        """Return the offset at which the last complete row of `text` ends."""
        # A final \r may be the first half of \r\n.
        return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1

    def _lines_before_row(self, block: bytes, index: int) -> int:
        """Return how many lines of the block come before its row at `index`."""
        filled = [at for at, line in enumerate(block.splitlines()) if holds_a_row(line)]
        return filled[index]

    def _unfinished_row_error(self, text: bytes, line: int) -> DataError:
        """Return the error for a row that begins at this line and does not end."""
        return too_long(self.location, line)

    def find_segments(self) -> list[Segment]:
        return [segment for segment, _ in self._scan()]

    def find_segments_in(self, share: int, shares: int) -> list[Segment] | None:
        """Return the segments in one of the file's `shares` byte ranges, or None if it needs a whole scan.

        A range begins after a line break, which may lie within a quoted cell. Then the range before it, if
        that began at a row, ends in an open quote and gives None. So when all ranges succeed, all began at
        rows. Any other error is left to the scan of the whole file, which knows the line's number.
        """
        if (text_start := start_of_plain_text(self.location)) is None:
            return None
        start, stop = (self._boundary(index, shares, text_start) for index in (share, share + 1))
        if start is None or stop is None:
            return None
        size = stream.BLOCK_BYTES
        blocks = (self.location.read(at, min(size, stop - at)) for at in range(start, stop, size))
        try:
            return [segment for segment, _ in self._scan(blocks, start - text_start)]
        except DataError:
            return None

    def _boundary(self, share: int, shares: int, text_start: int) -> int | None:
        """Return the offset at which this one of the `shares` byte ranges begins, or None if unknown."""
        if share in (0, shares):
            return self.location.size if share else text_start
        near = max(self.location.size * share // shares, text_start + self._header_bytes)
        line_break = self.location.read(near, HEAD_BYTES).find(b"\n")
        return None if line_break < 0 else near + line_break + 1

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        """Yield all segments, or those with a `wanted` row, each with a function that parses it."""
        end = 0
        # Compressed text has no random access: a reader passes over the rows of others, unparsed.
        start = None
        if wanted and self.segments:
            start = start_of_plain_text(self.location)
        segments: Iterator[tuple[Segment, bytes | None]]
        if start is None:
            segments = self._scan()
        else:  # The segments are known, and only the wanted ones are read.
            segments = ((segment, None) for segment in self.segments or ())
        for segment, block in segments:
            rows = range(end, end + segment.rows)
            end = rows.stop
            if rows and (wanted is None or wanted(rows)):
                text = block or self.location.read((start or 0) + segment.offset, segment.size)
                yield Piece(
                    rows, partial(self._load, text, segment, columns), partial(self._locate, text, segment)
                )

    def _load(self, block: bytes, segment: Segment, columns: list[str]) -> pa.Table:
        table = self._parse(_as_utf8(block, segment.encoding), segment.line)
        if table.num_rows != segment.rows:
            raise DataError(
                f"{self.name}, from line {segment.line}: the file changed while it was being read"
            )
        return table.select(columns)

    def _locate(self, block: bytes, segment: Segment, index: int) -> str:
        return f"{self.name}, line {segment.line + self._lines_before_row(block, index)}"

    def _scan(
        self, blocks: Iterator[bytes] | None = None, offset: int = 0
    ) -> Iterator[tuple[Segment, bytes]]:
        """Yield each segment with its text, from the whole file or from `blocks`, which begin at `offset`."""
        check = EncodingCheck(self.name)
        rest = b""
        line = 1
        for more in _ending_in_a_newline(blocks or read_blocks(self.location)):
            rest += more
            if offset < self._header_bytes:
                if len(rest) < self._header_bytes:
                    continue
                offset = self._header_bytes
                line = 1 + count_lines(rest[:offset])
                rest = rest[offset:]
            # No later line can be too long, because a block is shorter than the limit.
            if first_line_too_long(rest):
                raise too_long(self.location, line)
            used = 0
            for end, rows in self._segment_ends(rest):
                block = rest[used:end]
                encoding = check(block, line)
                if rows is None:
                    lines = count_lines(block)
                    rows = self._parse(_as_utf8(block, encoding), line).num_rows
                else:
                    lines = rows
                segment = Segment(
                    rows, offset=offset + used, size=len(block), line=line, lines=lines, encoding=encoding
                )
                yield segment, block
                used = end
                line += lines
            rest = rest[used:]
            offset += used
            if len(rest) > MAX_LINE_BYTES:
                raise self._unfinished_row_error(rest, line)
        if rest.strip():
            raise self._unfinished_row_error(rest, line)

    def _segment_ends(self, text: bytes) -> list[tuple[int, int | None]]:
        """Return where each segment of `text` ends, and its row count if that is known without parsing."""
        data = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(data == ord("\n")) + 1
        if len(ends) and not _has_lone_return(text, data, ends):
            offsets = pa.py_buffer(np.concatenate([[0], ends]))
            lines = pa.Array.from_buffers(pa.large_binary(), len(ends), [None, offsets, pa.py_buffer(text)])
            if self._each_line_is_a_row(lines, text):
                runs = np.array_split(ends, max(1, round(len(ends) / part.PIECE_ROWS)))
                return [(int(run[-1]), len(run)) for run in runs]
        end = self._end_of_rows(text)
        return [(end, None)] if end else []


def holds_a_row(line: bytes) -> bool:
    """Return whether the line is neither blank nor a comment."""
    return bool(line.strip()) and not line.lstrip().startswith((b"#", b"//"))


def any_matches(lines: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(lines, pattern)).as_py())


def _has_lone_return(text: bytes, data: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether any CR is not followed by LF. `data` has the bytes, and `ends` the offsets after LFs."""
    if b"\r" not in text:
        return False
    returns = data[: ends[-1]] == ord("\r")
    return bool(np.count_nonzero(returns) != np.count_nonzero(returns[np.maximum(ends - 2, 0)]))


def _ending_in_a_newline(blocks: Iterator[bytes]) -> Iterator[bytes]:
    last = b"\n"
    for block in filter(None, blocks):
        last = block
        yield block
    if not last.endswith(b"\n"):
        yield b"\n"


def _as_utf8(block: bytes, encoding: str | None) -> bytes:
    return block.decode("cp1252").encode() if encoding == "cp1252" else block


def read_head(location: Location, least: int = 0) -> bytes:
    """Return the file's first whole lines: at least 200 and `least` bytes, unless they are very long."""
    head = b""
    with closing(read_blocks(location, HEAD_BYTES)) as blocks:
        for block in blocks:
            head += block
            if first_line_too_long(head):
                raise too_long(location, 1)
            # The first block may be shorter by a byte-order mark.
            enough = len(head) > max(least, HEAD_BYTES - 4) and count_lines(head) > 200
            if enough or len(head) > 2 * MAX_LINE_BYTES:
                return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
    return head


def first_line_too_long(text: bytes) -> bool:
    return len(text) > MAX_LINE_BYTES and all(text.find(end, 0, MAX_LINE_BYTES) < 0 for end in (b"\n", b"\r"))


def too_long(location: Location, line: int) -> DataError:
    return DataError(
        f"{location}, line {line}: longer than {MAX_LINE_BYTES // 2**20} MiB, which is the limit"
    )
