"""A resumed run equals the unbroken one, bit for bit."""

import copy
import io
import itertools
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trainpipe
from tests.oracle import (
    EPS,
    KINDS,
    LR,
    Model,
    Plain,
    assert_same_weights,
    build,
    is_table,
    make_data,
    rank,
    world,
)
from trainpipe import checkpoint
from trainpipe.checkpoint import CheckpointError
from trainpipe.testing import run_ranks


class Noisy(Model):
    """Has random draws and buffers."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.hidden = nn.Sequential(self.hidden, nn.BatchNorm1d(8), nn.Dropout(0.3))


def start(seed, k, kind="adagrad", plan=None, **options):
    model = trainpipe.shard(Noisy(seed), "cpu", trainpipe.TableOptimizer(kind, LR, EPS), plan)
    torch.manual_seed(seed + rank())
    dense = torch.optim.Adam([p for name, p in model.named_parameters() if not is_table(name)], 0.01)
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(dense, [2, 5], 0.5),
        torch.optim.lr_scheduler.CosineAnnealingLR(trainpipe.table_optimizer(model), 12),
    ]
    return trainpipe.TrainPipelineSparseDist(
        model, dense, "cpu", grad_accum=k, scheduler=schedulers, **options
    )


def loader_of(kind):
    batches = make_data([7] * world())[rank()]
    if kind == "list":
        return batches
    generator = torch.Generator().manual_seed(3) if "generator" in kind else None
    kind_of_loader = StatefulDataLoader if "stateful" in kind else DataLoader
    return kind_of_loader(
        batches,
        None,
        shuffle=True,
        num_workers=int("workers" in kind),
        generator=generator,
        persistent_workers="persistent" in kind,
        collate_fn=lambda batch: batch,
    )


def assert_identical(first, second):
    theirs = checkpoint.gather(second.model)
    for name, tensor in checkpoint.gather(first.model).items():
        assert torch.equal(tensor, theirs[name]), name
    assert first.last_step.step == second.last_step.step


def resume_case(folder, stop, k, loader="list", as_iterator=False, background=False, **settings):
    """Two epochs of 7 batches, saved after `stop` of them."""

    def epochs(pipeline, data, first):
        for epoch in range(first, 2):
            for _ in pipeline.run(iter(data) if as_iterator else data):
                yield epoch

    unbroken = start(0, k, **settings)
    for n, epoch in enumerate(epochs(unbroken, loader_of(loader), 0), 1):
        if n == stop:
            checkpoint.save(unbroken, folder, extra={"epoch": epoch}, background=background)
    checkpoint.wait(unbroken)
    resumed = start(7, k, **settings)
    data = loader_of(loader)
    ran = len(list(epochs(resumed, data, checkpoint.load(resumed, folder)["epoch"])))
    in_epoch = (stop - 1) % 7 + 1
    assert ran == 14 - stop + (in_epoch % k if in_epoch < 7 else 0)  # an open window is run again
    assert_identical(unbroken, resumed)


@pytest.mark.parametrize("loader", ["list", "shuffled", "generator", "stateful"])
@pytest.mark.parametrize(("stop", "k"), [(3, 1), (4, 2), (1, 3), (5, 3), (7, 2), (9, 4)])
def test_resume(tmp_path, stop, k, loader):
    resume_case(tmp_path, stop, k, loader)


@pytest.mark.parametrize("loader", ["list", "shuffled", "stateful", "stateful workers"])
def test_resume_with_the_users_own_iterator(tmp_path, loader):
    resume_case(tmp_path, 4, 2, loader, as_iterator=True)


PERSISTENT = ["persistent workers", "persistent workers with a generator"]


@pytest.mark.parametrize("loader", PERSISTENT)
@pytest.mark.parametrize("stop", [2, 9])
def test_resume_with_persistent_workers(tmp_path, stop, loader):
    resume_case(tmp_path, stop, 2, loader)


@pytest.mark.parametrize("loader", ["shuffled", "generator", "stateful", *PERSISTENT])
def test_resume_between_epochs(tmp_path, loader):
    unbroken, data = start(0, 2), loader_of(loader)
    list(unbroken.run(data))
    checkpoint.save(unbroken, tmp_path)
    list(unbroken.run(data))
    resumed, data = start(7, 2), loader_of(loader)
    checkpoint.load(resumed, tmp_path)
    assert len(list(resumed.run(data))) == 7
    assert_identical(unbroken, resumed)


@pytest.mark.parametrize("k", [1, 3])
def test_a_save_after_ctrl_c_loses_no_batch(tmp_path, k):
    data, pipeline = loader_of("list"), build(Model(), grad_accum=k)
    for _ in range(4):
        pipeline.progress(data)
    pipeline.model.head.weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pipeline.progress(data)
    checkpoint.save(pipeline, tmp_path)
    checkpoint.load(resumed := build(Model(seed=1), grad_accum=k), tmp_path)
    list(resumed.run(data))
    assert_same_weights(resumed.model, Plain(Model()).train([data], k))


def test_resume_with_a_loss_scale(tmp_path):
    resume_case(tmp_path, 4, 2, amp_dtype=torch.float16, clip_norm=1.0, background=True)


PLANS = ["table_wise", "row_wise", "column_wise", "data_parallel", "column_wise", "row_wise", "data_parallel"]


@pytest.mark.parametrize(
    ("n", "plan", "kind"), list(zip(itertools.count(), PLANS, itertools.cycle(KINDS[::-1])))
)
def test_resume_on_two_ranks(on_ranks, tmp_path, n, plan, kind):
    on_ranks(2, resume_case, tmp_path, 3 + n % 3, 2, "shuffled", background=bool(n % 2), plan=plan, kind=kind)


def leg(folder, number, plans):
    """Load what the leg before saved, on other ranks and by another plan; train one window; save."""
    data = [make_data([2] * ranks, seed) for seed, ranks in enumerate(RANKS)]
    for kind, plan in zip(KINDS, plans, strict=True):
        pipeline = build(Model(seed=number), kind, plan, grad_accum=2)
        if number:
            with pytest.raises(CheckpointError, match=r"saved by \d ranks.*position=False"):
                checkpoint.load(pipeline, folder / kind)
            checkpoint.load(pipeline, folder / kind, position=False)
        pipeline.progress(batches := iter(data[number][rank()]))
        pipeline.progress(batches)
        checkpoint.save(pipeline, folder / kind)
        plain = Plain(Model(), kind)
        for earlier in data[: number + 1]:
            plain.train(earlier, 2)
        assert_same_weights(pipeline.model, plain)
        unsharded = Model(seed=9)
        unsharded.load_state_dict(checkpoint.gather(pipeline.model))
        assert_same_weights(unsharded, plain)
        assert pipeline.last_step.step == number + 1


RANKS = [1, 2, 3, 2, 1]


def test_moves_between_rank_counts_and_plans(tmp_path):
    leg(tmp_path, 0, [None] * 3)
    run_ranks(leg, 2, tmp_path, 1, ["row_wise", "column_wise", "data_parallel"])
    run_ranks(leg, 3, tmp_path, 2, ["column_wise", "data_parallel", "row_wise"])
    run_ranks(leg, 2, tmp_path, 3, ["data_parallel", "row_wise", "table_wise"])
    leg(tmp_path, 4, [None] * 3)


def in_memory():
    data, pipeline = loader_of("list"), start(0, 2, plan="row_wise" if world() > 1 else None)
    for _ in range(3):
        pipeline.progress(data)
    state = copy.deepcopy(pipeline.state_dict())
    torch.save(state, io.BytesIO())
    list(pipeline.run(data))
    expected = checkpoint.gather(pipeline.model)
    pipeline.progress(data)  # leaves a window open and batches read ahead
    pipeline.load_state_dict(state)
    assert len(list(pipeline.run(data))) == 5
    assert all(
        torch.equal(tensor, expected[name]) for name, tensor in checkpoint.gather(pipeline.model).items()
    )


def test_state_dict_rolls_a_live_pipeline_back():
    in_memory()
    run_ranks(in_memory, 2)


@pytest.mark.parametrize(
    ("other", "message"), [(slice(1, 7), "does not begin as"), (slice(2), "the data has 2")]
)
def test_other_data_is_noticed(tmp_path, other, message):
    data, pipeline = loader_of("list"), start(0, 1)
    for _ in range(4):
        pipeline.progress(data)
    checkpoint.save(pipeline, tmp_path)
    checkpoint.load(pipeline, tmp_path)
    with pytest.raises(ValueError, match=message):
        pipeline.progress(data[other])


def test_warm_starts(tmp_path):
    data, trained = make_data([4])[0], build(Model())
    for _ in range(2):
        trained.progress(data)
    checkpoint.save(trained, tmp_path)

    pipeline = build(Model(seed=1))
    state = torch.get_rng_state()
    checkpoint.load(pipeline, tmp_path, position=False)
    assert torch.equal(state, torch.get_rng_state())
    assert len(list(pipeline.run(data))) == 4
    assert_same_weights(pipeline.model, Plain(Model()).train([data[:2] + data]))

    pipeline = build(Model(seed=1), "sgd")
    with pytest.raises(CheckpointError, match="trained by adagrad, and now by sgd"):
        checkpoint.load(pipeline, tmp_path)
    checkpoint.load(pipeline, tmp_path, weights_only=True)
    assert_same_weights(pipeline.model, trained.model, 0)
    assert pipeline.last_step.step == 0
    assert not pipeline.optimizer.state

    pipeline, expected = build(Noisy(1)), Noisy(1)
    checkpoint.load(pipeline, tmp_path, tables=["item"])
    expected.bags.embedding_bags["item"].load_state_dict(
        trained.model.bags.embedding_bags["item"].state_dict()
    )
    assert_same_weights(pipeline.model, expected, 0)
    with pytest.raises(ValueError, match='no table is named "itme"'):
        checkpoint.load(pipeline, tmp_path, tables=["itme"])


def test_a_missing_scheduler_is_named(tmp_path):
    saved = start(0, 1)
    checkpoint.save(saved, tmp_path)
    with pytest.raises(CheckpointError, match="2 schedulers were saved"):
        checkpoint.load(trainpipe.TrainPipelineSparseDist(saved.model, saved.optimizer, "cpu"), tmp_path)


def scatters():
    data, pipeline = make_data([3] * world()), build(Model(), plan="row_wise" if world() > 1 else None)
    pipeline.model.eval()
    pipeline.progress(data[rank()])
    checkpoint.scatter(pipeline.model, Model(seed=5).state_dict())
    torch.testing.assert_close(pipeline.progress(data[rank()]), Plain(Model(seed=5)).predict(data[rank()][1]))
    with pytest.raises(
        CheckpointError, match=r"hidden.weight is missing.*hidden.0.weight is not in the model"
    ):
        checkpoint.scatter(pipeline.model, Noisy().state_dict())


def test_scatter():
    scatters()
    run_ranks(scatters, 2)


def with_partitioned_state(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = trainpipe.shard(Model(), "cpu", "sgd")
    dense = [p for name, p in model.named_parameters() if not is_table(name)]
    pipeline = trainpipe.TrainPipelineSparseDist(
        model, ZeroRedundancyOptimizer(dense, torch.optim.Adam), "cpu"
    )
    list(pipeline.run(loader_of("list")))
    with pytest.raises(CheckpointError, match="ZeroRedundancyOptimizer keeps"):
        checkpoint.save(pipeline, folder)


def test_optimizer_state_that_would_be_lost_is_refused(on_ranks, tmp_path):
    on_ranks(2, with_partitioned_state, tmp_path)
