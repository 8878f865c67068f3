"""Tests a sample of one column against a yes-or-no label.

The sample answers two questions for the fitters: whether the column gives the label away, and whether a
column of whole numbers behaves like ids or like amounts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from batches.fit.sketches import Sample
from batches.values.ids import MISSING

_SAMPLE_ROWS = 2**14  # This many rows are sampled of each class.
_SCORED_ROWS = 2**12  # The column's AUC is computed on this many of them.
_DECISIVE_AUC = 0.98  # A column that reaches this AUC alone is a likely leak.
_FEWEST_OF_A_CLASS = 15  # With fewer rows of either class, no leak is reported.
_FREQUENT_SHARE = 0.05  # A value is frequent from this share of the rarer class on.
# A value counts as a leak once it has this many rows, all of one class. One that is right nine times in ten
# is merely a strong feature, and is seldom right so often.
_PURE_ROWS = 30
_FEWEST_TO_TELL = 200  # It takes this many rows of each class to tell ids from amounts.
_CONVINCING = 3.0  # An effect counts from this many standard errors on.
_BUCKETS = 32  # Numbers are grouped with their neighbours into at most this many quantile buckets.
_STRONG = 2.0  # The values' effects on the label are strong from so many times their rows' noise on.


class TrainingRows(NamedTuple):
    """The mask of a chunk's training rows, and for each of those a random key for sampling and its labels.

    `labels` has the shape `[rows, targets]`, and is None if the data has no label.
    """

    mask: np.ndarray
    keys: np.ndarray
    labels: np.ndarray | None


class ByClass:
    """Samples a column's values for each class separately, so that a rare class is well represented.

    Values are numbers, with NaN for a missing one, or the hashes of ids.
    """

    def __init__(self) -> None:
        self.samples = Sample(_SAMPLE_ROWS), Sample(_SAMPLE_ROWS)

    def add(self, values: np.ndarray, keys: np.ndarray, labels: np.ndarray | None) -> None:
        """Sample these values. `keys` are random numbers that choose the sample, and `labels` are bools."""
        if labels is not None:
            for sample, in_class in zip(self.samples, (~labels, labels), strict=True):
                sample.add(values[in_class], keys[in_class])

    def merge(self, other: ByClass) -> None:
        for ours, theirs in zip(self.samples, other.samples, strict=True):
            ours.merge(theirs)

    def leak(self, class_sizes: tuple[int, int], one_value_a_row: bool = True) -> str | None:
        """Return why the column is a likely leak, or None.

        `class_sizes` counts the negative and the positive rows. `one_value_a_row` is False for lists.
        """
        if min(class_sizes) < _FEWEST_OF_A_CLASS or not self.samples[0].seen:
            return None
        values = [sample.values() for sample in self.samples]
        rarer = int(class_sizes[1] <= class_sizes[0])
        rare = values[rarer]
        common = values[1 - rarer]
        # The sample counts values, of which a list has several in a row.
        sampled_rows = class_sizes[rarer] * len(rare) / self.samples[rarer].seen
        convincing = min(_PURE_ROWS, max(sampled_rows / 2, _FEWEST_OF_A_CLASS))
        frequent = max(convincing, _FREQUENT_SHARE * sampled_rows)

        only = f"only where the label is {('negative', 'positive')[rarer]}"
        if _missing(common).all() and (~_missing(rare)).sum() >= frequent:
            return f"it is filled {only}"
        if one_value_a_row and (score := _auc_alone(*values)) >= _DECISIVE_AUC:
            return f"it alone nearly decides the label, with an AUC of {score:.3f}"
        rare = comparable(rare)
        common = np.unique(comparable(common))
        unshared = rare[~np.isin(rare, common)]
        if len(common) == 1 and len(unshared) >= frequent:
            return f"it departs from its usual value {only}"
        if np.unique(unshared, return_counts=True)[1].max(initial=0) >= frequent:
            return f"a frequent value of it occurs {only}"
        return None

    def follows_exact_values(self, strongly: bool = False) -> bool | None:
        """Return whether rows with the same whole number agree on the label more than nearby numbers explain.

        That is so for ids, and not for amounts. The result is None if there are too few rows to tell. With
        `strongly`, each value must also have enough rows for its effect to be learned.
        """
        negatives, positives = (values[~np.isnan(values)] for values in map(Sample.values, self.samples))
        if min(len(negatives), len(positives)) < _FEWEST_TO_TELL:
            return None
        labels = np.repeat([0.0, 1.0], [len(negatives), len(positives)])
        values = np.concatenate([negatives, positives])
        _, value, counts = np.unique(values, return_inverse=True, return_counts=True)
        # A value that fills a bucket by itself, as 0 often does, has no neighbours to be compared with.
        if not (has_neighbours := counts[value] <= len(values) / _BUCKETS).any():
            return True
        labels = labels[has_neighbours]
        _, value, counts = np.unique(values[has_neighbours], return_inverse=True, return_counts=True)
        buckets = min(_BUCKETS, len(counts) // 8 + 1)
        bucket = ((np.cumsum(counts) - counts) * buckets // len(labels))[value]
        residuals = labels - (np.bincount(bucket, labels) / np.bincount(bucket).clip(1))[bucket]
        # The statistic is the sum of the residuals' products over all pairs of rows with the same value.
        sums, squares, fourths = (np.bincount(value, residuals**power) for power in (1, 2, 4))
        products = (sums**2 - squares).sum()
        variance = 2 * (squares**2 - fourths).sum()
        if strongly and products < _STRONG * squares.sum():
            return False
        return bool(products > _CONVINCING * math.sqrt(max(variance, 1e-9)))


def _missing(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint64:
        return values == MISSING
    return np.isnan(values)


def comparable(values: np.ndarray) -> np.ndarray:
    """Return the values as bit patterns, so that one NaN equals another."""
    if values.dtype == np.uint64:
        return values
    # Adding 0.0 turns -0.0 into 0.0.
    return np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)


def _auc_alone(negatives: np.ndarray, positives: np.ndarray) -> float:
    """Return the best AUC that the column reaches by itself: as ids, by size, or in buckets."""
    negatives = negatives[:_SCORED_ROWS]
    positives = positives[:_SCORED_ROWS]
    values = np.concatenate([negatives, positives])
    labels = np.arange(len(values)) >= len(negatives)
    scores = [_auc_of_ids(comparable(values), labels)]
    if values.dtype != np.uint64:
        ranks = np.searchsorted(np.sort(values), values)  # Equal values share a rank, and NaN comes last.
        buckets = np.where(np.isnan(values), -1, ranks * _BUCKETS // len(values))
        by_size = _auc(ranks, labels)
        scores += [by_size, 1 - by_size, _auc_of_ids(buckets, labels)]
    return max(scores)


def _auc_of_ids(ids: np.ndarray, labels: np.ndarray) -> float:
    """Return the AUC of predicting each row from the labels of its id.

    Each half of the rows is predicted from the other half. Otherwise every rare id would predict its own
    label.
    """
    distinct_ids, index = np.unique(ids, return_inverse=True)
    scores = np.zeros(len(ids))
    odd = np.arange(len(ids)) % 2 == 1
    for half in (odd, ~odd):
        positive = np.bincount(index[~half & labels], minlength=len(distinct_ids)) / labels.sum()
        negative = np.bincount(index[~half & ~labels], minlength=len(distinct_ids)) / (~labels).sum()
        scores[half] = ((positive - negative) / (positive + negative + 1 / len(ids)))[index[half]]
    return _auc(scores, labels)


def _auc(scores: np.ndarray, labels: np.ndarray) -> float:
    negatives = np.sort(scores[~labels])
    below = np.searchsorted(negatives, scores[labels], "left")
    not_above = np.searchsorted(negatives, scores[labels], "right")
    return float((below + not_above).mean() / 2 / len(negatives))
