"""No wait goes on for ever: not that for another rank's pipeline, and not those on the rendezvous store."""

import os
import signal
import socket
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import trainpipe
from tests.oracle import rank
from tests.trainpipe.simple import numbers, simple
from trainpipe import RankError
from trainpipe.comm import deadlines, groups, launch
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training import launch as job_launch
from trainpipe.stages import Topology, topology
from trainpipe.stages import groups as stage_groups
from trainpipe.testing import run_ranks


def one_rank_builds_no_pipeline():
    group = dist.new_group()
    if rank() != 1:
        with pytest.raises(RankError, match=r"^rank 1 did not build a pipeline within the timeout of 2 s"):
            simple(timeout=2, process_group=group)
    dist.barrier()
    assert len(list(simple(process_group=group).run(numbers(1, 2)))) == 2  # Nothing was left half made.


def test_a_rank_that_builds_no_pipeline_is_named(on_ranks):
    on_ranks(3, one_rank_builds_no_pipeline)


def test_making_a_group_and_joining_the_ranks_have_deadlines():
    never = threading.Event()

    def hang(*args, **kwargs):
        never.wait()

    with mock.patch.multiple(dist, new_group=hang, init_process_group=hang, is_initialized=lambda: False):
        connects = pytest.raises(RankError, match=r"could not connect to each other within 0\.1 s")
        with mock.patch.object(groups, "_LEAST_SECONDS_TO_CONNECT", 0), connects:
            groups.new_group([0], "gloo", 0.1, every_rank_calls=True)
        joins = pytest.raises(RuntimeError, match="the rendezvous store does not answer")
        with mock.patch.object(launch, "_GRACE_SECONDS", 0), joins:
            trainpipe.init_distributed("cpu", timeout=0.1)
    never.set()


def the_groups_of_stages_never_connect():
    never = threading.Event()
    connects = pytest.raises(RankError, match=r"could not connect to each other within 0\.1 s")
    model = mock.Mock(topology=Topology(pipe=2))
    peers = mock.Mock(timeout=0.1)
    with mock.patch.object(groups, "_LEAST_SECONDS_TO_CONNECT", 0):
        with mock.patch.object(stage_groups, "init_device_mesh", lambda *_, **__: never.wait()), connects:
            stage_groups.pipe_groups(model, peers, "gloo")
        with mock.patch.object(dist, "new_group", lambda *_, **__: never.wait()), connects:
            stage_groups._group_of((0, 1), peers, "gloo")
        hanging = {"init_device_mesh": lambda *_, **__: never.wait(), "_SECONDS_TO_CONNECT": 0.1}
        with mock.patch.multiple(topology, **hanging), connects:
            Topology(pipe=2)
    never.set()


def test_the_groups_of_stages_have_deadlines(on_ranks):
    on_ranks(2, the_groups_of_stages_never_connect)


def test_the_command_does_not_wait_for_ever_for_torchruns_store(monkeypatch, tmp_path):
    monkeypatch.setattr(job_launch, "_STORE_SECONDS", 0.2)
    # A socket that accepts and never answers is what a frozen host looks like.
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        torchrun = {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(frozen.getsockname()[1])}
        with mock.patch.dict(os.environ, torchrun), pytest.raises(ValueError, match="store does not answer"):
            job_launch.was_restarted(RunFolder(tmp_path))


def test_a_store_that_was_only_slow_is_used_again():
    store, answers = dist.HashStore(), threading.Event()
    slow = mock.Mock(wraps=store, check=lambda keys: answers.wait() and store.check(keys))
    bounded = deadlines.BoundedStore(slow)
    bounded.write("key", "value")
    with mock.patch.object(deadlines, "_STORE_SECONDS", 0.05):
        assert bounded.read("key") is None and bounded.is_silent
    assert bounded.write_first("key", "other") == "other"
    answers.set()
    bounded._unanswered.result(30)
    assert bounded.read_all(["key", "absent"]) == ["value", None]
    assert bounded.write_first("key", "other") == "value"


def the_stores_host_freezes(port):
    """The ranks join anew, with the store in rank 0's process, as under srun."""
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    own = rank()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    trainpipe.init_distributed("cpu")
    pipeline, batches = simple(timeout=3), iter(numbers(*range(20)))
    pipeline.progress(batches)
    try:
        if own == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(RankError) as caught:
            list(pipeline.run(batches))
    finally:
        os.kill(pids[0], signal.SIGCONT)
    return str(caught.value)


def test_a_frozen_host_of_the_store_is_named():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    said = run_ranks(the_stores_host_freezes, 2, port)[1]
    assert "timeout of 3 s" in said and "the rendezvous store does not answer" in said
