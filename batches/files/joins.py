"""Joins *side tables*, such as a file of users or of items, to the main data (the *log*) by a shared key.

This is a left join: every row of the log stays, and gains the side table's columns. Column names are
compared by `names.key`, which ignores letter case, spaces and underscores.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import pyarrow as pa

from batches.columns import names
from batches.columns.cells import read_numbers
from batches.columns.schema import Column, Schema
from batches.errors import DataError, listed, shown
from batches.files import stored
from batches.files.chunk import Chunk
from batches.files.conventions import Conventions
from batches.files.location import Location
from batches.files.part import Declared, Wanted
from batches.files.source import Source, as_source
from batches.values.ids import MISSING, to_ids
from batches.values.lists import split_items
from batches.values.text import HIVE_NULL, plain, to_text


def key_hashes(chunk: Chunk, key: str) -> np.ndarray:
    """Return the hash of each row's key. 7 and 7.0 are one key."""
    return chunk.parse(key, lambda values: to_ids(values, "integer", HIVE_NULL))


class SideTable:
    """A side table, kept whole in memory.

    A column has two names: its *joined name*, under which the log gains it, and its name in `source`. They
    differ where the log has such a column already, as `users.name` does from `name`. The methods take joined
    names.

    Attributes:
        source: The side table's data.
        key: The column that it shares with the log.
        columns: For each of the other columns, a map from its joined name to its name in `source`.
        name: The table's name for messages.
        conventions: How its file writes numbers and dates, such as with a decimal comma.
        values: Each column's raw values, by its joined name.
        hashes: The hashes of the keys, sorted.
        rows: The row that has each of the `hashes`.
    """

    def __init__(self, source: Source, key: str, columns: dict[str, str], name: str) -> None:
        self.source = source
        self.key = key
        self.columns = columns
        self.name = name
        chunks = list(source.chunks([key, *columns.values()]))
        if not sum(map(len, chunks)):
            raise DataError(f"{source.name}: no rows of data")
        self.conventions = chunks[0].conventions
        self._names_in_file = chunks[0].names_in_file
        self.values = {
            joined_name: _concatenated(chunks, source_name)
            for joined_name, source_name in {key: key, **columns}.items()
        }
        hashes = np.concatenate([key_hashes(chunk, key) for chunk in chunks])
        order = np.argsort(hashes, kind="stable")
        self.rows = order[hashes[order] != MISSING]  # An empty key matches nothing.
        self.hashes = hashes[self.rows]
        self._refuse_repeated_keys()

    def _refuse_repeated_keys(self) -> None:
        """Raise a DataError for the first row of the file whose key an earlier row has."""
        same_as_next = np.flatnonzero(self.hashes[1:] == self.hashes[:-1])
        if not same_as_next.size:
            return
        earlier_rows = self.rows[same_as_next]
        later_rows = self.rows[same_as_next + 1]
        first_pair = np.argmin(later_rows)
        row = later_rows[first_pair]
        value = shown(self.values[self.key][row].as_py())
        earlier_line = self.locate_cell(earlier_rows[first_pair], self.key).rpartition(", column")[0]
        raise DataError(
            f"{self.locate_cell(row, self.key)}: the key {value} is there twice, first at {earlier_line}; "
            "keep one row for each"
        )

    def rows_of(self, hashes: np.ndarray) -> np.ndarray:
        """Return the table's row for each hashed key, or -1 where the table has no such key."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.rows[places], -1)

    def name_in_file(self, name: str) -> str:
        """Return a column's name as the file's header has it, perhaps in another letter case."""
        return self._names_in_file[self.columns.get(name, name)]

    def locate_cell(self, row: int, name: str) -> str:
        """Return a cell's place for a message, such as "users.csv, line 12, column 'age'"."""
        source_name = self.columns.get(name, name)
        chunk = next(chunk for chunk in self.source.chunks([source_name]) if row <= chunk.rows[-1])
        return chunk.locate_cell(row - int(chunk.rows[0]), source_name)

    def save(self, path: str | os.PathLike[str], schema: Schema) -> None:
        """Write the side table with its features parsed, so that loading needs no `conventions`."""
        values = dict(self.values)
        for column in schema.inputs:
            if column.name in self.columns:
                in_source = replace(column, name=self.columns[column.name])
                parts = [_parsed_values(chunk, in_source) for chunk in self.source.chunks([in_source.name])]
                values[column.name] = pa.concat_arrays(parts)
        stored.write_table(pa.table(values), path, key=self.key, name=self.name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a side table that `save` wrote."""
        table, notes = stored.read_table(path, [])
        columns = {name: name for name in table.column_names if name != notes["key"]}
        return cls(Source(table), notes["key"], columns, notes["name"])


def _parsed_values(chunk: Chunk, column: Column) -> pa.Array:
    """Return a column's values in the Arrow type of its kind: text, lists, floats or timestamps."""
    if column.kind == "categorical":
        return chunk.parse(column.name, to_text)
    if column.kind == "list":
        items, rows = chunk.parse(column.name, lambda values: split_items(values, column.separator))
        return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(chunk) + 1)), items)
    numbers = read_numbers(chunk, column, exact=True)
    flat = pa.array(numbers.reshape(-1), from_pandas=True)
    if column.kind == "vector":
        return pa.ListArray.from_arrays(np.arange(len(chunk) + 1) * column.width, flat)
    if column.kind == "timestamp":
        return flat.cast(pa.int64()).cast(pa.timestamp("s"))
    return flat


