"""Unsharded tables: sparse updates, declared optimizers, and modules that must be left alone."""

import copy

import pytest
import torch
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward

import trainpipe
from tests.oracle import (
    EPS,
    KINDS,
    LR,
    Model,
    Plain,
    assert_same_weights,
    build,
    dense_optimizer,
    make_data,
    table_parameters,
)
from tests.trainpipe.tables.adapters.test_sharded import generators, own_dmp
from trainpipe import EmbeddingBags, Table, TableOptimizer, TrainPipelineSparseDist
from trainpipe.tables.shard import placement
from trainpipe.testing import mock_pg


def train(model, optimizer, data, **options):
    with TrainPipelineSparseDist(model, optimizer, "cpu", grad_accum=2, **options) as pipeline:
        list(pipeline.run(data[0]))
    return pipeline


def test_our_modules_equal_torchrecs():
    ours, theirs = Model(), Model(True, seed=1)
    theirs.load_state_dict(ours.state_dict())
    batch = make_data([1], torchrec=True)[0][0]
    assert ours.bags(batch.ids).keys() == theirs.bags(batch.ids).keys()
    torch.testing.assert_close(ours(batch), theirs(batch))


@pytest.mark.parametrize("kind", KINDS)
def test_no_dense_gradient_is_made(kind):
    pipeline = build(Model(), kind)
    list(pipeline.run(make_data([2])[0]))
    assert all(table.grad is None for table in table_parameters(pipeline.model))


def test_every_declared_optimizer_steps_once_a_window():
    def optimizers(model):
        return [
            (
                torch.optim.Adam,
                [*model.bags.parameters(), *model.head.parameters()],
                {"lr": 0.01, "eps": EPS},
            ),
            (torch.optim.SGD, list(model.weighted.parameters()), {"lr": LR, "momentum": 0.9}),
            (
                torch.optim.Adagrad,
                list(model.sequences.parameters()),
                {"lr": LR, "initial_accumulator_value": 0.1},
            ),
        ]

    model, data = Model(), make_data([5])
    plain = Plain(
        model,
        optimizers=lambda m: [
            torch.optim.SGD(m.hidden.parameters(), LR),
            *(c(p, **s) for c, p, s in optimizers(m)),
        ],
        clip_norm=0.3,
    )
    for declaration in optimizers(model):
        apply_optimizer_in_backward(*declaration)
    train(model, torch.optim.SGD(model.parameters(), LR), data, clip_norm=0.3)
    assert_same_weights(model, plain.train(data, 2))


@pytest.mark.parametrize("shard_first", [False, True])
def test_torchrecs_named_optimizers_and_declaring_after_shard(shard_first):
    model, data = trainpipe.shard(Model(), "cpu") if shard_first else Model(), make_data([5])
    apply_optimizer_in_backward(torchrec.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
    train(model, dense_optimizer(model), data)
    assert_same_weights(model, Plain(Model()).train(data, 2))


def test_tables_in_an_ordinary_optimizer():
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.01, eps=EPS)

    model, data = Model(), make_data([5])
    plain = Plain(model, optimizers=lambda m: [adamw(m)]).train(data, 2)
    assert "dense gradient for the dense optimizer" in train(model, adamw(model), data).explain()
    assert_same_weights(model, plain)


def test_a_parameter_that_nothing_trains_is_reported():
    model = Model()
    with pytest.warns(UserWarning, match=r"no optimizer trains bags\.embedding_bags\.user\.weight"):
        TrainPipelineSparseDist(model, dense_optimizer(model), "cpu")


class Doubles(EmbeddingBags):
    def forward(self, features):
        pooled = super().forward(features)
        pooled.values().mul_(2)
        return pooled


def subclassed(model):
    model.bags.__class__ = Doubles


def tied(model):
    model.sequences.embeddings["history"].weight = model.bags.embedding_bags["item"].weight


def padded(model):
    model.bags.embedding_bags["item"].padding_idx = 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [(subclassed, "a forward of its own"), (tied, "shares its weights"), (padded, "options of its own")],
)
def test_unusual_modules_train_as_dense_layers(change, reason):
    change(model := Model())
    data = make_data([5])
    plain = Plain(model).train(data, 2)
    pipeline = build(model, grad_accum=2)
    list(pipeline.run(data[0]))
    assert reason in pipeline.explain()
    assert_same_weights(model, plain)


def test_replaced_weights_and_optimizer_state_are_taken_up():
    data, model = make_data([3]), Model()
    apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), "cpu")
    list(pipeline.run(data[0]))
    for table in table_parameters(pipeline.model):
        table.data = table.data.clone()
        optimizer = table._in_backward_optimizers[0]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, Plain(Model()).train(data).train(data))


def test_a_model_on_the_meta_device_gets_weights():
    with torch.device("meta"):
        model = Model()
    weight = trainpipe.shard(model, "cpu").bags.embedding_bags["user"].weight
    assert 0 < weight.abs().max() <= 23**-0.5
    assert model(make_data([1])[0][0])[0].isfinite()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table("t", 0, 4), "must be positive"),
        (lambda: Table("t", 1, 4, dtype=torch.float64), "use torch.float32, float16 or bfloat16"),
        (lambda: Table("t", 1, 4, ids="raw"), "has ids 'raw'"),
        (lambda: Table("t", 1, 4, min_count=2), 'needs ids="map"'),
        (lambda: TableOptimizer("sgd", lr_decay=0.1), '"sgd" has no lr_decay'),
        (lambda: TableOptimizer("adam", betas=(0.9, 1)), "betas are two numbers"),
        (lambda: TableOptimizer("adam", weight_decay=-1), "weight_decay cannot be -1"),
        (lambda: trainpipe.shard(Model(), "cpu", (torch.optim.Adam, {"amsgrad": True})), "amsgrad=True"),
        (lambda: trainpipe.shard(Model(), "cpu", embeddings=["head"]), 'names "head"'),
        (lambda: trainpipe.Cache(0), "positive number of bytes"),
        (lambda: Table("t", 1, 4, pooling="max"), "has pooling 'max'"),
        (lambda: EmbeddingBags([Table("t", 1, 4)] * 2), "two tables are named"),
        (lambda: EmbeddingBags([Table("t", 1, 4, pooling="mean")], weighted=True), "need sum pooling"),
        (lambda: TableOptimizer("lamb"), "one of sgd, adagrad"),
        (
            lambda: trainpipe.shard(Model(), "cpu", (torch.optim.RMSprop, {"lr": 0.1})),
            "RMSprop cannot update only",
        ),
        (lambda: trainpipe.shard(Model(), "cpu", (torch.optim.SGD, {"momentum": 0.9})), "momentum=0.9"),
        (lambda: trainpipe.shard(Model(), "cpu", {"usr": "sgd"}), 'names "usr"'),
        (lambda: trainpipe.table_optimizer(nn.Linear(1, 1)), "no table of the model"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def snapshot(model):
    """Say where its memory lies, and which parameters it has."""
    return [
        (id(parameter), parameter.data_ptr(), parameter.requires_grad) for parameter in model.parameters()
    ]


@pytest.mark.parametrize("sharded", [False, True])
def test_looking_at_a_model_moves_nothing(sharded):
    model = Model(True)
    apply_optimizer_in_backward(torchrec.optim.Adagrad, table_parameters(model), {"lr": LR})
    with mock_pg():
        model = own_dmp(model, generators()) if sharded else model
        before = snapshot(model)
        assert [group["lr"] for group in trainpipe.table_optimizer(model).param_groups] == [LR] * 6
        assert len(placement(model)) == 6
        assert snapshot(model) == before
