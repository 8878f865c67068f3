"""Opens the files of a job that predicts a label, and decides which rows train, validate and test.

`open_files` turns the settings into sources, which read files as one table. It joins the side tables to them,
which are the files of `--join`, such as one of users. `split_data` divides the rows. No row is copied: each
part is a source together with a function that chooses its rows by their numbers.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batches import RandomSplit, Source, Split, join, synthetic_clicks
from batches.columns import names
from batches.columns.labels import find_targets
from batches.columns.schema import Column
from batches.errors import listed, shown
from batches.eventlog.times import as_time, time_columns
from batches.files.joins import SideTable, completed, side_tables
from batches.files.location import Location
from batches.loading.readers import Readers
from batches.splits.by_value import MarkedSplit, split_by_group, split_by_time
from trainpipe.comm import ranks
from trainpipe.job.planning.columns import guess_columns, split_names
from trainpipe.job.planning.settings import JobError, Settings

_TEST_EVERY = 10  # Without --test, one row in this many is held out for the test.
_FINGERPRINT_BYTES = 2**22  # A fingerprint reads this much at each end of a file.


class Selection(NamedTuple):
    """A source, and a function from its row numbers to a mask of the rows to use. None uses them all."""

    source: Source
    chosen: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass(frozen=True)
class Files:
    """The sources that the settings name. A validation or test source exists only if it has its own files."""

    training: Source
    validation: Source | None
    test: Source | None

    def also_held_out(self) -> list[Location]:
        """Return the training files that are also named as validation or test files."""
        held_out = {
            file.identity for source in (self.validation, self.test) if source for file in source.locations
        }
        return [file for file in self.training.locations if file.identity in held_out]

    def without_held_out(self) -> Files:
        """Return these sources with the validation and test files removed from the training files."""
        return replace(self, training=self.training.without(self.also_held_out()))

    def fingerprint(self) -> str:
        """Return a hash of the data, by which a resumed run notices that its files have changed.

        It covers each file's size, start and end. That is cheap for any size, and unlike a modification time
        it stays the same when a file is copied.
        """
        digest = hashlib.sha256()
        files = list(self.training.locations)
        if self.validation:
            files += self.validation.locations
        for file in files:
            digest.update(b"%d:" % file.size + file.read(0, _FINGERPRINT_BYTES))
            digest.update(file.read(max(file.size - _FINGERPRINT_BYTES, 0), _FINGERPRINT_BYTES))
        return digest.hexdigest()


@dataclass(frozen=True)
class Data:
    """The training, validation and test rows of a job. `tested_on` describes the test for the report.

    If it `refits`, the model trains on the validation rows too before it is tested.
    """

    train: Selection
    validation: Selection | None
    test: Selection
    tested_on: str
    refits: bool = False

    def learned(self, rows: np.ndarray) -> np.ndarray:
        """Return whether the finished model has trained on each of these rows of the training files."""
        assert self.train.chosen is not None
        trains = self.train.chosen(rows)
        if self.refits and self.validation is not None and self.validation.chosen is not None:
            trains = trains | self.validation.chosen(rows)
        return trains


def readers_of(settings: Settings) -> Readers:
    """Return the threads and ranks that share a pass over the data.

    The job plans before it starts the ranks of `--ranks`, so until then one thread stands in for each of
    them.
    """
    stand_ins = settings.ranks // ranks.world_size()
    if stand_ins == 1:
        return Readers(settings.workers, across_ranks=True)
    return Readers(stand_ins * max(settings.workers, 1), across_ranks=True)


def open_log(settings: Settings) -> Source:
    """Open the training files, or synthetic clicks if the settings name none."""
    return Source(settings.data or synthetic_clicks(), **settings.reading)


def with_joins(source: Source, joins: Sequence[str], reading: dict[str, Any]) -> Source:
    """Join side tables to the source. Each of `joins` is written `FILE` or `FILE:COLUMN`."""
    for text in joins:
        file, key = file_and_key(text)
        # A log's separator, if it had to be given, says little about a table that comes from elsewhere.
        table = Source(file, **reading | {"separator": None})
        if len(table.names) == 1 and reading.get("separator"):
            table = Source(file, **reading)
        source = join(source, table, key)
    return source


def tables_to_join(joins: Sequence[str], columns: Sequence[str], reading: dict[str, Any]) -> list[SideTable]:
    """Return the side tables that `with_joins` would add to a log of these columns."""
    log = Source({name: pa.array([], pa.string()) for name in columns})
    return side_tables(with_joins(log, joins, reading))


def file_and_key(text: str) -> tuple[str, str | None]:
    """Split `FILE:COLUMN` into its parts. The column is None if the colon belongs to a path or a URL."""
    file, colon, key = text.rpartition(":")
    names_a_key = colon and file and "/" not in key and not os.path.exists(text)
    if names_a_key:
        return file, key
    return text, None


def open_files(settings: Settings, stored: Sequence[SideTable] = (), needed: Sequence[str] = ()) -> Files:
    """Open the training, validation and test files, each with the side tables joined.

    `stored` are the side tables of an earlier run. They supply those of the `needed` columns that the files
    lack.
    """
    training = completed(with_joins(open_log(settings), settings.join, settings.reading), stored, needed)
    sides = side_tables(training)
    added = [name for side in sides for name in side.columns]

    def held_out(name: str | None) -> Source | None:
        if name is None:
            return None
        return completed(Source(name, **settings.reading), sides, added)

    return Files(training, held_out(settings.validation_file), held_out(settings.test))


def split_data(settings: Settings, files: Files) -> Data:
    """Divide the rows as `--split` says. A validation or test file replaces that part of the split."""
    split, tested_on = _split(settings, files.training)
    validation = None
    refits = False
    if settings.validation_share:
        validation = Selection(files.training, split.validate)
        refits = settings.refit and settings.split == "time"
    if files.validation is not None:
        validation = Selection(files.validation)

    test = Selection(files.training, split.test)
    if files.test is not None:
        test = Selection(files.test)
        tested_on = files.test.name.rstrip("/").rpartition("/")[2]
    return Data(Selection(files.training, split.train), validation, test, tested_on, refits)


def _split(settings: Settings, source: Source) -> tuple[Split | MarkedSplit, str]:
    """Return the split that the settings ask for, and a description of its test rows."""
    test_every = 0
    test = 0.0
    if settings.test is None:
        test_every = _TEST_EVERY
        test = 1 / _TEST_EVERY
    validation = settings.validation_share
    if settings.split == "tenth":
        return Split(test_every, validation), "every tenth row"
    if settings.split == "random":
        return RandomSplit(test_every, validation, settings.seed), "a random tenth of the rows"
    readers = readers_of(settings)
    if settings.split == "group":
        if settings.group is None:
            raise JobError("--split group needs --group, the column whose values stay whole")
        (group,) = names.match([settings.group], source.names, source.name)
        split = split_by_group(source, group, test, validation, settings.seed, readers)
        return split, f"a tenth of the values of {shown(group)}"
    columns = _time_columns(settings, source)
    order = "in the order of the data, which has no time"
    if columns:
        order = f"by {listed([column.name for column in columns])}"
    return split_by_time(source, columns, test, validation, readers), f"the last rows {order}"


def with_numeric_time(settings: Settings, source: Source) -> Settings:
    """Under --split time, fill in --time if the rows are ordered by plain numbers and not by dates."""
    if settings.split != "time" or settings.time or _time_columns(settings, source):
        return settings
    labels = [target.column for target in find_targets(source, settings.label)]
    return replace(settings, time=tuple(column.name for column in time_columns(source, others=labels)))


def _time_columns(settings: Settings, source: Source) -> list[Column]:
    """Return the columns that `--time` names, or else the log's one column of dates, if it has one."""
    # A time may order the rows and yet be kept from the model.
    schema = guess_columns(settings, source, readers_of(settings), honour_ignore=False).schema
    if settings.time:
        asked = names.match(split_names(settings.time, source), source.names, source.name)
        return [as_time(schema[name]) for name in asked]
    # A side table's times, such as a film's release, are not those of the rows.
    in_the_log = [column for column in schema.columns if column.name in source.parts[0].names]
    times = [column for column in in_the_log if column.kind == "timestamp"]
    if len(times) > 1:
        column_names = listed([column.name for column in times])
        raise JobError(f"{source.name}: {column_names} all hold times; name the one to split by with --time")
    return times
