"""Chooses the items that a next-item model learns to predict after each event, and their weights.

`SequenceLoader` puts them into its batches. A *query* is one such place in a user's events, and a *basket* is
one user's events at one moment.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batches.eventlog.events import Events
from batches.loading.rows import spans

_FIRST_BEYOND = 0.3  # The weight of the first event beyond the next basket.
_FADING = 0.7  # Each further one has this share of the weight of the one before it.


class Targets(NamedTuple):
    """Distinct pairs of a query and an item, sorted, with their weights.

    `reach` has, for each query, the number of events that its targets come from.
    """

    queries: np.ndarray
    items: np.ndarray
    weights: np.ndarray
    reach: np.ndarray


def targets_of(events: Events, next_event: np.ndarray, events_left: np.ndarray, horizon: int) -> Targets:
    """Return the targets of some queries.

    Query `q` stands just before the event `next_event[q]`, and its user has `events_left[q]` more events to
    learn from.

    Before a basket, the targets are all of its items, and with less weight the `horizon` events after it.
    Within a basket, the target is the next item, which teaches what goes together. A large basket has many
    such queries that say much the same, so they weigh less.
    """
    baskets = events.baskets[next_event]
    basket_sizes = events.basket_starts[baskets + 1] - events.basket_starts[baskets]
    opens_basket = events.opens_basket[next_event]
    reach = np.where(opens_basket, np.minimum(basket_sizes + horizon, events_left), 1)

    query = np.repeat(np.arange(len(next_event)), reach)
    places = spans(next_event, reach)
    beyond_basket = places - (next_event + basket_sizes)[query]
    weights = np.where(beyond_basket < 0, 1.0, _FIRST_BEYOND * _FADING ** beyond_basket.clip(0))
    weights = np.where(opens_basket[query], weights, basket_sizes[query] ** -0.5)

    # An item that comes twice counts once, with the weight of its first event.
    _, firsts = np.unique(query * len(events.items) + events.sequence[places], return_index=True)
    return Targets(query[firsts], events.sequence[places[firsts]], weights[firsts].astype(np.float32), reach)
