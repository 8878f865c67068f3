"""Tracks when each id of a set was last used, and finds the oldest ids without scanning all of them.

A table with `ids="map"` (mapped.py) has two such pools for eviction: the ids that have a row, and those that
wait for one.
"""

from __future__ import annotations

import numpy as np

from trainpipe.tables.store.key_index import Array, KeyIndex


class Pool:
    """A set of ids with the "time" of their last use. All ranks together keep the `most` latest.

    A queue has the ids whose times were the earliest when it was filled, sorted by time and then by id. Times
    only grow. So an id whose time is still the one in the queue is no newer than any id outside it.
    """

    def __init__(self, most: int, *columns: str) -> None:
        self.index = KeyIndex("time", *columns)
        self.most = most
        self.forget_order()

    def forget_order(self) -> None:
        """Empty the queue. This is needed after times have been set back, as by a load."""
        self._queued_ids = np.zeros(0, np.int64)
        self._queued_times = np.zeros(0, np.int64)

    def value_of(self, column: str, ids: Array) -> Array:
        """Return each id's value in this column, or 0 for an id that is not here."""
        numbers = self.index.find(ids)
        if not len(self.index):
            return np.zeros_like(numbers)
        return self.index[column][numbers] * (numbers >= 0)

    def oldest(self, count: int) -> tuple[Array, Array]:
        """Return the times and the ids of the `count` oldest, in the order in which they would be evicted."""
        ids = self._oldest_ids(count)
        return self.value_of("time", ids), ids

    def _oldest_ids(self, count: int) -> Array:
        looked_at = count
        while True:
            looked_at = min(2 * looked_at, len(self._queued_ids))
            unchanged = self._unchanged(looked_at)
            if len(unchanged) >= count:
                found = self._queued_ids[unchanged[:count]]
                if count:
                    self._drop_first(unchanged[0])
                return found
            if looked_at == len(self._queued_ids):
                self._fill(max(count, len(self.index) // 4))
                return self._queued_ids[:count]

    def unused_after(self, time: int) -> Array:
        """Return the ids whose time is no later than this one. The caller must remove them."""
        if not len(self._queued_times) or self._queued_times[-1] <= time:  # Other ids may be as old.
            expired = int((self.index["time"] <= time).sum())
            self._fill(expired + len(self.index) // 4)
        expired_in_queue = int(np.searchsorted(self._queued_times, time, "right"))
        found = self._queued_ids[self._unchanged(expired_in_queue)]
        self._drop_first(expired_in_queue)
        return found

    def _unchanged(self, count: int) -> Array:
        """Return the places, among the queue's first `count`, of the ids that have not been used again."""
        times = self.value_of("time", self._queued_ids[:count])
        return (times == self._queued_times[:count]).nonzero()[0]

    def _drop_first(self, count: int) -> None:
        self._queued_ids = self._queued_ids[count:]
        self._queued_times = self._queued_times[count:]

    def _fill(self, count: int) -> None:
        """Make the queue anew, with at least the `count` oldest ids."""
        ids = self.index["ids"]
        times = self.index["time"]
        if count < len(times):
            latest = np.partition(times, count)[count]
        else:
            latest = times.max(initial=0)
        chosen = (times <= latest).nonzero()[0]
        chosen = chosen[np.lexsort((ids[chosen], times[chosen]))]
        self._queued_ids = ids[chosen]
        self._queued_times = times[chosen]
