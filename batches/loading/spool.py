"""Shuffles more rows than fit in memory, through a temporary file. `ClickLoader` uses it for large data.

Rows arrive in runs that fit in memory. Each run is shuffled and written out. They are read back in *windows*.
Window `w` is the `w`-th slice of every run: a fair sample of all the rows, however the data was sorted, and
no larger than a run.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from typing import NamedTuple

import numpy as np

from batches.errors import DataError
from batches.loading.rows import Rows
from batches.values.ids import Salt, row_keys


class _Run(NamedTuple):
    """The place of a run in the file, where it has a record for each row and then the items of each list."""

    rows: int
    records_at: int
    items_at: dict[int, int]


class Spool:
    """Encoded rows in a temporary file, which are read back in windows that each sample all of them.

    The file has no name, so it disappears when the process ends, however that happens.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._file = tempfile.TemporaryFile(prefix="batches-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._runs: list[_Run] = []

    def add(self, rows: Rows) -> None:
        """Shuffle these rows, and append them to the file as one run."""
        rows = rows.take(np.argsort(row_keys(rows.fields["rows"], self._seed, Salt.ORDER_IN_RUN)))
        columns = dict(rows.fields)
        for position, (_, lengths) in rows.bags.items():
            columns[f"lengths {position}"] = lengths
            columns[f"starts {position}"] = rows.starts[position]
        self._fields = list(rows.fields)
        self._record_dtype = np.dtype(
            [(name, array.dtype, array.shape[1:]) for name, array in columns.items()]
        )
        self._item_dtypes = {position: items.dtype for position, (items, _) in rows.bags.items()}
        records = np.empty(len(rows), self._record_dtype)
        for name, array in columns.items():
            records[name] = array
        records_at = self._write(records)
        items_at = {position: self._write(items) for position, (items, _) in rows.bags.items()}
        self._runs.append(_Run(len(rows), records_at, items_at))

    def window_sizes(self) -> np.ndarray:
        """Return the number of rows in each window. There are as many windows as runs."""
        sizes = np.zeros(len(self._runs), np.int64)
        for run in self._runs:
            sizes += np.diff(np.arange(len(sizes) + 1) * run.rows // len(sizes))
        return sizes

    def window(self, index: int) -> Rows:
        """Read one window, which is the `index`-th slice of every run."""
        count = len(self._runs)
        slices = ((run, run.rows * index // count, run.rows * (index + 1) // count) for run in self._runs)
        return Rows.join([self._slice(run, start, stop) for run, start, stop in slices if start < stop])

    def _slice(self, run: _Run, start: int, stop: int) -> Rows:
        records = self._read(run.records_at, self._record_dtype, start, stop - start)
        bags = {}
        for position, dtype in self._item_dtypes.items():
            lengths = records[f"lengths {position}"]
            first = int(records[f"starts {position}"][0])
            bags[position] = self._read(run.items_at[position], dtype, first, int(lengths.sum())), lengths
        return Rows({name: records[name] for name in self._fields}, bags)

    def _write(self, array: np.ndarray) -> int:
        """Append the array to the file, and return the offset at which it starts."""
        offset = self._file.tell()
        try:
            self._file.write(array.view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"{tempfile.gettempdir()}: cannot keep the rows there for shuffling ({error.strerror}); set "
                "TMPDIR to a folder with more room, or shuffle in memory alone with the setting `streaming`"
            ) from None
        return offset

    def _read(self, offset: int, dtype: np.dtype, first: int, count: int) -> np.ndarray:
        # A memory map is avoided, because its pages would count towards the process's memory.
        data = os.pread(self._file.fileno(), count * dtype.itemsize, offset + first * dtype.itemsize)
        return np.frombuffer(data, dtype, count)
