"""What is checked and decided before training, so that a mistake costs no time and no earlier run."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batches import Events, Schema, Source
from batches.errors import listed
from batches.files.joins import SideTable, side_tables
from batches.files.location import Location, is_url
from batches.fit.drift import no_match
from batches.fit.growth import grown
from trainpipe import checkpoint
from trainpipe.comm import ranks
from trainpipe.job.inputs.data import Data, Files, open_files, readers_of, split_data, with_counted_time
from trainpipe.job.inputs.event_data import EventData, read_event_data
from trainpipe.job.inputs.known_rows import KnownRows
from trainpipe.job.planning.columns import check_trainable, encoding_of, find_schema
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.reporting.checks import check_held_out, count_matches, split_notes
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import with_defaults_for


@dataclass(frozen=True)
class Plan:
    """All that a rank needs to train. `warnings` and `notes` are those known beforehand."""

    settings: Settings
    data: Data | EventData
    schema: Schema
    fingerprint: str
    folder: RunFolder | None
    resume: bool
    reuses_folder: bool
    trace: Path | None
    warnings: list[str]
    notes: list[str]
    sides: list[SideTable]
    matches: list[dict[str, Any]]  # for each side table, the rows that it lacks
    known_rows: KnownRows | None = None

    @contextmanager
    def open_folder(self) -> Iterator[None]:
        """On one rank only, for as long as the run lasts."""
        if self.folder is None:
            yield
            return
        with self.folder.locked():
            self.folder.check_free(self.reuses_folder)  # again: a run may have come since the plan was made
            if self.resume:
                self.folder.write_settings(self.settings, self.fingerprint)
            else:
                self.folder.start(self.settings, self.fingerprint)
                self.schema.save(self.folder.path)
                for index, side in enumerate(self.sides):
                    side.save(self.folder.side_file(index), self.schema)
                if self.known_rows is not None:
                    self.known_rows.save(self.folder.known_rows)
                if isinstance(self.data, EventData):
                    self.data.events.save(self.folder.path)
            yield

    def replica(self) -> tuple[int, int]:
        """This rank's replica, and how many there are. The stages of one replica read the same rows."""
        replicas = self.settings.ranks // self.settings.stages
        return ranks.rank() % replicas, replicas


def make_plan(
    settings: Settings, folder: RunFolder | None, resume: bool, overwrite: bool, trace: str | None
) -> Plan:
    """Under a launcher, every rank calls it and reads a part of the data."""
    if resume and overwrite:
        raise JobError("--resume continues a run and --overwrite discards it; give one of them")
    trace_file = _trace_file(trace, folder)
    reuses_folder = overwrite or resume
    if folder is not None:
        folder.check_free(reuses_folder)
    if resume and folder is not None and not folder.checkpoints.exists():
        if folder.model.exists():
            raise JobError(f"{folder.path}: the run has finished, and its checkpoints are gone")
        resume = False  # killed before it saved anything
    resumed = folder if resume else None

    earlier = None if resume or settings.init is None else RunFolder(settings.init)
    known = resumed or earlier
    schema = None if known is None else Schema.load(known.path)

    named = _open_files(settings, known, resume)
    files = named.apart() if resumed is None else _files_of_run(resumed, named)
    readers = readers_of(settings)
    matches = count_matches(files.training, readers)
    data: Data | EventData
    known_rows = None
    if settings.next_item:
        schema, data = _events(settings, files.training, schema, known, resume)
        settings = data.settled(settings)
    elif resumed is not None and schema is not None:
        data = split_data(settings, files)
        data, _ = KnownRows.load(resumed.known_rows).held_out_without_them(data, schema, readers)
    else:
        settings = with_counted_time(settings, files.training)
        schema, data, known_rows = _rows(settings, files, earlier, schema)
        if folder is not None:
            known_rows = known_rows.with_own(files.training, data.learned, schema, readers)
    settings = with_defaults_for(schema, settings)

    warnings = schema.warnings + _overlap_warnings(files)
    warnings += [no_match(*match.values()) for match in matches if match["unmatched"]]
    if earlier is not None and checkpoint.latest(earlier.checkpoints) is None:
        warnings.append(f"{earlier.path.name} has no checkpoint left, so the optimizers start anew")
    for role, source in (("validation", files.validation), ("test", files.test)):
        if source is not None:
            warnings += [f"in the {role} file, {text}" for text in check_held_out(source, schema, readers)]
    if settings.ranks > 1:  # once, instead of on each rank for itself
        for source in filter(None, (files.training, files.validation, files.test)):
            readers.find_segments(source)
    return Plan(
        _located(settings),
        data,
        schema,
        files.fingerprint(),
        folder,
        resume,
        reuses_folder,
        trace_file,
        warnings,
        _left_out_notes(named, files) + split_notes(settings, schema, files.training.parts[0].names),
        side_tables(files.training),
        matches,
        known_rows,
    )