def _concatenated(chunks: list[Chunk], name: str) -> pa.Array:
    """Return one column of all the chunks as a single array."""
    parts = [chunk.column(name) for chunk in chunks]
    if len({part.type for part in parts}) > 1:  # The files of one folder may differ in a column's type.
        parts = [chunk.parse(name, to_text) for chunk in chunks]
    return plain(pa.chunked_array(parts))


class Joined(Source):
    """The rows of `log`, with those columns of `side` that it lacks. A row with no match has them empty."""

    def __init__(self, log: Source, side: SideTable) -> None:
        vars(self).update(vars(log))  # A join adds only columns, so it has the log's files and rows.
        self.log = log
        self.side = side
        (self._key,) = names.match([side.key], log.names, log.name)
        present = set(map(names.key, log.names))
        self._added = [name for name in side.columns if names.key(name) not in present]
        self.names = [*log.names, *self._added]

    @property
    def declared(self) -> dict[str, Declared]:
        """The kinds of those columns for which the log's or the side table's file format fixes one."""
        in_source = self.side.source.declared
        of_side = {
            joined_name: in_source[source_name]
            for joined_name, source_name in self.side.columns.items()
            if source_name in in_source
        }
        return of_side | self.log.declared

    def without(self, files: Sequence[Location]) -> Source:
        """Return the same join without these files of the log, such as those held out for a test."""
        return Joined(self.log.without(files), self.side)

    def chunks(self, columns: Sequence[str], wanted: Wanted | None = None) -> Iterator[Chunk]:
        matched = dict(zip(columns, names.match(columns, self.names, self.name), strict=True))
        added = {asked: name for asked, name in matched.items() if name in self._added}
        of_log = [asked for asked in columns if asked not in added]
        if not added:
            yield from self.log.chunks(of_log, wanted)
            return
        for chunk in self.log.chunks([*of_log, self._key], wanted):
            yield _JoinedChunk.wrap(chunk, self.side, self._key, added)


