"""Works out how one file writes its numbers and dates: with a decimal point or comma, day or month first.

The file's own values decide. Where they fit both ways the answer is None, and the parser then asks the user.
"""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from batches.files.part import Part
from batches.values.numbers import decimal_evidence
from batches.values.text import holds, is_text, matches, plain, to_text
from batches.values.times import date_order_evidence

_FIRST_ROWS = 2000


class Conventions:
    """The decimal mark and the date order of each column of one file, which is `part`.

    A `decimal` or `date_order` that the user has given overrides them. The answers depend on the file alone,
    and not on which rows a reader has seen, so all ranks agree.
    """

    def __init__(self, part: Part, decimal: str | None, date_order: str | None) -> None:
        self._part = part
        self._given_decimal = decimal
        self._given_order = date_order
        self._decimals: dict[str, str | None] = {}
        self._orders: dict[str, str | None] = {}
        self._first_marks: dict[str, str | None] | None = None

    def decimal(self, column: str, values: pa.Array) -> str | None:
        """Return the decimal mark for these values of a column, or None if it is ambiguous.

        The column's first rows decide, or else the rest of it, or else the other columns, or else the
        separator.
        """
        if self._given_decimal:
            return self._given_decimal
        if column not in self._decimals:
            mark = self._marks_in_first_rows().get(column)
            self._decimals[column] = mark or self._read_until_decided(column, decimal_evidence)
        if mark := self._decimals[column]:
            return mark
        other_marks = set(self._marks_in_first_rows().values()) - {None}
        if len(other_marks) == 1:
            return other_marks.pop()
        # 1.234 is taken at face value, except in the kinds of file in which its point often marks thousands:
        # those with semicolons, and those with tabs where most of the column is whole numbers.
        separator = self._part.separator
        may_be_thousands = separator == ";" or (separator == "\t" and matches(values, r"-?\d+").mean() > 0.5)
        return None if may_be_thousands or holds(values, b",") else "."

    def _marks_in_first_rows(self) -> dict[str, str | None]:
        """Return, for each column of text, the decimal mark that the file's first rows show."""
        if self._first_marks is None:
            first_piece = next(self._part.pieces(self._part.names))
            first_rows = first_piece.load().slice(0, _FIRST_ROWS)
            marks = {}
            for name in first_rows.column_names:
                values = plain(first_rows[name])
                if is_text(values.type):
                    marks[name] = decimal_evidence(to_text(values))
            self._first_marks = marks
        return self._first_marks

    def date_order(self, column: str) -> str | None:
        """Return "dmy" or "mdy" for a column, or None if all of its dates fit both.

        A log that is sorted by time may not reach a 13th day for long, so this reads as far as it must.
        """
        if self._given_order:
            return self._given_order
        if column not in self._orders:
            self._orders[column] = self._read_until_decided(column, date_order_evidence)
        return self._orders[column]

    def _read_until_decided(self, column: str, evidence: Callable[[pa.Array], str | None]) -> str | None:
        """Read the column until `evidence` gives an answer for some of its text, and return that answer."""
        for piece in self._part.pieces([column]):
            text = to_text(plain(piece.load()[column]))
            if answer := evidence(text):
                return answer
        return None
