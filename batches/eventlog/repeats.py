"""Computes the features of the items that a user has had before, such as how often and how lately.

The loaders put them into their batches, and `trainpipe.models.repeats` scores the items by them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batches.eventlog.events import Events
from batches.loading.rows import spans

MEMORY = 500  # How many of a user's latest events are looked at.
# An item is counted once for each of these. Each count forgets an event over about so many later events.
FADING = (1.0, 5.0, 25.0, 125.0, float("inf"))
FEATURES = len(FADING) + 3  # `Repeats` lists the three that are not counts.
USUAL_LENGTH = 50  # The lengths of histories are given in this unit, so that no feature is much above 1.


class Repeats(NamedTuple):
    """Pairs of a query and an item in its history, sorted, with `[pairs, FEATURES]` that describe them.

    The features are the item's faded counts, its popularity as a multiple of the mean, the number of events
    in the history and the number of distinct items there. Each is given as log(1 + x).
    """

    queries: np.ndarray
    items: np.ndarray
    features: np.ndarray


def repeats_of(
    events: Events,
    users: np.ndarray,
    history_lengths: np.ndarray,
    popularity: np.ndarray,
    ends: np.ndarray | None = None,
) -> Repeats:
    """Describe the items in some histories, which are the *queries*.

    Query `q` is the first `history_lengths[q]` events of `users[q]`.

    In training, `popularity` also counts that user's later events up to `ends[q]`. They are taken off, or the
    popularity of a rare item would tell that the user comes back to it.
    """
    item_count = len(events.items)
    lengths = np.minimum(history_lengths, MEMORY)
    now = events.starts[users] + history_lengths
    event_index = spans(now - lengths, lengths)
    query = np.repeat(np.arange(len(users)), lengths)
    ages = now[query] - 1 - event_index

    keys, pair = np.unique(query * item_count + events.sequence[event_index], return_inverse=True)
    queries, items = np.divmod(keys, item_count)
    counts = [np.bincount(pair, np.exp(-np.arange(MEMORY) / scale)[ages]) for scale in FADING]

    popularity_so_far = popularity[items]
    if ends is not None:
        ahead = np.minimum(ends - history_lengths, MEMORY)
        later = np.repeat(np.arange(len(users)), ahead) * item_count + events.sequence[spans(now, ahead)]
        later.sort()
        later_counts = np.searchsorted(later, keys, "right") - np.searchsorted(later, keys)
        popularity_so_far = popularity_so_far - later_counts

    distinct = np.bincount(queries, minlength=len(users))
    totals = [lengths[queries] / USUAL_LENGTH, distinct[queries] / USUAL_LENGTH]
    features = np.stack([*counts, popularity_so_far / usual_popularity(popularity), *totals], axis=1)
    return Repeats(queries, items, np.log1p(features).astype(np.float32))


def usual_popularity(popularity: np.ndarray) -> float:
    """Return the mean count of the items that have any event."""
    return float(popularity.sum() / np.count_nonzero(popularity))


def repeat_share(events: Events) -> float:
    """Return the share of events whose item the user has had at an earlier moment.

    The events of a user's first moment do not count.
    """
    pairs = events.user_of_event * len(events.items) + events.sequence
    _, first, pair = np.unique(pairs, return_index=True, return_inverse=True)
    repeats = events.baskets > events.baskets[first][pair]
    has_history = events.baskets > events.baskets[events.starts[events.user_of_event]]
    return float(repeats.sum() / max(has_history.sum(), 1))
