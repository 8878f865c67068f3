"""init_distributed, mock_pg and run_ranks."""

import os
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trainpipe
from tests.oracle import Model
from trainpipe.comm.launch import first_host
from trainpipe.testing import RanksFailed, mock_pg, ranks, run_ranks

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_JOB_ID": "77",
}


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4"}, (2, 4)),
        (SRUN | {"SLURM_STEP_NODELIST": "n[03-04]"}, (5, 8)),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "2"}, (0, 2)),  # torchrun under srun
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),  # a batch script that did not use srun
    ],
)
def test_reads_the_launchers_environment(environment, place):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(dist, "init_process_group") as init,
    ):
        assert trainpipe.init_distributed("cpu") == torch.device("cpu")
        assert os.environ.get("MASTER_ADDR") == ("n03" if place == (5, 8) else None)
    assert (init.call_args.args, init.call_args.kwargs["rank"], init.call_args.kwargs["world_size"]) == (
        ("gloo",),
        *place,
    )


def test_half_an_environment_is_an_error():
    with (
        mock.patch.dict(os.environ, {"RANK": "1"}, clear=True),
        pytest.raises(RuntimeError, match="WORLD_SIZE"),
    ):
        trainpipe.init_distributed()


@pytest.mark.parametrize(
    ("nodes", "host"), [("a", "a"), ("a,b", "a"), ("g[03-05,09],h", "g03"), ("r[1,2]n[7-8]", "r1n7")]
)
def test_first_host(nodes, host):
    assert first_host(nodes) == host


def test_mock_pg_leaves_nothing_behind():
    before = dict(os.environ), sys.excepthook
    with pytest.raises(KeyError), mock_pg(), mock_pg():
        assert dist.get_world_size() == 1
        raise KeyError
    assert not dist.is_initialized()
    assert (dict(os.environ), sys.excepthook) == before


def total(rank, world_size, scale):
    dist.all_reduce(value := torch.tensor(rank * scale))
    return world_size, value


def test_run_ranks_returns_each_result():
    assert run_ranks(total, 3, 10) == [(3, 30)] * 3
    assert run_ranks(lambda rank: -rank, 2) == [0, -1]


def test_run_ranks_reports_tracebacks_and_timeouts():
    def misbehave(rank):
        return [lambda: "fine", lambda: 1 / 0, lambda: time.sleep(600)][rank]()

    with mock.patch.object(ranks, "_GRACE_SECONDS", 2), pytest.raises(RanksFailed) as caught:
        run_ranks(misbehave, 3)
    assert caught.value.results == {0: "fine"}
    assert "ZeroDivisionError" in caught.value.tracebacks[1]
    assert "timed out" in caught.value.tracebacks[2]


def without_torchrec():
    sys.modules["torchrec"] = None
    with pytest.raises(ImportError, match="run `trainpipe setup`"):
        trainpipe.shard(Model(), "cpu")


def test_several_ranks_without_torchrec_name_the_remedy():
    run_ranks(without_torchrec, 2)
