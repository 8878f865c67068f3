"""Scores rows and requests with a run's model of clicks or ratings, in one process. `served.py` loads it."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batches import DataError, Schema, Source
from batches.columns import names
from batches.errors import listed
from batches.files.chunk import Chunk
from batches.files.joins import SideTable, completed
from batches.files.source import as_source
from batches.fit.drift import Drift
from batches.loading.encode import Encoder
from batches.loading.rows import Rows
from trainpipe.job.inputs.data import open_log
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.recommending.by_label import LabelRanker
from trainpipe.job.recommending.filters import ItemFilter, warn
from trainpipe.job.reporting.checks import score_warnings
from trainpipe.metrics import ClickMetrics, TaskMetrics
from trainpipe.models import ClickModel
from trainpipe.serving.description import describe
from trainpipe.serving.graphs import ScoringGraph
from trainpipe.serving.inputs import Inputs, NotPlain
from trainpipe.serving.scorer import Scorer

_BATCH_ROWS = 4096


class Predictor:
    """A trained model that predicts labels. Its methods take as `data` whatever `batches.Source` takes.

    `sides` are the side tables, which --join named in training. They give the columns that the data
    lacks. `settings` are the run's, and name the files in which `recommend` finds the users and the items.
    """

    def __init__(
        self,
        model: ClickModel,
        schema: Schema,
        device: torch.device | str = "cpu",
        sides: Sequence[SideTable] = (),
        settings: Settings | None = None,
    ) -> None:
        self.model = model.to(device).eval()
        self.schema = schema
        self.device = torch.device(device)
        self._sides = sides
        self._settings = settings

    def predict(self, data: Any) -> np.ndarray:
        """Return each row's probability, or its number, in order. With several labels, each has a column.

        The data needs no label. It may also be one request, a dict of values by column, or a list of them.
        A column of a file or a table that has changed since training gives a UserWarning.
        """
        if isinstance(data, Mapping) and not all(map(_is_column, data.values())):
            return self._score_requests([data])
        if isinstance(data, (list, tuple)) and not any(isinstance(each, (str, os.PathLike)) for each in data):
            parts = (data[first : first + _BATCH_ROWS] for first in range(0, len(data), _BATCH_ROWS))
            return self._concatenated([self._score_requests(part) for part in parts])
        drift = Drift()
        scores = [scores for _, scores in scored_chunks(self, data, drift)]
        for text in drift.warnings(self.schema):
            warnings.warn(text, stacklevel=3)  # The caller has come through `ServedRun`.
        return self._concatenated(scores)

    def _concatenated(self, scores: list[np.ndarray]) -> np.ndarray:
        """Concatenate the scores. The result has the right shape also if there are none."""
        no_rows: tuple[int, ...] = (0,)
        if len(self.schema.targets) > 1:
            no_rows = (0, len(self.schema.targets))
        return np.concatenate([np.zeros(no_rows, np.float32), *scores])

    def _score_requests(self, requests: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Return the scores of requests, each of which is a dict of one row's values by column."""
        try:
            arrays = self.inputs(requests)
        except NotPlain:
            # The fast path for requests cannot parse some value. The code that reads files knows more
            # formats, or else says what is wrong.
            tables = ({name: [value] for name, value in request.items()} for request in requests)
            return self._concatenated(
                [scores for table in tables for _, scores in scored_chunks(self, table, Drift())]
            )
        return self._scorer(arrays)

    def evaluate(self, data: Any, group: str | None = None) -> dict[str, Any]:
        """Return the metrics of all rows, and `warnings`. A `group` column replaces the run's."""
        schema = self.schema
        drift = Drift()
        source = self.source(data, [*Encoder(schema, labelled=True).columns, *filter(None, [group])])
        if group is not None:
            schema = dataclasses.replace(schema, group=names.match([group], source.names, source.name)[0])
        encoder = Encoder(schema, labelled=True)
        metrics: ClickMetrics | TaskMetrics = ClickMetrics()
        if not schema.one_binary_label:
            metrics = TaskMetrics(schema.targets)
        for chunk in source.chunks(encoder.columns):
            for output in _outputs(self, encoder, encoder.encode(chunk, drift)):
                if isinstance(metrics, ClickMetrics):
                    metrics.update(output.logits, output.labels, output.weights, output.groups)
                else:
                    metrics.update(output)
        results = metrics.compute(across_ranks=False)
        return {**results, "warnings": schema.warnings + drift.warnings(schema) + score_warnings(results)}

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        allow: Any = None,
        block: Any = None,
        where: str | Sequence[str] = (),
        repeats: bool | None = None,
        log: Any = None,
        user: str | None = None,
        item: str | None = None,
        label: str | None = None,
    ) -> pa.Table:
        """Return each user's `k` items with the highest scores, as `Recommender.recommend` does.

        The users and the items are those of `log`, by default the training files. `user` and `item` name
        their columns, unless those have usual names. Of several labels, `label` names the one to rank by.
        """
        ranker = self.ranker(log, user, item, label)
        item_filter = ItemFilter(allow, block, where)
        tables = list(ranker.recommendations(users, k, item_filter, repeats))
        warn(item_filter.warnings + ranker.warnings)
        return pa.concat_tables(tables)

    def ranker(self, log: Any, user: str | None, item: str | None, label: str | None) -> LabelRanker:
        """Return what ranks the log's items for its users by one label's score."""
        labels = [target.name for target in self.schema.targets]
        if label is None and len(labels) > 1:
            raise JobError(f"this run predicts {listed(labels)}; name the one to rank by with --label")
        column = 0
        if label is not None:
            column = labels.index(names.match([label], labels, "the run's labels")[0])
        encoder = Encoder(self.schema, labelled=False)

        def score(rows: Rows) -> np.ndarray:
            scores = torch.cat([output.scores for output in _outputs(self, encoder, rows)])
            return scores.view(len(rows), -1)[:, column].cpu().numpy()

        if log is None:
            log = self._training_files()
        return LabelRanker(score, self.schema, self.source(log), self._sides, user, item)

    def _training_files(self) -> Source:
        advice = "A run keeps only hashes of its ids; name a file of its users and items with --log"
        if self._settings is None:
            raise JobError(advice)
        try:
            return open_log(self._settings)
        except DataError as error:
            raise JobError(f"{error}. {advice}") from None

    def source(self, data: Any, also: Sequence[str] = ()) -> Source:
        """Return the data, joined to the side tables that have a column of the model's or one of `also`."""
        return completed(as_source(data), self._sides, [*(each.name for each in self.schema.inputs), *also])

    @cached_property
    def inputs(self) -> Inputs:
        """The function from requests to the inputs of `graph()`."""
        return Inputs(describe(self.schema, self._sides))

    def graph(self, int8: bool = False) -> ScoringGraph:
        """Return the model as a module of plain tensors, which tracing and the exporters take."""
        return ScoringGraph(self.model, self.schema, int8)

    def prepare(self) -> None:
        """Do now what the first request would otherwise have to wait for."""
        _ = self.inputs, self._scorer

    @cached_property
    def _scorer(self) -> Scorer:
        graph = self.graph()
        graph.layers = self.model.layers  # So requests follow any change to the model, as files do.
        return Scorer(graph, self.device)


def _is_column(value: Any) -> bool:
    """Return whether a dict's value is a column. A dict of columns is a table, and any other a request."""
    return hasattr(value, "__len__") and not isinstance(value, (str, bytes))


def scored_chunks(
    predictor: Predictor, data: Any, drift: Drift, keep: Sequence[str] = ()
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Yield each chunk of the data, which also has the columns to `keep`, with its scores."""
    encoder = Encoder(predictor.schema, labelled=False)
    for chunk in predictor.source(data).chunks([*encoder.columns, *keep]):
        outputs = _outputs(predictor, encoder, encoder.encode(chunk, drift))
        scores = torch.cat([output.scores for output in outputs]).cpu().numpy()
        if len(predictor.schema.targets) == 1:
            scores = scores.reshape(-1)
        yield chunk, scores


@torch.no_grad()
def _outputs(predictor: Predictor, encoder: Encoder, rows: Rows) -> Iterator[Any]:
    """Run the model on the rows in batches, and yield its output for each."""
    for first in range(0, len(rows), _BATCH_ROWS):
        batch = encoder.batch(rows.take(np.arange(first, min(first + _BATCH_ROWS, len(rows)))))
        yield predictor.model(batch.to(predictor.device))[1]
