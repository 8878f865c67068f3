"""Process groups for tests: a group of one in this process, or real ranks in processes of their own.

`run_ranks` pickles a function, starts a process for each rank, and gets each result or traceback back by a
pipe.
"""

from __future__ import annotations

import inspect
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# After one rank has failed, the others get this long to fail or finish by themselves.
_GRACE_SECONDS = 20.0
# If this process has imported any of these, the fork server does too, so that no rank has to.
_SLOW_IMPORTS = (
    *("torchrec", "torch.distributed.checkpoint", "torch.distributed.pipelining"),
    *("trainpipe.pipeline", "pytest", "hypothesis"),
)


class RanksFailed(RuntimeError):
    """Some ranks failed. `tracebacks` says how each did, and `results` has what the others returned."""

    def __init__(self, tracebacks: dict[int, str], results: dict[int, Any]) -> None:
        super().__init__("\n".join(f"rank {rank}: {text}" for rank, text in sorted(tracebacks.items())))
        self.tracebacks = tracebacks
        self.results = results


@contextmanager
def mock_pg() -> Iterator[dist.ProcessGroup]:
    """Make a gloo group of one rank for the block. DistributedModelParallel and the pipeline work in it."""
    made_here = not dist.is_initialized()
    hook = sys.excepthook  # init_process_group wraps this hook, so it is put back afterwards.
    if made_here:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elif dist.get_world_size() > 1:
        raise RuntimeError(f"mock_pg() is for one process, but this is one of {dist.get_world_size()} ranks")
    try:
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
    finally:
        if made_here and dist.is_initialized():
            dist.destroy_process_group()
        sys.excepthook = hook


def run_ranks(
    fn: Callable[..., T], world_size: int, *args: Any, timeout: float = 120.0, backend: str = "gloo"
) -> list[T]:
    """Call `fn(*args)` in `world_size` processes that share a process group; return each one's result.

    If `fn` has one required parameter more than `args` fills, the rank comes first; if two, the rank and
    the world size. Raises RanksFailed when a rank raises, dies or is still running after `timeout` seconds.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    context = _context()
    job = _dumps((fn, args))
    processes = []
    pipes = {}
    with tempfile.TemporaryDirectory(prefix="trainpipe-ranks-") as folder:
        try:
            for rank in range(world_size):
                reader, writer = context.Pipe(duplex=False)
                settings = (job, rank, world_size, backend, folder, timeout, dict(os.environ), writer)
                process = context.Process(target=_rank_main, args=settings)
                processes.append(process)
                process.start()
                writer.close()
                pipes[reader] = rank
            results, failures = _collect(pipes, processes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures:
        raise RanksFailed(failures, results)
    return [results[rank] for rank in range(world_size)]


def _context() -> Any:
    """Return the multiprocessing context that starts ranks.

    Where it can, it forks them from a server that has paid for the imports once. CUDA does not survive a
    fork.
    """
    if torch.cuda.is_available() or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    in_use = [name for name in _SLOW_IMPORTS if name in sys.modules]
    context.set_forkserver_preload(["torch", "torch._dynamo", *in_use])
    return context


def _dumps(job: Any) -> bytes:
    """Pickle a function and its arguments: by name if a new process can import it, and else by value."""
    if os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
        with suppress(pickle.PicklingError, AttributeError):
            return pickle.dumps(job)
    import cloudpickle

    return cloudpickle.dumps(job)


def _collect(
    pipes: dict[Any, int], processes: list[Any], timeout: float
) -> tuple[dict[int, Any], dict[int, str]]:
    """Wait for the ranks' reports. Return the results and the descriptions of failures, both by rank."""
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}
    start = time.monotonic()
    deadline = start + timeout
    while pipes:
        seconds_left = max(0.0, deadline - time.monotonic())
        ready = wait(list(pipes), seconds_left)
        if not ready:
            break
        for pipe in ready:
            assert isinstance(pipe, Connection)
            rank = pipes.pop(pipe)
            try:
                succeeded, value = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(timeout=5)  # It has an exit code only once it has ended.
                succeeded = False
                value = f"died with exit code {processes[rank].exitcode}"
            if succeeded:
                results[rank] = value
            else:
                failures[rank] = value
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    for rank in pipes.values():
        failures[rank] = f"timed out: still running after {time.monotonic() - start:.0f} s"
    return results, failures


def _rank_main(
    job: bytes,
    rank: int,
    world_size: int,
    backend: str,
    folder: str,
    timeout: float,
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    """Run one rank: join the process group, call the function, and report through the pipe."""
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    # All ranks are on this machine, and the first network interface is the loopback one.
    _, loopback_interface = socket.if_nameindex()[0]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface)
    torch.set_num_threads(1)
    try:
        fn, args = pickle.loads(job)
        # A new process runs the main script's top level again, and that may have made a group.
        if dist.is_initialized():
            dist.destroy_process_group()
        if backend == "nccl":
            torch.cuda.set_device(rank)
        # The ranks meet through a file, so tests that run side by side cannot clash on a port.
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
        )
        _meet(store, "started", world_size)
        leading_args = (rank, world_size)[: _spare_parameters(fn, args)]
        result = fn(*leading_args, *args)
        report = pickle.dumps((True, result))
    except BaseException:
        report = pickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    time.sleep(1.0)  # Exiting closes sockets that a slower rank may still be reading from.
    os._exit(0)


def _meet(store: dist.Store, name: str, world_size: int) -> None:
    """Wait until all ranks have come here, without a collective."""
    if store.add(name, 1) == world_size:
        store.set(f"{name}/all", "")
    store.wait([f"{name}/all"])


def _spare_parameters(fn: Callable[..., Any], args: tuple[Any, ...]) -> int:
    """Count the required positional parameters of `fn` that `args` leaves unfilled."""
    parameters = inspect.signature(fn).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return max(0, len(required) - len(args))
