"""Each rank's work in the benchmark: build a case's loops, time them in turn, and check that they train."""

from __future__ import annotations

import itertools
import logging
import os
import re
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import trainpipe
from batches.containers import tree
from benchmarks.pipeline import link
from benchmarks.pipeline.cases import Case
from benchmarks.pipeline.contenders import Contender, Setup

_COUNTED_STEPS = 50


def _set_up(case: Case, device: str) -> Setup:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // case.ranks))
    return Setup(case.workload, case.k, trainpipe.init_distributed(device))


def _seconds_a_batch(contender: Contender, batches: int, setup: Setup, cpu_time: bool = False) -> float:
    """Return the slowest rank's time: on the clock, or else on the CPU, over all of its threads."""

    def now() -> float:
        if setup.device.type == "cuda":
            torch.cuda.synchronize()
        if cpu_time:
            return time.process_time()
        return time.perf_counter()

    # Untimed batches first use up whatever was read ahead while the other rows ran.
    untimed_steps = 1
    if setup.wait[0]:
        untimed_steps = 24
    elif setup.k == 1:
        untimed_steps = 3
    for _ in range(setup.k * untimed_steps):
        contender.step()
    start = now()
    for _ in range(batches):
        contender.step()
    slowest = torch.tensor((now() - start) / batches, device=setup.device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def _bytes_a_batch(contender: Contender, batches: int, relay: link.RelayingStore) -> float:
    """Return the bytes that a rank sends through the relay for a batch, on average."""

    def so_far() -> int:
        time.sleep(0.1)  # This lets whatever was sent ahead pass the relay.
        dist.barrier()
        count = relay.bytes_so_far()
        dist.barrier()
        return count

    before = so_far()
    for _ in range(batches):
        contender.step()
    return (so_far() - before) / batches / dist.get_world_size()


def _python_calls_a_batch(build: Callable[[Setup], Contender], setup: Setup) -> float:
    """Return how often a step enters the project's own Python code, on all threads of this rank."""
    own_code = tuple(str(Path(module.__file__).parent) for module in (trainpipe, tree))
    calls = itertools.count()

    def count(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(own_code):
            next(calls)

    threading.setprofile(count)  # This reaches only the threads that start later, as a new pipeline's do.
    contender = build(setup)
    for _ in range(_COUNTED_STEPS):
        contender.step()
    before = next(calls)
    sys.setprofile(count)
    for _ in range(_COUNTED_STEPS):
        contender.step()
    sys.setprofile(None)
    threading.setprofile(None)
    return (next(calls) - before) / _COUNTED_STEPS


def _mean_loss(contender: Contender) -> float:
    losses = [contender.step() for _ in range(8)]
    return statistics.mean(float(getattr(loss, "loss", loss)) for loss in losses)


def _row_sums(contender: Contender) -> list[torch.Tensor]:
    return [table.detach().sum(1) for table in contender.tables() if len(table)]


def time_case(case: Case, device: str, rounds: int, seconds: float) -> dict[str, Any]:
    """Time a case. The result has each row's milliseconds for a batch, in each round."""
    setup = _set_up(case, device)
    result = dict[str, Any]()
    relay = None
    if case.link is not None:
        relay = link.connect_over(case.link)
    if case.link is not None:
        result["tiny all-to-all ms"] = 1000 * link.seconds_an_all_to_all(1, 21)
        bits = 32 * (1 << 20) * case.ranks * (case.ranks - 1)
        result["link Gbit/s"] = bits / link.seconds_an_all_to_all(1 << 20, 5) / 1e9
    rows = {name: build(setup) for name, build in case.rows.items()}
    before = {name: (_row_sums(row), _mean_loss(row)) for name, row in rows.items()}
    estimates = {name: _seconds_a_batch(row, 4 * case.k, setup) for name, row in rows.items()}
    times: dict[str, list[float]] = {name: [] for name in rows}
    for turn in range(rounds):
        if case.slow_loader:
            setup.wait[0] = 0.0
            setup.wait[0] = _seconds_a_batch(rows["ours"], 100, setup)
            result.setdefault("loader ms", []).append(1000 * _sleep_takes(setup.wait[0]))
        names = list(rows)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            batches = case.k * max(2, round(seconds / estimates[name] / case.k))
            times[name].append(1000 * _seconds_a_batch(rows[name], batches, setup, case.host_work))
    for name, row in rows.items():
        tables, loss = before[name]
        if not _mean_loss(row) < loss or any(map(torch.equal, tables, _row_sums(row))):
            raise RuntimeError(f'"{name}" did not train: its loss did not fall, or a table did not move')
    if case.host_work:
        result["Python calls"] = _python_calls_a_batch(case.rows["ours"], setup)
    if relay is not None:
        result["bytes"] = {name: _bytes_a_batch(row, 8 * case.k, relay) for name, row in rows.items()}
    stats = {name: row.pipeline.stats for name, row in rows.items() if row.pipeline}
    phases = {name: {k: 1000 * v / s.batches for k, v in s.seconds.items()} for name, s in stats.items()}
    return result | {"ms": times, "stages ms": phases}  # Released reports have the key "stages ms".


def _sleep_takes(seconds: float) -> float:
    start = time.perf_counter()
    for _ in range(20):
        time.sleep(seconds)
    return (time.perf_counter() - start) / 20


def peak_megabytes(case: Case, device: str, name: str) -> float:
    """Return the peak memory of a process that runs only this row. On a GPU, that is the GPU's memory."""
    setup = _set_up(case, device)
    row = case.rows[name](setup)
    for _ in range(24):
        row.step()
    dist.barrier()
    if setup.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
