"""The rows that `recommend` writes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

USERS_A_TABLE = 2048
_OUR_COLUMNS = ("rank", "score", "source")


class Listing(NamedTuple):
    """The names of the user's and the item's columns, and the ids that their numbers stand for."""

    user: str
    item: str
    users: pa.Array
    items: pa.Array

    def table(self, users: np.ndarray, items: np.ndarray, scores: np.ndarray) -> pa.Table:
        """`items` and `scores` are `[users, k]`. The item -1 is none, and the score NaN means popularity."""
        place, rank = np.nonzero(items >= 0)
        scores = scores[place, rank]
        columns = {
            _free(self.user): self.users.take(users[place]).cast(pa.string()),
            "rank": pa.array(rank + 1),
            _free(self.item): self.items.take(items[place, rank]).cast(pa.string()),
            "score": pa.array(scores, from_pandas=True),
            "source": pa.array(["model", "popularity"]).take(np.isnan(scores).astype(np.int64)),
        }
        return pa.table(columns)


def _free(name: str) -> str:
    return f"{name}_id" if name in _OUR_COLUMNS else name
