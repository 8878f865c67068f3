"""Detects data drift in a `trainpipe train --follow` run, by comparing each file with those just before it.

An ordinary run compares new rows with its training rows. A `--follow` run learns all the time, so its
baseline is the most recent files.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from batches import Schema
from batches.columns.schema import Column
from batches.errors import shown
from batches.files.chunk import Chunk
from batches.fit.drift import Drift, clipped, no_match
from batches.loading.encode import Encoder

USUAL_FILES = 24  # A file is compared with this many files before it.
_STANDARD_ERRORS = 4.0  # A smaller change is put down to chance.
_MAD_TO_DEVIATION = 1.48  # This turns a median absolute deviation into a normal standard deviation.
# These are the smallest changes that matter: in a share, in a mean (in standard deviations), and in the AUC.
_LEAST_SHARE = 0.1
_LEAST_DEVIATIONS = 0.5
_LEAST_AUC = 0.05


class Statistic(NamedTuple):
    """One statistic of a file, which is a mean over `size` values.

    Attributes:
        kind: For a column, its share of "missing" values, its share of "unknown" ids, or its mean "amount".
            For a label, its "rate" of positives, the mean of a numeric "label", or the model's "auc".
        name: The column's or the label's name.
        deviation: The standard deviation of one of the values. It is not used for a share or a rate.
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
    """Adds up a file's chunks, to give its statistics. It encodes every value, and so finds bad ones."""

    def __init__(self, schema: Schema) -> None:
        self._encoder = Encoder(schema, labelled=True)
        self._features = len(schema.features)
        self.rows = 0
        self.drift = Drift()
        self.ids: Counter[int] = Counter()  # This counts each feature's ids, by the feature's position.
        self.amount_sums = np.zeros(len(schema.dense))
        self.label_sums = np.zeros(len(schema.targets))
        self.label_counts = np.zeros(len(schema.targets), np.int64)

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
        self.amount_sums += rows.fields["dense"].sum(0, np.float64)
        labels = rows.fields["labels"].reshape(len(rows), -1)
        self.label_sums += np.nansum(labels, 0, np.float64)
        self.label_counts += (~np.isnan(labels)).sum(0)

    def merge(self, other: Profile) -> None:
        self.rows += other.rows
        self.drift.merge(other.drift)
        self.ids.update(other.ids)
        self.amount_sums += other.amount_sums
        self.label_sums += other.label_sums
        self.label_counts += other.label_counts

    def warnings(self, schema: Schema) -> list[str]:
        """Return the warnings that need no earlier file: unmatched rows of a join, and infinite numbers."""
        texts = [no_match(*join, count) for join, count in self.drift.unmatched.items() if count]
        for column in schema.inputs:
            if infinite := self.drift.counts[column.name]["infinite"]:
                texts.append(clipped(column, infinite))
        return texts

    def statistics(self, schema: Schema) -> Iterator[Statistic]:
        """Yield each column's share of missing values, each numeric column's mean, and each label's."""
        for column in schema.inputs:
            missing = self.drift.counts[column.name]["missing"]
            yield Statistic("missing", column.name, missing / self.rows, self.rows)
            # A time always moves on, so only other numbers are watched.
            if column.kind == "numeric" and missing < self.rows:
                total = self.amount_sums[schema.dense.index(column.name)]
                yield Statistic("amount", column.name, total / (self.rows - missing), self.rows - missing)
        for target, total, count in zip(schema.targets, self.label_sums, self.label_counts, strict=True):
            if count:
                yield Statistic(
                    _label_kind(target.kind), target.name, total / count, int(count), target.scale
                )

    def unknown_shares(self, schema: Schema, unknown: Mapping[str, int]) -> Iterator[Statistic]:
        """Yield each column's share of ids that have no table row, given each table's count of them."""
        features = schema.features
        ids: Counter[str] = Counter()
        for position, feature in enumerate(features):
            ids[schema.histories.get(feature.key, feature.key)] += self.ids[position]
        for feature in features:
            if feature.key in unknown and (count := ids[feature.key]):
                yield Statistic("unknown", feature.column, unknown[feature.key] / count, count)


def _label_kind(kind: str) -> str:
    if kind == "binary":
        return "rate"
    return "label"


