"""The parts of training that differ between a job that predicts labels and one that ranks the next item.

`rank.train` runs the same steps for both, and asks a `Task` for the batches, the metrics and the rule by
which to stop.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from batches import ClickLoader, HeldOutLoader, SequenceLoader
from batches.eventlog.evaluation import of_items
from batches.eventlog.sequences import learnable
from trainpipe.comm import ranks
from trainpipe.job.inputs.data import Data, Selection
from trainpipe.job.inputs.event_data import EventData
from trainpipe.job.planning.plan import Plan, Setup
from trainpipe.job.reporting.importance import column_importance
from trainpipe.job.training.refit import Refit
from trainpipe.metrics import NextItemMetrics, TaskMetrics
from trainpipe.metrics.lists.co_occurrence import rules_for
from trainpipe.metrics.lists.rules import Rule
from trainpipe.models.next_item import ITEMS, NextItemModel
from trainpipe.pipeline import Pipeline
from trainpipe.retrieval import Catalogue
from trainpipe.tables.adapters.wrappers import process_group, unwrap
from trainpipe.trainer import Callback, EarlyStopping, ReduceOnPlateau, Trainer

_EVALUATION_ROWS = 4096
# A basket is the items that one user took at one moment. Without a limit on them, a large log would spend
# most of its time validating.
_MOST_VALIDATION_BASKETS = 10_000
_MOST_TEST_BASKETS = 100_000
_RANKED_BY = "ndcg@10"


class Loaders(NamedTuple):
    """This rank's batches for the fit."""

    training: Any
    validation: Iterable[Any] | None


class Task(Protocol):
    """What `rank.train` needs to know about one kind of job. It calls the methods in this order."""

    loaders: Loaders
    epochs: int
    stopping: EarlyStopping
    callbacks: list[Callback]

    def metrics(self) -> Any:
        """Return the metrics for one evaluation, or None for the Trainer's own."""

    def fit_summary(self, trainer: Trainer) -> dict[str, Any]:
        """Return the number of `train_rows` and each column's `importance`, after the fit has ended."""

    def refit_on_validation(self) -> Refit | None:
        """Return the loaders with which the model learns the validation rows before its test, or None."""

    def test(self) -> Iterable[Any]:
        """Return the test's batches."""

    def refit_on_test(self) -> Refit | None:
        """Return the loaders with which the model learns the test rows before it is saved, or None."""


def task_of(plan: Plan, pipeline: Pipeline) -> Task:
    """Return the task that suits the plan's data."""
    if isinstance(plan.data, EventData):
        return NextItemTask(plan, plan.data, pipeline)
    return LabelTask(plan, plan.data)


class LabelTask:
    """The task of predicting one label or several for each row, such as a click or a rating."""

    def __init__(self, plan: Setup, data: Data) -> None:
        settings = plan.settings
        self._plan = plan
        self._data = data
        training = self._training_loader(data.train)
        self.loaders = Loaders(training, data.validation and self._loader(data.validation))
        self.epochs = settings.epochs
        self.stopping = EarlyStopping(patience=settings.patience, plateau_patience=settings.plateau_patience)
        self.callbacks: list[Callback] = []

    def _training_loader(self, selection: Selection) -> ClickLoader:
        # --batch-size counts the rows of all ranks, so that the number of ranks does not change the training.
        _, replicas = self._plan.replica()
        batch_size = math.ceil(self._plan.settings.batch_size / replicas)
        return self._loader(selection, batch_size, shuffle=True)

    def _loader(
        self, selection: Selection, batch_size: int = _EVALUATION_ROWS, shuffle: bool = False
    ) -> ClickLoader:
        settings = self._plan.settings
        replica, replicas = self._plan.replica()
        seed = 0
        if shuffle:
            seed = settings.seed
        return ClickLoader(
            selection.source,
            self._plan.schema,
            batch_size,
            rows=selection.chosen,
            shuffle=shuffle,
            seed=seed,
            rank=replica,
            world_size=replicas,
            workers=settings.workers,
            streaming=settings.streaming,
        )

    def metrics(self) -> TaskMetrics | None:
        schema = self._plan.schema
        if schema.one_binary_label:
            return None
        return TaskMetrics(schema.targets)

    def fit_summary(self, trainer: Trainer) -> dict[str, Any]:
        rows = 0
        if self.stopping.best:
            rows = self.stopping.best["rows"]
        importance = column_importance(trainer, self._plan, self._data.validation, rows)
        return {"train_rows": self._plan.schema.fitted_rows, "importance": importance}

    def refit_on_validation(self) -> Refit | None:
        if not self._data.refits or self._data.validation is None:
            return None
        together = Selection(self._data.train.source, self._data.learned)
        return Refit(self._training_loader(together), self._training_loader(self._data.validation))

    def test(self) -> ClickLoader:
        return self._loader(self._data.test)

    def refit_on_test(self) -> None:
        return None


