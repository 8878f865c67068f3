"""Joining the ranks that a launcher started."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trainpipe
from tests.oracle import Model
from trainpipe.comm.launch import first_host
from trainpipe.testing import run_ranks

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


def without_torchrec():
    sys.modules["torchrec"] = None
    with pytest.raises(ImportError, match="run `trainpipe setup`"):
        trainpipe.shard(Model(), "cpu")


def test_several_ranks_without_torchrec_name_the_remedy():
    run_ranks(without_torchrec, 2)
