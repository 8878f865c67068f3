"""The metrics of next-item models, which compare each query's top k with the basket that its user took next.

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
_ITEM_BITS = 32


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
        self._waiting: list[Any] = []
        self._gains: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._recommended: set[int] = set()

    def update(self, output: Any) -> None:
        """Add a batch's output.

        Across ranks it is scored only in `compute`, because the ranks search the catalogue together and may
        have different numbers of batches.
        """
        self._waiting.append(tree.to_device(output, "cpu"))
        if not self._across_ranks:
            self._score_waiting()

    def compute(self) -> dict[str, Any]:
        """Return the means over all held-out baskets, whose number is `rows`.

        `with_history` has those of the baskets whose user had a history, and `next_visit` those of each such
        user's first held-out basket. `events` counts the baskets' distinct items, `repeats` those that the
        user had seen, and `unknown` those that are not in the catalogue. `coverage` is the share of the
        catalogue that is in any top k.
        """
        candidates = self._score_waiting()
        results = self._means(_MODEL)
        counts = sum(self._gather(self._counts), Counter[str]())
        results |= {name: counts[name] for name in ("events", "repeats", "unknown")}
        results["recommends_repeats"] = counts["batches with repeats"] > 0
        recommended = set().union(*self._gather(self._recommended)) - {-1}
        results["coverage"] = len(recommended) / len(candidates.items)
        return results | {name: self._means(name) for name in ("with_history", "next_visit", *self._rules)}

    def _score_waiting(self) -> Candidates:
        """Score the outputs that `update` has collected, and return the candidates.

        It is a collective call.
        """
        if self._candidates is None:
            self._candidates = Candidates(self._catalogue(), self._items, self._popularity)
        depth = max(self._k, _DEPTH)
        for turn in range(max(self._gather(len(self._waiting)))):
            if turn < len(self._waiting):
                self._score(self._candidates, self._waiting[turn], depth)
            else:  # The other ranks' queries still need this rank's rows.
                self._candidates.catalogue.top_k(torch.zeros(0, self._candidates.catalogue.dim), depth)
        self._waiting = []
        return self._candidates

    def _score(self, candidates: Candidates, output: Any, depth: int) -> None:
        count = len(output.vectors)
        wanted = _keys(*output.held_out).unique()
        self._counts["events"] += len(wanted)
        self._counts["repeats"] += int(torch.isin(wanted, _keys(*output.seen)).sum())
        self._counts["unknown"] += int((~candidates.contains(wanted % 2**_ITEM_BITS)).sum())
        self._counts["batches with repeats"] += output.repeats is not None

        lists = candidates.best(output, depth).ids
        self._recommended.update(lists[:, : self._k].flatten().tolist())
        gains = _gains(lists, wanted, self._k)
        has_history = torch.bincount(output.seen[0], minlength=count) > 0
        self._gains[_MODEL].append(gains)
        self._gains["with_history"].append(gains[has_history])
        if output.next_visit is not None:
            self._gains["next_visit"].append(gains[has_history & output.next_visit])
        for name, rule in self._rules.items():
            lists = simple.best_by(rule, candidates, output.seen, count, depth, output.repeats is not None)
            self._gains[name].append(_gains(lists, wanted, self._k))

    def _means(self, name: str) -> dict[str, Any]:
        """Return the mean of each metric over all ranks' queries, for the model, a rule or a subset."""
        keys = [f"{metric}@{self._k}" for metric in ("hr", "ndcg", "precision", "recall")] + ["mrr"]
        own = torch.cat([torch.zeros(0, len(keys), dtype=torch.float64), *self._gains[name]])
        # The gains are sorted, so that the sums do not depend on which rank had which query.
        gains = torch.cat(self._gather(own)).sort(dim=0).values
        if len(gains):
            means = gains.mean(0).tolist()
        else:
            means = [None] * len(keys)
        return {"rows": len(gains), **dict(zip(keys, means, strict=True))}

    def _gather(self, own: Any) -> list[Any]:
        if self._across_ranks:
            return gather(own)
        return [own]


def _keys(queries: Tensor, items: Tensor) -> Tensor:
    """Return one number for each pair of a query and an item."""
    return (queries << _ITEM_BITS) + items


def _gains(lists: Tensor, wanted: Tensor, k: int) -> Tensor:
    """Return each query's hit, NDCG, precision, recall and reciprocal rank. `wanted` are keys of pairs."""
    hits = torch.isin(_keys(torch.arange(len(lists))[:, None], lists), wanted).double()
    sizes = torch.bincount(wanted >> _ITEM_BITS, minlength=len(lists))
    places = torch.arange(1, lists.shape[1] + 1, dtype=torch.float64)
    discounts = 1 / (places[:k] + 1).log2()
    found = hits[:, :k].sum(1)
    ndcg = (hits[:, :k] * discounts).sum(1) / discounts.cumsum(0)[sizes.clamp(max=k) - 1]
    reciprocal_rank = (hits / places).amax(1)
    return torch.stack([found.clamp(max=1), ndcg, found / k, found / sizes, reciprocal_rank], dim=1)
