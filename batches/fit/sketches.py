"""Counts and samples of a column whose size stays bounded however many rows it has.

Their results depend neither on how the rows were cut into chunks nor on which thread or rank saw which, so a
schema is the same for any number of them.
"""

from __future__ import annotations

import numpy as np

_LARGEST_HASH = 2**64 - 1


class IdCounts:
    """Counts how often each hashed id occurs.

    Beyond `limit` ids it keeps only those with the smallest hashes, up to `ceiling`. They are a fair sample,
    from which the number of distinct ids is estimated.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.ceiling = np.uint64(_LARGEST_HASH)
        self.ids = np.zeros(0, np.uint64)
        self.counts = np.zeros(0, np.uint32)

    def add(self, hashes: np.ndarray) -> None:
        self._add_counts(*np.unique(hashes[hashes <= self.ceiling], return_counts=True))

    def merge(self, other: IdCounts) -> None:
        self.ceiling = min(self.ceiling, other.ceiling)
        ours = self.ids <= self.ceiling
        theirs = other.ids <= self.ceiling
        self.ids = self.ids[ours]
        self.counts = self.counts[ours]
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
            self.ids = self.ids[: self._limit].copy()
            self.counts = self.counts[: self._limit].copy()
            self.ceiling = self.ids[-1]

    @property
    def complete(self) -> bool:
        """Whether every id has been kept."""
        return int(self.ceiling) == _LARGEST_HASH

    @property
    def distinct(self) -> int:
        """The number of distinct ids, which is an estimate unless the counts are complete."""
        return round(len(self.ids) * (_LARGEST_HASH / int(self.ceiling)))

    @property
    def repeated(self) -> bool:
        """Whether any kept id has occurred twice."""
        return bool((self.counts > 1).any())

    def at_least(self, count: int) -> np.ndarray:
        """Return the sorted ids that have occurred at least `count` times."""
        return self.ids[self.counts >= count]

    def share_seen_at_most(self, count: int) -> float:
        """Return the share of all occurrences that belongs to ids which occurred at most `count` times."""
        return float(self.counts[self.counts <= count].sum() / max(self.counts.sum(), 1))


class Sample:
    """A random sample of up to `limit` values.

    Each comes with a random key, and the smallest keys are kept.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ceiling = np.uint64(_LARGEST_HASH)
        self.parts: list[tuple[np.ndarray, np.ndarray]] = []  # Each part has some values and their keys.
        self.seen = 0

    def add(self, values: np.ndarray, keys: np.ndarray) -> None:
        self.seen += len(keys)
        keep = keys <= self._ceiling
        self.parts.append((values[keep], keys[keep]))
        # Trimming copies the whole sample, so it waits until there is a good deal to drop or to join.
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
        """Return the sampled values in the order of their keys, which is a random one."""
        self._trim()
        if not self.parts:
            return np.zeros(0)
        values, keys = self.parts[0]
        return values[np.argsort(keys)]
