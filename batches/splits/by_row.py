"""Splits rows into training, validation and test rows by their numbers alone.

No data has to be read for that, and every rank and every pass finds the same split.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from batches.values.ids import Salt, row_keys

_TESTS_A_BLOCK = 100  # RandomSplit cuts the rows into blocks that each have this many test rows.


@dataclass(frozen=True)
class Split:
    """A split that tests on every `test_every`-th row, and validates on a `validation` share of the others.

    With `test_every=0` no row tests. The methods are what a loader's `rows=` takes: each maps row numbers,
    counted from 0, to a mask.
    """

    test_every: int = 10
    validation: float = 0.1

    def __post_init__(self) -> None:
        if self.test_every < 0 or self.test_every == 1 or not 0 <= self.validation < 1:
            raise ValueError(f"{self} leaves no row to train on")

    def test(self, rows: np.ndarray) -> np.ndarray:
        if self.test_every:
            return (rows + 1) % self.test_every == 0
        return np.zeros(len(rows), bool)

    def validate(self, rows: np.ndarray) -> np.ndarray:
        # The share thins out after 200,000 rows, or a large log would spend its time validating.
        share = self.validation * np.minimum(1.0, 200_000 / (rows + 1.0))
        return (row_keys(rows, Salt.VALIDATION_ROWS) < share * 2.0**64) & ~self.test(rows)

    def train(self, rows: np.ndarray) -> np.ndarray:
        return ~(self.test(rows) | self.validate(rows))


@dataclass(frozen=True)
class RandomSplit(Split):
    """A split that tests on one row in `test_every`, drawn by a hash of its number and `seed`.

    Unlike every tenth row, the draw cannot coincide with a layout that repeats in the file.
    """

    seed: int = 0

    def test(self, rows: np.ndarray) -> np.ndarray:
        if not self.test_every:
            return np.zeros(len(rows), bool)
        # The lowest hashes of each block test, so that the share is exact and not left to chance.
        size = _TESTS_A_BLOCK * self.test_every
        blocks = rows // size
        distinct_blocks = np.unique(blocks)
        keys = row_keys(distinct_blocks[:, None] * size + np.arange(size), self.seed, Salt.TEST_ROWS)
        limits = np.partition(keys, _TESTS_A_BLOCK)[:, _TESTS_A_BLOCK]
        return row_keys(rows, self.seed, Salt.TEST_ROWS) < limits[np.searchsorted(distinct_blocks, blocks)]
