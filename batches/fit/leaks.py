"""Checks whether one column gives a label away, which makes a model look far better than it will be.

While a schema is fitted, each column has an `Evidence`. That checks a yes-or-no label with
`evidence.ByClass`, and a numeric label with `BesideNumbers`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from batches.columns.schema import Target
from batches.fit.evidence import ByClass, comparable
from batches.fit.sketches import Sample

_SAMPLE_ROWS = 2**12
_FEWEST_ROWS = 30
_DECISIVE_CORRELATION = 0.98


class Evidence:
    """Samples of one column's values beside each of the labels.

    Values are numbers, with NaN for a missing one, or the hashes of ids.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.samples = [_sample_for(target) for target in targets]

    def add(self, values: np.ndarray, keys: np.ndarray, labels: np.ndarray | None) -> None:
        """Sample these values. `keys` are random numbers that choose the sample.

        `labels` has the shape `[rows, targets]`, with NaN where a row lacks one.
        """
        if labels is None:
            return
        for sample, of_target in zip(self.samples, labels.T, strict=True):
            known = ~np.isnan(of_target)
            if isinstance(sample, ByClass):
                known_labels = of_target[known] == 1
            else:
                known_labels = of_target[known]
            sample.add(values[known], keys[known], known_labels)

    def merge(self, other: Evidence) -> None:
        for ours, theirs in zip(self.samples, other.samples, strict=True):
            ours.merge(theirs)  # type: ignore[arg-type]  # Both are of the same label's kind.

    def leak(self, targets: Sequence[Target], one_value_a_row: bool = True) -> tuple[Target, str] | None:
        """Return the first of the fitted `targets` that the column gives away, and how it does.

        `one_value_a_row` is False for a column of lists.
        """
        for target, sample in zip(targets, self.samples, strict=True):
            if isinstance(sample, ByClass):
                positives = round(target.mean * target.rows)
                why = sample.leak((target.rows - positives, positives), one_value_a_row)
            else:
                why = None
                if one_value_a_row:
                    why = sample.leak()
            if why is not None:
                return target, why
        return None

    def follows_exact_values(self, strongly: bool = False) -> bool | None:
        """Return whether the first label treats the values as ids rather than amounts, as `ByClass` tests it.

        The result is None if there are too few rows, or if that label is not a yes or no.
        """
        if self.samples and isinstance(self.samples[0], ByClass):
            return self.samples[0].follows_exact_values(strongly)
        return None


class BesideNumbers:
    """Samples a column's values together with the same rows' numeric label."""

    def __init__(self) -> None:
        self.values = Sample(_SAMPLE_ROWS)
        self.labels = Sample(_SAMPLE_ROWS)

    def add(self, values: np.ndarray, keys: np.ndarray, labels: np.ndarray) -> None:
        self.values.add(values, keys)
        self.labels.add(labels, keys)

    def merge(self, other: BesideNumbers) -> None:
        self.values.merge(other.values)
        self.labels.merge(other.labels)

    def leak(self) -> str | None:
        """Return why the column is a likely leak, if it is. Ranks show a leak in any unit."""
        values = self.values.values()
        if len(values) < _FEWEST_ROWS:
            return None
        labels = _ranks(self.labels.values())
        correlation = _correlation(_means_of_other_half(comparable(values), labels), labels)
        if values.dtype != np.uint64:  # They are numbers, not hashes, so their order counts too.
            correlation = max(correlation, abs(_correlation(_ranks(values), labels)))
            filled = ~np.isnan(values)
            if filled.sum() >= max(_FEWEST_ROWS, len(values) / 10):
                among_filled = _correlation(_ranks(values[filled]), _ranks(labels[filled]))
                correlation = max(correlation, abs(among_filled))
        if correlation < _DECISIVE_CORRELATION:
            return None
        return f"it alone nearly decides the label, with a rank correlation of {correlation:.3f}"


def _sample_for(target: Target) -> ByClass | BesideNumbers:
    if target.kind == "binary":
        return ByClass()
    return BesideNumbers()


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks, and NaN comes last."""
    rising = np.sort(values)
    return (np.searchsorted(rising, values, "left") + np.searchsorted(rising, values, "right")) / 2


def _means_of_other_half(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Predict each row's label as the mean label of its id in the other half of the rows.

    Without the halves, every rare id would predict its own label.
    """
    distinct_ids, index = np.unique(ids, return_inverse=True)
    means = np.zeros(len(ids))
    odd = np.arange(len(ids)) % 2 == 1
    for half in (odd, ~odd):
        counts = np.bincount(index[~half], minlength=len(distinct_ids))
        sums = np.bincount(index[~half], labels[~half], minlength=len(distinct_ids))
        means[half] = np.where(counts > 0, sums / counts.clip(1), labels.mean())[index[half]]
    return means


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    spread = first.std() * second.std()
    if spread:
        return float(((first - first.mean()) * (second - second.mean())).mean() / spread)
    return 0.0
