"""Parses delimited text files: CSV, TSV, and the headerless TSV of Criteo's click logs.

dialect.py detects a file's layout, and lines.py cuts it into blocks of rows. Every cell stays text here, so
no id is ever taken for a number.
"""

from __future__ import annotations

import re
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from batches.columns import names
from batches.errors import DataError
from batches.files.dialect import CRITEO_IDS, CRITEO_NUMBERS, Dialect, records
from batches.files.lines import LineFile, any_matches, first_line_too_long
from batches.files.location import Location
from batches.files.part import Declared
from batches.files.separators import delimiter_of, with_delimiter
from batches.files.stream import count_lines

# The data sets of the RecBole library give each column's type in the header, as in `user_id:token`.
_RECBOLE = {
    "token": Declared("categorical", "token, by the header"),
    "token_seq": Declared("list", "token_seq, by the header", separator=" "),
    "float": Declared("numeric", "float, by the header"),
    "float_seq": Declared("vector", "float_seq, by the header"),
}


class TextFile(LineFile):
    """A delimited text file, whose layout is the given `Dialect`.

    If its format fixes the kinds of its columns, as Criteo's and the RecBole library's do, `declared` has
    them.
    """

    separator: str

    def __init__(self, location: Location, dialect: Dialect) -> None:
        typed = [names.split_type(name) for name in dialect.names]
        recbole = sum(bool(kind) for _, kind in typed) > len(typed) / 2
        super().__init__(location, [name for name, _ in typed] if recbole else dialect.names, dialect.skip)
        if recbole:
            self.declared = {name: _RECBOLE[kind] for name, kind in typed if kind}
        elif dialect.criteo:
            self.declared = dict.fromkeys(CRITEO_NUMBERS, Declared("numeric", "raw Criteo"))
            self.declared |= dict.fromkeys(CRITEO_IDS, Declared("categorical", "raw Criteo"))
        self.dialect = dialect
        self.separator = dialect.separator
        # pyarrow splits at one character, so a longer separator is replaced by this one before parsing.
        self._delimiter = delimiter_of(self.separator)

        sep = b"\\x%02x" % ord(self._delimiter)
        # A quoted cell that spans lines must end where a cell ends, or a stray quote could swallow rows.
        cell = rb'(?>"(?:[^"\r\n]++|"")*+"[^%b\r\n]*+|"(?:[^"]++|"")*+" *+|(?!")[^%b\r\n]*+)' % (sep, sep)
        if dialect.padded:  # Spaces follow the separators.
            cell = rb" *+" + cell
        self._whole_rows = re.compile(rb"(?:%b(?:%b%b)*+(?:\r\n|\n|\r(?!\Z)))*+" % (cell, sep, cell))
        self._spaces_before_quote = re.compile(rb'(?<![^%b\r\n]) *+("(?:[^"]++|"")*+")' % sep)

    def _each_line_is_a_row(self, lines: pa.Array, text: bytes) -> bool:
        sep = "".join(f"\\x{ord(character):02x}" for character in self.separator)
        # Look for blank lines, which are not rows. Only those that start with whitespace, a quote, a
        # separator or a non-ASCII byte (which may belong to a Unicode space) need the full check.
        starts = np.frombuffer(text, np.int8)[np.frombuffer(lines.buffers()[1], np.int64)[:-1]]
        doubtful = lines.filter((starts <= ord('"')) | (starts == ord(self.separator[0])))
        if any_matches(doubtful, rf'^[\x00-\x20"{sep}\x80-\xff]*$'):
            return False
        if b'"' not in text or self._delimiter != self.separator:
            return True
        cell = (
            rf'(?: *"(?:[^"]|"")*" *|[^"{sep}]*)'
            if self.dialect.padded
            else rf'(?:"(?:[^"]|"")*"|[^"{sep}]*)'
        )
        return bool(pc.all(pc.match_substring_regex(lines, rf"^{cell}(?:{sep}{cell})*\r?\n$")).as_py())

    def _end_of_rows(self, text: bytes) -> int:
        if b'"' not in text or self._delimiter != self.separator:
            return super()._end_of_rows(text)
        found = self._whole_rows.match(text)
        return found.end() if found else 0

    def _unfinished_row_error(self, text: bytes, line: int) -> DataError:
        if count_lines(text) and b'"' in text and not first_line_too_long(text):
            problem = 'a quote opens and is not closed at the end of a cell; write a quote in a cell as ""'
            return DataError(f"{self.name}, line {line}: {problem}")
        return super()._unfinished_row_error(text, line)

    def _parse(self, block: bytes, line: int) -> pa.Table:
        block = with_delimiter(block, self.separator)
        if self.dialect.padded and b' "' in block:
            block = self._spaces_before_quote.sub(rb"\1", block)
        blank = f' \t\xa0"{self._delimiter}'
        try:
            table = csv.read_csv(
                pa.py_buffer(block),
                csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(block) + 1),
                csv.ParseOptions(
                    delimiter=self._delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            raise self._wrong_width_error(block, line, error) from None
        return _without_blank_rows(table)

    def _wrong_width_error(self, block: bytes, line: int, error: Exception) -> DataError:
        """Return the error for the block's first row that has too many or too few cells."""
        if self.dialect.criteo:
            rule = "raw Criteo rows have"
        elif self.dialect.headed:
            rule = "the header has"
        else:
            rule = "the other rows have"
        for row in records(block, self._delimiter):
            if len(row.cells) != len(self.names):
                where = f"{self.name}, line {line + count_lines(block[: row.start])}"
                found = f"{len(row.cells)} field{'s' * (len(row.cells) > 1)}"
                return DataError(f"{where}: {found}, but {rule} {len(self.names)}")
        return DataError(f"{self.name}, from line {line}: {str(error)[:200]!r}")

    def _lines_before_row(self, block: bytes, index: int) -> int:
        block = with_delimiter(block, self.separator)
        row = next(islice(records(block, self._delimiter), index, None), None)
        return count_lines(block[: row.start if row else 0])


def _without_blank_rows(table: pa.Table) -> pa.Table:
    """Drop the rows whose cells are all blank, which is how spreadsheets save an empty row."""
    blanks = []
    for column in table.columns:
        blanks.append(pc.equal(pc.binary_length(pc.utf8_trim_whitespace(column)), 0))
        if not pc.any(blanks[-1]).as_py():
            return table
    return table.filter(pc.invert(reduce(pc.and_, blanks)))
