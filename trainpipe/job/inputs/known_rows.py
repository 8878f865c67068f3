"""Remembers the labelled rows that a run has trained on, so that a later run does not test on them.

`trainpipe train --init RUN` goes on from an earlier run's weights. Daily exports often overlap, and a model
that is tested on rows it has trained on looks better than it is. So a run stores a hash of each row that it
trains on, and the next run takes those rows out of its validation and test sets.
"""

from __future__ import annotations

import math
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from batches import Schema, Source
from batches.columns.cells import read_value_hashes
from batches.columns.labels import read_labels
from batches.columns.schema import Column, Target
from batches.files.chunk import Chunk
from batches.files.joins import side_tables
from batches.loading.readers import Readers
from batches.loading.shares import Chooser
from batches.values.ids import mix
from trainpipe.job.inputs.data import Data, Selection
from trainpipe.job.planning.settings import JobError
from trainpipe.job.runs.folder import RunFolder, check_version
from trainpipe.job.runs.transfer import downloaded

_VERSION = 1
MOST_ROWS = 2**24  # A run remembers at most this many rows, the latest, in eight bytes each.
_STANDARD_ERRORS = 4  # A held-out set's matches must exceed those of chance by this much.


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class KnownRows:
    """Hashes of the features and labels of the rows that have been trained on, oldest first.

    `complete` is False once the record lacks any row, as it does beyond `MOST_ROWS`.
    """

    of_earlier_runs: np.ndarray = field(default_factory=_no_hashes)
    of_this_run: np.ndarray = field(default_factory=_no_hashes)
    complete: bool = True

    def save(self, path: Path) -> None:
        np.savez(
            path, version=_VERSION, earlier=self.of_earlier_runs, own=self.of_this_run, complete=self.complete
        )

    @classmethod
    def load(cls, path: Path) -> KnownRows:
        """Read the record. If the file is absent, as older versions wrote none, return an incomplete one."""
        if not path.exists():
            return cls(complete=False)
        try:
            with np.load(path) as stored:
                version = stored["version"]
                known = cls(stored["earlier"], stored["own"], bool(stored["complete"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise JobError(f"{path} is damaged: {error}") from None
        check_version(path, version, _VERSION)
        return known

    @classmethod
    def of_run(cls, folder: RunFolder) -> KnownRows:
        """Read the record in a run's folder, which may be behind a URL."""
        name = folder.known_rows.name
        with downloaded(folder.path, [name]) as local:
            return cls.load(local / name)

    def for_the_next_run(self) -> KnownRows:
        """Return the record that a later run starts with, in which all of these rows count as earlier."""
        hashes = np.concatenate([self.of_earlier_runs, self.of_this_run])
        return KnownRows(hashes[-MOST_ROWS:], complete=self.complete and len(hashes) <= MOST_ROWS)

    def with_this_run(self, source: Source, trained: Chooser, schema: Schema, readers: Readers) -> KnownRows:
        """Return a copy that has the `trained` rows as this run's, without those of earlier runs."""
        first = schema.rows - MOST_ROWS

        def latest(rows: np.ndarray) -> np.ndarray:
            return trained(rows) & (rows >= first)

        _, hashes = row_hashes(source, latest, schema, readers)
        of_this_run = hashes[~np.isin(hashes, self.of_earlier_runs)]
        return replace(self, of_this_run=of_this_run, complete=self.complete and first <= 0)

    def held_out_without_them(self, data: Data, schema: Schema, readers: Readers) -> tuple[Data, int]:
        """Take the rows that earlier runs trained on out of the validation and test sets.

        Return the new data and the number of rows taken out. Those that come from the training files are
        trained on instead. A set stays as it is if it has no more matches than chance would give.
        """
        if not len(self.of_earlier_runs):
            return data, 0
        hashes, counts = np.unique(self.of_earlier_runs, return_counts=True)
        # A log of few columns has equal rows that are different events. This estimates how often that is so.
        chance = float(counts[counts > 1].sum() / counts.sum())

        parts: dict[str, Selection] = {}
        train = data.train
        moved = 0
        for name, part in (("validation", data.validation), ("test", data.test)):
            if part is None:
                continue
            rows, hashes_of_part = row_hashes(part.source, part.chosen, schema, readers)
            known = rows[np.isin(hashes_of_part, hashes)]
            by_chance = chance * len(rows)
            if len(known) <= by_chance + _STANDARD_ERRORS * math.sqrt(by_chance * (1 - chance)):
                continue
            if len(known) == len(rows):
                raise JobError(
                    f"{part.source.name}: nothing is new; an earlier run trained on all {name} rows"
                )
            parts[name] = Selection(part.source, _Overridden(part.chosen, known, value=False))
            if part.source is train.source:
                train = Selection(train.source, _Overridden(train.chosen, known, value=True))
            moved += len(known)
        validation = parts.get("validation", data.validation)
        return replace(data, train=train, validation=validation, test=parts.get("test", data.test)), moved


@dataclass(frozen=True, eq=False)
class _Overridden:
    """A row filter that agrees with `chosen`, but answers `value` for the sorted row numbers in `rows`."""

    chosen: Chooser | None
    rows: np.ndarray
    value: bool

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        before = np.ones(len(rows), bool)
        if self.chosen is not None:
            before = self.chosen(rows)
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return np.where(self.rows[places] == rows, self.value, before)


def row_hashes(
    source: Source, chosen: Chooser | None, schema: Schema, readers: Readers
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the chosen rows in the source, and their hashes.

    Columns that are joined from a side table, such as of users or items, are not hashed: an event is still
    the same one after that table has been updated.
    """
    sides = side_tables(source)
    joined = {name for side in sides for name in side.columns}
    columns = [column.name for column in schema.inputs if column.name not in joined]
    keys = [side.key for side in sides if side.key not in joined and side.key not in columns]
    hashed = [schema[name] for name in columns] + [Column(key, "categorical", form="integer") for key in keys]
    needed = list(dict.fromkeys([*columns, *keys, *(target.column for target in schema.targets)]))
    summary = readers.summarise(source, needed, lambda: _Hashes(schema.targets, hashed), chosen)
    rows = np.concatenate(summary.rows)
    order = np.argsort(rows)
    return rows[order], np.concatenate(summary.hashes)[order]


class _Hashes:
    """A summary for `Readers.summarise` that collects the number and the hash of every row."""

    def __init__(self, targets: list[Target], columns: list[Column]) -> None:
        self._targets = targets
        self._columns = columns
        self.rows = [np.zeros(0, np.int64)]
        self.hashes = [_no_hashes()]

    def __getstate__(self) -> dict[str, object]:
        """Send only the results to other ranks, because `merge` needs nothing else."""
        return {"rows": self.rows, "hashes": self.hashes}

    def add(self, chunk: Chunk) -> None:
        # NaN has many bit patterns, so a missing label is hashed as a number that no real label is.
        labels = np.nan_to_num(read_labels(chunk, self._targets), nan=-np.pi)
        hashes = np.zeros(len(chunk), np.uint64)
        for label in labels.T:
            hashes = mix(hashes + label.astype(np.float64).view(np.uint64))
        for column in self._columns:
            hashes = mix(hashes + read_value_hashes(chunk, column))
        self.rows.append(chunk.rows)
        self.hashes.append(hashes)

    def merge(self, other: _Hashes) -> None:
        self.rows += other.rows
        self.hashes += other.hashes
