"""The planner, at MLPerf's size and on real ranks."""

from unittest import mock

import pytest

import trainpipe
from tests.oracle import EPS, LR, Model, Plain, assert_same_weights, dense_optimizer, make_data, rank
from trainpipe import Table, TableOptimizer
from trainpipe.tables import plan as planner
from trainpipe.tables.optim.rules import AdamRule, RowWiseAdagradRule
from trainpipe.tables.plan import Demand, NoRoom, Traffic, balance
from trainpipe.tables.shard import placement
from trainpipe.tables.store.placement import Block

CARD = 80e9


@pytest.fixture
def mlperf():
    from benchmarks.pipeline.mlperf import BAG_LENGTHS, KEYS, ROWS

    demands = [
        Demand(Table(key, rows, 128), RowWiseAdagradRule()) for key, rows in zip(KEYS, ROWS, strict=True)
    ]
    return demands, Traffic(8192, dict(zip(KEYS, BAG_LENGTHS, strict=True)))


def by_rank(amounts, plan, ranks, replica_share):
    shares = {"row_wise": 1 / ranks, "data_parallel": replica_share}
    return [
        sum(
            amount * shares.get(kind, first == own)
            for amount, (kind, first) in zip(amounts, plan, strict=True)
        )
        for own in range(ranks)
    ]


@pytest.mark.parametrize("ranks", [2, 3, 8, 16, 64])
def test_mlperf_fits_and_is_even(mlperf, ranks):
    demands, traffic = mlperf
    sizes = [demand.bytes for demand in demands]
    assert round(sum(sizes) / 1e9) == 105  # with the optimizer's state
    plan = balance(demands, traffic, ranks, CARD)
    ids = by_rank([traffic.ids_a_row(demand.table) for demand in demands], plan, ranks, 1 / ranks)
    assert sum(ids) == pytest.approx(214) and max(ids) <= 1.15 * 214 / ranks
    assert [d.table.rows <= 8192 for d in demands] == [kind == "data_parallel" for kind, _ in plan]
    for each in (plan, balance(demands, Traffic(), ranks, CARD)):
        assert max(by_rank(sizes, each, ranks, 1)) < 0.85 * CARD


def test_tables_that_fit_nowhere_are_refused(mlperf):
    with pytest.raises(NoRoom, match=r"onto 2 ranks: .* would hold 52.\d GB, and has 34 GB"):
        balance(*mlperf, 2, 40e9)


def test_what_is_given_stays_and_only_some_small_tables_have_replicas():
    given = Demand(Table("a", 9, 8), RowWiseAdagradRule(), [Block(0, range(9), range(8))])
    plan = balance([given, Demand(Table("b", 9, 8), AdamRule())], Traffic(100), 2, CARD)
    assert plan == [("table_wise", 0), ("table_wise", 1)]
    assert balance([given._replace(given=None)], Traffic(100), 2, CARD) == [("data_parallel", 0)]
    assert balance([given._replace(given="table_wise")], Traffic(100), 2, CARD) == [("table_wise", 0)]


@pytest.mark.parametrize(
    ("hints", "complaint"),
    [
        ({"batch_size": 0}, "batch_size must be a positive"),
        ({"bag_lengths": {"usr": 1}}, 'names "usr", but the tables read'),
        ({"bag_lengths": {"user": -1}}, 'gives -1 for "user"'),
    ],
)
def test_hints_that_make_no_sense(hints, complaint):
    with pytest.raises(ValueError, match=complaint):
        trainpipe.shard(Model(), "cpu", **hints)


def planned_by_hints():
    data, hints = make_data([4, 4]), {"batch_size": 6, "bag_lengths": {"history": 200}}
    model = trainpipe.shard(Model(), "cpu", TableOptimizer("adagrad", LR, EPS), {"user": "row_wise"}, **hints)
    with trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cpu") as pipeline:
        list(pipeline.run(data[rank()]))
    assert_same_weights(model, Plain(Model()).train(data))
    return {name: words.split()[0] for name, words in placement(model).items()}


def on_two_ranks():
    spread = {"user": "row-wise", "history": "row-wise", "tags": "replicated"}
    expected = dict.fromkeys(["item", "bias", "query"], "table-wise") | spread
    assert planned_by_hints() == expected
    # All ranks go by the one with the least memory.
    little = mock.patch.object(planner, "physical_bytes", return_value=1000 if rank() else 10**12)
    with little, pytest.raises(MemoryError, match="no plan fits the tables onto 2 ranks"):
        trainpipe.shard(Model(), "cpu")


def test_shard_plans_by_its_hints(on_ranks):
    on_ranks(2, on_two_ranks)
