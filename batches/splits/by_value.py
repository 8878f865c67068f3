"""Splits rows by the values of a column, so that the test has the latest rows, or whole groups.

Each split gives every row a key. One pass over the data finds the two keys at which to cut, and a second
marks each row as training, validation or test. A pass fills a *summary*, an object with `add` for a chunk of
rows and `merge` for another thread's or rank's result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from batches.columns.cells import read_groups, read_order
from batches.columns.schema import Column
from batches.errors import DataError, listed, shown
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.fit.sketches import IdCounts, Sample
from batches.loading.readers import Readers
from batches.values.ids import Salt, row_keys

Keys = Callable[[Chunk], np.ndarray]

_SAMPLE_SIZE = 2**17
_MOST_VALIDATION_ROWS = 100_000  # Without a limit, a large log would spend most of its time validating.


@dataclass(frozen=True, eq=False)
class MarkedSplit:
    """A split with the methods of `Split`, which stores one bit a row for the test and one for validation."""

    test_bits: np.ndarray
    validation_bits: np.ndarray

    def test(self, rows: np.ndarray) -> np.ndarray:
        return _is_set(self.test_bits, rows)

    def validate(self, rows: np.ndarray) -> np.ndarray:
        return _is_set(self.validation_bits, rows)

    def train(self, rows: np.ndarray) -> np.ndarray:
        return ~(self.test(rows) | self.validate(rows))


def _is_set(bits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (bits[rows >> 3] >> (rows & 7)) & 1 == 1


def split_by_time(
    source: Source, columns: Sequence[Column], test: float, validation: float, readers: Readers
) -> MarkedSplit:
    """Return a split in which the latest rows test, and those before them validate.

    The most significant of `columns` comes first. With none, the rows' order is their time. Rows of one
    moment stay together, and a row without a time trains.
    """
    names = [column.name for column in columns] or source.names[:1]
    keys = partial(_times, columns=columns)
    sample = readers.summarise(source, names, partial(_TimeSample, keys)).sample.values()
    times, counts = np.unique(sample.reshape(-1, len(names)), axis=0, return_counts=True)
    moments = np.repeat(np.arange(len(times)), counts)
    if (cuts := cuts_among(moments, test, validation, _rows_in(source, readers))) is None:
        subject = "the rows have"
        if columns:
            subject = f"column {listed(names)} has"
        raise DataError(f"{source.name}: {subject} too few different times to split by; use --split random")
    never = np.full(len(names), np.inf)
    cut_times = [never, never]
    for index, cut in enumerate(cuts):
        if cut != np.inf:
            cut_times[index] = times[int(cut)]
    # A row's key is how many of the two cuts it has reached: 2 in the test, and 1 in the validation.
    passed = partial(_cuts_passed, times=keys, cuts=cut_times)
    return _marked(source, names, passed, cuts=(2, 1), readers=readers)


def split_by_group(
    source: Source, name: str, test: float, validation: float, seed: int, readers: Readers
) -> MarkedSplit:
    """Return a split that keeps each value of a column in one part. A hash with `seed` chooses the part."""
    keys = partial(_group_keys, name=name, seed=seed)
    groups = readers.summarise(source, [name], partial(_GroupCounts, keys)).counts
    if groups.complete:
        known = groups.ids.astype(np.float64)
    else:  # There are too many groups to list, and so their hashes are spread evenly.
        known = np.linspace(0, 2.0**64, _SAMPLE_SIZE)
    if (cuts := cuts_among(known, test, validation, _rows_in(source, readers))) is None:
        raise DataError(
            f"{source.name}: column {shown(name)} has {groups.distinct} different values, too few to split by"
        )
    return _marked(source, [name], keys, cuts, readers)


def _times(chunk: Chunk, columns: Sequence[Column]) -> np.ndarray:
    """Return the times as `[rows, columns]`.

    A missing value in any column but the first counts as earliest.
    """
    if not columns:
        return chunk.rows.astype(np.float64)[:, None]
    times = np.stack([read_order(chunk, column) for column in columns], axis=1)
    finer = times[:, 1:]
    finer[np.isnan(finer)] = -np.inf
    return times


def _cuts_passed(chunk: Chunk, times: Keys, cuts: list[np.ndarray]) -> np.ndarray:
    """Return how many of the cuts each row has reached."""
    row_times = times(chunk)
    passed = np.zeros(len(row_times))
    for cut in cuts:
        reached = np.isfinite(row_times[:, 0])
        # The comparison is lexicographic: the most significant column comes last, and so decides.
        for column, least in reversed(list(zip(row_times.T, cut, strict=True))):
            reached = (column > least) | ((column == least) & reached)
        passed += reached & np.isfinite(row_times[:, 0])
    return passed


def _group_keys(chunk: Chunk, name: str, seed: int) -> np.ndarray:
    return row_keys(read_groups(chunk, name), seed, Salt.SPLIT_OF_GROUPS)


def _rows_in(source: Source, readers: Readers) -> int:
    readers.find_segments(source)
    return sum(map(len, source.segments()))


def cuts_among(keys: np.ndarray, test: float, validation: float, rows: int) -> tuple[float, float] | None:
    """Return the smallest key of the test and that of the validation, or None if a part would be empty.

    `keys` must be sorted. `test` and `validation` are the shares to aim for, and `rows` is the size of the
    data.
    """
    validation = min(validation, _MOST_VALIDATION_ROWS / max(rows, 1))
    cuts = [np.inf]
    for share, parts_below in ((test, 1 + (validation > 0)), (validation, 1)):
        if not share:
            cuts.append(cuts[-1])
            continue
        remaining = keys[keys < cuts[-1]]
        values, starts = np.unique(remaining, return_index=True)
        # Each part below this cut must keep at least one key.
        values = values[parts_below:]
        starts = starts[parts_below:]
        if not len(values):
            return None
        cuts.append(values[np.argmin(np.abs(starts - (1 - share) * len(remaining)))])
    return cuts[1], cuts[2]


def _marked(
    source: Source, names: list[str], keys: Keys, cuts: tuple[float, float], readers: Readers
) -> MarkedSplit:
    """Read the columns once, and mark the rows whose keys reach the test's or the validation's cut."""
    summary = readers.summarise(source, names, partial(_SplitBits, keys, cuts, _rows_in(source, readers)))
    return MarkedSplit(*summary.bits)


class _TimeSample:
    """A summary that keeps a random sample of the rows' times."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.sample = Sample(_SAMPLE_SIZE)

    def add(self, chunk: Chunk) -> None:
        times = self._keys(chunk)
        known = np.isfinite(times[:, 0])
        self.sample.add(times[known], row_keys(chunk.rows[known], Salt.SAMPLE_OF_TIMES))

    def merge(self, other: _TimeSample) -> None:
        self.sample.merge(other.sample)


class _GroupCounts:
    """A summary that collects the distinct keys of the groups."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.counts = IdCounts(_SAMPLE_SIZE)

    def add(self, chunk: Chunk) -> None:
        self.counts.add(self._keys(chunk))

    def merge(self, other: _GroupCounts) -> None:
        self.counts.merge(other.counts)


class _SplitBits:
    """A summary that sets each row's bits for a MarkedSplit."""

    def __init__(self, keys: Keys, cuts: tuple[float, float], rows: int) -> None:
        self._keys = keys
        self._cuts = cuts
        self.bits = np.zeros((2, rows // 8 + 1), np.uint8)

    def add(self, chunk: Chunk) -> None:
        keys = self._keys(chunk).astype(np.float64)
        test = np.isfinite(keys) & (keys >= self._cuts[0])
        validation = np.isfinite(keys) & (keys >= self._cuts[1]) & ~test
        for bits, rows in zip(self.bits, (chunk.rows[test], chunk.rows[validation]), strict=True):
            np.bitwise_or.at(bits, rows >> 3, (1 << (rows & 7)).astype(np.uint8))

    def merge(self, other: _SplitBits) -> None:
        self.bits |= other.bits
