"""Detects data drift in a `trainpipe train --follow` run, by comparing each file with those just before it.

An ordinary run compares new rows with its training rows. A `--follow` run learns all the time, so its
baseline is the most recent files.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batches import Schema
from batches.columns.schema import Column
from batches.errors import shown
from batches.files.chunk import Chunk
from batches.fit.drift import Drift, clipped, no_match
from batches.loading.encode import Encoder

USUAL_FILES = 24  # A file is compared with so many before it.
_STANDARD_ERRORS = 4.0
_MAD_TO_DEVIATION = 1.48
_LEAST_SHARE = 0.1
_LEAST_DEVIATIONS = 0.5
_LEAST_AUC = 0.05


class Measure(NamedTuple):
    """One statistic of a file, which is a mean over `size` values.

    `kind` is "missing", "unknown", "amount", "rate", "label" or "auc", and `name` a column's or a label's.
    `deviation` is the standard deviation of one of those values, unless the statistic is a proportion.
    """

    kind: str
    name: str
    value: float
    size: int
    deviation: float = 1.0

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name}"


class Profile:
    """Collects a file's statistics for `Readers.summarise`. It encodes every value, and so finds bad ones."""

    def __init__(self, schema: Schema) -> None:
        self._encoder = Encoder(schema, labelled=True)
        self._features = len(schema.features)
        self.rows = 0
        self.drift = Drift()
        self.ids: Counter[int] = Counter()  # These are the ids of each feature, by its position.
        self.amounts = np.zeros(len(schema.dense))
        self.labels = np.zeros(len(schema.targets))
        self.labelled = np.zeros(len(schema.targets), np.int64)

    def __getstate__(self) -> dict[str, object]:
        """Return only what merging needs, as that is what travels between ranks."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def add(self, chunk: Chunk) -> None:
        rows = self._encoder.encode(chunk, self.drift)
        self.rows += len(rows)
        for position in range(self._features):
            if position in rows.bags:
                self.ids[position] += len(rows.bags[position][0])
            else:
                self.ids[position] += len(rows)
        self.amounts += rows.fields["dense"].sum(0, np.float64)
        labels = rows.fields["labels"].reshape(len(rows), -1)
        self.labels += np.nansum(labels, 0, np.float64)
        self.labelled += (~np.isnan(labels)).sum(0)

    def merge(self, other: Profile) -> None:
        self.rows += other.rows
        self.drift.merge(other.drift)
        self.ids.update(other.ids)
        self.amounts += other.amounts
        self.labels += other.labels
        self.labelled += other.labelled

    def warnings(self, schema: Schema) -> list[str]:
        """Return the warnings that need no earlier file: unmatched rows of a join, and infinite numbers."""
        found = [no_match(*join, count) for join, count in self.drift.unmatched.items() if count]
        for column in schema.inputs:
            if infinite := self.drift.counts[column.name]["infinite"]:
                found.append(clipped(column, infinite))
        return found

    def measures(self, schema: Schema) -> Iterator[Measure]:
        """Yield each column's share of missing values, each amount's mean, and each label's mean."""
        for column in schema.inputs:
            missing = self.drift.counts[column.name]["missing"]
            yield Measure("missing", column.name, missing / self.rows, self.rows)
            # A time always moves on, so only other numbers are watched.
            if column.kind == "numeric" and missing < self.rows:
                total = self.amounts[schema.dense.index(column.name)]
                yield Measure("amount", column.name, total / (self.rows - missing), self.rows - missing)
        for target, total, count in zip(schema.targets, self.labels, self.labelled, strict=True):
            if count:
                yield Measure(_label_kind(target.kind), target.name, total / count, int(count), target.scale)

    def unknown_shares(self, schema: Schema, unknown: Mapping[str, int]) -> Iterator[Measure]:
        """Yield each column's share of ids that have no table row, given each table's count of them."""
        features = schema.features
        ids: Counter[str] = Counter()
        for position, feature in enumerate(features):
            ids[schema.histories.get(feature.key, feature.key)] += self.ids[position]
        for feature in features:
            if feature.key in unknown and (count := ids[feature.key]):
                yield Measure("unknown", feature.column, unknown[feature.key] / count, count)