def _rows(
    settings: Settings, files: Files, earlier: RunFolder | None, schema: Schema | None
) -> tuple[Schema, Data, KnownRows]:
    """Split a new run's labelled rows and fit its schema. With --init, `schema` is the `earlier` run's."""
    readers = readers_of(settings)
    data = split_data(settings, files)
    if earlier is None or schema is None:
        schema = find_schema(settings, files.training, data.learned, readers)
        check_trainable(schema, files.training)
        return schema, data, KnownRows()

    known_rows = KnownRows.load(earlier.known_rows).for_the_next_run()
    data, moved = known_rows.held_out_without_them(data, schema, readers)
    schema = grown(schema, files.training, data.learned, encoding_of(settings), readers)
    if files.fingerprint() == earlier.read_settings()[1]:
        schema.warnings.append(f"nothing is new: {earlier.path.name} has trained on these very files")
    if moved:
        schema.notes.append(f"{moved:,} rows are not held out, because an earlier run has trained on them")
    if not known_rows.complete:
        schema.notes.append(
            f"{earlier.path.name} has no record of some rows that it trained on; if these files repeat any, "
            "the score is too good"
        )
    return schema, data, known_rows


def _open_files(settings: Settings, known: RunFolder | None, resume: bool) -> Files:
    """A run has its own copy of each side table. A resume reads those, and --init those not given anew."""
    if known is None:
        return open_files(settings)
    stored = known.side_tables()
    needed = [name for side in stored for name in side.columns]
    return open_files(dataclasses.replace(settings, join=()) if resume else settings, stored, needed)


def _events(
    settings: Settings, source: Source, schema: Schema | None, known: RunFolder | None, resume: bool
) -> tuple[Schema, EventData]:
    earlier = None if known is None or schema is None else (schema, Events.load(known.path, schema))
    if resume and earlier is not None:
        return earlier[0], EventData.of(earlier[1], settings)
    return read_event_data(settings, source, readers_of(settings), earlier)


def _files_of_run(folder: RunFolder, named: Files) -> Files:
    """The files that the run began with."""
    fingerprint = folder.read_settings()[1]
    # Runs of format version 1 trained on a test file that lay among the others, and must keep their rows.
    if named.fingerprint() == fingerprint:
        return named
    if len(named.doubled()) < len(named.training.locations) and named.apart().fingerprint() == fingerprint:
        return named.apart()
    raise JobError(f"cannot resume: {named.training.name} is not the data that the run began with")


def _overlap_warnings(files: Files) -> list[str]:
    found = []
    if doubled := files.doubled():
        found.append(f"this run began by training on {_names(doubled)}, so its score is too good; train anew")
    if files.validation is not None and Files(files.validation, None, files.test).doubled():
        found.append(
            "the test rows also validate, so they choose the weights and the score is a little too good"
        )
    return found


def _left_out_notes(named: Files, files: Files) -> list[str]:
    if not named.doubled() or files.doubled():
        return []
    return [f"{_names(named.doubled())}: held out, so left out of the training files"]


def _names(files: list[Location]) -> str:
    return listed([os.path.basename(file.name) for file in files])


def _located(settings: Settings) -> Settings:
    """A resume may start from another directory."""
    return dataclasses.replace(
        settings,
        data=tuple(map(_absolute, settings.data)),
        join=tuple(map(_absolute, settings.join)),
        init=settings.init and _absolute(settings.init),
        cache_folder=settings.cache_folder and _absolute(settings.cache_folder),
        test=settings.test and _absolute(settings.test),
        validation=_absolute(settings.validation_file) if settings.validation_file else settings.validation,
    )


def _absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def _trace_file(trace: str | None, folder: RunFolder | None) -> Path | None:
    if trace == "" and folder is None:
        raise JobError("--trace needs --out, or a name of its own: --trace FILE.json")
    if trace and not (parent := Path(trace).parent).is_dir() and not (folder and parent == folder.path):
        raise JobError(f"{parent}: no such folder for the trace")
    if trace == "" and folder is not None:
        return folder.trace
    return Path(trace) if trace else None
