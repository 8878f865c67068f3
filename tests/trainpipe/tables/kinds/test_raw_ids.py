"""Hashed and mapped ids. The oracle of a mapped table is a dict, before an ordinary table."""

import copy
import dataclasses
import random as python_random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trainpipe
from batches import Jagged
from tests.oracle import make_data, rank, windows, world
from tests.random_runs import poison, run_beside
from tests.trainpipe.tables.kinds.from_outside import FROM_OUTSIDE
from tests.trainpipe.tables.kinds.nets import (
    ADAM,
    Net,
    SparsePlain,
    assert_same,
    plain_optimizer,
    start,
    train,
)
from trainpipe import Table, checkpoint
from trainpipe.tables import random
from trainpipe.tables.store import key_index
from trainpipe.tables.store.key_index import KeyIndex

RAW = torch.tensor([-(2**63), 2**63 - 1, -1, 0, *(n * 0x1234567890ABCD * (-1) ** n for n in range(1, 37))])
DIM = 4


def hashed(plan=None):
    data = make_data([5, 4][: world()])
    for batch in (batch for own in data for batch in own):
        batch.ids.values().copy_(RAW[batch.ids.values()])
    plain = SparsePlain(Net(ids="hash"), ADAM).train(data, 2)
    assert_same(train(start(Net(ids="hash"), plan=plan, grad_accum=2), data).model, plain)


def test_hashed_ids(on_ranks):
    hashed()
    for plan in ("row_wise", "table_wise", "data_parallel"):
        on_ranks(2, hashed, plan)


def test_the_hash_spreads_ids_that_share_their_low_bits():
    counts = random.hashed(torch.arange(64_000) << 32, 64).bincount()
    assert 850 < counts.min() <= counts.max() < 1150


def test_an_index_beside_raw_ids_is_still_checked():
    class Both(trainpipe.EmbeddingBags):
        def __call__(self, batch):
            return super().__call__(batch).values().sum(), None

    model = Both([Table("a", 5, 4, ids="hash"), Table("b", 5, 4), Table("c", 5, 4, ids="map")])
    pipeline = trainpipe.TrainPipelineSparseDist(trainpipe.shard(model, "cpu", "sgd"), None, "cpu")
    unsigned = torch.tensor([2**64 - 1, 4, 2**63], dtype=torch.uint64)
    pipeline.progress([Jagged(list("abc"), unsigned, torch.ones(3, dtype=torch.int64))])
    assert trainpipe.id_vectors(model, "c")[0].tolist() == [-(2**63)]
    with pytest.raises(trainpipe.BatchError, match='"b" has id 5'):
        pipeline.progress([Jagged.from_lists({"a": [[-9]], "b": [[5]], "c": [[99]]})])


@pytest.mark.parametrize("probing", [key_index.probing, None], ids=["C", "NumPy"])
@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(-40, 40), max_size=30)), max_size=25))
@settings(max_examples=60, derandomize=True, deadline=None)
def test_the_index_is_a_set_without_gaps(probing, changes):
    with mock.patch.object(key_index, "probing", probing):
        follow(changes)


