"""Joins *side tables*, such as a file of users or of items, to the main data (the *log*) by a shared key.

This is a left join: every row of the log stays, and gains the side table's columns.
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
    return chunk.parse(key, lambda values: to_ids(values, "integer", HIVE_NULL))


class SideTable:
    """A side table, kept whole in memory. `columns` maps the names that the log gains to the table's own."""

    def __init__(self, source: Source, key: str, columns: dict[str, str], name: str) -> None:
        self.source, self.key, self.columns, self.name = source, key, columns, name
        chunks = list(source.chunks([key, *columns.values()]))
        if not sum(map(len, chunks)):
            raise DataError(f"{source.name}: no rows of data")
        self.conventions, self._spelling = chunks[0].conventions, chunks[0].spelling
        self.values = {name: _whole(chunks, own) for name, own in {key: key, **columns}.items()}
        hashes = np.concatenate([key_hashes(chunk, key) for chunk in chunks])
        order = np.argsort(hashes, kind="stable")
        self.rows = order[hashes[order] != MISSING]  # An empty key matches nothing.
        self.hashes = hashes[self.rows]
        if (doubled := np.flatnonzero(self.hashes[1:] == self.hashes[:-1])).size:
            first, second = self.rows[doubled[np.argmin(self.rows[doubled + 1])] :][:2]
            raise DataError(
                f"{self.where(second, key)}: the key {shown(self.values[key][second].as_py())} is there "
                f"twice, first at {self.where(first, key).rpartition(', column')[0]}; keep one row for each"
            )

    def rows_of(self, hashes: np.ndarray) -> np.ndarray:
        """Return the table's row for each hashed key, or -1 where the table has no such key."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.rows[places], -1)

    def spelled(self, name: str) -> str:
        """Return a column's name as the side table's file spells it."""
        return self._spelling[self.columns.get(name, name)]

    def where(self, row: int, name: str) -> str:
        own = self.columns.get(name, name)
        chunk = next(chunk for chunk in self.source.chunks([own]) if row <= chunk.rows[-1])
        return chunk.where(row - int(chunk.rows[0]), own)

    def save(self, path: str | os.PathLike[str], schema: Schema) -> None:
        """Write the side table with its features parsed, so that their spelling no longer matters."""
        values = dict(self.values)
        for column in schema.inputs:
            if column.name in self.columns:
                own = replace(column, name=self.columns[column.name])
                parts = [_plain_values(chunk, own) for chunk in self.source.chunks([own.name])]
                values[column.name] = pa.concat_arrays(parts)
        stored.write_table(pa.table(values), path, key=self.key, name=self.name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        table, notes = stored.read_table(path, [])
        columns = {name: name for name in table.column_names if name != notes["key"]}
        return cls(Source(table), notes["key"], columns, notes["name"])


def _plain_values(chunk: Chunk, column: Column) -> pa.Array:
    if column.kind == "categorical":
        return chunk.parse(column.name, to_text)
    if column.kind == "list":
        items, rows = chunk.parse(column.name, lambda values: split_items(values, column.separator))
        return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(chunk) + 1)), items)
    numbers = read_numbers(chunk, column, exact=True)
    flat = pa.array(numbers.reshape(-1), from_pandas=True)
    if column.kind == "vector":
        return pa.ListArray.from_arrays(np.arange(len(chunk) + 1) * column.width, flat)
    return flat.cast(pa.int64()).cast(pa.timestamp("s")) if column.kind == "timestamp" else flat


def _whole(chunks: list[Chunk], name: str) -> pa.Array:
    parts = [chunk.column(name) for chunk in chunks]
    if len({part.type for part in parts}) > 1:  # The files of one folder may differ in a column's type.
        parts = [chunk.parse(name, to_text) for chunk in chunks]
    return plain(pa.chunked_array(parts))


class Joined(Source):
    """The rows of `log`, with those columns of `side` that it lacks. A row with no match has them empty."""

    def __init__(self, log: Source, side: SideTable) -> None:
        vars(self).update(vars(log))  # A join adds only columns, so it has the log's files and rows.
        self.log, self.side = log, side
        (self._key,) = names.match([side.key], log.names, log.name)
        present = set(map(names.key, log.names))
        self._added = [name for name in side.columns if names.key(name) not in present]
        self.names = [*log.names, *self._added]

    @property
    def declared(self) -> dict[str, Declared]:
        theirs = self.side.source.declared
        return {
            name: theirs[own] for name, own in self.side.columns.items() if own in theirs
        } | self.log.declared

    def without(self, others: Sequence[Location]) -> Source:
        return Joined(self.log.without(others), self.side)

    def chunks(self, columns: Sequence[str], wanted: Wanted | None = None) -> Iterator[Chunk]:
        found = dict(zip(columns, names.match(columns, self.names, self.name), strict=True))
        added = {asked: name for asked, name in found.items() if name in self._added}
        own = [asked for asked in columns if asked not in added]
        if not added:
            yield from self.log.chunks(own, wanted)
            return
        for chunk in self.log.chunks([*own, self._key], wanted):
            yield _JoinedChunk.of(chunk, self.side, self._key, added)


@dataclass
class _JoinedChunk(Chunk):
    """A chunk that takes its `added` columns from the side table, and all others from the log."""

    inner: Chunk = field(kw_only=True)
    side: SideTable = field(kw_only=True)
    key: str = field(kw_only=True)
    added: dict[str, str] = field(kw_only=True)  # This maps each requested name to the side table's own.

    @classmethod
    def of(cls, chunk: Chunk, side: SideTable, key: str, added: dict[str, str]) -> _JoinedChunk:
        shared = chunk.load, chunk.rows, chunk.first, chunk.locate, chunk.conventions, chunk.spelling
        return cls(*shared, inner=chunk, side=side, key=key, added=added)

    @cached_property
    def _matches(self) -> np.ndarray:
        return self.side.rows_of(key_hashes(self.inner, self.key))

    def take(self, keep: np.ndarray) -> Chunk:
        return self if keep.all() else self.of(self.inner.take(keep), self.side, self.key, self.added)

    def column(self, name: str) -> pa.Array:
        if name not in self.added:
            return self.inner.column(name)
        return self.side.values[self.added[name]].take(pa.array(self._matches, mask=self._matches < 0))

    def conventions_of(self, name: str) -> tuple[Conventions, str]:
        if name not in self.added:
            return self.inner.conventions_of(name)
        return self.side.conventions, self.side.spelled(self.added[name])

    def where(self, index: int, name: str) -> str:
        if name not in self.added:
            return self.inner.where(index, name)
        if self._matches[index] < 0:
            return f"{self.inner.where(index, self.key)}, which {self.side.name} lacks, and so {shown(name)}"
        return self.side.where(int(self._matches[index]), self.added[name])

    def unmatched(self) -> dict[tuple[str, str], int]:
        return {**self.inner.unmatched(), (self.side.name, self.key): int((self._matches < 0).sum())}


def join(data: Any, table: Any, on: str | None = None) -> Source:
    """Return `data` with the columns of `table` added to its rows. Both may be anything that Source takes.

    The key is `on`, or else the one column that they share. A column whose name `data` has already is
    prefixed with the name of the table's file, as in `users.name`.
    """
    log, source = as_source(data), as_source(table)
    present = set(map(names.key, log.names))
    shared = [name for name in source.names if names.key(name) in present]
    if on is None and len(shared) != 1:
        problem = f"shares the columns {listed(shared)}" if shared else "shares no column"
        advice = "name the key, as in FILE:COLUMN" if shared else f"it has {listed(source.names)}"
        raise DataError(f"{source.name} {problem} with {log.name}; {advice}")
    (key,) = shared if on is None else names.match([on], source.names, source.name)
    names.match([key], log.names, log.name)
    file = PurePath(source.name).name if source.locations else f"{key} table"
    stem = file.partition(".")[0]
    columns = {f"{stem}.{name}" if name in shared else name: name for name in source.names if name != key}
    if not columns:
        raise DataError(f"{source.name} has no column to add, only the key {shown(key)}")
    if taken := [name for name in columns if names.key(name) in present]:
        raise DataError(f"{source.name}: the log has a column {shown(taken[0])} already; rename one of them")
    return Joined(log, SideTable(source, key, columns, file))


def side_tables(source: Source) -> list[SideTable]:
    """Return the source's side tables, in the order in which they were joined."""
    return [*side_tables(source.log), source.side] if isinstance(source, Joined) else []


def completed(source: Source, sides: Sequence[SideTable], needed: Iterable[str]) -> Source:
    """Return the source joined to those of `sides` that supply the `needed` columns which it lacks."""
    lacking, wanted = set(map(names.key, needed)) - set(map(names.key, source.names)), []
    for side in reversed(sides):  # A table's key may come from an earlier table.
        if lacking & set(map(names.key, side.columns)):
            wanted.append(side)
            lacking |= {names.key(side.key)} - set(map(names.key, source.names))
    for side in reversed(wanted):
        source = Joined(source, side)
    return source
