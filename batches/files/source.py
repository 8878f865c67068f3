"""`Source`, the entry to this folder: it reads a data set of one or many files as one stream of chunks.

A chunk is some thousand rows, and each file or in-memory table is a `Part`. Rows are numbered through all of
them. Schema inference, the loaders and the command line all read through a Source.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batches.columns import names
from batches.errors import DataError, shown
from batches.files.chunk import Chunk
from batches.files.conventions import Conventions
from batches.files.formats import open_part
from batches.files.location import Location, find_files, without_secrets
from batches.files.part import Declared, MemoryTable, Part, Wanted
from batches.files.separators import SPACES, spelled_separator
from batches.files.sequences import SEQUENCES
from batches.files.text import TextFile


class Source:
    """Rows to read: a path, a folder, a glob, a URL, a list of those, an Arrow table or a data frame.

    The options settle what a text file leaves open: its `separator`, its `decimal` mark ("." or ",") and
    its `date_order` ("dmy" or "mdy").
    """

    def __init__(
        self,
        data: Any,
        *,
        separator: str | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> None:
        if separator == "spaces":
            separator = SPACES
        elif separator is not None and separator != SEQUENCES:
            separator = spelled_separator(separator, "separator")
        if decimal not in (None, ".", ","):
            raise DataError(f"the decimal mark must be '.' or ',', not {shown(decimal)}")
        if date_order not in (None, "dmy", "mdy"):
            raise DataError(f"the date order must be 'dmy' or 'mdy', not {shown(date_order)}")
        paths = data
        if isinstance(data, (str, os.PathLike)):
            paths = [data]
        self.locations = []
        if _are_paths(paths):
            self.locations = [file for path in paths for file in find_files(path)]
        self.parts: list[Part]
        if self.locations:
            self.parts = [open_part(file, separator) for file in self.locations]
            self.name = ", ".join(map(without_secrets, paths))
        else:
            self.parts = [MemoryTable(data)]
            self.name = self.parts[0].name
        self._conventions = [Conventions(part, decimal, date_order) for part in self.parts]
        self.names = self.parts[0].names

    @property
    def files(self) -> list[Path]:
        """The paths of those files that are on this machine."""
        return [Path(file.path) for file in self.locations if file.filesystem is None]

    @property
    def declared(self) -> dict[str, Declared]:
        """What the first file's format says about the kinds of its columns."""
        return self.parts[0].declared

    @property
    def raw_criteo(self) -> bool:
        """Whether the data is in Criteo's raw format, which has no header."""
        return isinstance(self.parts[0], TextFile) and self.parts[0].dialect.criteo

    def without(self, files: Sequence[Location]) -> Source:
        """Return the same data without these files, under whatever names it has them."""
        unwanted = {file.identity for file in files}
        kept = [index for index, file in enumerate(self.locations) if file.identity not in unwanted]
        if len(kept) == len(self.locations):
            return self
        if not kept:
            raise DataError(f"{self.name}: every file is held out, so none is left to train on")
        rest = copy.copy(self)
        rest.locations = [self.locations[index] for index in kept]
        rest.parts = [self.parts[index] for index in kept]
        rest._conventions = [self._conventions[index] for index in kept]
        rest.names = rest.parts[0].names
        return rest

    def segments(self) -> list[range]:
        """Return the row numbers of each run of rows that can be read by itself. Text is scanned once."""
        ranges = []
        end = 0
        for part in self.parts:
            if part.segments is None:
                part.segments = part.find_segments()
            for segment in part.segments:
                ranges.append(range(end, end + segment.rows))
                end += segment.rows
        return [rows for rows in ranges if rows]

    def chunks(self, columns: Sequence[str], wanted: Wanted | None = None) -> Iterator[Chunk]:
        """Yield these columns of all rows in order, or only the chunks that have a `wanted` row.

        A file that lacks one of the columns is reported before any row is read.
        """
        names_by_part = [names.match(columns, part.names, part.name) for part in self.parts]
        if wanted is not None:
            self.segments()  # Skipping rows needs every part's segments.
        end = 0
        for part, conventions, names_in_part in zip(
            self.parts, self._conventions, names_by_part, strict=True
        ):
            start = end
            wanted_in_part = None
            if wanted is not None:
                end += sum(segment.rows for segment in part.segments or ())
                wanted_in_part = partial(_wanted_from, wanted, start)
                if not wanted(range(start, end)):
                    continue
            names_in_file = dict(zip(columns, names_in_part, strict=True))
            distinct_names = list(dict.fromkeys(names_in_part))
            for rows, load, locate in part.pieces(distinct_names, wanted_in_part):
                numbers = np.arange(start + rows.start, start + rows.stop)
                end = max(end, start + rows.stop)
                yield Chunk(
                    load=load,
                    rows=numbers,
                    first=start + rows.start,
                    locate=locate,
                    conventions=conventions,
                    names_in_file=names_in_file,
                )


def _wanted_from(wanted: Wanted, start: int, rows: range) -> bool:
    """Ask `wanted` about rows that are numbered within a part whose first row is `start`."""
    return wanted(range(start + rows.start, start + rows.stop))


def as_source(data: Any) -> Source:
    """Return the data as a Source, unless it is one already."""
    return data if isinstance(data, Source) else Source(data)


def _are_paths(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and all(
        isinstance(path, (str, os.PathLike, Location)) for path in data
    )
