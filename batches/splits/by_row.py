"""Which rows train, validate and test. A row's number alone decides, so every rank and every pass agrees."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from batches.values.ids import row_keys

_TESTS_A_BLOCK = 100


@dataclass(frozen=True)
class Split:
    """Every `test_every`-th row is a test row (0: none); a `validation` share of the others validates.

    Its methods are what `rows=` takes: they map row numbers, from 0, to a mask.
    """

    test_every: int = 10
    validation: float = 0.1

    def __post_init__(self) -> None:
        if self.test_every < 0 or self.test_every == 1 or not 0 <= self.validation < 1:
            raise ValueError(f"{self} leaves no row to train on")

    def test(self, rows: np.ndarray) -> np.ndarray:
        return (rows + 1) % self.test_every == 0 if self.test_every else np.zeros(len(rows), bool)

    def validate(self, rows: np.ndarray) -> np.ndarray:
        # The share thins out after 200,000 rows, or a large log would spend its time validating.
        share = self.validation * np.minimum(1.0, 200_000 / (rows + 1.0))
        return (row_keys(rows, 0) < share * 2.0**64) & ~self.test(rows)

    def train(self, rows: np.ndarray) -> np.ndarray:
        return ~(self.test(rows) | self.validate(rows))


@dataclass(frozen=True)
class RandomSplit(Split):
    """One row in `test_every` tests, by a hash of its number and `seed`, so no layout lines up with it."""

    seed: int = 0

    def test(self, rows: np.ndarray) -> np.ndarray:
        if not self.test_every:
            return np.zeros(len(rows), bool)
        # The lowest hashes of each block test, so that the share is exact and not left to chance.
        size = _TESTS_A_BLOCK * self.test_every
        blocks = rows // size
        numbers = np.unique(blocks)
        keys = row_keys(numbers[:, None] * size + np.arange(size), self.seed, 6)
        limits = np.partition(keys, _TESTS_A_BLOCK)[:, _TESTS_A_BLOCK]
        return row_keys(rows, self.seed, 6) < limits[np.searchsorted(numbers, blocks)]
