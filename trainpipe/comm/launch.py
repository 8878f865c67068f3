"""`init_distributed`, which joins the ranks that torchrun or Slurm has described in the environment."""

from __future__ import annotations

import functools
import os
import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from trainpipe.comm.deadlines import within
from trainpipe.streams import Streams, resolve

_AGENT_HAS_STORE = "TORCHELASTIC_USE_AGENT_STORE"
# Our deadline is this much later than torch's own timeout, which names the cause if the store still answers.
_GRACE_SECONDS = 10.0


def init_distributed(device: torch.device | str | None = None, *, timeout: float = 1800.0) -> torch.device:
    """Join the ranks that torchrun or Slurm started, or form a group of one; return this rank's device.

    That is the rank's GPU with NCCL where there is one, else the CPU with gloo. `device` overrides it.
    """
    rank, world_size, local_rank = _ranks_from_environment()
    if not device and torch.cuda.is_available():
        device = "cuda"
    chosen = torch.device(device or "cpu")
    if chosen.type == "cuda":
        if chosen.index is None:
            if "SLURM_PROCID" in os.environ and "RANK" not in os.environ and torch.cuda.device_count() == 1:
                # Slurm shows this task its own GPU only. To torchrec and to a second call it is then a host
                # of its own.
                local_rank = 0
                os.environ["LOCAL_WORLD_SIZE"] = "1"
            chosen = torch.device("cuda", local_rank)
        torch.cuda.set_device(resolve(chosen))
    chosen = resolve(chosen)
    if dist.is_initialized():
        return chosen
    if world_size > 1 and "RANK" not in os.environ:
        _describe_slurm_job(rank, world_size, local_rank)
    join = functools.partial(_join, Streams(chosen).backend, rank, world_size, timedelta(seconds=timeout))
    try:
        within(timeout + _GRACE_SECONDS, join)
    except TimeoutError:
        raise RuntimeError(
            f"the ranks did not join within the timeout of {timeout:g} s, and the rendezvous store does not "
            "answer; its host is frozen or cut off"
        ) from None
    return chosen


def _join(backend: str, rank: int, world_size: int, timeout: timedelta) -> None:
    store = _store(rank, world_size, timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


def _store(rank: int, world_size: int, timeout: timedelta) -> dist.Store | None:
    """Return the rendezvous store to use, or None to let torch open the one that the environment names."""
    if world_size == 1:
        return dist.HashStore()
    if (store := torchrun_store(timeout)) is None:
        return None
    # After a restart the store still has the addresses of the dead ranks, so each attempt gets its own keys.
    return dist.PrefixStore(f"attempt {_agree_on_attempt(store, rank, world_size, timeout)}", store)


def torchrun_store(timeout: timedelta = timedelta(minutes=30)) -> dist.Store | None:
    """Return torchrun's store, which outlives the ranks that it restarts, or None under another launcher."""
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ or os.environ.get(_AGENT_HAS_STORE) != "True":
        return None
    rank, world_size, _ = _ranks_from_environment()
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))
    return dist.PrefixStore("trainpipe", store)


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> int:
    """Return a number that all ranks of this attempt share, and that no earlier attempt had.

    torchrun's count of restarts cannot serve, because each host has its own. A rank cannot tell a new value
    in the store from a stale one either, so it draws a ticket, which rank 0 answers.
    """
    if rank:
        attempt = int(store.get(f"answer {store.add('tickets', 1)}"))
        store.add(f"joined {attempt}", 1)
        return attempt
    attempt = store.add("attempts", 1)
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"joined {attempt}", 0)) < world_size:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {joined} of {world_size} ranks joined within {timeout}")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer {ticket}", str(attempt))
        answered = tickets
        time.sleep(0.01)
    return attempt


def _ranks_from_environment() -> tuple[int, int, int]:
    """Return the rank, the world size and the local rank, from the launcher's environment variables."""
    if "RANK" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return _required_number("RANK"), _required_number("WORLD_SIZE"), int(os.environ.get("LOCAL_RANK", 0))
    # A batch script sees the job's task count too, but only srun starts the tasks and sets a step.
    if "SLURM_PROCID" in os.environ and ("SLURM_STEP_ID" in os.environ or "MASTER_ADDR" in os.environ):
        tasks = "SLURM_NTASKS"
        if "SLURM_STEP_NUM_TASKS" in os.environ:
            tasks = "SLURM_STEP_NUM_TASKS"
        return (
            _required_number("SLURM_PROCID"),
            _required_number(tasks),
            int(os.environ.get("SLURM_LOCALID", 0)),
        )
    return 0, 1, 0


def _required_number(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdigit():
        raise RuntimeError(f"the launcher's environment is incomplete: {name} is {text!r}, not a number")
    return int(text)


def _describe_slurm_job(rank: int, world_size: int, local_rank: int) -> None:
    """Set the environment variables that torchrun would have set, because torch and torchrec read them."""
    env = os.environ
    env.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local_rank))
    if per_node := re.match(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        env.setdefault("LOCAL_WORLD_SIZE", per_node.group())
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
    job = int(env.get("SLURM_JOB_ID", 0))
    step = int(env.get("SLURM_STEP_ID", 0))
    # All tasks of a step must choose one port, and other jobs or steps on the host should choose another. The
    # range lies below the ports that Linux hands out by itself.
    env.setdefault("MASTER_PORT", str(15000 + (job * 31 + step) % 15000))


def first_host(nodes: str) -> str:
    """Return the first name in a Slurm node list. "gpu[03-05,09],head" gives "gpu03"."""
    if not (host := re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]):
        raise RuntimeError("Slurm gave no node list; set MASTER_ADDR to the first node's name")
    return host
