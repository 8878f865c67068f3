"""Joining the ranks that a launcher started."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import trainpipe
from trainpipe.comm.launch import _agree_on_attempt, first_host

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


RESTARTED = """
import os, torch, torch.distributed as dist, trainpipe
trainpipe.init_distributed()
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(), None
model = Model(2, 1)
pipeline = trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), "cpu")
for n, _ in enumerate(pipeline.run([torch.ones(3, 2)] * 5)):
    if (n, pipeline.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 1, "0"):
        os.kill(os.getpid(), 9)
print("steps", pipeline.last_step.step)
dist.destroy_process_group()
"""


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, tmp_path / "job.py"], capture_output=True, text=True, timeout=200, env=environment
    )
    assert (done.returncode, done.stdout.count("steps")) == (0, 2), done.stderr


def test_ranks_agree_on_a_new_attempt_whatever_the_dead_ones_left():
    store, limit = dist.HashStore(), timedelta(seconds=60)
    attempts = []
    for late in (0, 2, 1):
        with ThreadPoolExecutor(3) as pool:
            order = sorted(range(3), key=lambda rank: rank == late)
            found = {*pool.map(lambda rank: _agree_on_attempt(store, rank, 3, limit), order)}
        attempts += found
        store.add("tickets", 1)  # of a rank that died as it joined
    assert attempts == [1, 2, 3]
    with pytest.raises(RuntimeError, match="only 1 of 3 ranks joined"):
        _agree_on_attempt(store, 0, 3, timedelta(0))
