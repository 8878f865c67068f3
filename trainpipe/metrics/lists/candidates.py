"""Turns a next-item model's output into each query's list of best items.

A *query* is one user's history, for which the model has computed a vector.

`recommend` writes these lists and the metrics score them, so a score describes what users really get.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.retrieval import Catalogue, TopK


class Candidates:
    """The items that may be recommended, with their vectors and their popularity.

    Row `r` of the catalogue is the item `items[r]`, and `items` must be sorted. Without `items`, it is the
    item `r`. `popularity` has a count for each item of the log. It orders the list of a user with no history.
    """

    def __init__(self, catalogue: Catalogue, items: Any = None, popularity: Any = None) -> None:
        self.catalogue = catalogue
        if items is None:
            self.items = torch.arange(catalogue.rows)
        else:
            self.items = torch.as_tensor(items)
        self.by_popularity = self.items
        if popularity is not None:
            counts = torch.as_tensor(popularity)[self.items]
            self.by_popularity = self.items[counts.argsort(descending=True, stable=True)]

    def contains(self, items: Tensor) -> Tensor:
        """Return whether each of these items is a candidate."""
        rows = torch.searchsorted(self.items, items.contiguous())
        return self.items[rows.clamp(max=len(self.items) - 1)] == items

    def best(self, output: Any, k: int) -> TopK:
        """Return the `k` best items of each query of a NextItemOutput, which must be on the CPU.

        An item that the user has had before is listed only if the model has scored it as a *repeat*. Where
        fewer than `k` items are left, the item is -1. A query with no history gets the most popular items,
        with NaN as their scores.
        """
        query, item = output.seen[:, self.contains(output.seen[1])]
        excluded = torch.stack([query, torch.searchsorted(self.items, item)])
        scores, rows = self.catalogue.top_k(output.vectors, k, excluded)
        items = self.items[rows].where(rows >= 0, -1)
        if output.repeats is not None and len(output.repeat_scores):
            scores, items = self._with_repeats(scores, items, output)

        no_history = torch.bincount(output.seen[0], minlength=len(items)) == 0
        popular = self.by_popularity[:k]
        items[no_history] = nn.functional.pad(popular, (0, k - len(popular)), value=-1)
        scores[no_history] = torch.nan
        return TopK(scores, items)

    def _with_repeats(self, scores: Tensor, items: Tensor, output: Any) -> TopK:
        """Merge the output's scored repeats into each query's list of unseen items."""
        # The pairs are sorted by query, so each query's are laid out in a row of their own.
        query, item = output.repeats.contiguous()
        column = torch.arange(len(query)) - torch.searchsorted(query, query)
        shape = (len(items), int(column.max()) + 1)
        repeat_scores = torch.full(shape, -torch.inf)
        repeat_scores[query, column] = output.repeat_scores.where(self.contains(item), -torch.inf)
        repeat_items = torch.full(shape, -1)
        repeat_items[query, column] = item

        all_scores, order = torch.cat([scores, repeat_scores], dim=1).sort(descending=True, stable=True)
        all_items = torch.cat([items, repeat_items], dim=1).gather(1, order)
        k = items.shape[1]
        return TopK(all_scores[:, :k], all_items.where(all_scores > -torch.inf, -1)[:, :k])
