"""`SequenceBatch`, the batch of a next-item model, and the parts of it that both loaders fill in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batches.containers.clicks import ClickBatch
from batches.containers.dataclass import DataclassBatch
from batches.containers.jagged import Jagged
from batches.eventlog.events import Events
from batches.loading.rows import spans

ITEM_KEY = "item"


@dataclass
class SequenceBatch(DataclassBatch):
    """A batch of users' events for a next-item model, in training or in evaluation.

    `items` has each item of the batch once, to be looked up. The other fields name an item by its place
    there.

    A row may hold several users' events, one user's after another's, and `users` tells them apart. The model
    makes a *query* at each event: a vector that scores the items which may come next. In training, a query is
    known by its place in the flattened rows. In evaluation, only the last query of each row counts, and it is
    known by the row's number.

    A batch in training has *negatives*, the items that the softmax sets against the targets.
    """

    batch_size: int  # type: ignore[assignment]  # events to learn, or in evaluation queries
    items: Jagged
    history: Tensor  # [rows, length]: each event's item
    users: Tensor  # [rows, length]: numbers within the batch, and -1 for padding
    item_columns: ClickBatch | None = None  # a row for each of `items`
    user_columns: ClickBatch | None = None
    hidden_ids: Tensor | None = None  # for each of `items`, whether its columns alone must describe it
    # The users' events, [3, events]: the user, the item, and the event's position among the user's. In
    # training the item is a place among the negatives, and in evaluation its number in the log.
    seen: Tensor | None = None
    # The items that users may come back to, [2, pairs] of a query and an item, and what describes each pair.
    repeats: Tensor | None = None
    repeat_features: Tensor | None = None

    # Training has `targets`, [3, pairs] of a query, an item, and that pair's place in `repeats` or -1.
    targets: Tensor | None = None
    target_weights: Tensor | None = None
    positions: Tensor | None = None  # [rows, length]: the place of a query's last target in its user's events
    # The first of `items` are the negatives. This is the log of each one's chance to be drawn.
    log_q: Tensor | None = None

    # Evaluation has `held_out`, [2, pairs] of a query and an item's number.
    held_out: Tensor | None = None
    repeat_items: Tensor | None = None  # the number of each item in `repeats`
    next_visit: Tensor | None = None  # for each query, whether it is its user's first held-out one


def batch_of_users(
    events: Events, users: np.ndarray, items: np.ndarray, history: np.ndarray, user_places: np.ndarray
) -> SequenceBatch:
    """Return a batch with the fields that training and evaluation share.

    `history` has places in `items`, and `user_places` has places in `users`, with -1 for padding.
    """
    # A cold item has no event that the model trained on, and may have come after the table was made. It reads
    # row 0, which the model then hides.
    if events.cold is None:
        rows = items
    else:
        rows = np.where(events.cold[items], 0, items)
    lookups = Jagged(
        [ITEM_KEY], torch.from_numpy(rows.astype(np.int64)), torch.ones(len(items), dtype=torch.int64)
    )
    batch = SequenceBatch(
        batch_size=len(users),
        items=lookups,
        history=torch.from_numpy(history),
        users=torch.from_numpy(user_places),
    )
    if events.item_columns is not None:
        batch.item_columns = events.item_columns.batch(items)
    if events.user_columns is not None:
        batch.user_columns = events.user_columns.batch(users)
    if events.cold is not None:
        batch.hidden_ids = torch.from_numpy(events.cold[items])
    return batch


def seen_events(
    events: Events, users: np.ndarray, history_lengths: np.ndarray, latest: int | None = None
) -> np.ndarray:
    """Return the first `history_lengths[u]` events of each of the `users`, as `[3, events]`.

    The rows are the user's place in `users`, the item, and the event's position among the user's. With
    `latest`, only the last so many of each user's are returned.
    """
    if latest is None:
        lengths = history_lengths
    else:
        lengths = np.minimum(history_lengths, latest)
    event_index = spans(events.starts[users] + history_lengths - lengths, lengths)
    user_places = np.repeat(np.arange(len(users)), lengths)
    return np.stack(
        [user_places, events.sequence[event_index], event_index - events.starts[users][user_places]]
    )
