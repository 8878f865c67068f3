"""Finding what was used longest ago, without going through everything at every step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trainpipe.tables.store.key_index import Array


class Oldest:
    """A queue of the keys that had the earliest times when it was filled, by time and then by key.

    Times only grow. So a key whose time is still the same is older than any that is not in the queue.
    """

    def __init__(self) -> None:
        self._keys = self._times = np.zeros(0, np.int64)

    def find(self, count: int, keys: Array, times: Array, time_of: Callable[[Array], Array]) -> Array:
        """The `count` oldest of `keys`, which have these `times`."""
        looked_at = count
        while True:
            looked_at = min(2 * looked_at, len(self._keys))
            unchanged = (time_of(self._keys[:looked_at]) == self._times[:looked_at]).nonzero()[0]
            if len(unchanged) >= count:
                found, first = self._keys[unchanged[:count]], unchanged[0] if count else 0
                self._keys, self._times = self._keys[first:], self._times[first:]
                return found
            if looked_at == len(self._keys):
                self._fill(max(count, len(keys) // 4), keys, times)
                return self._keys[:count]

    def up_to(self, time: int, keys: Array, times: Array, time_of: Callable[[Array], Array]) -> Array:
        """Return those of `keys`, which have these `times`, whose time is no later than `time`."""
        if not len(self._times) or self._times[-1] <= time:  # Keys outside the queue may be as old.
            expired = int((times <= time).sum())
            self._fill(expired + len(keys) // 4, keys, times)
        count = np.searchsorted(self._times, time, "right")
        due = self._keys[:count]
        is_unchanged = time_of(due) == self._times[:count]
        self._keys = self._keys[count:]
        self._times = self._times[count:]
        return due[is_unchanged]

    def _fill(self, count: int, keys: Array, times: Array) -> None:
        latest = times.max(initial=0) if count >= len(times) else np.partition(times, count)[count]
        chosen = (times <= latest).nonzero()[0]
        chosen = chosen[np.lexsort((keys[chosen], times[chosen]))]
        self._keys, self._times = keys[chosen], times[chosen]
