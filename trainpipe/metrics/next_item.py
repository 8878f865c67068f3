"""The metrics of next-item models, which compare each query's top k with the basket that its user took next.

A *query* is a user's history up to some moment, and a *basket* is the items that the user took at one moment.
The lists are made by the same code that `recommend` uses, so the scores describe what a user would get.
Simple rules, such as popularity, are scored on the same baskets as baselines.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from batches.containers import tree
from trainpipe.comm.ranks import gather
from trainpipe.metrics.lists import rules as simple
from trainpipe.metrics.lists.candidates import Candidates
from trainpipe.retrieval import Catalogue

_DEPTH = 100  # The reciprocal rank of an item further down a list counts as 0.
_MODEL = "model"
_ITEM_BITS = 32  # The key of a pair has the item in this many low bits, and the query above them.


class NextItemMetrics:
    """Accumulates ranking metrics. Call `update` with each NextItemOutput, and then `compute` on every rank.

    `catalogue` is a function that returns the items' current vectors. If it has only some of the items,
    `items` has their numbers. With `popularity`, a count for each item, the results include those of ranking
    by it, and likewise for each of `rules`. A held-out item that cannot be recommended is a miss.
    """

    def __init__(
        self,
        catalogue: Callable[[], Catalogue],
        popularity: Any = None,
        k: int = 10,
        across_ranks: bool = True,
        *,
        items: Any = None,
        rules: Mapping[str, simple.Rule] | None = None,
    ) -> None:
        self._catalogue = catalogue
        self._popularity = popularity
        self._items = items
        self._k = k
        self._across_ranks = across_ranks
        self._rules = dict(rules or {})
        if popularity is not None:
            self._rules = {"popularity": simple.popularity, **self._rules}
        self._candidates: Candidates | None = None
        self._unscored: list[Any] = []
        # For the model, each rule and each subset of the queries, this has each batch's `_query_metrics`.
        self._per_query: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._recommended: set[int] = set()

    def update(self, output: Any) -> None:
        """Add a batch's output.

        Across ranks it is scored only in `compute`, because the ranks search the catalogue together and may
        have different numbers of batches.
        """
        self._unscored.append(tree.to_device(output, "cpu"))
        if not self._across_ranks:
            self._score_outputs()

    def compute(self) -> dict[str, Any]:
        """Return the means over all held-out baskets, whose number is `rows`.

        `with_history` has those of the baskets whose user had a history, and `next_visit` those of each such
        user's first held-out basket. `events` counts the baskets' distinct items, `repeats` those that the
        user had seen, and `unknown` those that are not in the catalogue. `coverage` is the share of the
        catalogue that is in any top k.
        """
        candidates = self._score_outputs()
        results = self._means(_MODEL)
        counts = sum(self._gather(self._counts), Counter[str]())
        results |= {name: counts[name] for name in ("events", "repeats", "unknown")}
        results["recommends_repeats"] = counts["batches with repeats"] > 0
        recommended = set().union(*self._gather(self._recommended)) - {-1}
        results["coverage"] = len(recommended) / len(candidates.items)
        return results | {name: self._means(name) for name in ("with_history", "next_visit", *self._rules)}

    def _score_outputs(self) -> Candidates:
        """Score the outputs that `update` has collected, and return the candidates.

        It is a collective call.
        """
        if self._candidates is None:
            self._candidates = Candidates(self._catalogue(), self._items, self._popularity)
        depth = max(self._k, _DEPTH)
        for turn in range(max(self._gather(len(self._unscored)))):
            if turn < len(self._unscored):
                self._score(self._candidates, self._unscored[turn], depth)
            else:  # The other ranks' queries still need this rank's rows.
                self._candidates.catalogue.top_k(torch.zeros(0, self._candidates.catalogue.dim), depth)
        self._unscored = []
        return self._candidates

    def _score(self, candidates: Candidates, output: Any, depth: int) -> None:
        """Add the metrics of one batch, for the model and for each rule, from lists of `depth` items."""
        count = len(output.vectors)
        held_out_keys = _pair_keys(*output.held_out).unique()
        self._counts["events"] += len(held_out_keys)
        self._counts["repeats"] += int(torch.isin(held_out_keys, _pair_keys(*output.seen)).sum())
        self._counts["unknown"] += int((~candidates.contains(held_out_keys % 2**_ITEM_BITS)).sum())
        self._counts["batches with repeats"] += output.repeats is not None

        lists = candidates.best(output, depth).ids
        self._recommended.update(lists[:, : self._k].flatten().tolist())
        per_query = _query_metrics(lists, held_out_keys, self._k)
        has_history = torch.bincount(output.seen[0], minlength=count) > 0
        self._per_query[_MODEL].append(per_query)
        self._per_query["with_history"].append(per_query[has_history])
        if output.next_visit is not None:
            self._per_query["next_visit"].append(per_query[has_history & output.next_visit])
        for name, rule in self._rules.items():
            lists = simple.best_by(rule, candidates, output.seen, count, depth, output.repeats is not None)
            self._per_query[name].append(_query_metrics(lists, held_out_keys, self._k))

    def _means(self, name: str) -> dict[str, Any]:
        """Return the mean of each metric over all ranks' queries, for the model, a rule or a subset."""
        keys = [f"{metric}@{self._k}" for metric in ("hr", "ndcg", "precision", "recall")] + ["mrr"]
        of_this_rank = torch.cat([torch.zeros(0, len(keys), dtype=torch.float64), *self._per_query[name]])
        # The values are sorted, so that the sums do not depend on which rank had which query.
        per_query = torch.cat(self._gather(of_this_rank)).sort(dim=0).values
        if len(per_query):
            means = per_query.mean(0).tolist()
        else:
            means = [None] * len(keys)
        return {"rows": len(per_query), **dict(zip(keys, means, strict=True))}

    def _gather(self, value: Any) -> list[Any]:
        if self._across_ranks:
            return gather(value)
        return [value]


def _pair_keys(queries: Tensor, items: Tensor) -> Tensor:
    """Return one number for each pair of a query and an item."""
    return (queries << _ITEM_BITS) + items


def _query_metrics(lists: Tensor, held_out_keys: Tensor, k: int) -> Tensor:
    """Return each query's hit, NDCG, precision, recall and reciprocal rank.

    `lists` has each query's ranked items, and `held_out_keys` the `_pair_keys` of the items to find.
    """
    hits = torch.isin(_pair_keys(torch.arange(len(lists))[:, None], lists), held_out_keys).double()
    basket_sizes = torch.bincount(held_out_keys >> _ITEM_BITS, minlength=len(lists))
    places = torch.arange(1, lists.shape[1] + 1, dtype=torch.float64)
    discounts = 1 / (places[:k] + 1).log2()
    hits_in_top_k = hits[:, :k].sum(1)
    ndcg = (hits[:, :k] * discounts).sum(1) / discounts.cumsum(0)[basket_sizes.clamp(max=k) - 1]
    reciprocal_rank = (hits / places).amax(1)
    return torch.stack(
        [hits_in_top_k.clamp(max=1), ndcg, hits_in_top_k / k, hits_in_top_k / basket_sizes, reciprocal_rank],
        dim=1,
    )
