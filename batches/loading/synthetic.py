"""Generates a synthetic click log with a planted signal, so that training can be tried without a file."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

_USERS = 2000
_ITEMS = 1000
_SITES = 50
_TAGS = 200
_TASTES = 4  # A user's tastes and an item's traits are vectors of this length.


def synthetic_clicks(rows: int = 50_000, seed: int = 0) -> pa.Table:
    """Return a synthetic log of `clicked`, three skewed ids, a list of 0 to 5 `tags`, and two numbers.

    The chance of a click follows from a bias for every id, a match between user and item, and the numbers.
    `seed` draws the rows only. The planted signal is always the same, so another seed gives a test set.
    """
    if rows < 0:
        raise ValueError(f"rows must not be negative, not {rows}")
    signal_rng = np.random.default_rng([0, 0])
    row_rng = np.random.default_rng([1, seed % 2**64])
    user, item, site = (_skewed(row_rng, count, rows) for count in (_USERS, _ITEMS, _SITES))
    lengths = row_rng.integers(0, 6, rows)
    tags = _skewed(row_rng, _TAGS, int(lengths.sum()))
    price = row_rng.lognormal(3.0, 1.0, rows).round(2)
    position = row_rng.integers(1, 11, rows)

    tastes = signal_rng.normal(size=(_USERS, _TASTES))
    traits = signal_rng.normal(size=(_ITEMS, _TASTES))
    logit = 0.4 * (tastes[user] * traits[item]).sum(1) - 0.4 * (np.log(price) - 3.0) - 0.12 * position - 0.6
    for ids, count, spread in ((user, _USERS, 0.6), (item, _ITEMS, 0.7), (site, _SITES, 0.4)):
        logit += signal_rng.normal(0, spread, count)[ids]
    appeal = np.bincount(np.repeat(np.arange(rows), lengths), signal_rng.normal(0, 0.8, _TAGS)[tags], rows)
    logit += appeal / np.maximum(lengths, 1)

    return pa.table(
        {
            "clicked": (row_rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
            "user_id": user,
            "item_id": item,
            "site_id": site,
            "tags": pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), tags),
            "price": pa.array(price, mask=row_rng.random(rows) < 0.05),
            "position": position,
        }
    )


def _skewed(row_rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Draw log-uniform ids below `count`, of which a few are very common and most are rare."""
    return ((count + 1.0) ** row_rng.random(size)).astype(np.int64) - 1
