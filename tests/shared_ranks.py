"""Ranks that stay up from one test to the next: many tests share a launch, and each reports for itself."""

import contextlib
import gc
import os
import pickle
import signal
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener, wait

import pytest
import torch
import torch.distributed as dist

from trainpipe.testing import RanksFailed, run_ranks

GRACE_SECONDS = 10  # for the other ranks, once one has failed
# These make a rank what it is. The rest of the environment follows the test's.
OWN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME")


def serve(address):
    gc.freeze()  # see conftest.py; here a collection would also copy the pages that the fork has shared
    with Client(address) as connection:
        connection.send((dist.get_rank(), os.getpid()))
        while True:
            environment, job = connection.recv()
            os.environ.update(
                {name: value for name, value in environment.items() if name not in OWN_VARIABLES}
            )
            try:
                function, args, kwargs = pickle.loads(job)
                outcome = pickle.dumps((True, function(*args, **kwargs)))
            except BaseException:
                outcome = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(outcome)


class Launch:
    """Processes that share a process group, and run one function after another."""

    def __init__(self, size, backend):
        self._ranks, self._pids = {}, []
        self._thread = ThreadPoolExecutor(1)
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as listener:
            launch = self._thread.submit(
                run_ranks, serve, size, listener.address, timeout=3600, backend=backend
            )
            while len(self._ranks) < size:
                if launch.done():
                    launch.result()  # raises: a rank could not start
                if wait([listener._listener._socket], 0.1):
                    connection = listener.accept()
                    self._ranks[connection], pid = connection.recv()
                    self._pids.append(pid)

    def run(self, job, timeout):
        for connection in self._ranks:
            connection.send((dict(os.environ), job))
        busy, results, failures, deadline = dict(self._ranks), {}, {}, time.monotonic() + timeout
        while busy and (ready := wait(list(busy), max(0, deadline - time.monotonic()))):
            for connection in ready:
                try:
                    succeeded, value = pickle.loads(connection.recv_bytes())
                except EOFError:
                    succeeded, value = False, "died"
                (results if succeeded else failures)[busy.pop(connection)] = value
                if not succeeded:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if failures := failures | dict.fromkeys(busy.values(), "timed out"):
            raise RanksFailed(failures, results)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._thread.shutdown()


# Ranks with GPUs cannot fork, and so pay for their imports: there, all modules share them.
@pytest.fixture(scope="session" if torch.cuda.is_available() else "module")
def on_ranks():
    """`on_ranks(2, function, *args)` is each rank's result. After a failure the next test gets new ranks."""
    launches = {}

    def run(size, function, *args, backend="gloo", timeout=200, **kwargs):
        cloudpickle = pytest.importorskip("cloudpickle")
        if backend == "nccl" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        if (size, backend) not in launches:
            launches[size, backend] = Launch(size, backend)
        try:
            return launches[size, backend].run(cloudpickle.dumps((function, args, kwargs)), timeout)
        except BaseException:
            launches.pop((size, backend)).close()
            raise

    yield run
    for launch in launches.values():
        launch.close()
