"""Parquet, ORC and Feather: pyarrow reads them, a row group, a stripe or a record batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batches.errors import DataError
from batches.files import part
from batches.files.location import Location
from batches.files.part import Part, Piece, Segment, Wanted


class ColumnarFile(Part):
    """A subclass says how to open its format, how many rows each segment has, and how to read one."""

    format: str

    def __init__(self, location: Location) -> None:
        self._location = location
        with self._opened() as reader:
            self._stored = self._schema(reader).names
        self._partitions = {
            name: value for name, value in location.partitions.items() if name not in self._stored
        }
        super().__init__(location.name, [*self._stored, *self._partitions])

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        raise NotImplementedError

    def _schema(self, reader: Any) -> pa.Schema:
        return reader.schema

    def _sizes(self, reader: Any) -> list[int]:
        raise NotImplementedError

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        raise NotImplementedError

    def find_segments(self) -> list[Segment]:
        with self._opened(self._stored[:1]) as reader:
            return [Segment(rows) for rows in self._sizes(reader)]

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        stored = [name for name in columns if name not in self._partitions] or self._stored[:1]
        segments = (self.segments if wanted else None) or self.find_segments()
        end = 0
        with self._opened(stored) as reader:
            for index, segment in enumerate(segments):
                first, end = end, end + segment.rows
                tables = self._tables(reader, index, stored)
                # A segment is decoded from its start, but only as far as there are wanted rows.
                while first < end and (wanted is None or wanted(range(first, end))):
                    piece = self.parsed_piece(next(tables), columns, first)
                    first = piece.rows.stop
                    if wanted is None or wanted(piece.rows):
                        yield piece

    def _tables(self, reader: Any, index: int, columns: list[str]) -> Iterator[pa.Table]:
        for batch in self._read(reader, index, columns):
            for first in range(0, batch.num_rows, part.PIECE_ROWS):
                table = pa.table(batch.slice(first, part.PIECE_ROWS))
                for name, value in self._partitions.items():
                    table = table.append_column(name, pa.repeat(value, table.num_rows))
                yield table

    @contextmanager
    def _opened(self, columns: list[str] | None = None) -> Iterator[Any]:
        location = self._location
        try:
            # pyarrow reads a local file itself, without the interpreter's lock.
            with location.open() if location.filesystem else pa.OSFile(location.path) as file:
                yield self._open(file, columns)
        except (pa.ArrowException, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"{location}: damaged or unfinished {self.format} file ({reason})") from None


class ParquetFile(ColumnarFile):
    """Its segments are row groups."""

    format = "Parquet"

    def _open(self, file: Any, columns: list[str] | None) -> pq.ParquetFile:
        # Without a buffer size, a row group's columns are read whole, and a row group has no limit.
        return pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False)

    def _schema(self, reader: Any) -> pa.Schema:
        return reader.schema_arrow

    def _sizes(self, reader: Any) -> list[int]:
        return [reader.metadata.row_group(index).num_rows for index in range(reader.num_row_groups)]

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        return reader.iter_batches(part.PIECE_ROWS, [index], columns, use_threads=False)


class OrcFile(ColumnarFile):
    """Its segments are stripes."""

    format = "ORC"

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        from pyarrow import orc  # not in every build of pyarrow

        return orc.ORCFile(file)

    def _sizes(self, reader: Any) -> list[int]:
        return [reader.read_stripe(index, self._stored[:1]).num_rows for index in range(reader.nstripes)]

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        return [reader.read_stripe(index, columns)]


class FeatherFile(ColumnarFile):
    """Arrow's IPC file format. Its segments are record batches."""

    format = "Feather"

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        fields = sorted(self._stored.index(name) for name in columns or ())
        return pa.ipc.open_file(
            file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        )

    def _sizes(self, reader: Any) -> list[int]:
        return [reader.get_batch(index).num_rows for index in range(reader.num_record_batches)]

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        return [reader.get_batch(index)]
