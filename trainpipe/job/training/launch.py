"""Runs a job in this process, in ranks that it starts itself, or as one of a launcher's ranks."""

from __future__ import annotations

import dataclasses
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import multiprocessing as processes

import trainpipe
from trainpipe.comm import ranks
from trainpipe.comm.deadlines import within
from trainpipe.comm.launch import torchrun_store
from trainpipe.comm.watchdog import SILENT_STORE
from trainpipe.job.planning.plan import Plan, Setup
from trainpipe.job.planning.settings import EXPLAINED, JobError, Settings
from trainpipe.job.reporting.outcome import Outcome
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.rank import train
from trainpipe.trainer.preemption import EXIT_CODE, on_sigterm

S = TypeVar("S", bound=Setup)
T = TypeVar("T")

_FOLDER_OPENED = "folder opened"  # This key in torchrun's store outlives the ranks when they are restarted.
_STORE_SECONDS = 120.0
_LONGEST_MESSAGE = 2000  # A rank's error is cut to this many characters.


@contextmanager
def joined(settings: Settings, asked_for_ranks: bool) -> Iterator[Settings]:
    """Join the ranks of torchrun or Slurm, if any, and check that the job can run on this many.

    Yield the settings with the launcher's number of ranks. That overrides a number which only comes from an
    earlier run. If the user has `asked_for_ranks`, and for several, the two numbers must agree.
    """
    starts_process_group = not dist.is_initialized()
    try:
        try:
            device = trainpipe.init_distributed(settings.device)
        except (RuntimeError, AssertionError) as error:
            raise JobError(f"cannot start on {settings.device or 'this machine'}: {error}") from None
        if ranks.world_size() > 1:
            if asked_for_ranks and settings.ranks not in (1, ranks.world_size()):
                raise JobError(f"--ranks is {settings.ranks}, but the launcher started {ranks.world_size()}")
            settings = dataclasses.replace(settings, ranks=ranks.world_size())
        _check_ranks(settings, device)
        yield settings
    finally:
        if starts_process_group and dist.is_initialized():
            dist.destroy_process_group()


def _check_ranks(settings: Settings, device: torch.device) -> None:
    if settings.ranks % settings.stages:
        raise JobError(
            f"--stages {settings.stages} needs --ranks to be a multiple of it, not {settings.ranks}"
        )
    layers = len(settings.hidden) + 2  # The features' interaction and the output are layers too.
    if settings.stages > layers:
        raise JobError(f"the model has {layers} layers, too few for --stages {settings.stages}")
    if device.type == "cuda" and ranks.world_size() == 1 and settings.ranks > 1:
        # A device such as "cuda:1" names a single GPU.
        available = 1 if ":" in (settings.device or "") else torch.cuda.device_count()
        if settings.ranks > available:
            raise JobError(f"{settings.ranks} ranks need a GPU each; use fewer, or --device cpu")


def was_restarted(folder: RunFolder | None) -> bool:
    """Return whether the run in the folder was begun by ranks which torchrun has since started again."""
    if folder is None:
        return False
    return bool(_ask_torchrun(lambda store: store.check([_FOLDER_OPENED]))) and folder.settings.exists()


def _ask_torchrun(request: Callable[[dist.Store], T]) -> T | None:
    """Return the answer of torchrun's store to a request, or None under any other launcher.

    A call to a store whose host is frozen never returns, so this one has a deadline.
    """

    def ask() -> T | None:
        store = torchrun_store(timedelta(seconds=_STORE_SECONDS))
        if store is None:
            return None
        return request(store)

    try:
        return within(_STORE_SECONDS, ask)
    except (TimeoutError, dist.DistError):
        raise JobError(f"after {_STORE_SECONDS:g} s, {SILENT_STORE}") from None


def run(plan: Plan) -> Outcome:
    """Train as planned, and return rank 0's outcome. Call this inside `joined`."""
    return run_on_ranks(plan, train)


def run_on_ranks(plan: S, work: Callable[[S], T]) -> T:
    """Open the run's folder, and do the work on each of the plan's ranks. Call this inside `joined`."""
    if plan.settings.ranks > 1 and plan.folder is not None and str(plan.folder.path).startswith("memory://"):
        raise JobError("a memory:// folder exists in one process only, so several ranks cannot share it")
    ranks.gather(None)  # No rank changes the folder before all have seen it as it was.
    with ExitStack() as stack:
        refusal = None
        if ranks.rank() == 0:
            try:
                stack.enter_context(plan.open_folder())
            except EXPLAINED as error:
                refusal = error
        if (refusal := ranks.gather(refusal)[0]) is not None:
            raise refusal
        _ask_torchrun(lambda store: store.set(_FOLDER_OPENED, "yes"))
        if plan.settings.ranks == ranks.world_size():
            return work(plan)
        return _run_in_own_ranks(plan, work)


def _run_in_own_ranks(plan: S, work: Callable[[S], T]) -> T:
    """Start a process for each rank, pass SIGTERM on to them, and return rank 0's result."""
    # We host the ranks' store ourselves, on a port that is ours from the start and closed to other machines.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        world_size=None,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # We say why ranks stop.
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    group: Any = processes.start_processes(
        _rank_main, (plan, work, port, queue), plan.settings.ranks, join=False
    )
    messages = []
    death = None
    terminated = threading.Event()

    def pass_on_sigterm() -> None:
        terminated.set()
        for process in group.processes:
            process.terminate()

    try:
        with on_sigterm(pass_on_sigterm):
            done = False
            while not done:
                done = group.join(timeout=0.2)
                while not queue.empty():
                    messages.append(queue.get())
    except processes.ProcessExitedException as error:
        # Ranks that are training save first; those that are not die of the signal.
        if error.exit_code == EXIT_CODE or (terminated.is_set() and error.exit_code == -signal.SIGTERM):
            raise SystemExit(EXIT_CODE) from None
        death = error
        while not queue.empty():
            messages.append(queue.get())
    finally:
        for process in group.processes:
            process.kill()
        del store
    return outcome_of(messages, death)


def outcome_of(messages: list[T | JobError], death: Exception | None) -> T:
    """Return the result among the ranks' messages, or raise their error. `death` says how a rank died.

    Rank 0 sends its result once all is written, so a rank that dies after that has lost nothing.
    """
    for message in messages:
        if not isinstance(message, JobError):
            return message
    for message in messages:
        if isinstance(message, JobError):
            raise message
    raise JobError(f"a rank died: {death}")


def _rank_main(rank: int, plan: S, work: Callable[[S], Any], port: int, queue: Any) -> None:
    """Set the environment that torchrun would set, do the work, and report to the parent."""
    count = plan.settings.ranks
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.pop("TORCHELASTIC_RESTART_COUNT", None)  # These ranks are ours, even under torchrun.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # That is loopback.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    try:
        outcome = work(plan)
    except EXPLAINED as error:
        queue.put(JobError(str(error)[:_LONGEST_MESSAGE]))
        os._exit(1)
    if rank == 0:
        queue.put(outcome)
    ranks.gather(None)
    dist.destroy_process_group()


def _end_with_parent() -> None:
    """End this rank when the command ends, or it would go on writing to a run that is being resumed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
