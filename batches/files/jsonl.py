"""JSON Lines: an object on each line. The keys of an inner object become columns such as user.age."""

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
    """Its columns are the keys of its first megabyte. A row that lacks one has a missing value there."""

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
        return pa.table(
            {name: table[name] if name in present else pa.nulls(len(table)) for name in self.names}
        )

    def _table(self, block: bytes, line: int) -> pa.Table:
        try:
            table = _read(block)
            # pyarrow takes text such as "2024-01-31" for a time, but only in a block that has nothing else.
            if (schema := _without_times(pa.struct(table.schema))) != pa.struct(table.schema):
                table = _read(block, pa.schema(schema))
        except pa.ArrowException:
            return self._as_text(block, line)
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()
        lines = sum(not each.isspace() for each in block.splitlines(keepends=True))
        if table.num_rows != lines or any(map(_has_rounded_ids, table.columns)):
            return self._as_text(block, line)
        return table

    def _as_text(self, block: bytes, line: int) -> pa.Table:
        """Slower, but it keeps long integers, takes a key whose type varies, and names a broken line."""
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


def _read(block: bytes, schema: pa.Schema | None = None) -> pa.Table:
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    return arrow_json.read_json(pa.BufferReader(block), options, arrow_json.ParseOptions(schema))


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_times(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_rounded_ids(column: pa.ChunkedArray) -> bool:
    """pyarrow reads an integer beyond 64 bits as a float."""
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


def _flattened(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in row.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, UnicodeError):
        plain = [value is None or (isinstance(value, str) and value.isprintable()) for value in values]
        return pa.array(
            [value if kept else json.dumps(value) for value, kept in zip(values, plain, strict=True)]
        )
