"""Reads the data of `trainpipe train` and makes the job's plan, which every rank then starts from.

All that can be checked is checked here, before training begins and before the output folder is touched. So a
mistake wastes no time, and destroys no earlier run.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batches import Schema, Source
from batches.errors import listed
from batches.files.joins import SideTable, side_tables
from batches.files.location import Location, is_url
from batches.fit.drift import no_match
from batches.fit.growth import grown
from trainpipe import checkpoint
from trainpipe.checkpoint.storage import AnyPath, as_path
from trainpipe.comm import ranks
from trainpipe.job.inputs.data import Data, Files, open_files, readers_of, split_data, with_numeric_time
from trainpipe.job.inputs.event_data import EventData, read_event_data
from trainpipe.job.inputs.known_rows import KnownRows
from trainpipe.job.planning.columns import check_trainable, encoding_of, find_schema
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.reporting.checks import check_held_out, count_matches, split_notes
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.runs.transfer import uploading
from trainpipe.job.training.network import with_defaults_for


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What every rank of any job starts from, whether that trains on given files or watches a folder.

    Attributes:
        schema: How each column of the data is encoded for the model.
        fingerprint: A hash of the data, which tells whether a resumed run has been given the same.
        reuses_folder: Whether the user has allowed the folder to hold a run already.
        warnings: The reasons to doubt the score that are known before training.
        notes: The other remarks for the user that are known before training.
        sides: The side tables, such as one of users, that --join adds to the rows of the data.
        known_rows: The rows that this run and those before it train on, if it is to keep a record of them.
    """

    settings: Settings
    schema: Schema
    fingerprint: str
    folder: RunFolder | None
    resume: bool
    reuses_folder: bool
    warnings: list[str]
    notes: list[str]
    sides: list[SideTable]
    known_rows: KnownRows | None = None

    @contextmanager
    def open_folder(self) -> Iterator[None]:
        """Claim the run's folder and write what describes the run. One rank stays inside while it lasts."""
        if self.folder is None:
            yield
            return
        # This checks the folder again, because another run may have come since the plan was made.
        with self.folder.claimed(self.reuses_folder):
            if self.resume:
                self.folder.write_settings(self.settings, self.fingerprint)
            else:
                self.folder.start(self.settings, self.fingerprint)
                self.folder.write_side_tables(self.sides, self.schema)
                with uploading(self.folder.path) as local:
                    self.save_inputs(local)
            yield

    def save_inputs(self, local: Path) -> None:
        """Write what the run has learned about its data into a local folder."""
        assert self.folder is not None
        self.schema.save(local)
        if self.known_rows is not None:
            self.known_rows.save(local / self.folder.known_rows.name)

    def replica(self) -> tuple[int, int]:
        """Return the number of this rank's copy of the model, and how many copies there are.

        With --stages, several ranks hold one copy between them, and they all read the same rows.
        """
        replicas = self.settings.ranks // self.settings.stages
        return ranks.rank() % replicas, replicas


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    """The setup of a job that trains on given files.

    Attributes:
        trace: The file to write a timeline to.
        matches: For each side table, how many rows of the data have no match in it.
    """

    data: Data | EventData
    trace: AnyPath | None
    matches: list[dict[str, Any]]

    def save_inputs(self, local: Path) -> None:
        super().save_inputs(local)
        if isinstance(self.data, EventData):
            self.data.events.save(local)


def check_reuse(folder: RunFolder | None, resume: bool, overwrite: bool) -> bool:
    """Return whether the folder may hold a run already. Raise a JobError if it may not, and does."""
    if resume and overwrite:
        raise JobError("--resume continues a run and --overwrite discards it; give one of them")
    if folder is not None:
        folder.check_free(overwrite or resume)
    return overwrite or resume


def make_plan(
    settings: Settings, folder: RunFolder | None, resume: bool, overwrite: bool, trace: str | None
) -> Plan:
    """Read the data, and return the job's plan. Under a launcher, every rank calls this and reads a part."""
    trace_file = _trace_file(trace, folder)
    reuses_folder = check_reuse(folder, resume, overwrite)
    if resume and folder is not None and not folder.checkpoints.exists():
        if folder.model.exists():
            raise JobError(f"{folder.path}: the run has finished, and its checkpoints are gone")
        resume = False  # The run was killed before it saved anything.
    resumed = None
    earlier = None
    if resume:
        resumed = folder
    elif settings.init is not None:
        earlier = RunFolder(settings.init)
    stored_run = resumed or earlier
    schema = None
    if stored_run is not None:
        schema = stored_run.read_schema()

    named_files = _open_files(settings, stored_run, resume)
    if resumed is None:
        files = named_files.without_held_out()
    else:
        files = _files_of_run(resumed, named_files)
    readers = readers_of(settings)
    matches = count_matches(files.training, readers)
    data: Data | EventData
    known_rows = None
    if settings.next_item:
        schema, data = _read_events(settings, files.training, schema, stored_run, resume)
        settings = data.with_defaults(settings)
    elif resumed is not None and schema is not None:
        data = split_data(settings, files)
        data, _ = KnownRows.of_run(resumed).held_out_without_them(data, schema, readers)
    else:
        settings = with_numeric_time(settings, files.training)
        schema, data, known_rows = _split_labelled_rows(settings, files, earlier, schema)
        if folder is not None:
            known_rows = known_rows.with_this_run(files.training, data.learned, schema, readers)
    settings = with_defaults_for(schema, settings)

    warnings = schema.warnings + _overlap_warnings(files)
    warnings += [no_match(*match.values()) for match in matches if match["unmatched"]]
    if earlier is not None:
        warnings += warnings_about(earlier)
    for role, source in (("validation", files.validation), ("test", files.test)):
        if source is not None:
            warnings += [f"in the {role} file, {text}" for text in check_held_out(source, schema, readers)]
    if settings.ranks > 1:  # Otherwise each rank would scan the files for itself.
        for source in filter(None, (files.training, files.validation, files.test)):
            readers.find_segments(source)
    notes = _left_out_notes(named_files, files) + split_notes(settings, schema, files.training.parts[0].names)
    return Plan(
        settings=with_absolute_paths(settings),
        schema=schema,
        fingerprint=files.fingerprint(),
        folder=folder,
        resume=resume,
        reuses_folder=reuses_folder,
        warnings=warnings,
        notes=notes,
        sides=side_tables(files.training),
        known_rows=known_rows,
        data=data,
        trace=trace_file,
        matches=matches,
    )


