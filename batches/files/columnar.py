"""Reads the columnar formats Parquet, ORC and Feather, each as a `Part`, which is one file of a data set.

pyarrow does the decoding. Each format stores its rows in segments that can be read by themselves, so a rank
decodes only the segments that have its rows, and only the columns that are asked for.
"""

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
    """The base of the three formats. A subclass opens its format, counts the rows and reads a segment."""

    format: str

    def __init__(self, location: Location) -> None:
        self._location = location
        with self._opened() as reader:
            self._stored_columns = self._schema(reader).names
        # Spark and Hive store a column in a folder's name, as in day=7/part-0.parquet, and not in the file.
        self._partitions = {
            name: value for name, value in location.partitions.items() if name not in self._stored_columns
        }
        super().__init__(location.name, [*self._stored_columns, *self._partitions])

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        """Return pyarrow's reader for the file. It need only be able to read `columns`, if any are given."""
        raise NotImplementedError

    def _schema(self, reader: Any) -> pa.Schema:
        return reader.schema

    def _sizes(self, reader: Any) -> list[int]:
        """Return the number of rows in each segment."""
        raise NotImplementedError

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        """Return these columns of the segment at `index`."""
        raise NotImplementedError

    def find_segments(self) -> list[Segment]:
        with self._opened(self._stored_columns[:1]) as reader:
            return [Segment(rows) for rows in self._sizes(reader)]

    def pieces(self, columns: list[str], wanted: Wanted | None = None) -> Iterator[Piece]:
        # At least one stored column must be read, or nothing would give the number of rows.
        stored = [name for name in columns if name not in self._partitions] or self._stored_columns[:1]
        segments = self.segments if wanted and self.segments else self.find_segments()
        end = 0
        with self._opened(stored) as reader:
            for index, segment in enumerate(segments):
                first = end
                end += segment.rows
                tables = self._tables(reader, index, stored)
                # A segment is decoded from its start, but only as far as there are wanted rows.
                while first < end and (wanted is None or wanted(range(first, end))):
                    piece = self.parsed_piece(next(tables), columns, first)
                    first = piece.rows.stop
                    if wanted is None or wanted(piece.rows):
                        yield piece

    def _tables(self, reader: Any, index: int, columns: list[str]) -> Iterator[pa.Table]:
        """Yield a segment in tables of limited size, with the columns that the folders' names stand for."""
        for batch in self._read(reader, index, columns):
            for first in range(0, batch.num_rows, part.PIECE_ROWS):
                table = pa.table(batch.slice(first, part.PIECE_ROWS))
                for name, value in self._partitions.items():
                    table = table.append_column(name, pa.repeat(value, table.num_rows))
                yield table

    @contextmanager
    def _opened(self, columns: list[str] | None = None) -> Iterator[Any]:
        """Open a reader for a block. An error of pyarrow's inside it becomes a DataError."""
        location = self._location
        try:
            # pyarrow reads a local file itself, without the interpreter's lock.
            opening = location.open() if location.filesystem else pa.OSFile(location.path)
            with opening as file:
                yield self._open(file, columns)
        except (pa.ArrowException, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise DataError(f"{location}: damaged or unfinished {self.format} file ({reason})") from None


class ParquetFile(ColumnarFile):
    """A Parquet file, whose segments are its row groups."""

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
    """An ORC file, whose segments are its stripes."""

    format = "ORC"

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        from pyarrow import orc  # Some builds of pyarrow lack this module.

        return orc.ORCFile(file)

    def _sizes(self, reader: Any) -> list[int]:
        return [
            reader.read_stripe(index, self._stored_columns[:1]).num_rows for index in range(reader.nstripes)
        ]

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        return [reader.read_stripe(index, columns)]


class FeatherFile(ColumnarFile):
    """A file in Arrow's IPC format, whose segments are its record batches."""

    format = "Feather"

    def _open(self, file: Any, columns: list[str] | None) -> Any:
        fields = sorted(self._stored_columns.index(name) for name in columns or ())
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(file, options=options)

    def _sizes(self, reader: Any) -> list[int]:
        return [reader.get_batch(index).num_rows for index in range(reader.num_record_batches)]

    def _read(self, reader: Any, index: int, columns: list[str]) -> Iterable[pa.RecordBatch]:
        return [reader.get_batch(index)]