def follow(changes):
    index, expected, every = KeyIndex("twice"), set(), np.arange(-40, 41) << 56
    for adds, some in changes:
        some = np.array(sorted(some - expected if adds else some & expected), np.int64)
        if adds:
            numbers = index.add(np.concatenate([some, some[::-1]]) << 56)[: len(some)]
            assert not index["twice"][numbers].any()
            index["twice"][numbers] = 2 * some
        else:
            index.remove(index.find(some << 56))
        expected ^= set(some.tolist())
        found = index.find(every)
        assert sorted(found[found >= 0]) == list(range(len(expected)))
        assert (index["twice"][found[found >= 0]] // 2).tolist() == sorted(expected)


@dataclasses.dataclass
class Batch:
    ids: Jagged
    target: torch.Tensor


class Mapped(nn.Module):
    """A batch of three rows does not use the table."""

    def __init__(self, rows=12, ids="map", **more):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(2 * DIM, 1)
        self.tables = trainpipe.EmbeddingBags(
            [Table("t", rows, DIM, ["a", "b"], "mean", 0.5, ids=ids, **more)]
        )

    def forward(self, batch):
        vectors = self.tables(batch.ids).values()
        output = self.head(vectors.detach() if len(vectors) == 3 else vectors)[:, 0]
        return (output - batch.target).square().mean(), output


def raw_data(counts, seed=0):
    draw = python_random.Random(seed)

    def batch():
        rows = draw.randint(1, 4)
        bags = {
            key: [
                [int(RAW[int(40 * draw.random() ** 2)]) for _ in range(draw.randint(0, 2))]
                for _ in range(rows)
            ]
            for key in "ab"
        }
        return Batch(Jagged.from_lists(bags), torch.tensor([draw.random() for _ in range(rows)]))

    return [[batch() for _ in range(count)] for count in counts]


class ByDict:
    """The manual's rules, one id at a time. The id RAW[n] has row n of an ordinary table, or else zeros."""

    def __init__(self, rows=12, min_count=1, ttl=None):
        self.ttl = ttl
        self.rows, self.min_count, self.model = rows, min_count, Mapped(len(RAW), "index")
        seed = int(Mapped().state_dict()["tables.embedding_bags.t.header"][1])
        self.first = random.initial_rows(seed, RAW, range(DIM), (-0.5, 0.5))
        self.table = self.model.tables.embedding_bags["t"]
        self.table.sparse = True
        self.table.weight.data.zero_()
        self.optimizers = [
            torch.optim.SGD(self.model.head.parameters(), 0.05, 0.9),
            plain_optimizer(ADAM, [self.table.weight]),
        ]
        self.trained_at, self.sightings, self.counts, self.now = {}, Counter(), Counter(), 0

    def numbered(self, batch):
        numbers = (batch.ids.values()[:, None] == RAW).nonzero()[:, 1]
        return Batch(Jagged(batch.ids.keys(), numbers, batch.ids.lengths()), batch.target)

    def forget(self, n):
        self.table.weight.data[n] = 0
        state = self.optimizers[1].state[self.table.weight]  # It is empty until the table has had a gradient.
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[name][n] = 0

    def step(self, batches):
        batches, self.now = list(map(self.numbered, batches)), self.now + 1
        new = set(range(len(RAW))) - self.trained_at.keys()
        due = {n for n in new if self.sightings[n] + 1 >= self.min_count}
        for n in due:
            self.table.weight.data[n] = self.first[n]
        self.model.zero_grad()
        for batch in batches:
            (self.model(batch)[0] * len(batch.target) / sum(len(each.target) for each in batches)).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        seen = Counter(n for batch in batches if len(batch.target) != 3 for n in batch.ids.values().tolist())
        for n in new - (due & seen.keys()):
            self.forget(n)
            self.counts["unknown"] += seen[n]
        for n, times in seen.items():
            self.sightings[n] += times
            if n in new and self.sightings[n] < self.min_count:
                continue
            if n in new - due:
                self.table.weight.data[n] = self.first[n]
            self.counts["admissions"] += n in new
            self.trained_at[n] = self.now
            del self.sightings[n]
        by_age = sorted(self.trained_at, key=lambda n: (self.trained_at[n], int(RAW[n])))
        expired = {n for n in by_age if self.ttl and self.now - self.trained_at[n] >= self.ttl}
        for n in expired.union(by_age[: -self.rows]):
            del self.trained_at[n]
            self.forget(n)
            self.counts["evictions"] += 1

    def train(self, data, k):
        for window in windows(data, k):
            self.step(window)
        return self

    def predict(self, batch):
        batch = self.numbered(batch)
        return self.model(batch)[1].detach()

    def assert_same(self, model, counts=True):
        rows = sorted(self.trained_at, key=lambda n: int(RAW[n]))
        ids, vectors = trainpipe.id_vectors(model, "t")
        assert ids.tolist() == RAW[rows].tolist()
        torch.testing.assert_close(vectors, self.table.weight.data[rows])
        torch.testing.assert_close(model.head.weight.cpu(), self.model.head.weight)
        expected = len(rows), self.counts["admissions"], self.counts["evictions"], self.counts["unknown"]
        assert trainpipe.id_counts(model)["t"][: 4 if counts else 3] == expected[: 4 if counts else 3]


def mapped(min_count, k, plan=None, cache=None, rows=12, ttl=None):
    data = raw_data([45, 35][: world()], seed=k)
    plain = ByDict(rows, min_count, ttl).train(data, k)
    pipeline = start(Mapped(rows, min_count=min_count, ttl=ttl), plan=plan, cache=cache, grad_accum=k)
    plain.assert_same(train(pipeline, data).model)
    assert plain.counts["evictions"] > 5
    torch.testing.assert_close(pipeline.model(data[rank()][0])[1], plain.predict(data[rank()][0]))


@pytest.mark.parametrize("min_count", [1, 2, 3])
@pytest.mark.parametrize("k", [1, 3])
def test_a_mapped_table(on_ranks, min_count, k):
    mapped(min_count, k)
    on_ranks(2, mapped, min_count, k, "row_wise")
    on_ranks(2, mapped, min_count, k, "table_wise")


@pytest.mark.parametrize("min_count", [1, 2])
@pytest.mark.parametrize("ttl", [None, 8])
def test_a_mapped_table_behind_a_cache(tmp_path, min_count, ttl):
    mapped(min_count, 1, cache=trainpipe.Cache(48 * 13, tmp_path), rows=20, ttl=ttl)


@pytest.mark.parametrize(("ttl", "min_count", "k", "rows"), [(1, 1, 1, 40), (4, 2, 2, 40), (6, 1, 1, 14)])
def test_ids_expire(on_ranks, ttl, min_count, k, rows):
    mapped(min_count, k, rows=rows, ttl=ttl)
    on_ranks(2, mapped, min_count, k, "row_wise", rows=rows, ttl=ttl)


def test_an_id_expires_after_exactly_its_steps_but_not_while_frozen_or_evaluated():
    pipeline = start(Mapped(ttl=2))

    def ids_after(number):
        list(pipeline.run([Batch(Jagged.from_lists({"a": [[number]], "b": [[]]}), torch.ones(1))]))
        return trainpipe.id_vectors(pipeline.model, "t")[0].tolist()

    assert [ids_after(number) for number in (7, 8, 8, 9)] == [[7], [7, 8], [8], [8, 9]]
    pipeline.model.tables.requires_grad_(False)
    assert [ids_after(9) for _ in range(3)] == [[8, 9]] * 3
    pipeline.model.requires_grad_(True).eval()
    assert [ids_after(8) for _ in range(3)] == [[8, 9]] * 3
    pipeline.model.train()
    assert ids_after(9) == [9]


@pytest.mark.parametrize(
    ("ttl", "ids"), [(0, "map"), (-1, "map"), (3600.0, "map"), (True, "map"), (5, "hash")]
)
def test_a_ttl_is_a_number_of_steps_of_a_mapped_table(ttl, ids):
    with pytest.raises(ValueError, match=r'table "t" has ttl=.*whole number of optimizer steps'):
        Table("t", 5, 4, ids=ids, ttl=ttl)


def every_module(plan=None):
    """Weighted bags, sequences and shared features. Once all its ids are in, a map is an ordinary table."""
    data, plain, model = make_data([5, 4][: world()]), Net(), Net(ids="map")
    state = model.state_dict()
    for name, weight in plain.state_dict().items():
        state[name], prefix = weight, name.removesuffix("weight")
        if "embedding" in name:
            state[f"{prefix}ids"], state[f"{prefix}time"] = RAW[: len(weight)], torch.ones(len(weight)).long()
    model.load_state_dict(state)
    plain = SparsePlain(plain, ADAM, 0.3).train(data, 2).model
    for batch in data[rank()]:
        batch.ids.values().copy_(RAW[batch.ids.values()])
    found = checkpoint.gather(train(start(model, plan=plan, grad_accum=2, clip_norm=0.3), data).model)
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(
            found[name], weight[RAW[: len(weight)].argsort()] if "embedding" in name else weight
        )


def test_maps_in_every_kind_of_module(on_ranks):
    every_module()
    on_ranks(2, every_module, "row_wise")
    on_ranks(2, every_module)


def random_run(seed, folder):
    """Evaluation, NaN, flush, increments, refreshes and resuming, at any point of a window."""
    draw = python_random.Random(seed)
    k, min_count = draw.randint(1, 3), draw.randint(1, 3)
    ttl = draw.choice([None, 2, 5])

    def build():
        plan = draw.choice(["row_wise", "table_wise"]) if world() > 1 else None
        cache = draw.choice([None, trainpipe.Cache(48 * 24)]) if k * world() == 1 else None
        options = {"grad_accum": k, "skip_nonfinite": True, "prefetch": draw.randint(0, 2)}
        return start(Mapped(25, min_count=min_count, ttl=ttl), plan=plan, cache=cache, **options)

    data, validation = raw_data([24] * world(), seed), raw_data([2] * world(), seed + 1)[rank()]
    poisoned, plain = poison(draw, data, lambda batch: batch.target[0]), ByDict(25, min_count, ttl)

    def evaluate(pipeline):
        for output, batch in zip(list(pipeline.run(validation)), validation, strict=True):
            torch.testing.assert_close(output, plain.predict(batch))

    events = {"start": build, "folder": folder, "evaluate": evaluate, "server": Mapped(25)}
    events["user_code"] = lambda pipeline: draw.choice(FROM_OUTSIDE)(pipeline)
    pipeline = run_beside(build(), plain, data, k=k, poisoned=poisoned, draw=draw, **events)
    plain.assert_same(pipeline.model, counts=False)


@pytest.mark.parametrize("seed", range(12))
def test_random_runs(tmp_path, seed):
    random_run(seed, tmp_path)


@pytest.mark.parametrize(("size", "seed"), [(2, 100), (2, 101), (2, 102), (2, 103), (3, 200), (3, 201)])
def test_random_runs_on_ranks(on_ranks, tmp_path, size, seed):
    on_ranks(size, random_run, seed, tmp_path)


def first_half(folder):
    checkpoint.save(train(start(Mapped(min_count=2), plan="row_wise"), raw_data([9, 9])), folder)


def test_it_resumes_on_another_number_of_ranks(on_ranks, tmp_path):
    on_ranks(2, first_half, tmp_path)
    with pytest.warns(UserWarning, match="random state"):
        checkpoint.load(pipeline := start(Mapped(min_count=2)), tmp_path)
    plain = ByDict(12, 2).train(raw_data([9, 9]), 1).train(raw_data([9], 5), 1)
    plain.assert_same(train(pipeline, raw_data([9], 5)).model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_bit_for_bit_from_its_own_state_dict_too(tmp_path, dtype):
    def build():
        model = trainpipe.shard(Mapped(min_count=2, dtype=dtype), "cpu", ADAM)
        return trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), 0.05), "cpu")

    data, first, ours, own = raw_data([12]), build(), build(), build()
    checkpoint.load(ours, checkpoint.save(train(first, data), tmp_path))
    own.model.load_state_dict(copy.deepcopy(first.model.state_dict()))
    own.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    expected = checkpoint.gather(train(first, data).model)
    for pipeline in (ours, own):
        assert_same(train(pipeline, data).model, expected, 0)


