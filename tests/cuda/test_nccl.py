"""Sharded tables on two and three GPUs, real or emulated."""

import os
import signal
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trainpipe
from tests.cuda.test_one_device import UNEVEN, UNPREPARED, WITHOUT_STREAMS, Slow
from tests.emulated_cuda import is_active
from tests.oracle import Model, Plain, assert_same_weights, build, check, make_data, rank, world
from tests.trainpipe.engine.test_contract import Branches
from tests.trainpipe.engine.test_failures import boom, raises_everywhere
from tests.trainpipe.tables.test_filling import ADAM, SGD, get_rank_0s_weights
from trainpipe import RankError, checkpoint
from trainpipe.comm.watched import WatchedCollectives
from trainpipe.stages import Topology
from trainpipe.testing import RanksFailed, run_ranks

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


def built_on_the_gpu(optimizer):
    get_rank_0s_weights(optimizer, "row_wise", {}, trainpipe.init_distributed())


@pytest.mark.parametrize("optimizer", [SGD, ADAM])
def test_whole_tables_leave_the_gpu_before_their_shards_come(on_ranks, optimizer):
    on_ranks(2, built_on_the_gpu, optimizer, backend="nccl")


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


class FailsInBackward(Model):
    def logits(self, batch):
        logits = super().logits(batch)
        if rank() == 1:
            logits.register_hook(boom)
        return logits


def a_backward_raises():
    """Rank 0 has sent its gradients by then, and waits on its GPU for rank 1's."""
    pipeline = build(FailsInBackward(), plan="table_wise", device=trainpipe.init_distributed())
    if rank() == 1:  # so that rank 0 gets there first
        fail = pipeline.engine.peers.watchdog.stop_others
        pipeline.engine.peers.watchdog.stop_others = lambda *args: (time.sleep(2), fail(*args))
    with raises_everywhere(KeyError, "boom"):
        for _ in pipeline.run(make_data([3] * world())[rank()]):
            assert pipeline.last_step.loss is not None
    if rank() == 0:
        with pytest.raises(checkpoint.CheckpointError, match="may be garbage"):
            pipeline.state_dict()


def test_a_rank_that_waits_on_nccl_hears_of_a_failure_and_saves_nothing(on_ranks):
    on_ranks(2, a_backward_raises, backend="nccl", timeout=60)


def a_rank_is_stuck_in_backward():
    gave_up = dist.new_group(backend="gloo")

    class Stuck(Model):
        def logits(self, batch):
            logits = super().logits(batch)
            if rank() == 1:
                logits.register_hook(lambda _: dist.barrier(gave_up) and None)
            return logits

    pipeline = build(Stuck(), plan="table_wise", device=trainpipe.init_distributed(), timeout=3)
    with pytest.raises(RankError, match="rank 1 did not arrive within the timeout of 3 s"):
        list(pipeline.run(make_data([3] * world())[rank()]))
    if rank() == 0:
        dist.barrier(gave_up)


def test_a_wait_on_nccl_times_out(on_ranks):
    on_ranks(2, a_rank_is_stuck_in_backward, backend="nccl", timeout=60)


def a_rank_on_another_host_is_lost():
    """Rank 1 dies once rank 0 has sent its gradients, and waits on its GPU for those of rank 1."""
    from tests.emulated_cuda.nccl import REMOTE_PEERS

    os.environ[REMOTE_PEERS] = "1"
    store, start = dist.group.WORLD.get_group_store(), WatchedCollectives.start

    def announce(collectives, what, *args, **kwargs):
        wait = start(collectives, what, *args, **kwargs)
        store.set(what, "issued")
        return wait

    def die(_):
        store.wait(["closing a window"])
        os.kill(os.getpid(), signal.SIGKILL)

    class Dies(Model):
        def logits(self, batch):
            logits = super().logits(batch)
            if rank() == 1:
                logits.register_hook(die)
            return logits

    pipeline = build(Dies(), plan="table_wise", device=trainpipe.init_distributed())
    with (
        mock.patch.object(WatchedCollectives, "start", announce),
        pytest.raises(RankError, match="rank 1 died or exited"),
    ):
        list(pipeline.run(make_data([3] * world())[rank()]))
    with pytest.raises(checkpoint.CheckpointError, match="may be garbage"):
        pipeline.state_dict()
    return "stopped"


@pytest.mark.skipif(torch.cuda.is_available() and not is_active(), reason="one real host has no remote peer")
def test_work_that_nccl_has_failed_does_not_pass_for_finished():
    with pytest.raises(RanksFailed) as caught:
        run_ranks(a_rank_on_another_host_is_lost, 2, backend="nccl", timeout=90)
    assert caught.value.results == {0: "stopped"}, caught.value


def under_slurm(port):
    """Each task is shown one GPU, as its number 0."""
    task = rank()
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=str(task), SLURM_LOCALID=str(task), SLURM_NTASKS="2", SLURM_STEP_ID="0")
    os.environ.update(SLURM_STEP_TASKS_PER_NODE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with mock.patch.object(torch.cuda, "device_count", return_value=1):
        assert trainpipe.init_distributed() == trainpipe.init_distributed() == torch.device("cuda", 0)
        sharded(Model, "row_wise", [2, 2])

    # And a group that names no backend.
    store = dist.PrefixStore("again", dist.group.WORLD.get_group_store())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(store=store, rank=task, world_size=2)
    assert Topology(pipe=2).mesh.device_type == "cuda"
    assert checkpoint.gather(Model(seed=task).cuda())["head.bias"] == Model().head.bias


@pytest.mark.skipif(torch.cuda.is_available() and not is_active(), reason="both tasks would get one real GPU")
def test_one_gpu_a_task_and_a_group_without_a_backend():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run_ranks(under_slurm, 2, port)
