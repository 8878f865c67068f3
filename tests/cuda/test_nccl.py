"""Sharded tables on two and three GPUs, real or emulated."""

import pytest
import torch
import torch.distributed as dist

import trainpipe
from tests.cuda.test_one_device import UNEVEN, UNPREPARED, WITHOUT_STREAMS, Slow
from tests.oracle import Model, Plain, assert_same_weights, build, check, make_data, rank, world
from tests.trainpipe.engine.test_contract import Branches
from tests.trainpipe.engine.test_failures import boom, raises_everywhere
from trainpipe import checkpoint

pytest.importorskip("torchrec")
pytestmark = pytest.mark.cuda


def sharded(model, plan, counts, **options):
    check(model(), make_data(counts[: world()]), 2, plan=plan, device=trainpipe.init_distributed(), **options)


@pytest.mark.parametrize(
    "prefetch",
    [
        pytest.param(0, marks=pytest.mark.cuda(waits=UNEVEN + WITHOUT_STREAMS)),
        pytest.param(2, marks=pytest.mark.cuda(waits=UNEVEN)),
    ],
)
@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise", "data_parallel"])
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_plan_with_uneven_ranks(on_ranks, ranks, plan, prefetch):
    on_ranks(ranks, sharded, Slow, plan, [7, 5, 4], prefetch=prefetch, clip_norm=0.1, backend="nccl")


@pytest.mark.parametrize("plan", ["table_wise", "row_wise"])
def test_with_even_ranks_the_host_never_waits(on_ranks, plan):
    on_ranks(2, sharded, Model, plan, [6, 6], clip_norm=0.1, backend="nccl")


@pytest.mark.cuda(waits=UNEVEN + UNPREPARED)
def test_ranks_that_branch_differently(on_ranks):
    on_ranks(3, sharded, Branches, "row_wise", [4, 4, 4], backend="nccl")


def stale_on_a_narrow_wire():
    data, device = make_data([4] * world())[rank()], trainpipe.init_distributed()
    options = {"plan": "row_wise", "staleness": 1, "wire_dtype": torch.bfloat16}
    weights = []
    for prefetch in (2, 1):
        with build(Model(), "sgd", device=device, prefetch=prefetch, **options) as pipeline:
            list(pipeline.run(data))
        weights.append(checkpoint.gather(pipeline.model))
    torch.testing.assert_close(*weights)


def test_stale_lookups_on_a_narrow_wire(on_ranks):
    on_ranks(2, stale_on_a_narrow_wire, backend="nccl")


def a_loader_raises():
    data = make_data([4] * world())
    pipeline = build(Model(), plan="table_wise", device=trainpipe.init_distributed())
    batches = map(lambda batch: boom() if batch is data[1][1] else batch, data[rank()])
    pipeline.progress(batches)
    with raises_everywhere(KeyError, "boom"):
        pipeline.progress(batches)
    list(pipeline.run(batches))
    assert_same_weights(pipeline.model, Plain(Model()).train([data[0], data[1][:1] + data[1][2:]]))


@pytest.mark.cuda(waits=UNEVEN)
def test_the_ranks_go_on_after_an_error(on_ranks):
    on_ranks(2, a_loader_raises, backend="nccl")


def train_and_save(folder, plan, seeds):
    """Goes on from the checkpoint in `folder`, if earlier `seeds` have left one."""
    data, plain = [make_data([2] * ranks, seed) for ranks, seed in seeds], Plain(Model())
    with build(Model(), plan=plan, device=trainpipe.init_distributed()) as pipeline:
        if len(seeds) > 1:
            checkpoint.load(pipeline, folder, position=False)
        list(pipeline.run(data[-1][rank()]))
        checkpoint.save(pipeline, folder, background=len(seeds) > 1)
        checkpoint.wait(pipeline)
    for each in data:
        plain.train(each)
    torch.testing.assert_close(checkpoint.gather(pipeline.model), dict(plain.model.state_dict()))
    return dist.get_backend()


def test_a_checkpoint_moves_to_other_ranks_and_another_plan(on_ranks, tmp_path):
    assert on_ranks(2, train_and_save, tmp_path, "row_wise", [(2, 0)], backend="nccl") == ["nccl"] * 2
    on_ranks(3, train_and_save, tmp_path, "table_wise", [(2, 0), (3, 1)], backend="nccl")
