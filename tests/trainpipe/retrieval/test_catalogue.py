"""Top-k and ranks over a table, against sorting all the scores of the whole table."""

import pytest
import torch
from torch import nn

import trainpipe
from batches import Jagged
from tests import oracle
from trainpipe.retrieval import Catalogue, catalogue

ROWS, DIM = 53, 8


def search(plan, dtype=torch.float32):
    """Small whole numbers: their products are exact, and many tie."""
    draw = torch.Generator().manual_seed(0)
    whole = torch.randint(-2, 3, (ROWS, DIM), generator=draw).float()
    model = nn.ModuleDict({"tables": trainpipe.EmbeddingBags([trainpipe.Table("item", ROWS, DIM)])})
    model.tables.embedding_bags["item"].weight.data.copy_(whole)
    model = trainpipe.shard(model, "cpu", plan=plan) if plan else model.to(dtype)

    draw.manual_seed(1 + oracle.rank())
    count = (23, 0, 4)[oracle.rank()]
    queries = torch.randint(-2, 3, (count, DIM), generator=draw).float()
    exclude = [torch.randperm(ROWS, generator=draw)[: (9 * n) % (ROWS + 1)].tolist() for n in range(count)]
    targets = torch.randint(ROWS, (count,), generator=draw)
    scores = queries @ whole.T
    for own, rows in zip(scores, exclude, strict=True):
        own[rows] = -torch.inf
    best = scores.sort(dim=1, descending=True, stable=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalogue, "_SLAB_ROWS", 16)
        patch.setattr(catalogue, "_ROUND_QUERIES", 15)
        for k, given in ((1, exclude), (5, Jagged.from_lists({"seen": exclude})), (ROWS, exclude)):
            found = trainpipe.top_k(model, "item", queries, k, given)
            assert found.scores.equal(best.values[:, :k])
            assert found.ids.equal(best.indices.where(best.values > -torch.inf, -1)[:, :k])
        to_beat = scores.gather(1, targets[:, None])
        places = (scores >= to_beat).sum(1).double().where(to_beat[:, 0] > -torch.inf, torch.inf)
        assert Catalogue.of_table(model, "item").ranks(queries, targets, exclude).equal(places)

    if plan in ("row_wise", "table_wise", "column_wise"):  # one rank's mistake must leave no other waiting
        with pytest.raises(ValueError, match=r"shape \[count, 8\], not \[2, 3\]"):
            trainpipe.top_k(model, "item", torch.ones(2, 3) if oracle.rank() == 1 else queries, 3)
        with pytest.raises(ValueError, match="same k"):
            trainpipe.top_k(model, "item", queries, 1 + oracle.rank())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_local_table(dtype):
    search(None, dtype)


@pytest.mark.parametrize("plan", ["row_wise", "table_wise", "column_wise", "data_parallel", None])
def test_three_ranks_with_unequal_numbers_of_queries(on_ranks, plan):
    on_ranks(3, search, plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("film", torch.ones(1, 24), 1), '0 tables are named "film"'),
        (("item", torch.ones(1, 24), 0), "k must be at least 1"),
        (("item", torch.full((1, 24), torch.nan), 1), "not finite"),
        (("item", torch.ones(1, 24), 1, [[], []]), "2 lists, but there are 1 queries"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        trainpipe.top_k(oracle.Model(), *arguments)
