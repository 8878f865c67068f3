"""The metrics of baskets, and the simple rules, against lists that are worked out plainly."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from batches import read_events
from trainpipe.metrics import NextItemMetrics
from trainpipe.metrics.lists import rules
from trainpipe.metrics.lists.candidates import Candidates
from trainpipe.metrics.lists.co_occurrence import CoOccurrence
from trainpipe.models import NextItemOutput
from trainpipe.retrieval import Catalogue

ITEMS, QUERIES, K = 12, 30, 3


def pairs(lists):
    return torch.tensor([[query, item] for query, own in enumerate(lists) for item in own]).T.contiguous()


def plain_metrics(lists, baskets):
    gains = []
    for best, basket in zip(lists, map(set, baskets), strict=True):
        places = [place for place, item in enumerate(best, 1) if item in basket]
        top = [place for place in places if place <= K]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(K, len(basket))))
        ndcg = sum(1 / math.log2(place + 1) for place in top) / ideal
        gains.append([bool(top), ndcg, len(top) / K, len(top) / len(basket), 1 / places[0] if places else 0])
    keys = ["hr@3", "ndcg@3", "precision@3", "recall@3", "mrr"]
    return {"rows": len(lists), **dict(zip(keys, np.mean(gains, 0), strict=True))}


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_model_and_the_rules_score_as_their_plain_lists_do(seed, repeats):
    draw = np.random.default_rng(seed)
    histories = [draw.integers(ITEMS, size=query % 7).tolist() for query in range(QUERIES)]
    baskets = [draw.integers(ITEMS, size=1 + query % 5).tolist() for query in range(QUERIES)]
    candidates = sorted(draw.choice(ITEMS, 10, replace=False).tolist())
    popularity = draw.permutation(ITEMS)
    vectors = torch.tensor(draw.normal(size=(ITEMS, 4)), dtype=torch.float32)
    queries = torch.tensor(draw.normal(size=(QUERIES, 4)), dtype=torch.float32)

    output = NextItemOutput(queries, pairs(baskets), pairs(histories))
    scores = queries @ vectors.T
    if repeats:
        own = pairs([sorted(set(history)) for history in histories])
        scores[own[0], own[1]] += 1
        output = output._replace(repeats=own, repeat_scores=scores[own[0], own[1]])
    metrics = NextItemMetrics(
        lambda: Catalogue((10, 4), [((0, 0), vectors[candidates])]),
        popularity,
        K,
        items=candidates,
        rules={"frequent": rules.most_frequent, "recent": rules.most_recent},
    )
    metrics.update(output)
    found = metrics.compute()

    popular = sorted(candidates, key=lambda item: -popularity[item])
    lists = {"model": [], "popularity": [], "frequent": [], "recent": []}
    for own_scores, history in zip(scores, histories, strict=True):
        allowed = [item for item in popular if repeats or item not in history]
        latest = {item: place + 1 for place, item in enumerate(history)}
        lists["model"].append(sorted(allowed, key=lambda item: -own_scores[item]) if history else popular)
        lists["popularity"].append(allowed)
        lists["frequent"].append(sorted(popular, key=Counter(history).__getitem__, reverse=True))
        lists["recent"].append(sorted(popular, key=lambda item: -latest.get(item, 0)))
    for name, own in lists.items():
        expected = plain_metrics(own, baskets)
        assert {key: found.get(name, found)[key] for key in expected} == pytest.approx(expected), name
    assert found["unknown"] == sum(len(set(basket) - set(candidates)) for basket in baskets)
    assert found["with_history"]["rows"] == sum(map(bool, histories))
    assert found["coverage"] == len({item for own in lists["model"] for item in own[:K]}) / 10


def test_co_occurrence_prefers_what_follows_closely():
    events = read_events({"u": list("aaaabb"), "i": [0, 1, 2, 3, 4, 5]}, "u", "i")
    candidates = Candidates(Catalogue((6, 1), [((0, 0), torch.zeros(6, 1))]), popularity=[0, 0, 0, 0, 1, 2])
    found = rules.best_by(CoOccurrence(events), candidates, pairs([[1], [4]]), 2, 6, repeats=False)
    assert found.tolist() == [[2, 0, 3, 5, 4, -1], [5, 0, 1, 2, 3, -1]]