def _label_kind(kind: str) -> str:
    if kind == "binary":
        return "rate"
    return "label"


def score_measures(schema: Schema, results: Mapping[str, Any]) -> Iterator[Measure]:
    """Yield the AUC of each label that has one."""
    tasks = results.get("tasks") or {schema.targets[0].name: results}
    for name, own in tasks.items():
        if own.get("auc") is not None:
            low, high = own["auc_interval"]
            yield Measure("auc", name, own["auc"], 1, (high - low) / 4)


def first_figures(schema: Schema, is_trained: bool) -> dict[str, float]:
    """Return the figures of the rows that the schema was fitted on. The first file is compared with them."""
    figures = {f"{_label_kind(target.kind)} {target.name}": target.mean for target in schema.targets}
    for column in schema.inputs:
        figures[f"missing {column.name}"] = column.missing / max(schema.fitted_rows, 1)
        if is_trained and column.mapped:
            figures[f"unknown {column.name}"] = column.unknown_share
    return figures


def changes(schema: Schema, measures: Sequence[Measure], before: Sequence[Mapping[str, float]]) -> list[str]:
    """Return a warning for each measure that stands out among the figures of the files `before`.

    It must differ from their median by a margin that matters, by more than chance explains, and by more than
    those files differ from each other.
    """
    found = []
    for measure in measures:
        if not (values := [figures[measure.key] for figures in before if measure.key in figures]):
            continue
        usual = statistics.median(values)
        spread = _MAD_TO_DEVIATION * statistics.median(abs(value - usual) for value in values)
        deviation = measure.deviation
        if measure.kind in ("missing", "unknown", "rate"):
            deviation = math.sqrt(max(usual * (1 - usual), 1 / measure.size))
        noise = max(spread, deviation / math.sqrt(measure.size))
        if _change(measure, usual) > max(_least_change(measure, usual), _STANDARD_ERRORS * noise):
            found.append(f"changed data: {_in_words(schema, measure, usual)}")
    return found


def _change(measure: Measure, usual: float) -> float:
    """Return how far the measure has moved. Fewer unknown ids and a better score are no cause for alarm."""
    if measure.kind == "unknown":
        return measure.value - usual
    if measure.kind == "auc":
        return usual - measure.value
    return abs(measure.value - usual)


def _least_change(measure: Measure, usual: float) -> float:
    """Return the smallest change that matters."""
    if measure.kind == "missing":
        return _LEAST_SHARE
    if measure.kind == "unknown":
        return max(_LEAST_SHARE, min(usual, (1 - usual) / 2))  # That is twice the share, or halfway to all.
    if measure.kind == "rate":
        return min(usual, 1 - usual) / 2
    if measure.kind == "auc":
        return _LEAST_AUC
    return _LEAST_DEVIATIONS * measure.deviation


def _in_words(schema: Schema, measure: Measure, usual: float) -> str:
    name = shown(measure.name)
    value = measure.value
    if measure.kind == "missing":
        return f"{value:.0%} of the values in column {name} are missing, against {usual:.0%} before"
    if measure.kind == "unknown":
        return (
            f"{value:.0%} of the ids in column {name} are unknown, against {usual:.0%} before; they are new, "
            "or respelled, as 7 for 007"
        )
    if measure.kind == "rate":
        return f"the label {name} is positive in {value:.1%} of the rows, against {usual:.1%} before"
    if measure.kind == "label":
        return f"the label {name} has a mean of {value:.4g}, against {usual:.4g} before"
    if measure.kind == "auc":
        return f"the AUC for {name} has fallen to {value:.3f}, from {usual:.3f} before"
    column = schema[measure.name]
    now = _amount(column, value)
    return f"the numbers in column {name} are around {now:.3g}, against {_amount(column, usual):.3g} before"


def _amount(column: Column, standardised: float) -> float:
    """Convert a standardised value back to the column's own units."""
    number = standardised * column.scale + column.center
    if column.log:
        return math.copysign(math.expm1(abs(number)), number)
    return number