def warnings_about(earlier: RunFolder) -> list[str]:
    """Return the warnings about the earlier run that --init names."""
    if checkpoint.latest(earlier.checkpoints) is None:
        return [f"{earlier.path.name} has no checkpoint left, so the optimizers start anew"]
    return []


def _split_labelled_rows(
    settings: Settings, files: Files, earlier: RunFolder | None, schema: Schema | None
) -> tuple[Schema, Data, KnownRows]:
    """Split a new run's labelled rows and fit its schema. With --init, `schema` is the `earlier` run's."""
    readers = readers_of(settings)
    data = split_data(settings, files)
    if earlier is None or schema is None:
        schema = find_schema(settings, files.training, data.learned, readers)
        check_trainable(schema, files.training)
        return schema, data, KnownRows()

    known_rows = KnownRows.of_run(earlier).for_the_next_run()
    data, moved = known_rows.held_out_without_them(data, schema, readers)
    schema = grown(schema, files.training, data.learned, encoding_of(settings), readers)
    _, earlier_fingerprint = earlier.read_settings()
    if files.fingerprint() == earlier_fingerprint:
        schema.warnings.append(f"nothing is new: {earlier.path.name} has trained on these very files")
    if moved:
        schema.notes.append(f"{moved:,} rows are not held out, because an earlier run has trained on them")
    if not known_rows.complete:
        schema.notes.append(
            f"{earlier.path.name} has no record of some rows that it trained on; if these files repeat any, "
            "the score is too good"
        )
    return schema, data, known_rows


def _open_files(settings: Settings, stored_run: RunFolder | None, resume: bool) -> Files:
    """Open the job's files. A resume joins the run's own side tables, and --init those not given anew."""
    if stored_run is None:
        return open_files(settings)
    stored = stored_run.side_tables()
    needed = [name for side in stored for name in side.columns]
    if resume:
        settings = dataclasses.replace(settings, join=())
    return open_files(settings, stored, needed)


def _read_events(
    settings: Settings, source: Source, schema: Schema | None, stored_run: RunFolder | None, resume: bool
) -> tuple[Schema, EventData]:
    """Read a next-item job's events. A resumed run has its own, and --init adds to the earlier run's."""
    earlier = None
    if stored_run is not None and schema is not None:
        earlier = (schema, stored_run.read_events(schema))
    if resume and earlier is not None:
        return earlier[0], EventData.of(earlier[1], settings)
    return read_event_data(settings, source, readers_of(settings), earlier)


def _files_of_run(folder: RunFolder, named_files: Files) -> Files:
    """Return the files that the run began with, or raise a JobError if the named files are others."""
    _, fingerprint = folder.read_settings()
    # Runs of format version 1 trained on a test file that lay among the others, and must keep their rows.
    if named_files.fingerprint() == fingerprint:
        return named_files
    some_file_trains = len(named_files.also_held_out()) < len(named_files.training.locations)
    if some_file_trains and named_files.without_held_out().fingerprint() == fingerprint:
        return named_files.without_held_out()
    raise JobError(f"cannot resume: {named_files.training.name} is not the data that the run began with")


def _overlap_warnings(files: Files) -> list[str]:
    """Return a warning for each way in which the training, validation and test files overlap."""
    warnings = []
    if overlap := files.also_held_out():
        warnings.append(
            f"this run began by training on {_names(overlap)}, so its score is too good; train anew"
        )
    if files.validation is None:
        return warnings
    # The same search, with the validation files in the place of the training files, finds those that test.
    if Files(training=files.validation, validation=None, test=files.test).also_held_out():
        warnings.append(
            "the test rows also validate, so they choose the weights and the score is a little too good"
        )
    return warnings


def _left_out_notes(named_files: Files, files: Files) -> list[str]:
    """Return a note if some of the named training files do not train, because they validate or test."""
    if not named_files.also_held_out() or files.also_held_out():
        return []
    return [f"{_names(named_files.also_held_out())}: held out, so left out of the training files"]


def _names(files: list[Location]) -> str:
    return listed([os.path.basename(file.name) for file in files])


def with_absolute_paths(settings: Settings) -> Settings:
    """Return the settings with absolute paths, because a resume may start from another directory."""
    return settings.with_files(_absolute)


def _absolute(path: str) -> str:
    if is_url(path):
        return path
    return os.path.abspath(os.path.expanduser(path))


def _trace_file(trace: str | None, folder: RunFolder | None) -> AnyPath | None:
    """Return where the trace goes. An empty name stands for a bare --trace, and so for the run's folder."""
    if trace is None:
        return None
    if trace == "":
        if folder is None:
            raise JobError("--trace needs --out, or a name of its own: --trace FILE.json")
        return folder.trace
    file = as_path(trace)
    if isinstance(file, Path) and not file.parent.is_dir() and not (folder and file.parent == folder.path):
        raise JobError(f"{file.parent}: no such folder for the trace")
    return file
