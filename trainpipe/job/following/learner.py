"""Evaluates the model on a new file, trains on it and publishes a checkpoint, on every rank.

This is the work of `trainpipe train --follow`, which watches a folder for new files. To *publish* a
checkpoint is to save it in the run's folder, where an inference server can load it. A *slice* is the rows
that train between two checkpoints, and the *ledger* (ledger.py) records which rows have trained.

A file trains in slices, and most files are a single slice. A slice either ends in a checkpoint that has both
the new weights and the ledger's record of the slice, or it leaves no trace:

- If the process is killed or gets SIGTERM, the next start loads the last checkpoint and repeats the slice.
- If the file changes or cannot be read, the run loads the last checkpoint and comes back to the file later.

A slice's random numbers follow from the seed and the step, so it gives the same weights each time.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np
import torch

import trainpipe
from batches import Source
from batches.errors import DataError
from batches.files.joins import SideTable
from batches.files.location import Location
from batches.loading.encode import Encoder
from trainpipe import checkpoint
from trainpipe.comm import ranks
from trainpipe.errors import RankError
from trainpipe.job.following import changes
from trainpipe.job.following.arrivals import Arrival
from trainpipe.job.following.history import History, main_metrics
from trainpipe.job.following.joins import with_fresh_tables
from trainpipe.job.following.ledger import Content, InitRunRows, Ledger
from trainpipe.job.following.slices import selection_of
from trainpipe.job.following.start import (
    FollowPlan,
    ProgressDisplay,
    broadcast_from_rank_0,
    open_with_sides,
)
from trainpipe.job.inputs.data import Data, Selection, readers_of
from trainpipe.job.inputs.known_rows import row_hashes
from trainpipe.job.planning.plan import Setup
from trainpipe.job.planning.settings import JobError
from trainpipe.job.reporting.checks import check_held_out
from trainpipe.job.runs.folder import RunFolder, check_version
from trainpipe.job.training.rank import check_only_writer
from trainpipe.job.training.tasks import LabelTask
from trainpipe.job.training.warm_start import warm_start
from trainpipe.pipeline import Pipeline
from trainpipe.trainer import Callback, Trainer

_VERSION = 1  # This is the version of what a checkpoint's `extra` holds.
_KEPT_CHECKPOINTS = 2
_STEPS_IN_A_SLICE = 2048  # --checkpoint-every overrides this.


class Stopped(Exception):
    """Some rank has been asked to stop. All ranks raise this at the same point."""


class Learner:
    """The model in training, with the `ledger` of what it has learned and the `history` of its metrics.

    Every rank makes the same calls.
    """

    ledger: Ledger
    history: History

    def __init__(self, plan: FollowPlan, pipeline: Pipeline, display: ProgressDisplay) -> None:
        assert plan.folder is not None and plan.known_rows is not None
        self._plan = plan
        self._folder = plan.folder
        self._pipeline = pipeline
        self._display = display
        self._readers = readers_of(plan.settings)
        self._side_tables = plan.sides
        # The ledger has only files that some --follow run has trained on. If --init names an ordinary run,
        # the rows that it has trained on are recognised by their hashes instead.
        self._rows_of_init_run = InitRunRows(plan.known_rows.of_earlier_runs)
        self._is_asked_to_stop = False
        self._has_unsaved_changes = False  # This is True from the start of a slice until its checkpoint.
        if plan.resume:
            self._load_checkpoint()
        else:
            self._begin()

    def _begin(self) -> None:
        """Publish the first checkpoint, from which a server can start and to which the run can go back."""
        settings = self._plan.settings
        self.ledger = Ledger()
        baseline = changes.first_baseline(self._plan.schema, is_trained=settings.init is not None)
        self.history = History(figures=[baseline])
        if settings.init is not None:
            extra = warm_start(self._pipeline, RunFolder(settings.init))
            if extra is not None:  # The earlier run has followed a folder too, and perhaps this one.
                self.ledger, _ = _unpacked(extra, RunFolder(settings.init))
        self.history.ids = self._id_counts("rows").total()
        self._publish()

    def _load_checkpoint(self) -> None:
        """Go back to the last checkpoint's weights, ledger and history."""
        extra = checkpoint.load(self._pipeline, self._folder.checkpoints, position=False)
        self.ledger, self.history = _unpacked(extra, self._folder)
        self._has_unsaved_changes = False

    def _publish(self) -> None:
        self.ledger.forget(broadcast_from_rank_0(self._outdated_records))
        check_only_writer(self._folder)
        # The ranks' clocks differ, and so do the times in their histories. All store rank 0's.
        history = broadcast_from_rank_0(self.history.as_json)
        extra = {"version": _VERSION, "ledger": self.ledger.as_tensor(), "history": history}
        checkpoint.save(
            self._pipeline, self._folder.checkpoints, incremental=True, keep=_KEPT_CHECKPOINTS, extra=extra
        )
        self._has_unsaved_changes = False

    def _outdated_records(self) -> list[int]:
        """Return the indices of the ledger's records to forget, which are of files that have long gone."""
        arrivals = self._plan.arrivals
        # A folder that is out of reach still has its files, and they must not train again when it is back.
        if arrivals.problem is not None or not arrivals.present:
            return []
        return self.ledger.outdated(arrivals.present)

    def request_stop(self) -> None:
        """Make all ranks raise Stopped soon. One rank may call this alone, also from a signal handler."""
        self._is_asked_to_stop = True
        self._pipeline.request_stop()

    def stop_if_asked(self) -> None:
        """Raise Stopped on all ranks if any of them has called `request_stop`."""
        if any(ranks.gather(self._is_asked_to_stop)):
            raise Stopped

    def renew_side_tables(self) -> None:
        """Reload the side tables, which are the files of --join. If that fails, the old ones stay."""
        renewed: list[SideTable] = []

        def read() -> None:
            renewed[:] = with_fresh_tables(self._side_tables, self._plan.schema, self._plan.settings)

        def store() -> None:
            if ranks.rank() == 0:
                self._folder.write_side_tables(renewed, self._plan.schema)

        try:
            self._readers.on_every_rank(read)
            self._readers.on_every_rank(store)
        except DataError as error:
            self._display.warn([f"the side tables stay as they were: {error}"])
        else:
            self._side_tables = renewed

    def learn(self, arrival: Arrival) -> str | None:
        """Train on the file's new rows. Return None on success, and otherwise the reason for giving up."""
        reason = None
        peer_error = None  # If one rank's loader raises, the others get a RankError about that.
        try:
            self._learn(arrival)
        except DataError as error:
            reason = str(error)
        except RankError as error:
            peer_error = error
        # If a rank has died, this raises again.
        reason = next(filter(None, ranks.gather(reason)), None)
        if reason is None and peer_error is not None:
            raise peer_error
        if self._has_unsaved_changes:
            self._load_checkpoint()
        return reason

    def _learn(self, arrival: Arrival) -> None:
        settings = self._plan.settings
        schema = self._plan.schema
        source = self._open(arrival.location)
        _, hashes = row_hashes(source, chosen=None, schema=schema, readers=self._readers)
        content = Content(arrival, hashes)
        trained = self.ledger.trained_part(content)
        is_new = ~self._rows_of_init_run.among(content.hashes)
        is_new[: trained.rows] = False
        if not is_new.any():
            _check_unchanged(arrival)
            self.ledger.record(content, len(content))
            self._display.say(f"{arrival.name} has no row that has not trained already.")
            return
        if trained.last_row_was_partial:
            self._display.warn([f"{arrival.name}: row {trained.rows:,} trained before it was complete"])
        if not trained.stopped_midway:  # Otherwise the file was evaluated before its first slice.
            self._evaluate_and_check_drift(arrival, source, is_new)
            if not is_new.all():
                self._display.say(f"{arrival.name}: {(~is_new).sum():,} of its rows have trained already.")

        steps = settings.checkpoint_every or _STEPS_IN_A_SLICE
        rows_in_a_slice = steps * settings.grad_accum * settings.batch_size
        for start in range(trained.rows, len(content), rows_in_a_slice):
            rows = range(start, min(start + rows_in_a_slice, len(content)))
            new_ids = self._train(source, is_new, rows)
            _check_unchanged(arrival)
            entry = self.history.entry_of(arrival.name)
            is_last = rows.stop == len(content)
            if entry is not None:
                entry.new_ids += new_ids
                if is_last:
                    entry.test = self._test()
            self.ledger.record(content, rows.stop)
            self._publish()
            if not is_last:
                self._display.say(f"{arrival.name}: {rows.stop:,} of {len(content):,} rows have trained.")
                self.stop_if_asked()
            elif entry is not None:
                self._display.trained(entry, self.history)

    def _open(self, data: Location | str) -> Source:
        """Open a file on every rank. If that fails on one, it raises on all."""
        opened = []
        plan = self._plan
        self._readers.on_every_rank(
            lambda: opened.append(open_with_sides(data, plan.settings, plan.schema, self._side_tables))
        )
        return opened[0]

    def _evaluate_and_check_drift(self, arrival: Arrival, source: Source, is_new: np.ndarray) -> None:
        """Check every value of the new rows, evaluate them, and add the file to the history."""
        schema = self._plan.schema
        new_rows = selection_of(source, is_new, range(len(is_new)))
        columns = Encoder(schema, labelled=True).columns
        profile = self._readers.summarise(source, columns, lambda: changes.Profile(schema), new_rows.chosen)
        if not profile.rows:
            raise DataError(f"{arrival.location}: it has changed while it was read")
        unknown_before = self._id_counts("unknown")
        evaluation = self._evaluate(new_rows)
        unknown = self._id_counts("unknown")
        unknown.subtract(unknown_before)

        # Drift shows in the file's statistics, such as a column's share of missing values.
        statistics = list(profile.statistics(schema))
        if self.history.steps or self._plan.settings.init is not None:  # An untrained model knows no id.
            statistics += [
                *profile.unknown_shares(schema, unknown),
                *changes.auc_statistics(schema, evaluation),
            ]
        earlier_statistics = self.history.figures
        warnings = profile.warnings(schema) + changes.drift_warnings(schema, statistics, earlier_statistics)
        self._display.warn(f"in {arrival.name}, {text}" for text in warnings)
        self._has_unsaved_changes = True
        self.history.add(arrival.name, profile.rows, evaluation, statistics, warnings)

    def _evaluate(self, rows: Selection) -> dict[str, Any]:
        task = _task_on(rows, self._plan)
        return Trainer(self._pipeline, metrics=task.metrics).evaluate(task.test())

    def _test(self) -> dict[str, float]:
        """Return the metrics on the --test file. If that cannot be used, warn and return none."""
        if self._plan.settings.test is None:
            return {}
        try:
            source = self._open(self._plan.settings.test)
            check_held_out(source, self._plan.schema, self._readers)
        except (DataError, JobError) as error:
            self._display.warn([f"the test file was not scored: {error}"])
            return {}
        return main_metrics(self._evaluate(Selection(source)))

    def _train(self, source: Source, is_new: np.ndarray, rows: range) -> int:
        """Train once on the new ones among these rows, and return how many ids that added to the tables."""
        self._has_unsaved_changes = True
        if not (count := int(is_new[rows.start : rows.stop].sum())):
            return 0
        settings = self._plan.settings
        # The batches are of equal size, because a last one of a few rows would take a full step on them.
        batch_size = math.ceil(count / math.ceil(count / settings.batch_size))
        setup = dataclasses.replace(self._plan, settings=dataclasses.replace(settings, batch_size=batch_size))
        task = _task_on(selection_of(source, is_new, rows), setup)

        admitted_before = self._id_counts("admissions").total()
        seeds = np.random.SeedSequence([settings.seed, self.history.steps, ranks.rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        state = Trainer(self._pipeline, [_StopWhenAsked()]).fit(task.loaders.training, progress=False)
        if not all(math.isfinite(loss) for _, loss in state.losses):
            raise DataError(
                f"{source.name}: training on it diverges; look for extreme labels, or lower the rates"
            )
        self.history.rows += state.rows
        self.history.steps += state.step
        self.history.ids = self._id_counts("rows").total()
        return self._id_counts("admissions").total() - admitted_before

    def _id_counts(self, kind: str) -> Counter[str]:
        """Return a count of ids for each table with `ids="map"`, which adds a row for each new id.

        `kind` is "rows" for the ids that have a row now, "admissions" for those that have been given one so
        far, or "unknown" for those that were looked up and had none.
        """
        counts = trainpipe.id_counts(self._pipeline.model)
        return Counter({table: getattr(of_table, kind) for table, of_table in counts.items()})


class _StopWhenAsked(Callback):
    """Ends a slice without a checkpoint after SIGTERM, since the time left may not suffice for one."""

    def on_preempted(self, trainer: Trainer) -> None:
        raise Stopped


def _task_on(rows: Selection, setup: Setup) -> LabelTask:
    """Return a task whose training and test loaders both read all these rows, so that none is held out."""
    return LabelTask(setup, Data(train=rows, validation=None, test=rows, tested_on=""))


def _check_unchanged(arrival: Arrival) -> None:
    if not broadcast_from_rank_0(arrival.location.is_unchanged):
        raise DataError(f"{arrival.location}: it has changed while it was read")


def _unpacked(extra: Any, folder: RunFolder) -> tuple[Ledger, History]:
    """Return the ledger and the history in a checkpoint of this folder."""
    if not isinstance(extra, dict) or "ledger" not in extra:
        raise JobError(f"{folder.checkpoints}: its checkpoints are not those of a run that follows a folder")
    check_version(folder.checkpoints, extra["version"], _VERSION)
    return Ledger(extra["ledger"]), History.from_json(extra["history"])
