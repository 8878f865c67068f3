"""A job that has finished exits with 0, however late gloo's threads are."""

import os
import subprocess
import sys

import pytest

# All on one core, where gloo's threads run only when nothing else would: so they are as late as can be.
# Without the wait at exit, most of these jobs abort.
JOBS = """
import os, pathlib, sys, torch, torch._dynamo, torch.distributed as dist, trainpipe.pipeline

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).mean(), None

def fork_ranks():
    codes = []
    for job in range(3):
        for rank in range(2):
            if not os.fork():
                return job, rank
        codes += [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)]
    print(codes, flush=True)
    os._exit(0)

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
job, rank = fork_ranks()
dist.init_process_group("gloo", f"file://{sys.argv[1]}/{job}", rank=rank, world_size=2)
model = Model(2, 1)
pipeline = trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), "cpu")
tasks = pathlib.Path("/proc/self/task").iterdir()
late = [task for task in tasks if "pt_gloo" in (task / "comm").read_text()]
assert late
for task in late:
    os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
list(pipeline.run([torch.ones(3, 2)] * 2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's scheduler")
def test_no_rank_aborts_as_python_shuts_down(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", JOBS, tmp_path], capture_output=True, text=True, timeout=200, env=environment
    )
    assert done.stdout.strip() == str([0] * 6), done.stderr
