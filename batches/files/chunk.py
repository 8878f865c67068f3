"""`Chunk`, the unit in which a Source gives out rows: some thousand rows of one file.

A chunk is parsed only when it is first used, so that this can happen on a worker thread. It knows where each
row came from, and so can report a bad value by file, line and column.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batches.errors import BadValue, DataError, shown
from batches.files.conventions import Conventions
from batches.values.text import plain

T = TypeVar("T")


@dataclass
class Chunk:
    """Some rows of one file.

    Attributes:
        load: A function that parses the rows.
        rows: The number of each row in the whole data set, from 0.
        first: The number of the first row that was read, before `take` dropped any.
        locate: A function from a row's offset after `first` to a text such as "clicks.csv, line 12".
        conventions: How the file writes numbers and dates.
        names_in_file: For each column name that was asked for, that column's name in this file.
    """

    load: Callable[[], pa.Table]
    rows: np.ndarray
    first: int
    locate: Callable[[int], str]
    conventions: Conventions
    names_in_file: dict[str, str]
    _table: pa.Table | None = field(default=None, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def table(self) -> pa.Table:
        """The rows as an Arrow table, which is parsed on first use."""
        if self._table is None:
            self._table = self.load()
        return self._table

    def take(self, keep: np.ndarray) -> Chunk:
        """Return a chunk of the rows for which the mask `keep` is set."""
        if keep.all():
            return self
        return replace(self, load=lambda: self.table.filter(keep), rows=self.rows[keep])

    def column(self, name: str) -> pa.Array:
        """Return a column's raw values."""
        return plain(self.table[self.names_in_file[name]])

    def conventions_of(self, name: str) -> tuple[Conventions, str]:
        """Return the conventions of the file that a column comes from, and the column's name there."""
        return self.conventions, self.names_in_file[name]

    def unmatched(self) -> dict[tuple[str, str], int]:
        """Count the rows that had no match, by the joined table's name and key. Only a join has any."""
        return {}

    def parse(self, name: str, parser: Callable[[pa.Array], T]) -> T:
        """Return `parser(column)`. A value that it refuses is reported by file, line and column."""
        values = self.column(name)
        try:
            return parser(values)
        except BadValue as bad:
            value = values[bad.index].as_py()
            subject = "an empty cell" if value in (None, "") else shown(value)
            raise DataError(f"{self.locate_cell(bad.index, name)}: {subject} {bad.problem}") from None

    def locate_cell(self, index: int, name: str) -> str:
        """Describe the place of a cell for a message, given its row's index in this chunk and its column."""
        place = self.locate(int(self.rows[index]) - self.first)
        return f"{place}, column {shown(self.names_in_file[name])}"