@dataclass
class _JoinedChunk(Chunk):
    """A chunk that takes its `added` columns from the side table, and all others from the log."""

    log_chunk: Chunk = field(kw_only=True)
    side: SideTable = field(kw_only=True)
    key: str = field(kw_only=True)
    # This maps a column's name as the caller wrote it, perhaps in another letter case, to its joined name.
    added: dict[str, str] = field(kw_only=True)

    @classmethod
    def wrap(cls, chunk: Chunk, side: SideTable, key: str, added: dict[str, str]) -> _JoinedChunk:
        chunk_fields = (
            chunk.load,
            chunk.rows,
            chunk.first,
            chunk.locate,
            chunk.conventions,
            chunk.names_in_file,
        )
        return cls(*chunk_fields, log_chunk=chunk, side=side, key=key, added=added)

    @cached_property
    def _side_rows(self) -> np.ndarray:
        """The side table's row for each of the chunk's rows, or -1 where it has no match."""
        return self.side.rows_of(key_hashes(self.log_chunk, self.key))

    def take(self, keep: np.ndarray) -> Chunk:
        if keep.all():
            return self
        return self.wrap(self.log_chunk.take(keep), self.side, self.key, self.added)

    def column(self, name: str) -> pa.Array:
        if name not in self.added:
            return self.log_chunk.column(name)
        return self.side.values[self.added[name]].take(pa.array(self._side_rows, mask=self._side_rows < 0))

    def conventions_of(self, name: str) -> tuple[Conventions, str]:
        if name not in self.added:
            return self.log_chunk.conventions_of(name)
        return self.side.conventions, self.side.name_in_file(self.added[name])

    def locate_cell(self, index: int, name: str) -> str:
        if name not in self.added:
            return self.log_chunk.locate_cell(index, name)
        if self._side_rows[index] < 0:
            key_cell = self.log_chunk.locate_cell(index, self.key)
            return f"{key_cell}, which {self.side.name} lacks, and so {shown(name)}"
        return self.side.locate_cell(int(self._side_rows[index]), self.added[name])

    def unmatched(self) -> dict[tuple[str, str], int]:
        return {**self.log_chunk.unmatched(), (self.side.name, self.key): int((self._side_rows < 0).sum())}


def join(data: Any, table: Any, on: str | None = None) -> Source:
    """Return `data` with the columns of `table` added to its rows. Both may be anything that Source takes.

    The key is `on`, or else the one column that they share. A column whose name `data` has already is
    prefixed with the name of the table's file, as in `users.name`.
    """
    log = as_source(data)
    source = as_source(table)
    present = set(map(names.key, log.names))
    shared = [name for name in source.names if names.key(name) in present]
    if on is not None:
        (key,) = names.match([on], source.names, source.name)
    elif len(shared) == 1:
        (key,) = shared
    elif shared:
        advice = "name the key, as in FILE:COLUMN"
        raise DataError(f"{source.name} shares the columns {listed(shared)} with {log.name}; {advice}")
    else:
        raise DataError(f"{source.name} shares no column with {log.name}; it has {listed(source.names)}")
    names.match([key], log.names, log.name)  # This raises if the log lacks the key.
    file = PurePath(source.name).name if source.locations else f"{key} table"
    stem = file.partition(".")[0]
    columns = {f"{stem}.{name}" if name in shared else name: name for name in source.names if name != key}
    if not columns:
        raise DataError(f"{source.name} has no column to add, only the key {shown(key)}")
    if taken := [name for name in columns if names.key(name) in present]:
        raise DataError(f"{source.name}: the log has a column {shown(taken[0])} already; rename one of them")
    return Joined(log, SideTable(source, key, columns, name=file))


def side_tables(source: Source) -> list[SideTable]:
    """Return the source's side tables, in the order in which they were joined."""
    if not isinstance(source, Joined):
        return []
    return [*side_tables(source.log), source.side]


def completed(source: Source, sides: Sequence[SideTable], needed: Iterable[str]) -> Source:
    """Return the source joined to those of `sides` that supply the `needed` columns which it lacks."""
    present = set(map(names.key, source.names))
    lacking = set(map(names.key, needed)) - present
    to_join = []
    for side in reversed(sides):  # A table's key may come from an earlier table.
        if lacking & set(map(names.key, side.columns)):
            to_join.append(side)
            lacking |= {names.key(side.key)} - present
    for side in reversed(to_join):
        source = Joined(source, side)
    return source
