"""Mapped tables that share one lookup and one update. Each must train as it would alone, by a dict."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import trainpipe
from batches import Jagged
from tests.oracle import rank, world
from tests.trainpipe.tables.kinds.nets import start, train
from tests.trainpipe.tables.kinds.test_raw_ids import DIM, RAW, Batch, ByDict, Mapped, raw_data
from trainpipe import Table, checkpoint
from trainpipe.streams import streams_for
from trainpipe.tables.store import arena, growing
from trainpipe.tables.store.fused_maps import ArenaStore
from trainpipe.tables.store.key_index import Removal
from trainpipe.tables.store.row_store import Column

SETTINGS = [
    {"rows": 12},
    {"rows": 20, "min_count": 2},
    {"rows": 40, "ttl": 3},
    {"rows": 9, "min_count": 3, "ttl": 7},
]
NAMES = [f"t{n}" for n in range(len(SETTINGS))]


class Several(nn.Module):
    """The sum of one `Mapped` model for each of SETTINGS. A table of another width stands among them."""

    def __init__(self, on_the_spot=False):
        super().__init__()
        self.on_the_spot = on_the_spot
        self.heads = nn.ModuleList(Mapped().head for _ in SETTINGS)
        tables = [
            Table(f"t{n}", dim=DIM, features=[f"a{n}", f"b{n}"], pooling="mean", ids="map", **settings)
            for n, settings in enumerate(SETTINGS)
        ]
        tables.insert(1, Table("wide", 50, 2 * DIM, ["c"], ids="map"))
        self.tables = trainpipe.EmbeddingBags(tables)
        for name in NAMES:
            self.tables.embedding_bags[name].weight.rows.initializer = first_values()

    def forward(self, batch):
        ids = batch.ids
        if self.on_the_spot:  # Each batch has a lookup of its own, so the tables grow inside a window.
            ids = Jagged(ids.keys(), ids.values().clone(), ids.lengths())
        found = self.tables(ids)
        loss = 0
        for n, head in enumerate(self.heads):
            vectors = torch.cat([found[f"a{n}"], found[f"b{n}"]], 1)
            output = head(vectors.detach() if len(vectors) == 3 else vectors)[:, 0]
            loss = loss + (output - batch.target).square().mean()
        return loss, None


def first_values():
    return Mapped().tables.embedding_bags["t"].weight.rows.initializer


def for_table(n, batch):
    """The tables see the same ids, but at other times."""
    numbers = (batch.ids.values()[:, None] == RAW).nonzero()[:, 1]
    ids = RAW[(numbers + 3 * n) % len(RAW)]
    return Batch(Jagged(["a", "b"], ids, batch.ids.lengths()), batch.target)


def for_all(batch):
    parts = [for_table(n, batch).ids for n in range(len(SETTINGS))]
    keys = [f"{key}{n}" for n in range(len(SETTINGS)) for key in "ab"]
    ids = torch.cat([*(each.values() for each in parts), RAW[: len(batch.target)]])
    lengths = torch.cat([*(each.lengths() for each in parts), torch.ones(len(batch.target)).long()])
    return Batch(Jagged([*keys, "c"], ids, lengths), batch.target)


def mapped_over(change, data):
    return [[change(batch) for batch in own] for own in data]


def train_by_dict(plains, data, k, frozen=()):
    for n, plain in enumerate(plains):
        if n not in frozen:
            plain.train(mapped_over(lambda batch, n=n: for_table(n, batch), data), k)


def assert_same(model, plains):
    for name, plain in zip(NAMES, plains, strict=True):
        rows = sorted(plain.trained_at, key=lambda n: int(RAW[n]))
        ids, vectors = trainpipe.id_vectors(model, name)
        assert ids.tolist() == RAW[rows].tolist()
        torch.testing.assert_close(vectors.cpu(), plain.table.weight.data[rows])
        counts = trainpipe.id_counts(model)[name]
        assert counts[1:3] == (plain.counts["admissions"], plain.counts["evictions"])


def each_as_alone(folder, k, plan=None, on_the_spot=False, **options):
    """It trains, resumes in a pipeline whose tables have grown already, and goes on with one table frozen."""
    plains = [ByDict(**settings) for settings in SETTINGS]
    first, second, third = (raw_data([12, 12][: world()], seed) for seed in range(3))
    earlier, pipeline = (start(Several(on_the_spot), plan=plan, grad_accum=k, **options) for _ in range(2))
    train(earlier, mapped_over(for_all, first))
    train(pipeline, mapped_over(for_all, [own[:1] for own in third]))
    checkpoint.load(pipeline, checkpoint.save(earlier, folder))
    train(pipeline, mapped_over(for_all, second))
    for data in (first, second):
        train_by_dict(plains, data, k)
    assert_same(pipeline.model, plains)
    assert all(plain.counts["evictions"] for plain in plains[::2])

    pipeline.model.tables.embedding_bags["t2"].requires_grad_(False)
    train(pipeline, mapped_over(for_all, third))
    train_by_dict(plains, third, k, frozen=[2])
    assert_same(pipeline.model, plains)
    return [len(fused.members) for fused in pipeline.engine.tables._layout.fused]


@pytest.mark.parametrize(("k", "on_the_spot"), [(1, False), (3, False), (3, True)])
def test_each_table_trains_as_it_would_alone(on_ranks, tmp_path, k, on_the_spot):
    assert each_as_alone(tmp_path / "one", k, None, on_the_spot) == [4, 1]
    assert on_ranks(2, each_as_alone, tmp_path / "rows", k, "row_wise", on_the_spot) == [[4, 1]] * 2
    by_rank = on_ranks(2, each_as_alone, tmp_path / "tables", k, "table_wise", on_the_spot)
    assert sum(map(len, by_rank)) <= 3


def test_behind_a_cache(tmp_path):
    sizes = each_as_alone(tmp_path, 1, cache=trainpipe.Cache(48 * 18 * 5))
    assert max(sizes) > 1


def single_ids(plan=None):
    """With one id in every bag, the bags travel row by row."""

    class Plain(nn.Module):
        def __init__(self, ids):
            super().__init__()
            self.tables = trainpipe.EmbeddingBags([Table(name, 40, DIM, ids=ids) for name in "abc"])

        def forward(self, batch):
            weights = torch.arange(3.0 * DIM)
            return (self.tables(batch).values() * weights + 1).square().mean(), None

    numbers = torch.randint(40, (world(), 4, 15), generator=torch.Generator().manual_seed(0))[rank()]
    found = []
    for kind, ids in (("index", numbers), ("map", RAW[numbers])):
        model = trainpipe.shard(Plain(kind), "cpu", "adagrad", plan)
        for table in model.tables.embedding_bags.values():
            nn.init.zeros_(table.weight)
        with trainpipe.TrainPipelineSparseDist(model, None, "cpu") as pipeline:
            list(pipeline.run([Jagged(list("abc"), each, torch.ones(15).long()) for each in ids]))
        found.append(model(Jagged(list("abc"), ids[0], torch.ones(15).long()))[0])
    torch.testing.assert_close(*found)
    assert found[0] < 1


def test_bags_of_one_id(on_ranks):
    single_ids()
    on_ranks(2, single_ids, "table_wise")


def beside_many_other_tables():
    """The mapped table has width 1 and 2 shards, and rank 1 has a fused table with the number 2."""
    others = [Table(name, 40, 4 + n) for n, name in enumerate("abcdefgh")]

    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = trainpipe.EmbeddingBags([Table("m", 40, 1, ids="map"), *others])

        def forward(self, batch):
            return self.tables(batch).values().square().mean(), None

    plan = {"m": "row_wise"} | {table.name: "table_wise" for table in others}
    model = trainpipe.shard(Wide(), "cpu", "adagrad", plan)
    with trainpipe.TrainPipelineSparseDist(model, None, "cpu") as pipeline:
        list(pipeline.run([Jagged(list(plan), torch.arange(36), torch.ones(36).long())]))
    return trainpipe.id_vectors(model, "m")[0].tolist()


def test_a_row_wise_mapped_table_shares_no_route_with_a_table_wise_one(on_ranks):
    assert on_ranks(2, beside_many_other_tables) == [[0, 1, 2, 3]] * 2


def test_a_copy_and_a_second_pipeline_leave_the_tables_right():
    plains = [ByDict(**settings) for settings in SETTINGS]
    first, second = raw_data([8]), raw_data([8], 1)
    pipeline = train(start(Several()), mapped_over(for_all, first))
    train_by_dict(plains, first, 1)
    copies = [copy.deepcopy(pipeline.model), pickle.loads(pickle.dumps(pipeline.model))]
    before = copy.deepcopy(plains)
    with trainpipe.TrainPipelineSparseDist(pipeline.model.eval(), None, "cpu") as other:
        list(other.run(mapped_over(for_all, second)[0]))
    pipeline.model.train()
    train(pipeline, mapped_over(for_all, second))
    train_by_dict(plains, second, 1)
    assert_same(pipeline.model, plains)
    for each in copies:
        assert_same(each, before)


def test_a_pipeline_without_an_optimizer_serves_what_is_loaded_later():
    class Scores(Mapped):
        def forward(self, batch):
            return None, self.tables(batch.ids).values()

    data = raw_data([6])
    trained = train(start(Mapped()), data).model
    model = Scores().requires_grad_(False).eval()
    with trainpipe.TrainPipelineSparseDist(model, None, "cpu") as pipeline:
        assert not torch.cat(list(pipeline.run(data[0]))).any()
        model.load_state_dict(trained.state_dict())
        found = list(pipeline.run(data[0]))
    torch.testing.assert_close(found, [trained.tables(batch.ids).values() for batch in data[0]])


def stores_with_rows(count, rows, device="cpu"):
    device = streams_for(device).device
    stores = [growing.GrowingStore(Column(8), {"sum": Column(1)}, 10**6, device) for _ in range(count)]
    for n, store in enumerate(stores):
        store.append(torch.arange(rows), torch.full((rows, 8), n + 1.0))
    return stores, ArenaStore(stores, streams_for(device))


def test_a_view_of_the_rows_outlives_their_move_and_then_its_pages_go():
    stores, fused = stores_with_rows(3, 4096)
    old_arena = fused.slots.weight
    held = stores[1].slots.weight
    with fused.changing_rows():
        stores[0].reserve(10**5)
    assert [float(store.slots.weight.mean()) for store in stores] == [1, 2, 3]
    assert held.eq(2).all()
    assert old_arena.unique().tolist() == [0, 2]


@pytest.mark.parametrize("failures", [1, 2])
def test_a_growth_that_lacks_memory_loses_no_row(failures):
    stores, fused = stores_with_rows(2, 10)
    assert fused.slots.ends
    errors = [torch.OutOfMemoryError] * failures

    def allocate(column, *arguments):
        if errors and column.width == 1:
            raise errors.pop()
        return arena.allocate(column, *arguments)

    has_grown = False
    with mock.patch.object(growing, "allocate", allocate), fused.changing_rows():
        stores[0].remove(Removal(np.array([0]), np.array([9]), np.array([0])))
        stores[1].append(torch.arange(1), torch.full((1, 8), 5.0))
        try:
            stores[0].reserve(1000)
            has_grown = True
        except torch.OutOfMemoryError:
            pass
    assert has_grown == (failures == 1)
    assert fused.slots.weight[fused.resolve(torch.tensor([8, (1 << 40) + 10])), 0].tolist() == [1, 5]
    assert [store.slots.weight[:, 0].tolist() for store in stores] == [[1] * 9, [2] * 10 + [5]]
