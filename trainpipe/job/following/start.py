"""Plans a `trainpipe train --follow` run: it finds the run's schema and its side tables (`--join`).

Such a run watches a folder, and trains on each new file. The schema says how each column is encoded. A
resumed run has its schema already, and one with `--init` takes the earlier run's. Any other waits for its
first files, and fits a schema on them. In each case the columns of ids get embedding tables with `ids="map"`,
which add a row for each new id.
"""

from __future__ import annotations

import dataclasses
import glob
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, cast

from batches import Schema, Source
from batches.columns import names
from batches.errors import DataError
from batches.files.joins import SideTable, completed, side_tables
from batches.files.location import without_secrets
from batches.loading.encode import Encoder
from trainpipe import checkpoint
from trainpipe.checkpoint.storage import as_path
from trainpipe.comm import ranks
from trainpipe.job.following.arrivals import Arrival, Arrivals
from trainpipe.job.following.history import History, ScoredFile
from trainpipe.job.following.joins import JoinedFiles, with_fresh_tables
from trainpipe.job.inputs.data import readers_of, with_joins
from trainpipe.job.inputs.known_rows import KnownRows
from trainpipe.job.planning.columns import admit_new_ids, check_trainable, find_schema
from trainpipe.job.planning.plan import Setup, check_reuse, warnings_about, with_absolute_paths
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.reporting.checks import check_held_out, count_matches
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import with_defaults_for

T = TypeVar("T")

_MOST_FIRST_FILES = 100  # Of a longer backlog, the schema is fitted on so many files from all over it.


class ProgressDisplay(Protocol):
    """The interface through which a --follow run reports its progress. Every rank makes these calls."""

    def say(self, text: str) -> None:
        """Show a remark about the run's progress."""

    def warn(self, texts: Iterable[str]) -> None:
        """Show these warnings."""

    def trained(self, file: ScoredFile, history: History) -> None:
        """Report that all of a file has trained, and that its checkpoint has been saved."""


@dataclass(frozen=True, kw_only=True)
class FollowPlan(Setup):
    """The setup of a --follow run, with what rank 0 has seen of its files so far."""

    arrivals: Arrivals
    joined_files: JoinedFiles


def plan_following(
    settings: Settings, folder: RunFolder, resume: bool, overwrite: bool, display: ProgressDisplay
) -> FollowPlan:
    """Return the run's plan. Under a launcher, every rank calls this."""
    reuses_folder = check_reuse(folder, resume, overwrite)
    # A run that was killed before its first checkpoint has trained on nothing.
    resume = resume and checkpoint.latest(folder.checkpoints) is not None
    settings = with_absolute_paths(settings)
    _check_folders(settings, folder)
    joined_files = JoinedFiles(settings, are_read=not resume)
    not_for_training = [*joined_files.patterns, *filter(None, [settings.test])]
    arrivals = Arrivals(settings.data, settings.settle, ignored=not_for_training)

    # The run keeps no record of the single rows that it trains on, which would grow without end.
    known_rows = KnownRows(complete=False)
    warnings = []
    if resume:
        schema = folder.read_schema()
        sides = folder.side_tables()
        known_rows = KnownRows.of_run(folder)
    elif settings.init is not None:
        earlier = RunFolder(settings.init)
        schema = dataclasses.replace(earlier.read_schema(), notes=[], warnings=[])
        admit_new_ids(schema, settings)
        sides = with_fresh_tables(earlier.side_tables(), schema, settings)
        known_rows = dataclasses.replace(KnownRows.of_run(earlier).for_the_next_run(), complete=False)
        warnings = warnings_about(earlier)
    else:
        schema, sides = _from_first_files(settings, arrivals, display)
    if settings.test is not None:
        check_held_out(open_with_sides(settings.test, settings, schema, sides), schema, readers_of(settings))
    return FollowPlan(
        settings=with_defaults_for(schema, settings),
        schema=schema,
        fingerprint="",
        folder=folder,
        resume=resume,
        reuses_folder=reuses_folder,
        warnings=schema.warnings + warnings,
        notes=[],
        sides=sides,
        known_rows=known_rows,
        arrivals=arrivals,
        joined_files=joined_files,
    )


def open_with_sides(data: object, settings: Settings, schema: Schema, sides: Sequence[SideTable]) -> Source:
    """Open a file, joined to those side tables that have columns which it lacks."""
    return completed(Source([data], **settings.reading), sides, Encoder(schema, labelled=True).columns)


def broadcast_from_rank_0(function: Callable[[], T]) -> T:
    """Call the function on rank 0 alone, and return its result on every rank."""
    result = None
    if ranks.rank() == 0:
        result = function()
    return cast(T, ranks.gather(result)[0])


