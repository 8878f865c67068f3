"""Detects the layout of a CSV or other delimited text file from its first lines.

`sniff` finds the separator, any title lines above the data, and the header. text.py then parses the file by
the Dialect that it returns.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from batches.errors import MAX_COLUMNS, MAX_LINE_BYTES, DataError, shown
from batches.files.separators import SPACES, delimiter_of, with_delimiter

CRITEO_NUMBERS = [f"I{i}" for i in range(1, 14)]
CRITEO_IDS = [f"C{i}" for i in range(1, 27)]

_SEPARATORS = ("\t", ",", ";", "|", "\x01", "::")  # Hive writes the byte 1, and MovieLens "::".
_SNIFFED_ROWS = 200
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]\d+)?")
_WORDLIKE_VALUE = re.compile(r"(?i)na|n/a|nan|null|none|true|false|yes|no|[0-9a-f]{8,}")


@dataclass(frozen=True)
class Dialect:
    """How a text file lays out its cells."""

    separator: str
    names: list[str]
    skip: int  # This many bytes come before the first row of data.
    headed: bool  # The file has a header, and `names` come from it.
    criteo: bool = False  # The file is Criteo's raw click log.
    padded: bool = False  # Spaces follow the separators.


@dataclass(frozen=True)
class Record:
    """One row, and the bytes that it spans."""

    cells: list[str]
    start: int
    end: int

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))


def records(text: bytes, separator: str) -> Iterator[Record]:
    """Yield the rows that are not blank, with their byte offsets.

    This parser is slow, so it is used only for a file's first lines and to locate an error.
    """
    sep = re.escape(separator.encode())
    # The groups are a cell's quoted part, its plain part, and the separator or line end after it.
    cell = re.compile(rb'(?: *+"((?:[^"]++|"")*+)")?([^%b\r\n]*+)(%b|[\r\n]++|\Z)' % (sep, sep))
    blank_rows = re.compile(rb"[%b \r\n]*[\r\n]|" % sep)
    end = 0
    while end < len(text):
        start = blank_rows.match(text, end).end()  # type: ignore[union-attr]
        cells = []
        for found in cell.finditer(text, start):
            quoted, plain, ending = found.groups(b"")
            cells.append(_decode(quoted.replace(b'""', b'"') + plain).strip())
            if ending != separator.encode() or len(cells) > MAX_COLUMNS:
                break
        end = found.end()
        if any(cells) or len(cells) > MAX_COLUMNS:
            yield Record(cells, start, end)


def _decode(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.decode("cp1252", errors="replace")


def sniff(head: bytes, path: str, separator: str | None = None) -> Dialect:
    """Return the Dialect of a file. `head` is the file's beginning, in whole lines."""
    # For Excel, a first line such as `sep=;` names the separator.
    if declared := re.match(rb'"?sep=([\x01-\x7f])"?[,;]*\r?\n', head):
        separator = separator or declared[1].decode()
    offset = declared.end() if declared else 0
    separator = separator or _find_separator(head[offset:])
    text = with_delimiter(head[offset:], separator)
    if not (rows := _first_records(text, delimiter_of(separator))):
        raise DataError(f"{path}: the file is empty")
    if (width := _usual_width(rows)) > MAX_COLUMNS:
        raise DataError(f"{path}: more than {MAX_COLUMNS:,} columns, which is the limit")
    if names := _criteo_names(rows, width, separator):
        return Dialect(separator, names, offset, headed=False, criteo=True)
    rows = _below_title(rows, width, text)
    if not _is_header(rows):
        return Dialect(separator, [f"column_{i + 1}" for i in range(width)], offset, headed=False)
    padded = f"{delimiter_of(separator)} ".encode() in text[rows[0].start : rows[0].end]
    # The header is measured in lines, because replacing the separator has changed the byte offsets.
    header_lines = len(text[: rows[0].end].splitlines())
    skip = offset + sum(map(len, head[offset:].splitlines(keepends=True)[:header_lines]))
    return Dialect(separator, _header_names(rows, width, path), skip, headed=True, padded=padded)


