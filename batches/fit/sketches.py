"""Summaries of a column that stay small however long it is.

They depend neither on how the column was chunked nor on which reader saw which rows.
"""

from __future__ import annotations

import numpy as np

_ALL = 2**64 - 1


class IdCounts:
    """How often each id occurs. Beyond `limit` ids it keeps those with the smallest hashes: a fair sample."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.ceiling = np.uint64(_ALL)
        self.ids, self.counts = np.zeros(0, np.uint64), np.zeros(0, np.uint32)

    def add(self, hashes: np.ndarray) -> None:
        self._add_counts(*np.unique(hashes[hashes <= self.ceiling], return_counts=True))

    def merge(self, other: IdCounts) -> None:
        self.ceiling = min(self.ceiling, other.ceiling)
        ours, theirs = self.ids <= self.ceiling, other.ids <= self.ceiling
        self.ids, self.counts = self.ids[ours], self.counts[ours]
        self._add_counts(other.ids[theirs], other.counts[theirs].astype(np.int64))

    def _add_counts(self, ids: np.ndarray, counts: np.ndarray) -> None:
        places = np.searchsorted(self.ids, ids)
        known = places < len(self.ids)
        known[known] = self.ids[places[known]] == ids[known]
        total = self.counts[places[known]] + counts[known]
        self.counts[places[known]] = np.minimum(total, 2**32 - 1)
        if not known.all():
            self.ids = np.insert(self.ids, places[~known], ids[~known])
            self.counts = np.insert(self.counts, places[~known], counts[~known])
        if len(self.ids) > self._limit:
            self.ids, self.counts = self.ids[: self._limit].copy(), self.counts[: self._limit].copy()
            self.ceiling = self.ids[-1]

    @property
    def complete(self) -> bool:
        return int(self.ceiling) == _ALL

    @property
    def distinct(self) -> int:
        return round(len(self.ids) * (_ALL / int(self.ceiling)))

    @property
    def repeated(self) -> bool:
        return bool((self.counts > 1).any())

    def at_least(self, count: int) -> np.ndarray:
        return self.ids[self.counts >= count]

    def share_seen_at_most(self, count: int) -> float:
        """Of all occurrences, the share that belongs to such rare ids."""
        return float(self.counts[self.counts <= count].sum() / max(self.counts.sum(), 1))


class Sample:
    """All values up to `limit`; from there on those whose random keys are smallest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ceiling = np.uint64(_ALL)
        self.parts: list[tuple[np.ndarray, np.ndarray]] = []  # values, and their keys
        self.seen = 0

    def add(self, values: np.ndarray, keys: np.ndarray) -> None:
        self.seen += len(keys)
        keep = keys <= self._ceiling
        self.parts.append((values[keep], keys[keep]))
        if len(self.parts) > 256 or sum(len(keys) for _, keys in self.parts) > 1.5 * self._limit:
            self._trim()

    def merge(self, other: Sample) -> None:
        self.seen += other.seen
        self.parts += other.parts
        self._trim()

    def _trim(self) -> None:
        if not self.parts:
            return
        values, keys = (np.concatenate(arrays) for arrays in zip(*self.parts, strict=True))
        if len(keys) > self._limit:
            self._ceiling = np.partition(keys, self._limit - 1)[self._limit - 1]
        keep = keys <= self._ceiling
        self.parts = [(values[keep], keys[keep])]

    def values(self) -> np.ndarray:
        """In the order of their keys, which is a random one."""
        self._trim()
        if not self.parts:
            return np.zeros(0)
        values, keys = self.parts[0]
        return values[np.argsort(keys)]
