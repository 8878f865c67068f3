"""Turns users' best items into the rows that `recommend` writes, one for each user and item."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

USERS_A_TABLE = 2048  # The rows of this many users are made and written at a time.
_OUR_COLUMNS = ("rank", "score", "source")


class Listing(NamedTuple):
    """The names of the user and item columns, and the ids that the users' and items' numbers stand for."""

    user: str
    item: str
    users: pa.Array
    items: pa.Array

    def table(self, users: np.ndarray, items: np.ndarray, scores: np.ndarray) -> pa.Table:
        """Return the rows of these users. `items` and `scores` have the shape `[users, k]`.

        An item of -1 gives no row. A score of NaN means that the item was chosen by popularity.
        """
        place, rank = np.nonzero(items >= 0)
        scores = scores[place, rank]
        columns = {
            _without_clash(self.user): self.users.take(users[place]).cast(pa.string()),
            "rank": pa.array(rank + 1),
            _without_clash(self.item): self.items.take(items[place, rank]).cast(pa.string()),
            "score": pa.array(scores, from_pandas=True),
            "source": pa.array(["model", "popularity"]).take(np.isnan(scores).astype(np.int64)),
        }
        return pa.table(columns)


def _without_clash(name: str) -> str:
    """Return a name for the user or item column that does not clash with `rank`, `score` or `source`."""
    if name in _OUR_COLUMNS:
        return f"{name}_id"
    return name
