"""The simple rules that serve as baselines for a next-item model.

A rule sees the same histories as the model and votes for items. `best_by` turns its votes into lists, which
the metrics score as they do the model's. A *query* is the number of one history in a batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.metrics.lists.candidates import Candidates


class Votes(NamedTuple):
    """A rule's positive scores for pairs of a query and an item. Those of one pair add up."""

    queries: Tensor
    items: Tensor
    scores: Tensor


# A rule takes each event's query, its item, and its age, which is how many events of that query follow it.
Rule = Callable[[Tensor, Tensor, Tensor], Votes]


def popularity(queries: Tensor, items: Tensor, ages: Tensor) -> Votes:
    """Cast no vote, which leaves the order to popularity."""
    return Votes(queries[:0], items[:0], torch.zeros(0))


def most_frequent(queries: Tensor, items: Tensor, ages: Tensor) -> Votes:
    """Rank the user's own items by how often the user has had them."""
    return Votes(queries, items, torch.ones(len(items)))


def most_recent(queries: Tensor, items: Tensor, ages: Tensor) -> Votes:
    """Rank the user's own items by how lately the user has had them."""
    width = 1
    if len(items):
        width = int(items.max()) + 1
    pairs, pair = (queries * width + items).unique(return_inverse=True)
    youngest = torch.zeros_like(pairs).scatter_reduce_(0, pair, ages, "amin", include_self=False)
    return Votes(pairs // width, pairs % width, 1 / (youngest + 1))


def best_by(rule: Rule, candidates: Candidates, seen: Tensor, count: int, k: int, repeats: bool) -> Tensor:
    """Return the `k` best items of each of `count` queries, or -1. Popularity breaks ties and fills lists.

    `seen` is `[2, events]`, and has the query and the item of each event of the histories, oldest first.
    Without `repeats`, seen items are left out, except by the two rules that rank nothing else.
    """
    queries, items = seen
    lengths = torch.bincount(queries, minlength=count)
    ages = lengths.cumsum(0)[queries] - 1 - torch.arange(len(queries))
    votes = rule(queries, items, ages)
    is_candidate = candidates.contains(votes.items)

    # Only the items with a vote and the most popular ones can be listed. They are the columns of `scores`.
    can_be_listed = torch.isin(candidates.by_popularity, votes.items)
    can_be_listed[: k + int(lengths.max())] = True
    columns = candidates.by_popularity[can_be_listed]
    sorted_columns, places = columns.sort()

    def column_of(some: Tensor) -> Tensor:
        return places[torch.searchsorted(sorted_columns, some)]

    # The columns are in order of popularity, so a step far smaller than any vote breaks ties by that.
    scores = (-1e-13 * torch.arange(len(columns), dtype=torch.float64)).repeat(count, 1)
    if not repeats and rule not in (most_frequent, most_recent):
        listed = torch.isin(items, columns)
        scores[queries[listed], column_of(items[listed])] = -torch.inf
    cells = (votes.queries[is_candidate], column_of(votes.items[is_candidate]))
    scores.index_put_(cells, votes.scores[is_candidate].double(), accumulate=True)
    best, place = scores.topk(min(k, len(columns)))
    lists = columns[place].where(best > -torch.inf, -1)
    return nn.functional.pad(lists, (0, k - lists.shape[1]), value=-1)