def auc_statistics(schema: Schema, evaluation: Mapping[str, Any]) -> Iterator[Statistic]:
    """Yield the AUC of each label that has one."""
    tasks = evaluation.get("tasks") or {schema.targets[0].name: evaluation}
    for name, metrics in tasks.items():
        if metrics.get("auc") is not None:
            low, high = metrics["auc_interval"]
            standard_error = (high - low) / 4  # A 95% interval is about four standard errors wide.
            yield Statistic("auc", name, metrics["auc"], size=1, deviation=standard_error)


def first_baseline(schema: Schema, is_trained: bool) -> dict[str, float]:
    """Return the statistics of the rows that the schema was fitted on, to compare the first file with."""
    baseline = {f"{_label_kind(target.kind)} {target.name}": target.mean for target in schema.targets}
    for column in schema.inputs:
        baseline[f"missing {column.name}"] = column.missing / max(schema.fitted_rows, 1)
        if is_trained and column.mapped:
            baseline[f"unknown {column.name}"] = column.unknown_share
    return baseline


def drift_warnings(
    schema: Schema, of_new_file: Sequence[Statistic], before: Sequence[Mapping[str, float]]
) -> list[str]:
    """Return a warning for each of a file's statistics that stands out among those of the files `before`.

    It must differ from their median by a margin that matters, by more than chance explains, and by more than
    those files differ from each other.
    """
    warnings = []
    for statistic in of_new_file:
        if not (values := [of_file[statistic.key] for of_file in before if statistic.key in of_file]):
            continue
        usual = median(values)
        spread = _MAD_TO_DEVIATION * median(abs(value - usual) for value in values)
        deviation = statistic.deviation
        if statistic.kind in ("missing", "unknown", "rate"):
            deviation = math.sqrt(max(usual * (1 - usual), 1 / statistic.size))
        noise = max(spread, deviation / math.sqrt(statistic.size))
        if _change(statistic, usual) > max(_least_change(statistic, usual), _STANDARD_ERRORS * noise):
            warnings.append(f"changed data: {_in_words(schema, statistic, usual)}")
    return warnings


def _change(statistic: Statistic, usual: float) -> float:
    """Return how far the statistic has moved. Fewer unknown ids and a better score are no cause for alarm."""
    if statistic.kind == "unknown":
        return statistic.value - usual
    if statistic.kind == "auc":
        return usual - statistic.value
    return abs(statistic.value - usual)


def _least_change(statistic: Statistic, usual: float) -> float:
    """Return the smallest change that matters."""
    if statistic.kind == "missing":
        return _LEAST_SHARE
    if statistic.kind == "unknown":
        return max(_LEAST_SHARE, min(usual, (1 - usual) / 2))  # That is twice the share, or halfway to all.
    if statistic.kind == "rate":
        return min(usual, 1 - usual) / 2
    if statistic.kind == "auc":
        return _LEAST_AUC
    return _LEAST_DEVIATIONS * statistic.deviation


def _in_words(schema: Schema, statistic: Statistic, usual: float) -> str:
    name = shown(statistic.name)
    value = statistic.value
    if statistic.kind == "missing":
        return f"{value:.0%} of the values in column {name} are missing, against {usual:.0%} before"
    if statistic.kind == "unknown":
        return (
            f"{value:.0%} of the ids in column {name} are unknown, against {usual:.0%} before; they are new, "
            "or respelled, as 7 for 007"
        )
    if statistic.kind == "rate":
        return f"the label {name} is positive in {value:.1%} of the rows, against {usual:.1%} before"
    if statistic.kind == "label":
        return f"the label {name} has a mean of {value:.4g}, against {usual:.4g} before"
    if statistic.kind == "auc":
        return f"the AUC for {name} has fallen to {value:.3f}, from {usual:.3f} before"
    column = schema[statistic.name]
    now = _amount(column, value)
    return f"the numbers in column {name} are around {now:.3g}, against {_amount(column, usual):.3g} before"


def _amount(column: Column, standardised: float) -> float:
    """Convert a standardised value back to the column's own units."""
    number = standardised * column.scale + column.center
    if column.log:
        return math.copysign(math.expm1(abs(number)), number)
    return number