def _find_separator(head: bytes) -> str:
    """Return the separator that splits the first rows most evenly."""

    def score(separator: str) -> tuple[float, int]:
        if separator[0].encode() not in head:
            return 0.0, 0
        return _separator_score(_first_records(with_delimiter(head, separator), delimiter_of(separator)))

    scores = {separator: score(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    # Spaces also occur within cells, so they separate only where nothing else does.
    return SPACES if scores[best][0] < 0.9 and score(SPACES)[0] >= 1 else best


def _first_records(head: bytes, separator: str) -> list[Record]:
    """Return the first rows, or fewer if they are very wide."""
    rows = []
    cells = 0
    for row in islice(records(head[:MAX_LINE_BYTES], separator), _SNIFFED_ROWS):
        rows.append(row)
        if (cells := cells + len(row.cells)) > 10 * MAX_COLUMNS:
            break
    return rows


def _usual_width(rows: list[Record]) -> int:
    """Return the most common number of cells in a row. In a tie, one cell loses."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width > 1))


def _separator_score(rows: list[Record]) -> tuple[float, int]:
    """Return a score for the separator that split these rows, and their usual number of cells.

    The true separator splits all rows, and the header, into equally many cells. A decimal comma, or a `|`
    between the items of a list, does not.
    """
    if not rows or (width := _usual_width(rows)) == 1:
        return 0.0, 0
    alike = [row for row in rows if len(row.cells) == width]
    first_has_only_names = not any(
        re.search(r"\d[,;|\t]|[,;|\t]\d", cell) or _NUMBER.fullmatch(cell) for cell in alike[0].cells
    )
    score = len(alike) / len(rows)
    if first_has_only_names and (alike[0] is rows[0] or len(alike) > 2):
        score += 0.25  # This separator gives a plausible header.
    return round(score, 1), width  # Rounding makes close scores tie, and then more cells win.


def _criteo_names(rows: list[Record], width: int, separator: str) -> list[str] | None:
    """Return the column names if the rows look like Criteo's raw click log, and otherwise None.

    That log has no header. A row is a label (absent from the test files), 13 counts and 26 hexadecimal ids.
    """
    first = next((row.cells for row in rows if row.filled > 2), rows[0].cells)
    counts = sum(not cell or bool(_NUMBER.fullmatch(cell)) for cell in first[:13])
    widest = max(rows, key=lambda row: row.filled).cells
    hexadecimal = sum(bool(re.fullmatch(r"[0-9a-fA-F]{8}", cell)) for cell in widest[13:])
    # A row near that shape counts too, so that it is reported as the broken Criteo row it is.
    shaped = (separator == "\t" and width in (39, 40)) or (hexadecimal > 8 and 22 < width < 44)
    if counts < min(len(first), 13) - 2 or not shaped:
        return None
    names = [*CRITEO_NUMBERS, *CRITEO_IDS]
    if width == 41 and not any(row.cells[-1] for row in rows):  # Every row ends in a separator.
        names.append("column_41")
    labelled = width != 39 or all(row.cells[0] in ("0", "1") for row in rows)
    return ["label", *names] if labelled else names


def _below_title(rows: list[Record], width: int, head: bytes) -> list[Record]:
    """Return the rows without any title or notes above the header.

    Rows are dropped only if a header follows them, so a row of data is never taken for a title.
    """
    most_filled = max(row.filled for row in rows)
    for index, row in enumerate(rows[:30]):
        # A title or a note fills a cell or two, whether or not a spreadsheet has padded it with separators.
        unnamed_index = row.filled > 1 and not row.cells[0]  # pandas leaves a header's first cell empty.
        sparse = row.filled <= max(2, most_filled // 3) and row.filled < most_filled - unnamed_index
        short = len(row.cells) != width and (row.filled <= max(2, width // 2) or row.cells[0].startswith("#"))
        if not (sparse or short or _is_sentence(rows[index:], head)):
            return rows[index:] if _is_header(rows[index:]) else rows
    return rows


def _is_sentence(rows: list[Record], head: bytes) -> bool:
    """Return whether the first row is a title with commas, such as "Clicks, January", above the header."""
    spaced = [b", " in head[row.start : row.end] for row in rows[:2]]
    return (
        spaced == [True, False]
        and not any(map(_is_value, rows[1].cells))
        and _has_name_above_values(rows[1:])
    )


def _is_header(rows: list[Record]) -> bool:
    return not any(map(_NUMBER.fullmatch, rows[0].cells)) or _has_name_above_values(rows)


def _has_name_above_values(rows: list[Record]) -> bool:
    """Return whether the first row has a word above a column of numbers or the like, as a header would."""
    for index, cell in enumerate(rows[0].cells):
        below = [row.cells[index] for row in rows[1:] if index < len(row.cells) and row.cells[index]]
        if re.match(r"[^\W\d]", cell) and not _is_value(cell) and below and all(map(_is_value, below)):
            return True
    return False


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _WORDLIKE_VALUE.fullmatch(cell))


def _header_names(rows: list[Record], width: int, path: str) -> list[str]:
    """Return the header's column names. An empty one is named by its number."""
    names = list(rows[0].cells)
    # The widths differ by one if only the header ends in a separator, or if every row but the header does.
    if len(names) == width + 1 and not names[-1]:
        names.pop()
    elif len(names) == width - 1 and not any(row.cells[-1] for row in rows if len(row.cells) == width):
        names.append("")
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{path}: two columns are named {shown(doubled[0])}; rename one")
    return names
