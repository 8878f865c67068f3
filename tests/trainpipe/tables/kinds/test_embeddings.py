"""A model's own nn.Embedding and nn.EmbeddingBag modules, as tables."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import trainpipe
from tests.oracle import rank, world
from tests.trainpipe.tables.kinds.nets import ADAM, SparsePlain, assert_same, train
from trainpipe import checkpoint
from trainpipe.tables.exchange import views


class Net(nn.Module):
    def __init__(self, dtype=None):
        super().__init__()
        torch.manual_seed(0)
        self.columns = nn.ModuleList(nn.Embedding(20, 4, dtype=dtype) for _ in range(3))
        self.history = nn.Embedding(20, 4, padding_idx=0)
        self.history.weight.data[0] = 0.3  # torch reads that row too
        self.tags = nn.EmbeddingBag(20, 4, mode="mean", padding_idx=-1)
        self.words = nn.EmbeddingBag(20, 3, mode="sum")
        self.word_weights = nn.Parameter(torch.rand(20))
        self.head = nn.Linear(12 + 4 + 4 + 4 + 3, 1)

    def forward(self, batch):
        parts = [table(batch["x"][:, n]).float() for n, table in enumerate(self.columns)]
        by_time = self.history(batch["history"][:, :-1].t())
        parts += [
            (by_time * torch.arange(len(by_time), device=by_time.device)[:, None, None]).sum(0),
            self.history(batch["x"][:, 3:4])[:, 0],
        ]
        parts[0] = parts[0].mul_(2) + self.columns[0](batch["x"][:, 0])
        weights = self.word_weights[batch["words"]]
        parts += [
            self.tags(batch["tags"]),
            self.words(batch["words"], batch["starts"], per_sample_weights=weights),
        ]
        output = self.head(torch.cat(parts, 1).tanh())[:, 0]
        return (output - batch["y"]).square().mean(), output


class Computes(Net):
    def forward(self, batch):
        batch["tags"].remainder_(7)
        return super().forward(batch | {"x": batch["x"].float().exp().log().round().long()})


def make_data(counts):
    generator = torch.Generator().manual_seed(0)

    def batch(rows):
        def ids(*shape):
            return torch.randint(20, shape, generator=generator)

        tensors = {
            "x": ids(4, rows).t(),
            "history": ids(rows, 2 + rows) // 4,
            "tags": ids(rows, 3).int() | 16 & 19,
        }
        tensors["tags"] = tensors["tags"].clamp(max=19)
        starts = (torch.arange(rows) * 1.5).long()
        return {
            "y": torch.rand(rows, generator=generator),
            **tensors,
            "words": ids(2 * rows),
            "starts": starts,
        }

    return [[batch(2 + (n + r) % 4) for n in range(count)] for r, count in enumerate(counts)]


def rows_of(batch):
    return len(batch["y"])


def tables_of(model):
    return [
        module.weight for module in model.modules() if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    ]


def dense(model):
    tables = set(tables_of(model))
    rest = [parameter for parameter in model.parameters() if parameter not in tables]
    return torch.optim.SGD(rest, 0.05) if rest else None


def plain_loop(model, data, k, clip_norm=None):
    plain = SparsePlain(model, ADAM, clip_norm, tables_of, dense)
    plain.weigh = rows_of
    return plain.train(data, k)


def start(model, plan=None, cache=None, device="cpu", **options):
    model = trainpipe.shard(model, device, ADAM, plan, embeddings=True, cache=cache)
    options = {"loss_weight": rows_of, "prefetch": 1} | options
    return trainpipe.TrainPipelineSparseDist(model, dense(model), device, **options)


def exact(kind=Net, plan=None, k=2, cache=None):
    data = make_data([20, 17][: world()])
    plain = plain_loop(kind(), data, k, 0.5)
    pipeline = train(start(kind(), plan, cache, grad_accum=k, clip_norm=0.5), copy.deepcopy(data))
    assert_same(pipeline.model, plain)
    assert pipeline.model.state_dict().keys() == plain.model.state_dict().keys()
    torch.testing.assert_close(pipeline.model(data[rank()][0])[1], plain.predict(data[rank()][0]))
    return pipeline.explain()


@pytest.mark.parametrize("k", [1, 2])
def test_tensors_of_the_batch_and_their_views_are_overlapped(k):
    explained = exact(k=k)
    assert explained.count("): overlapped") == 6 and "columns.0 (Embedding)" in explained


def test_anything_else_is_exact_and_explained():
    explained = exact(Computes)
    assert "columns.1 (Embedding): not overlapped: the model computes its input" in explained
    assert "tags (EmbeddingBag): not overlapped: the model edits its input in place" in explained


def test_behind_a_cache():
    assert "behind a cache" in exact(k=1, cache=trainpipe.Cache(6 * 48 * 12))


@pytest.mark.parametrize("plan", [None, "row_wise", "column_wise", "data_parallel"])
def test_two_ranks(on_ranks, plan):
    assert on_ranks(2, exact, Net, plan)[0].count("): overlapped") == 6
    on_ranks(2, exact, Computes, plan)


class Factorisation(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(20, 4, **options), nn.Embedding(20, 4, **options)

    def forward(self, batch):
        output = (self.users(batch["x"][:, 0]) * self.items(batch["x"][:, 1])).sum(1).float()
        return (output - batch["y"]).square().mean(), output


def no_dense_parameter():
    data = make_data([9, 7][: world()])
    assert_same(train(start(Factorisation()), data).model, plain_loop(Factorisation(), data, 1))


def test_a_model_with_no_dense_parameter(on_ranks):
    no_dense_parameter()
    on_ranks(2, no_dense_parameter)


def own_state_dict():
    first, second = (start(Factorisation(), "row_wise") for _ in range(2))
    second.model.load_state_dict(train(first, make_data([3, 3])).model.state_dict())
    assert_same(second.model, checkpoint.gather(first.model), 0)
    second.model.load_state_dict(Factorisation().state_dict())
    assert_same(second.model, Factorisation().state_dict(), 0)
    with pytest.raises(RuntimeError, match="sharded another way"):
        start(Factorisation(), "table_wise").model.load_state_dict(first.model.state_dict())


def test_a_sharded_module_loads_its_own_state_dict_or_a_whole_one(on_ranks):
    on_ranks(2, own_state_dict)


@pytest.mark.parametrize("cache", [None, trainpipe.Cache(1000)])
def test_on_the_meta_device_they_start_as_torchs_do(cache):
    model = nn.Sequential(nn.Embedding(3000, 8, padding_idx=5, device="meta"))
    with pytest.warns(UserWarning, match=r"\['0'\] are on the meta device.*call nn.init"):
        weight = checkpoint.gather(trainpipe.shard(model, "cpu", embeddings=True, cache=cache))["0.weight"]
    assert float(weight.std()) == pytest.approx(1, abs=0.02) and not weight[5].any()


def test_half_precision_keeps_its_dtype():
    model = Factorisation(dtype=torch.bfloat16)
    dtypes, before = set(), model.users.weight.clone()
    model.users.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    assert "bfloat16, local, sparse adamw" in train(start(model), make_data([9])).explain()
    assert dtypes == {torch.bfloat16} and not torch.equal(before, model.users.weight)


def test_max_pooling_and_a_last_offset():
    class Largest(nn.EmbeddingBag):
        pass

    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.bags = nn.EmbeddingBag(20, 4, mode="max", include_last_offset=True)

        def forward(self, batch):
            offsets = torch.cat([batch["starts"], torch.tensor([len(batch["words"])])])
            return self.bags(batch["words"], offsets).square().mean(), None

    data, plain, model = (
        make_data([9]),
        Bags(),
        trainpipe.shard(Bags(), "cpu", ("sgd", {"lr": 0.1}), embeddings=["bags"]),
    )
    train(trainpipe.TrainPipelineSparseDist(model, None, "cpu", loss_weight=rows_of, prefetch=1), data)
    for batch in data[0]:
        plain.zero_grad()
        plain(batch)[0].backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same(model, plain.state_dict())
    with pytest.raises(NotImplementedError, match="0 cannot be a table: it is a subclass"):
        trainpipe.shard(nn.Sequential(Largest(2, 2)), "cpu", embeddings=["0"])


def test_a_tied_embedding_stays_dense_and_says_so():
    model = Factorisation()
    model.decoder = nn.Linear(4, 20)
    model.decoder.weight = model.items.weight
    with pytest.warns(UserWarning, match="items stays a dense layer.*shares its weights"):
        trainpipe.shard(model, "cpu", "sgd", embeddings=True)
    assert [group["name"] for group in trainpipe.table_optimizer(model).param_groups] == ["users"]


def test_a_bad_id_is_raised_only_if_the_model_passes_it():
    class Choosy(Factorisation):
        def forward(self, batch):
            return super().forward(batch if batch["y"][0] >= 0 else batch | {"x": batch["x"] % 20})

    data = make_data([12])[0]
    data[9]["x"][0, 0], data[9]["y"][0], data[11]["x"][0, 1] = 77, -1, 20
    with pytest.raises(trainpipe.BatchError, match=r'batch 11 .* has id 20, but table "items" has 20 rows'):
        train(start(Choosy()), [data])


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    data=st.data(),
)
@settings(max_examples=200, derandomize=True, deadline=None)
def test_any_slice_of_a_tensor_is_found(shape, data):
    base = (
        torch.arange(torch.Size(shape).numel())
        .view(shape)
        .permute(data.draw(st.permutations(range(len(shape)))))
    )
    index = tuple(
        slice(data.draw(st.integers(0, size - 1)), data.draw(st.sampled_from([None, size])))
        for size in base.shape
    )
    view = base[index][..., :: data.draw(st.integers(1, 2))].transpose(0, -1).squeeze()
    cutout = views.find(view, [torch.zeros(3), base])
    assert cutout.of([None, base]).flatten().tolist() == view.flatten().sort().values.tolist()

    other = torch.arange(200)[3:].as_strided(
        [data.draw(st.integers(0, 5)) for _ in shape], [36, 6, 1][-len(shape) :]
    )
    sliced = other[tuple(slice(start, end or None, step) for start, end, step in cutout.ranges)]
    assert cutout.of([None, other]).flatten().tolist() == sliced.flatten().tolist()
