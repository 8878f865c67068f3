"""Fits a label: it finds the mean and the spread, and whether numbers are soft labels, counts or neither.

A soft label is a probability from 0 to 1. The kind decides which loss the model learns the label by.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from batches.columns.labels import read_signs
from batches.columns.schema import Target
from batches.errors import DataError
from batches.files.chunk import Chunk
from batches.fit.sketches import Sample

_SAMPLE_ROWS = 2**15
_SKEW_OF_COUNTS = 0.5  # Stars and grades are whole numbers too, but have no long tail upwards.


class LabelFitter:
    """Collects one label's statistics from the training rows, and the range of its values from all rows."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.sample = Sample(_SAMPLE_ROWS)
        self.positives = 0
        self.within_0_and_1 = True
        self.never_negative = True
        self.all_whole_numbers = True
        # A negative may be written 0 or -1. For each spelling, this has the row and the place of its first
        # use.
        self.first_negatives: dict[float, tuple[int, str]] = {}

    def add(self, chunk: Chunk, labels: np.ndarray, training: np.ndarray, keys: np.ndarray) -> None:
        """Add a chunk's labels.

        `training` is the mask of its training rows, and `keys` has a random number for each, to sample by.
        """
        self.within_0_and_1 &= not ((labels < 0) | (labels > 1)).any()
        self.never_negative &= not (labels < 0).any()
        self.all_whole_numbers &= not (labels % 1 > 0).any()
        labels = labels[training]
        self.sample.add(labels[~np.isnan(labels)], keys[~np.isnan(labels)])
        self.positives += int((labels == 1).sum())
        if self._target.kind == "binary" and not self._target.comparison:
            signs = read_signs(chunk, self._target.column, optional=True)
            for sign in (0, -1):
                if sign not in self.first_negatives and (signs == sign).any():
                    index = int(np.argmax(signs == sign))
                    self.first_negatives[sign] = (
                        int(chunk.rows[index]),
                        chunk.locate_cell(index, self._target.column),
                    )

    def merge(self, other: LabelFitter) -> None:
        self.sample.merge(other.sample)
        self.positives += other.positives
        self.within_0_and_1 &= other.within_0_and_1
        self.never_negative &= other.never_negative
        self.all_whole_numbers &= other.all_whole_numbers
        for sign, first in other.first_negatives.items():
            self.first_negatives[sign] = min(first, self.first_negatives.get(sign, first))

    def finished(self) -> Target:
        """Return the target with its final kind and statistics. Refuse labels that mix 0 and -1."""
        if len(self.first_negatives) > 1:
            _, where = max(self.first_negatives.values())
            raise DataError(
                f"{where}: the labels have both 0 and -1; use 0/1 or -1/1, and drop unlabelled rows"
            )
        target = replace(self._target, rows=self.sample.seen)
        values = self.sample.values().astype(np.float64)
        if not target.rows:
            return target
        if target.kind == "binary":
            return replace(target, mean=self.positives / target.rows)
        mean = float(values.mean())
        scale = float(values.std()) or 1.0
        skew = (((values - mean) / scale) ** 3).mean()
        kind = "regression"
        if self.within_0_and_1:
            kind = "soft"
        elif self.all_whole_numbers and self.never_negative and skew > _SKEW_OF_COUNTS:
            kind = "count"
        return replace(target, kind=kind, mean=mean, scale=scale, never_negative=self.never_negative)