def pause_between_looks(settings: Settings) -> float:
    """Return the seconds until the next look at the folder: a fifth of --settle, but from 0.05 to 1."""
    return min(max(settings.settle / 5, 0.05), 1.0)


def _check_folders(settings: Settings, folder: RunFolder) -> None:
    """Refuse a local folder that does not exist, and one in which the run would find its own files."""
    for name in settings.data:
        followed = as_path(name)
        inside = f"{folder.path}/".startswith(f"{followed}/")
        if isinstance(followed, Path):
            if not followed.exists() and not glob.has_magic(name):
                raise JobError(f"{followed}: no such folder to follow; make it first")
            inside = isinstance(folder.path, Path) and folder.path.resolve().is_relative_to(
                followed.resolve()
            )
        if inside:
            raise JobError(
                f"--out lies inside {followed}, so the run would follow its own files; move it out"
            )


def _from_first_files(
    settings: Settings, arrivals: Arrivals, display: ProgressDisplay
) -> tuple[Schema, list[SideTable]]:
    """Wait until the folder has files that a schema can be fitted on. Return that, and the side tables."""
    tried: list[Arrival] = []
    last_remark = None
    idle_since = time.monotonic()
    while True:
        files = broadcast_from_rank_0(lambda: arrivals.complete(is_done=lambda version: False))
        if files and [file.version for file in files] != [file.version for file in tried]:
            tried = files
            if (schema_and_sides := _fit_schema(settings, files, arrivals, display)) is not None:
                return schema_and_sides
        if arrivals.expects_more:
            idle_since = time.monotonic()
        idle = time.monotonic() - idle_since
        expects_more, problem, idle = ranks.gather((arrivals.expects_more, arrivals.problem, idle))[0]
        if not expects_more:
            if settings.max_wait is not None and idle >= settings.max_wait:
                raise JobError(f"{_name_of(settings)}: no file to start from has come within --max-wait")
            if (text := waiting_for(problem)) != last_remark:
                display.say(text)
                last_remark = text
        time.sleep(pause_between_looks(settings))


def waiting_for(problem: str | None) -> str:
    """Return the remark that the run waits, with the reason if the folder shows no file at all."""
    if problem is None:
        return "Waiting for files."
    return f"Waiting for files: {problem}."


def _fit_schema(
    settings: Settings, files: list[Arrival], arrivals: Arrivals, display: ProgressDisplay
) -> tuple[Schema, list[SideTable]] | None:
    """Fit a schema on the files that can be read. Return None if they do not hold enough to start from."""
    readers = readers_of(settings)

    def set_aside(file: Arrival, error: DataError) -> None:
        if arrivals.put_aside(file, str(error)):
            display.warn([f"set aside {file.name}: {error}"])

    columns = {}
    for file in files[:: math.ceil(len(files) / _MOST_FIRST_FILES)]:
        try:
            if its_columns := readers.on_every_rank(partial(_columns_of, file, settings))[0]:
                columns[file] = its_columns
        except DataError as error:
            set_aside(file, error)
    # A stray file must not decide which columns all others have to have.
    counts = Counter(columns.values())
    commonest_columns = max(counts, key=counts.__getitem__, default=None)
    usable = [file for file in columns if columns[file] == commonest_columns]

    while usable:
        try:
            log = Source([file.location for file in usable], **settings.reading)
            log.name = _name_of(settings)
            source = with_joins(log, settings.join, settings.reading)
            count_matches(source, readers)
            schema = find_schema(settings, source, rows=None, readers=readers)
        except DataError as error:
            blamed = [
                file for file in usable if str(error).startswith((f"{file.location}:", f"{file.location},"))
            ]
            if not blamed:
                raise
            set_aside(blamed[0], error)
            usable.remove(blamed[0])
            continue
        try:
            check_trainable(schema, source)
        except JobError as error:
            if schema.label is None:
                raise
            display.say(f"Too little to start from: {error}.")
            return None
        # The first files say nothing about how many ids will come, so no table is sized by them.
        for column in schema.inputs:
            column.hashed_rows = 0
        admit_new_ids(schema, settings)
        return schema, side_tables(source)
    return None


def _columns_of(file: Arrival, settings: Settings) -> frozenset[str]:
    """Return the names of the file's columns, or none if it has no row, as the log of a quiet hour may."""
    source = Source([file.location], **settings.reading)
    if not any(map(len, source.chunks(source.names[:1]))):
        return frozenset()
    return frozenset(map(names.key, source.names))


def _name_of(settings: Settings) -> str:
    return ", ".join(map(without_secrets, settings.data))
