"""Plain embeddings that `shard` makes hashed, mapped or half precision, and ids that a forward computes."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import trainpipe
from tests.oracle import Plain, rank, world
from tests.trainpipe.tables.kinds.nets import assert_same, train
from tests.trainpipe.tables.test_direct_use import make_data, rows_of
from trainpipe import TableOptimizer, checkpoint
from trainpipe.tables.exchange.recipes import Recorder
from trainpipe.tables.random import hashed
from trainpipe.testing import SimulatedDevice

SGD = TableOptimizer("sgd", 0.1)


class Net(nn.Module):
    """`ids_of` gives the ids of the users and of the items."""

    def __init__(self, ids_of=lambda model, batch: (batch["user"], batch["item"])):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleDict(
            {"users": nn.Embedding(40, 4), "goods": nn.Embedding(40, 4, padding_idx=0)}
        )
        self.head = nn.Linear(4, 1)
        self.register_buffer("offsets", torch.tensor([0, 11]))
        self.ids_of = ids_of

    def forward(self, batch):
        users, items = self.ids_of(self, batch)
        vectors = self.tables["users"](users) + self.tables["goods"](items)
        scores = self.head(vectors.tanh()).flatten(1).sum(1)
        return (scores - batch["y"]).square().mean(), scores


def plain_loop(model):
    return Plain(
        model, optimizers=lambda each: [torch.optim.SGD(each.parameters(), 0.1)], loss_weight=rows_of
    )


def start(model, embeddings=True, **options):
    model = trainpipe.shard(model, "cpu", SGD, "row_wise", embeddings=embeddings)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
    return trainpipe.TrainPipelineSparseDist(model, optimizer, "cpu", loss_weight=rows_of, **options)


def with_raw_ids(data):
    return [
        [batch | {"user": batch["user"] * 10**12, "item": batch["item"] * -7} for batch in own]
        for own in data
    ]


def hashes():
    class ByHand(Net):
        def forward(self, batch):
            users = self.tables["users"](hashed(batch["user"], 40))
            items = self.tables["goods"].weight[hashed(batch["item"], 40)] * (batch["item"] != 0)[:, None]
            scores = self.head((users + items).tanh())[:, 0]
            return (scores - batch["y"]).square().mean(), scores

    data = with_raw_ids(make_data([9, 7][: world()]))
    plain = plain_loop(ByHand()).train(data)
    model = train(start(Net(), {"tables": {"ids": "hash"}}, prefetch=1), data).model
    assert_same(model, plain)
    torch.testing.assert_close(model(data[rank()][0])[1], plain.predict(data[rank()][0]))


def maps():
    data = make_data([9, 7][: world()])
    settings = {"": {"ids": "map"}, "tables.goods": {"ttl": 100}}
    pipeline = start(Net(), settings, prefetch=1)
    assert pipeline.model.tables["goods"].sharded_table.config.ttl == 100
    # The plain model starts from the rows that these ids get as they first appear.
    probe = start(Net(), settings)
    for group in trainpipe.table_optimizer(probe.model).param_groups:
        group["lr"] = 0.0
    train(probe, with_raw_ids(data))
    plain = Net()
    ids = {"users": torch.arange(40) * 10**12, "goods": torch.arange(40) * -7}
    with torch.no_grad():
        for name, raw in ids.items():
            plain.tables[name].weight.copy_(probe.model.tables[name](raw))
        assert 0.7 < plain.tables["users"].weight[:11].std() < 1.3
        assert not plain.tables["goods"].weight[0].any()
    plain = plain_loop(plain).train(data).model
    train(pipeline, with_raw_ids(data))
    with torch.no_grad():
        for name, raw in ids.items():
            torch.testing.assert_close(pipeline.model.tables[name](raw), plain.tables[name].weight)


def halves():
    data = make_data([9, 7][: world()])
    pipeline = start(Net(), {"tables": {}, "tables.users": {"dtype": torch.bfloat16}})
    dtypes = set()
    pipeline.model.tables["users"].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    train(pipeline, data).model(data[rank()][0])
    weights = checkpoint.gather(pipeline.model)
    assert dtypes == {torch.float32} and weights["tables.users.weight"].dtype == torch.bfloat16
    expected = plain_loop(Net()).train(data).model.state_dict()
    torch.testing.assert_close(weights, expected, atol=0.04, rtol=0, check_dtype=False)
    assert (weights["tables.users.weight"] != Net().tables["users"].weight.bfloat16()).any()


@pytest.mark.parametrize("case", [hashes, maps, halves])
def test_settings_by_module(on_ranks, case):
    case()
    on_ranks(2, case)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tables": {"id": "map"}}, "any of ids, dtype, min_count, ttl"),
        ({"tables": "map"}, "it takes a dict"),
        ({"tables.users": {}, "tables.goods": {"min_count": 2}}, 'needs ids="map"'),
        ({"table": {}}, "the model's embeddings are"),
    ],
)
def test_bad_settings_change_nothing(settings, message):
    model = Net()
    with pytest.raises(ValueError, match=message):
        trainpipe.shard(model, "cpu", embeddings=settings)
    assert type(model.tables["users"]) is nn.Embedding


def in_place(model, batch):
    ids = batch["x"].long()
    ids += model.offsets
    ids[:, 0] %= 7
    return ids.unbind(1)


REPEATABLE = [
    lambda model, batch: (batch["x"][:, :1].long(), batch["x"][:, 1:2].long()),
    lambda model, batch: (batch["x"].long() + model.offsets, batch["x"].int() // 2 + 5),
    lambda model, batch: (batch["user"] + batch["user"].new_tensor([3]), torch.arange(1, 2)),
    lambda model, batch: (
        torch.stack([batch["user"], batch["item"]]).T,
        batch["x"].t().contiguous().long().t(),
    ),
    in_place,
]
# The first does something else now and then, and the second's constant changes.
FICKLE = [
    lambda model, batch: (batch["x"].long() + int(batch["y"][0] > 0.7), batch["x"].long()),
    lambda model, batch: (batch["x"].long() + model.offsets.add_(1).remainder_(9), batch["x"].long()),
    lambda model, batch: (batch["user"].sort().values, batch["item"].mul_(2).remainder(9)),
]


def computed_ids():
    data = make_data([14, 12][: world()])
    for batch in (batch for own in data for batch in own):
        batch["x"] = torch.stack([batch["user"], batch["item"]], 1).float()
    for ids_of in REPEATABLE + FICKLE[:: world()]:
        pipeline = train(start(Net(ids_of), prefetch=1), copy.deepcopy(data))
        assert_same(pipeline.model, plain_loop(Net(ids_of)).train(data))
        assert ("not overlapped" in pipeline.explain()) == (ids_of in FICKLE), pipeline.explain()


def test_ids_that_the_forward_computes_are_looked_up_ahead(on_ranks):
    computed_ids()
    on_ranks(2, computed_ids)


def test_the_model_may_write_to_the_vectors_of_computed_ids():
    def doubling():
        model = Net(lambda _, batch: (batch["user"][:, None] + 0, batch["item"][:, None] + 0))
        for table in model.tables.values():
            table.register_forward_hook(lambda _, __, vectors: vectors.mul_(2))
        return model

    data = make_data([12])
    pipeline = train(start(doubling(), prefetch=1), data)
    assert_same(pipeline.model, plain_loop(doubling()).train(data))
    assert "not overlapped" not in pipeline.explain()


def test_computed_ids_cross_the_streams_without_a_race():
    def ids_of(model, batch):
        return batch["user"] + model.offsets[1], batch["item"].float().long()

    data = make_data([12])
    with SimulatedDevice() as device:
        model = trainpipe.shard(Net(ids_of), "cpu", SGD, embeddings=True)
        optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
        options = {"loss_weight": rows_of, "prefetch": 1}
        with trainpipe.TrainPipelineSparseDist(model, optimizer, device, **options) as pipeline:
            assert "not overlapped" not in train(pipeline, data).explain()
    assert_same(model, plain_loop(Net(ids_of)).train(data))


def test_random_ids_are_never_drawn_ahead():
    def ids_of(model, batch):
        return torch.randint_like(batch["user"], 40), torch.randint(40, batch["item"].shape)

    data = make_data([30])
    plain = plain_loop(Net(ids_of))
    pipeline = start(Net(ids_of), prefetch=1)
    torch.manual_seed(1)
    plain.train(data)
    torch.manual_seed(1)
    with mock.patch("trainpipe.tables.exchange.guesses.Recorder", wraps=Recorder) as recordings:
        assert_same(train(pipeline, data).model, plain)
    assert recordings.call_count == 2
