"""What scripts do to a model, on the kinds of table that torch lacks."""

import copy
import io

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward

import trainpipe
from tests.oracle import EPS, LR, table_parameters
from tests.trainpipe.tables.kinds import test_embeddings as plain
from tests.trainpipe.tables.kinds.nets import ADAM, Net, SparsePlain, assert_same, start, train
from tests.trainpipe.tables.kinds.test_cache import TALL, cache_of, tall_data
from trainpipe import checkpoint

KINDS = {
    "half": lambda: start(Net(rows=TALL, dtype=torch.bfloat16)),
    "mapped": lambda: start(Net(rows=TALL, ids="map")),
    "cached": lambda: start(Net(rows=TALL), cache=cache_of(45)),
    "lazy": lambda: start(Net(True, rows=TALL), cache=cache_of(45)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_or_a_pickle_has_the_latest_rows_and_changes_nothing(kind):
    data = tall_data([4])
    pipeline, file = train(KINDS[kind](), data), io.BytesIO()
    torch.save(pipeline.model, file)
    copies = copy.deepcopy(pipeline.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    before = checkpoint.gather(pipeline.model)
    assert_same(
        train(pipeline, data).model, checkpoint.gather(train(train(KINDS[kind](), data), data).model), 0
    )
    for each in copies:
        assert_same(each, before, 0)
    assert len(file.getvalue()) < 2_000_000


@pytest.mark.parametrize("kind", KINDS)
def test_inference_mode_first_and_a_second_pipeline_later(kind):
    data, pipeline, expected = tall_data([4]), KINDS[kind](), KINDS[kind]()
    for each, mode in ((pipeline, torch.inference_mode), (expected, torch.no_grad)):
        each.model.eval()
        with mode():
            list(each.run(data[0]))
        each.model.train()
    train(pipeline, data).close()
    train(trainpipe.TrainPipelineSparseDist(pipeline.model, pipeline.optimizer, "cpu"), data)
    assert_same(pipeline.model, checkpoint.gather(train(train(expected, data), data).model), 0)


def test_a_schedule_on_an_optimizer_that_shard_replaces_still_counts():
    data, model = tall_data([5]), Net(rows=TALL)
    expected = SparsePlain(model, ADAM)
    expected.schedulers = [torch.optim.lr_scheduler.ExponentialLR(expected.optimizers[1], 0.5)]
    apply_optimizer_in_backward(
        torch.optim.AdamW, table_parameters(model), {"lr": LR, "eps": EPS, "weight_decay": 0.1}
    )
    schedules = [
        torch.optim.lr_scheduler.ExponentialLR(each._in_backward_optimizers[0], 0.5)
        for each in table_parameters(model)
    ]
    with pytest.warns(UserWarning, match="only the rows"):
        pipeline = start(model, None, cache=cache_of(45), scheduler=schedules)
    assert_same(train(pipeline, data).model, expected.train(data))


def test_plain_embeddings_take_schedules_and_gradient_hooks():
    data, model = plain.make_data([12]), trainpipe.shard(plain.Net(), "cpu", ADAM, embeddings=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(trainpipe.table_optimizer(model), 0.8)
    pipeline = trainpipe.TrainPipelineSparseDist(
        model, plain.dense(model), "cpu", loss_weight=plain.rows_of, prefetch=1, scheduler=schedule
    )
    expected = plain.plain_loop(plain.Net(), [[]], 1)
    expected.schedulers = [torch.optim.lr_scheduler.ExponentialLR(expected.optimizers[1], 0.8)]
    for _ in range(2):
        assert_same(train(pipeline, data).model, expected.train(data))
        for each in (model, expected.model):
            each.columns[1].weight.register_hook(lambda gradient: gradient * 0.5)
    assert "columns.1: not overlapped, and trained like a dense layer" in pipeline.explain()


def test_a_scalar_id_and_no_ids():
    class Odd(plain.Factorisation):
        def forward(self, batch):
            return (self.users(batch["x"][0, 0]).sum() + self.items(batch["x"][:0]).sum()).square(), None

    data = plain.make_data([8])
    assert_same(train(plain.start(Odd()), data).model, plain.plain_loop(Odd(), data, 1))


@pytest.mark.parametrize("meta", [False, True])
def test_top_k_over_a_cached_table(meta):
    pipeline = train(start(Net(meta, rows=TALL), cache=cache_of(45)), tall_data([4]))
    queries = torch.randn(3, 24)
    scores = queries @ checkpoint.gather(pipeline.model)["bags.embedding_bags.item.weight"].T
    assert torch.equal(trainpipe.top_k(pipeline.model, "item", queries, 5).ids, scores.topk(5).indices)
