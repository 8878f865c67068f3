"""Reads JSON Lines, with one object on each line. An inner object's keys become columns such as user.age.

pyarrow parses a block if it can do so without loss. Python's json module takes the other blocks, more slowly.
"""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from batches.errors import DataError, shown
from batches.files.lines import LineFile, holds_a_row, read_head
from batches.files.location import Location

_KEYS_FROM_BYTES = 2**20


class JsonLinesFile(LineFile):
    """A file whose columns are the keys in its first megabyte. A row that lacks one has a missing value."""

    def __init__(self, location: Location) -> None:
        self.name = location.name
        head = read_head(location, _KEYS_FROM_BYTES).decode(errors="replace").encode()
        super().__init__(location, self._table(head, 1).column_names)

    def _parse(self, block: bytes, line: int) -> pa.Table:
        table = self._table(block, line)
        present = set(table.column_names)
        for key in table.column_names:
            if key not in self.names and table[key].null_count < len(table):
                index = pc.index(table[key].is_valid(), True).as_py()
                where = f"{self.name}, line {line + self._lines_before_row(block, index)}"
                raise DataError(
                    f"{where}: the key {shown(key)} is not among those at the top of the file; "
                    "move this line up"
                )
        columns = {name: table[name] if name in present else pa.nulls(len(table)) for name in self.names}
        return pa.table(columns)

    def _table(self, block: bytes, line: int) -> pa.Table:
        """Parse a block that starts at this line into a table, with a column for each key that it has."""
        try:
            table = _read_with_arrow(block)
            # pyarrow takes text such as "2024-01-31" for a time, but only in a block that has nothing else.
            # Such a column is read again as text, so that all blocks agree.
            guessed = pa.struct(table.schema)
            without_times = _without_times(guessed)
            if without_times != guessed:
                table = _read_with_arrow(block, pa.schema(without_times))
        except pa.ArrowException:
            return self._parse_in_python(block, line)
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        # pyarrow accepts two objects on one line, which would put the line numbers out of step.
        lines = sum(not each.isspace() for each in block.splitlines(keepends=True))
        if table.num_rows != lines or any(map(_has_rounded_ids, table.columns)):
            return self._parse_in_python(block, line)
        return table

    def _parse_in_python(self, block: bytes, line: int) -> pa.Table:
        """Parse a block in Python. This keeps long integers, takes mixed types, and names a broken line."""
        rows = []
        for number, text in enumerate(block.splitlines(), line):
            if not holds_a_row(text):
                continue
            try:
                row = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
                if not isinstance(row, dict):
                    raise ValueError("it is another kind of value")
                rows.append(_flattened(row))
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{self.name}, line {number}: not one JSON object ({getattr(error, 'msg', error)}); "
                    "JSON Lines has a whole object on each line"
                ) from None
        keys = dict.fromkeys(key for row in rows for key in row)
        return pa.table({key: _column([row.get(key) for row in rows]) for key in keys})


def _read_with_arrow(block: bytes, schema: pa.Schema | None = None) -> pa.Table:
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    return arrow_json.read_json(pa.BufferReader(block), options, arrow_json.ParseOptions(schema))


def _without_times(kind: pa.DataType) -> pa.DataType:
    """Return the type with text in place of each timestamp in it."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_rounded_ids(column: pa.ChunkedArray) -> bool:
    """Return whether pyarrow may have rounded an id, as it reads an integer beyond 64 bits as a float."""
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    if not pa.types.is_floating(values.type):
        return False
    largest = pc.max(pc.abs(values)).as_py() or 0
    return largest >= 2**53


def _flattened(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return an object without inner objects, whose keys are joined to the outer ones by dots."""
    flat = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _column(values: list[Any]) -> pa.Array:
    """Return the values as an Arrow array. If they have no common type, each becomes text."""
    try:
        return pa.array(values)
    except (pa.ArrowException, UnicodeError):
        return pa.array([_as_printable_text(value) for value in values])


def _as_printable_text(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and value.isprintable()):
        return value
    return json.dumps(value)
