"""The contract, over ranks, window sizes, plans, optimizers and kinds of table module."""

import itertools

import pytest

from tests.oracle import KINDS, Model, build, check, make_data, world

PLANS = ["table_wise", "row_wise", "column_wise", "data_parallel"]


@pytest.mark.parametrize("torchrec", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_local_tables(k, kind, torchrec):
    pipeline = check(Model(torchrec), make_data([7], torchrec=torchrec), k, kind)
    assert "not overlapped" not in pipeline.explain()
    assert pipeline.explain().count(f"sparse {kind}") == 6


def one_combination(n, plan, kind, k):
    theirs = bool(n % 3)
    if (plan, kind) == ("column_wise", "rowwise_adagrad") and world() > 1:
        with pytest.raises(NotImplementedError, match="a row-wise optimizer needs whole rows"):
            build(Model(theirs), kind, plan)
        return
    pipeline = check(Model(theirs), make_data([7] * world(), n, theirs), k, kind, plan)
    assert "not overlapped" not in pipeline.explain()
    assert ("replicated" if plan == "data_parallel" else plan.replace("_", "-")) in pipeline.explain()


COMBINATIONS = [(n, *each) for n, each in enumerate(itertools.product(PLANS, KINDS, [1, 2, 3, 4]))]


@pytest.mark.parametrize(("n", "plan", "kind", "k"), COMBINATIONS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_sharded_tables(on_ranks, ranks, n, plan, kind, k):
    on_ranks(ranks, one_combination, n, plan, kind, k)


def by_plan(kind, plan):
    check(Model(), make_data([5] * world()), 2, kind, plan)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_plan_for_each_table(on_ranks, ranks):
    mixed = dict(zip(["user", "item", "tags", "bias", "history"], PLANS + PLANS[1:], strict=False))
    on_ranks(ranks, by_plan, "adagrad", mixed)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_planners_choice(on_ranks, ranks):
    on_ranks(ranks, by_plan, "rowwise_adagrad", {})
