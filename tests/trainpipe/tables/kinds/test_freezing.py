"""Tables that are frozen and thawed between any two calls, also inside a window."""

import mmap
import random
import warnings

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward

import trainpipe
from batches import Jagged
from tests.oracle import LR, Plain, dense_optimizer, rank, table_parameters, torchrec_modules, world
from tests.trainpipe.tables.adapters.test_sharded import MODULES, generators, own_dmp
from tests.trainpipe.tables.kinds.nets import OPTIMIZERS, Net, SparsePlain, assert_same, start, train
from tests.trainpipe.tables.kinds.test_cache import TALL, cache_of, tall_data
from tests.trainpipe.tables.kinds.test_raw_ids import Batch, Mapped
from trainpipe import checkpoint

K, CALLS = 3, 15


def freeze_at_random(pipeline, plain, seed):
    draw, data = random.Random(seed), tall_data([CALLS] * world(), seed)
    batches = iter(data[rank()])
    for first in range(0, CALLS, K):
        rows = sum(batch.batch_size for own in data for batch in own[first : first + K])
        plain.model.zero_grad()
        for call in range(first, first + K):
            share = draw.choice([0, 0.5])
            for pair in zip(table_parameters(pipeline.model), table_parameters(plain.model), strict=True):
                trains = draw.random() < share
                for weight in pair:
                    weight.requires_grad_(trains)
            pipeline.progress(batches)
            for batch in (own[call] for own in data):
                (plain.model(batch)[0] * (batch.batch_size / rows)).backward()
        for optimizer in plain.optimizers:
            optimizer.step()
    assert_same(pipeline.model, plain)


def with_a_row_optimizer(seed, name, meta, cache, plan=None):
    pipeline = start(Net(meta, rows=TALL), OPTIMIZERS[name], plan, cache and cache_of(cache), grad_accum=K)
    model = Net(rows=TALL)
    model.load_state_dict(checkpoint.gather(pipeline.model))
    freeze_at_random(pipeline, SparsePlain(model, OPTIMIZERS[name]), seed)


@pytest.mark.parametrize(("meta", "cache"), [(False, None), (False, 75), (True, 75)])
@pytest.mark.parametrize("seed", range(3))
def test_one_process(seed, meta, cache):
    with_a_row_optimizer(seed, "adamw", meta, cache)


@pytest.mark.parametrize(
    ("name", "plan", "cache"),
    [("adamw", "row_wise", 99), ("adamw", "data_parallel", None), ("sgd, L2", "table_wise", None)],
)
def test_two_ranks(on_ranks, name, plan, cache):
    on_ranks(2, with_a_row_optimizer, 0, name, False, cache, plan)


def held_by_torchrec(plan):
    model = Net(rows=TALL)
    for name, module in zip(MODULES, torchrec_modules(rows=TALL), strict=True):
        module.load_state_dict(model.get_submodule(name).state_dict())
        model.set_submodule(name, module)
    apply_optimizer_in_backward(torch.optim.SGD, table_parameters(model), {"lr": LR})
    model = own_dmp(model, [generators()[{"row_wise": 1, "data_parallel": 3}[plan]]])
    pipeline = trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cpu", grad_accum=K)
    freeze_at_random(pipeline, Plain(Net(rows=TALL), "sgd"), 0)


def with_dense_gradients():
    def optimizers(model):
        return [torch.optim.SGD(model.parameters(), LR, momentum=0.9)]

    model = Net(rows=TALL)
    pipeline = trainpipe.TrainPipelineSparseDist(model, *optimizers(model), "cpu", grad_accum=K)
    freeze_at_random(pipeline, Plain(model, optimizers=optimizers), 0)


@pytest.mark.parametrize("plan", ["row_wise", "data_parallel"])
def test_tables_that_torchrec_holds(on_ranks, plan):
    on_ranks(2, held_by_torchrec, plan)


def test_tables_with_dense_gradients(on_ranks):
    with_dense_gradients()
    on_ranks(2, with_dense_gradients)


def test_a_map_that_thaws_inside_a_window_admits_the_ids_that_it_then_sees():
    def batch(*ids):
        return Batch(Jagged.from_lists({"a": [list(ids)], "b": [[]]}), torch.ones(1))

    pipeline = start(Mapped(3), grad_accum=2)
    batches = iter([batch(1), batch(2), batch(3), batch(1, 4), batch(5), batch(5)])
    for trains in (True, True, False, True, True, True):
        pipeline.model.tables.requires_grad_(trains)
        pipeline.progress(batches)
    assert trainpipe.id_vectors(pipeline.model, "t")[0].tolist() == [1, 4, 5]  # 2 trained longest ago


def test_a_frozen_table_behind_a_cache_is_never_written_to(on_ranks, tmp_path):
    def on_a_file_that_is_read_only():
        model = Net(rows=TALL)
        weight = model.bags.embedding_bags["user"].weight.requires_grad_(False)
        expected = SparsePlain(model, OPTIMIZERS["adamw"]).train(data := tall_data([9]))
        (tmp_path / "rows").write_bytes(weight.numpy().tobytes())
        with open(tmp_path / "rows", "rb") as file, warnings.catch_warnings(action="ignore"):
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            weight.data = torch.frombuffer(mapped, dtype=torch.float32).view_as(weight)
        assert_same(train(start(model, cache=cache_of(45)), data).model, expected)

    on_ranks(1, on_a_file_that_is_read_only)  # a write would kill the process
