"""Keeps the scores of a followed run over time. Every checkpoint carries them, so their size is bounded."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from trainpipe.job.following.changes import USUAL_FILES, Measure

RECENT_FILES = 100
_MOST_POINTS = 200
_SHOWN = ("auc", "grouped_auc", "logloss", "calibration", "rmse", "mae")


@dataclass
class ScoredFile:
    """What the model scored on a file before it trained on it.

    Attributes:
        number: The file's place among all that have trained, from 1.
        name: Its path below the followed folder.
        time: When it was scored, in UTC.
        rows: The number of its rows that were new.
        scores: Its metrics. With several labels, each name begins with the label's, as in "liked: auc".
        warnings: What was unusual about it.
        new_ids: The number of ids that got a row as it trained.
        test: The metrics of the `--test` file after this one had trained.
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
    """How far a followed run has come.

    Attributes:
        files: The number of files that have trained.
        rows: The number of rows that have trained.
        steps: The number of optimizer steps.
        ids: The number of ids that have a row now.
        recent: The latest files, oldest first.
        curves: For each metric, points of a file's number, a mean, and the number of files in that mean.
        figures: The measures of the latest files, with which the next one is compared.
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
        results: Mapping[str, Any],
        measures: Sequence[Measure],
        warnings: list[str],
    ) -> ScoredFile:
        """Add a file with the results of its evaluation, and return its entry."""
        self.files += 1
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = ScoredFile(self.files, name, time, rows, scores_of(results), warnings)
        self.recent = [*self.recent, entry][-RECENT_FILES:]
        figures = {measure.key: float(f"{measure.value:.5g}") for measure in measures}
        self.figures = [*self.figures, figures][-USUAL_FILES:]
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


def scores_of(results: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics of an evaluation that are worth following, and that its rows define."""
    scores = {key: results[key] for key in _SHOWN if results.get(key) is not None}
    for task, own in results.get("tasks", {}).items():
        scores |= {f"{task}: {key}": value for key, value in scores_of(own).items()}
    return scores


def _extend(curve: list[list[float]], number: int, value: float) -> None:
    """Add a file's value to a curve. A curve that has grown long has its points averaged in pairs."""
    point = [number, value, 1]
    if curve and curve[-1][2] < curve[0][2]:
        point = _merged(curve.pop(), point)
    curve.append(point)
    if len(curve) > _MOST_POINTS:
        pairs = zip(curve[:_MOST_POINTS:2], curve[1:_MOST_POINTS:2], strict=True)
        curve[:_MOST_POINTS] = [_merged(first, second) for first, second in pairs]


def _merged(first: list[float], second: list[float]) -> list[float]:
    count = first[2] + second[2]
    return [second[0], (first[1] * first[2] + second[1] * second[2]) / count, count]