def to_plain_and_back(folder):
    from safetensors.torch import load_file

    data = raw_data([9, 9])
    pipeline, plain = train(start(Mapped(min_count=2), plan="row_wise"), data), ByDict(12, 2).train(data, 1)
    checkpoint.export(pipeline.model, folder / "model.safetensors")
    for state in (checkpoint.gather(pipeline.model), load_file(folder / "model.safetensors")):
        (unsharded := Mapped(min_count=2)).load_state_dict(state)
        plain.assert_same(copy.deepcopy(unsharded))
        checkpoint.scatter(again := start(Mapped(min_count=2), plan="table_wise").model, state)
        plain.assert_same(again)
        plain.assert_same(start(unsharded, plan="row_wise").model)


def test_it_moves_between_sharded_and_plain_models(on_ranks, tmp_path):
    on_ranks(2, to_plain_and_back, tmp_path)


def test_a_frozen_table_admits_nothing_and_a_huge_one_takes_no_memory():
    model = Mapped(rows=2**50)
    model.tables.requires_grad_(False)
    train(pipeline := start(model), raw_data([3]))
    assert trainpipe.id_counts(model)["t"][:3] == (0, 0, 0)
    model.tables.requires_grad_(True)
    assert trainpipe.id_counts(train(pipeline, raw_data([3])).model)["t"].rows > 0


def test_what_would_not_train_it_is_named():
    model, data = Mapped(), raw_data([3], seed=1)[0]
    with pytest.raises(NotImplementedError, match="needs a table optimizer"):
        trainpipe.TrainPipelineSparseDist(model, torch.optim.Adam(model.parameters()), "cpu")
    with pytest.raises(NotImplementedError, match="trains only in a pipeline"):
        model.tables(data[0].ids).values().sum().backward()
    with pytest.raises(NotImplementedError, match="staleness"):
        start(Mapped(), staleness=1)
    (pipeline := start(model, grad_accum=2)).progress(data)
    with pytest.raises(RuntimeError, match="call flush"):
        model.load_state_dict(model.state_dict())
    with pytest.raises(checkpoint.CheckpointError, match="has no ids"):
        checkpoint.scatter(Mapped(), Mapped(ids="index").state_dict())
    pipeline.close()