class NextItemTask:
    """The task of ranking the items that each user takes next.

    The model learns the events in three steps: those before the validation, then those before the test, and
    then all of them.
    """

    def __init__(self, plan: Plan, data: EventData, pipeline: Pipeline) -> None:
        settings = plan.settings
        self._settings = settings
        self._data = data
        self._pipeline = pipeline
        self._rules: dict[str, Rule] | None = None  # These are baselines, such as popularity, for the test.
        self._reveal_events(data.periods.validation)

        self.epochs = settings.epochs
        self._train_rows = int(learnable(self._events, self._ends).sum())
        if not self._train_rows:
            # Under --init, all new events may be held out. The fit then goes over the earlier run's again.
            self.epochs = 1
        validation = None
        if (data.periods.validation < data.periods.test).any():
            validation = self._held_out(data.periods.validation, data.periods.test, _MOST_VALIDATION_BASKETS)
        self.loaders = Loaders(self._training_loader(), validation)
        self.stopping = EarlyStopping(_RANKED_BY, settings.patience)
        self.callbacks: list[Callback] = [ReduceOnPlateau(self.stopping)]

    def _reveal_events(self, ends: np.ndarray) -> None:
        """Let the model know the first `ends[u]` events of each user `u`, and the items among them."""
        self._ends = ends
        self._events = self._data.known_up_to(ends)

    def _training_loader(self) -> SequenceLoader:
        earlier = self._events.earlier
        if not self._train_rows:
            earlier = np.zeros_like(earlier)
        return self._training_loader_without(earlier)

    def _training_loader_without(self, skipped: np.ndarray) -> SequenceLoader:
        """Return a loader of the known events, in which the `skipped` ones serve only as history."""
        settings = self._settings
        events = replace(self._events, earlier=skipped)
        return SequenceLoader(
            events,
            settings.batch_size,
            length=settings.history_length,
            ends=self._ends,
            negatives=settings.negatives,
            repeats=bool(settings.repeats),
            horizon=settings.horizon,
            seed=settings.seed,
        )

    def _held_out(self, starts: np.ndarray, ends: np.ndarray, most: int) -> HeldOutLoader:
        """Return a loader that tests each user `u` on the events from `starts[u]` up to `ends[u]`."""
        return HeldOutLoader(
            self._events,
            length=self._settings.history_length,
            between=(starts, ends),
            repeats=bool(self._settings.repeats),
            most_users=most,
        )

    def metrics(self) -> NextItemMetrics:
        items = np.flatnonzero(self._events.rankable)
        popularity = self._events.popularity
        return NextItemMetrics(lambda: self._catalogue(items), popularity, items=items, rules=self._rules)

    def _catalogue(self, items: np.ndarray) -> Catalogue:
        """Return the current vectors of these items, divided among the ranks, for a top-k search."""
        model = self._pipeline.model
        inner = unwrap(model)
        assert isinstance(inner, NextItemModel)
        if inner.scores_by_table and len(items) == len(self._events.items):
            return Catalogue.of_table(model, ITEMS)
        # The ranks take batches of items in turn. Each runs its own through the model, and keeps the vectors.
        firsts = range(ranks.rank() * _EVALUATION_ROWS, len(items), ranks.world_size() * _EVALUATION_ROWS)
        parts = (items[first : first + _EVALUATION_ROWS] for first in firsts)
        outputs = Trainer(self._pipeline).predict(of_items(self._events, part) for part in parts)
        blocks = [((first, 0), output.vectors) for first, output in zip(firsts, outputs, strict=True)]
        return Catalogue((len(items), inner.dim), blocks, process_group(model))

    def fit_summary(self, trainer: Trainer) -> dict[str, Any]:
        return {"train_rows": self._train_rows, "importance": []}

    def refit_on_validation(self) -> Refit | None:
        return self._refit(self._data.periods.test)

    def test(self) -> HeldOutLoader:
        events = self._events
        self._rules = rules_for(events.only(events.before(self._ends) | events.earlier))
        return self._held_out(self._data.periods.test, events.lengths, _MOST_TEST_BASKETS)

    def refit_on_test(self) -> Refit | None:
        return self._refit(self._events.lengths)

    def _refit(self, ends: np.ndarray) -> Refit | None:
        """Return the loaders of the events up to these ends, unless the model has learned them all."""
        if not self._settings.refit:
            return None
        learned = self._events.before(self._ends) | self._events.earlier
        new = learnable(self._events, ends) & ~learned
        self._reveal_events(ends)
        if not new.any():
            return None
        if self._data.split != "time":
            return Refit(self._training_loader())
        # What sells changes with the season, so the newest events get the last word.
        return Refit(self._training_loader(), self._training_loader_without(learned))
