"""Item-to-item co-occurrence, the one baseline for next-item models that learns from the log.

It is apart from `rules.py` because it needs NumPy, and importing the metrics must not.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from batches import Events
from trainpipe.metrics.lists.rules import Rule, Votes, most_frequent, most_recent

_WINDOW = 10  # Two events of a user occur together if they are at most so many apart.
_NEIGHBOURS = 50  # Each item keeps this many of the items that occur with it most.
_MOST_EVENTS = 2_000_000  # Of a longer log, only a sample of the users is counted.


class CoOccurrence:
    """Ranks the items that other users had close to the user's latest ones. It is a `rules.Rule`.

    A basket is one user's events at one moment. Two events count for each other by one over the number of
    baskets from one to the other, or 1 within a basket. Looking back counts half as much as looking ahead.
    """

    def __init__(self, events: Events) -> None:
        item_count = len(events.items)
        stride = -(-len(events.sequence) // _MOST_EVENTS)
        if stride > 1:
            events = events.only(events.user_of_event % stride == 0)
        sequence = events.sequence.astype(np.int64)
        keys = []
        weights = []
        for distance in range(1, _WINDOW + 1):
            later = np.flatnonzero(events.positions >= distance)
            later = later[sequence[later] != sequence[later - distance]]
            earlier = later - distance
            baskets_apart = events.baskets[later] - events.baskets[earlier]
            ahead = 1 / np.maximum(baskets_apart, 1)
            keys += [
                sequence[earlier] * item_count + sequence[later],
                sequence[later] * item_count + sequence[earlier],
            ]
            weights += [ahead, np.where(baskets_apart > 0, ahead / 2, ahead)]
        pairs, pair = np.unique(np.concatenate(keys), return_inverse=True)
        strengths = np.bincount(pair, np.concatenate(weights))
        item, neighbour = np.divmod(pairs, item_count)

        order = np.lexsort([-strengths, item])
        rank_among_neighbours = np.arange(len(order)) - np.searchsorted(item, item)
        kept = order[rank_among_neighbours < _NEIGHBOURS]
        # Item `i`'s neighbours are `_neighbours[_starts[i]:_starts[i + 1]]`. Each one's strength is a share
        # of the item's total.
        self._starts = torch.from_numpy(np.searchsorted(item[kept], np.arange(item_count + 1)))
        self._neighbours = torch.from_numpy(neighbour[kept])
        self._strengths = torch.from_numpy(strengths[kept] / np.bincount(item, strengths)[item[kept]])

    def __call__(self, queries: Tensor, items: Tensor, ages: Tensor) -> Votes:
        """Let each of a query's latest events vote for its item's neighbours. Older ones weigh less."""
        latest = ages < _WINDOW
        firsts = self._starts[items[latest]]
        sizes = self._starts[items[latest] + 1] - firsts
        event = torch.repeat_interleave(sizes)
        neighbour_index = firsts[event] + torch.arange(len(event)) - (sizes.cumsum(0) - sizes)[event]
        scores = self._strengths[neighbour_index] / (ages[latest][event] + 1)
        return Votes(queries[latest][event], self._neighbours[neighbour_index], scores)


def rules_for(events: Events) -> dict[str, Rule]:
    """Return the rules besides popularity, by their names in the metrics. They learn from these events."""
    return {"most_frequent": most_frequent, "most_recent": most_recent, "co_occurrence": CoOccurrence(events)}
