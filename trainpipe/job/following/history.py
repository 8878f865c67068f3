"""Keeps the metrics of a `trainpipe train --follow` run, which trains on files as they arrive.

The model is evaluated on each file before it trains on it, and the report plots those metrics over time.
Every checkpoint stores this history, so its size is bounded.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from trainpipe.job.following.changes import USUAL_FILES, Statistic

RECENT_FILES = 100
_MOST_POINTS = 200  # A curve has at most this many points.
_MAIN_METRICS = ("auc", "grouped_auc", "logloss", "calibration", "rmse", "mae")


@dataclass
class ScoredFile:
    """What the model scored on a file before it trained on it.

    Attributes:
        number: The file's position in the order of training, from 1.
        name: Its path, relative to the folder that the run watches.
        time: When it was scored, in UTC.
        rows: The number of its rows that the model had not trained on before.
        scores: Its metrics. With several labels, each name begins with the label's, as in "liked: auc".
        warnings: What was unusual about it.
        new_ids: The number of ids that were added to the embedding tables during training on it.
        test: The metrics on the `--test` file, after training on this one.
    """

    number: int
    name: str
    time: str
    rows: int
    scores: dict[str, float]
    warnings: list[str]
    new_ids: int = 0
    test: dict[str, float] = field(default_factory=dict)


@dataclass
class History:
    """The totals and the recent metrics of a `--follow` run.

    Attributes:
        files: The number of files that the model has trained on.
        rows: The number of data rows that it has trained on.
        steps: The number of optimizer steps.
        ids: The number of ids that are in the embedding tables now.
        recent: The latest files, oldest first.
        curves: The points to plot for each metric. A point is a mean over consecutive files, stored as
            [the last file's number, the mean, the number of files].
        figures: Statistics of each of the latest files, such as a column's share of missing values.
            changes.py compares the next file with them, to detect drift.
    """

    files: int = 0
    rows: int = 0
    steps: int = 0
    ids: int = 0
    recent: list[ScoredFile] = field(default_factory=list)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    figures: list[dict[str, float]] = field(default_factory=list)

    def add(
        self,
        name: str,
        rows: int,
        evaluation: Mapping[str, Any],
        statistics: Sequence[Statistic],
        warnings: list[str],
    ) -> ScoredFile:
        """Add a file with the results of its evaluation, and return its entry."""
        self.files += 1
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = ScoredFile(self.files, name, time, rows, main_metrics(evaluation), warnings)
        self.recent = [*self.recent, entry][-RECENT_FILES:]
        by_key = {statistic.key: float(f"{statistic.value:.5g}") for statistic in statistics}
        self.figures = [*self.figures, by_key][-USUAL_FILES:]
        for metric, value in entry.scores.items():
            _extend(self.curves.setdefault(metric, []), self.files, value)
        return entry

    def entry_of(self, name: str) -> ScoredFile | None:
        """Return the latest entry of the file with this name, if it is among the recent ones."""
        return next((entry for entry in reversed(self.recent) if entry.name == name), None)

    def lately(self, metric: str) -> list[float]:
        """Return the metric of the latest files that have it, oldest first."""
        return [entry.scores[metric] for entry in self.recent[-USUAL_FILES:] if metric in entry.scores]

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> History:
        stored = json.loads(text)
        stored["recent"] = [ScoredFile(**entry) for entry in stored["recent"]]
        return cls(**stored)


def main_metrics(evaluation: Mapping[str, Any]) -> dict[str, float]:
    """Return the evaluation's metrics that the history keeps, without any that are undefined (None)."""
    scores = {key: evaluation[key] for key in _MAIN_METRICS if evaluation.get(key) is not None}
    for task, of_task in evaluation.get("tasks", {}).items():
        scores |= {f"{task}: {key}": value for key, value in main_metrics(of_task).items()}
    return scores


def _extend(curve: list[list[float]], number: int, value: float) -> None:
    """Add a file's value to a curve. A curve that has grown long has its points averaged in pairs."""
    point = [number, value, 1]
    # The last point takes in more files until it stands for as many as the first does.
    if curve and curve[-1][2] < curve[0][2]:
        point = _merged(curve.pop(), point)
    curve.append(point)
    if len(curve) > _MOST_POINTS:
        pairs = zip(curve[:_MOST_POINTS:2], curve[1:_MOST_POINTS:2], strict=True)
        curve[:_MOST_POINTS] = [_merged(first, second) for first, second in pairs]


def _merged(first: list[float], second: list[float]) -> list[float]:
    """Return the point that stands for the files of two consecutive points of a curve."""
    _, first_mean, first_count = first
    last_number, second_mean, second_count = second
    count = first_count + second_count
    return [last_number, (first_mean * first_count + second_mean * second_count) / count, count]
