"""How one file spells numbers and dates. The file's own values decide; a tie is never guessed."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from batches.files.part import Part
from batches.values.numbers import decimal_evidence
from batches.values.text import holds, is_text, matches, plain, to_text
from batches.values.times import date_order_evidence


class Conventions:
    """The answers depend on the file alone, not on which of its rows a reader has seen."""

    def __init__(self, part: Part, decimal: str | None, date_order: str | None) -> None:
        self._part = part
        self._given_decimal, self._given_order = decimal, date_order
        self._decimals: dict[str, str | None] = {}
        self._orders: dict[str, str | None] = {}
        self._top: dict[str, str | None] | None = None

    def decimal(self, column: str, values: pa.Array) -> str | None:
        """By the column's top, else the rest of it, else the other columns' tops, else the separator."""
        if self._given_decimal:
            return self._given_decimal
        if column not in self._decimals:
            self._decimals[column] = self._top_marks().get(column) or self._search(column, decimal_evidence)
        if mark := self._decimals[column]:
            return mark
        if len(marks := set(self._top_marks().values()) - {None}) == 1:
            return marks.pop()
        # 1.234 is taken at face value, except where the decimal comma is at home: between semicolons, or
        # between tabs and among whole numbers.
        separator = self._part.separator
        doubt = separator == ";" or (separator == "\t" and matches(values, r"-?\d+").mean() > 0.5)
        return None if doubt or holds(values, b",") else "."

    def _top_marks(self) -> dict[str, str | None]:
        if self._top is None:
            top = next(self._part.pieces(self._part.names)).load().slice(0, 2000)
            columns = {name: plain(top[name]) for name in top.column_names}
            self._top = {k: decimal_evidence(to_text(v)) for k, v in columns.items() if is_text(v.type)}
        return self._top

    def date_order(self, column: str) -> str | None:
        """A log sorted by time may not reach a 13th day for long, so this reads as far as it must."""
        if self._given_order:
            return self._given_order
        if column not in self._orders:
            self._orders[column] = self._search(column, date_order_evidence)
        return self._orders[column]

    def _search(self, column: str, evidence: Callable[[pa.Array], str | None]) -> str | None:
        """The first evidence in the column."""
        for piece in self._part.pieces([column]):
            if found := evidence(to_text(plain(piece.load()[column]))):
                return found
        return None
