"""What an incremental checkpoint costs: its bytes, its time, and the time of a step. All data is synthetic.

Run it as `.venv/bin/python -m benchmarks.increments`.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import trainpipe
from batches import Jagged
from benchmarks.pipeline.workloads import DENSE, KEYS, WORKLOADS, make_batches
from trainpipe import Cache, Table, TrainPipelineSparseDist, checkpoint
from trainpipe.models import DLRM
from trainpipe.testing import run_ranks

DIM = 64
IDS_A_BATCH = 8192
SHARES = (0.001, 0.01, 0.1)


class Kind(NamedTuple):
    """A kind of table, and the number of ranks that train it."""

    ranks: int
    ids: str = "index"
    is_lazy: bool = False


KINDS = {
    "local": Kind(1),
    "mapped": Kind(1, "map"),
    "lazy, cached": Kind(1, is_lazy=True),
    "row-wise on 2 ranks": Kind(2),
}


def set_up(options: argparse.Namespace) -> Callable[..., tuple[float, Any]]:
    """Give this rank its share of the cores, and return `timed` with the clock that the options choose."""
    if options.processor_time:  # A second thread would spin while it waits, and that would count too.
        torch.set_num_threads(1)
        return functools.partial(timed, time.process_time)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // dist.get_world_size()))
    return functools.partial(timed, time.perf_counter)


def sharded(model: nn.Module, kind: Kind, optimizer: str, cache_bytes: int) -> nn.Module:
    cache = None
    if kind.is_lazy:
        cache = Cache(cache_bytes)
    return trainpipe.shard(model, "cpu", optimizer, "row_wise", cache=cache)


def tables_of(kind: Kind, names: list[str], rows: int, dim: int) -> nn.Module:
    device = None
    if kind.is_lazy:
        device = "meta"
    return trainpipe.EmbeddingBags([Table(name, rows, dim, ids=kind.ids) for name in names], device=device)


def timed(clock: Callable[[], float], action: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Return how long all ranks take for the action, and its result."""
    dist.barrier()
    start = clock()
    result = action(*arguments, **keywords)
    dist.barrier()
    return clock() - start, result


class OneTable(nn.Module):
    """A model that is nearly all table."""

    def __init__(self, kind: Kind, rows: int) -> None:
        super().__init__()
        self.tables = tables_of(kind, ["item"], rows, DIM)
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids: Jagged) -> tuple[Tensor, None]:
        return (self.head(self.tables(ids).values()) - 1).square().mean(), None


def train_rows(pipeline: Any, ids: Tensor) -> None:
    own = ids[pipeline.rank :: pipeline.world_size]
    batches = [Jagged(["item"], some, torch.ones_like(some)) for some in own.split(IDS_A_BATCH)]
    list(pipeline.run(batches))


def bytes_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def measure_saves(kind: Kind, folder: Path, options: argparse.Namespace) -> list[str]:
    """Return a line for a full save, and one for an increment after each share of the rows has trained."""
    seconds_of = set_up(options)
    model = sharded(OneTable(kind, options.rows), kind, "adagrad", options.rows * 2 * 4 * DIM // 20)
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.head.parameters(), 0.01), "cpu")
    train_rows(pipeline, torch.arange(options.rows))
    server = OneTable(kind._replace(is_lazy=False), options.rows)
    generator = torch.Generator().manual_seed(0)

    def refresh() -> None:
        if pipeline.rank == 0:
            checkpoint.refresh(server, folder / "chain")

    fulls = [seconds_of(checkpoint.save, pipeline, folder / "full", keep=1) for _ in range(options.saves)]
    full_seconds = statistics.median(seconds for seconds, _ in fulls)
    full_bytes = bytes_of(fulls[-1][1])
    checkpoint.save(pipeline, folder / "chain", incremental=True)
    first_refresh, _ = seconds_of(refresh)
    lines = [f"    full{full_bytes / 2**20:14.1f} MB{'':9}{1000 * full_seconds:8.0f} ms{'':9}"]
    lines[0] += f"{1000 * first_refresh:8.0f} ms"
    for share in SHARES:
        saves = []
        refreshes = []
        for _ in range(options.saves):
            train_rows(
                pipeline, torch.randperm(options.rows, generator=generator)[: int(share * options.rows)]
            )
            seconds, path = seconds_of(checkpoint.save, pipeline, folder / "chain", incremental=True)
            saves.append(seconds)
            refreshes.append(seconds_of(refresh)[0])
        size = bytes_of(path)
        seconds = statistics.median(saves)
        lines.append(
            f"    {share:<7.1%}{size / 2**20:11.1f} MB{size / full_bytes:9.2%}{1000 * seconds:8.0f} ms"
            f"{seconds / full_seconds:9.1%}{1000 * statistics.median(refreshes):8.0f} ms"
        )
    return lines


def saves(options: argparse.Namespace) -> None:
    print(
        f"one table of {options.rows} x {DIM} with Adagrad: rows changed; a save's bytes and time; a refresh"
    )
    for name, kind in KINDS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            lines = run_ranks(measure_saves, kind.ranks, kind, Path(folder), options, timeout=3600)[0]
        print(f"  {name}", *lines, sep="\n", flush=True)


def measure_steps(kind: Kind, folder: Path, options: argparse.Namespace) -> tuple[float, list[float]]:
    """Return a step's seconds without tracking, and for each round the share that tracking adds.

    One pipeline takes turns with and without, so that both have the very same memory.
    """
    seconds_of = set_up(options)
    workload = WORKLOADS[options.workload]
    model = DLRM([Table(key, 1, workload.dim) for key in KEYS], DENSE, workload.bottom, workload.top)
    model.front.tables = tables_of(kind, KEYS, workload.table_rows, workload.dim)
    table_bytes = len(KEYS) * workload.table_rows * 4 * (workload.dim + 1)
    model = sharded(model, kind, "rowwise_adagrad", table_bytes // 20)
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.layers.parameters(), 0.05), "cpu")
    loader = itertools.cycle(make_batches(workload, pipeline.rank))

    def step_seconds(count: int) -> float:
        return seconds_of(lambda: [pipeline.progress(loader) for _ in range(count)])[0] / count

    step_seconds(50)
    checkpoint.save(pipeline, folder, incremental=True)
    logs = {table.rows: table.rows.log for table in pipeline.engine.tables.all}

    def track(is_on: bool) -> None:
        for rows, log in logs.items():
            rows.log = log if is_on else None
            if rows.cache is not None:
                rows.cache.log = rows.log

    step_seconds(2)
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(options.rounds):
        for is_on in (turn % 2 == 0, turn % 2 == 1):
            track(is_on)
            times[is_on].append(step_seconds(2))
    added = [tracked / plain - 1 for plain, tracked in zip(times[False], times[True], strict=True)]
    return statistics.median(times[False]), added


def steps(options: argparse.Namespace) -> None:
    print(f"a step of the {options.workload} workload; the median that tracking adds, and its 95% interval")
    for name, kind in KINDS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            seconds, added = run_ranks(measure_steps, kind.ranks, kind, Path(folder), options, timeout=3600)[
                0
            ]
        added.sort()
        # A sign test puts the median within this many places of the middle.
        reach = min(round(len(added) ** 0.5), (len(added) - 1) // 2)
        low = added[len(added) // 2 - reach]
        high = added[len(added) // 2 + reach]
        interval = f"({low:+.1%} to {high:+.1%})"
        print(f"  {name:<22}{1000 * seconds:7.1f} ms{statistics.median(added):+8.1%}  {interval}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["saves", "steps"])
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the table that is saved")
    parser.add_argument("--saves", type=int, default=3, help="of each size")
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--rounds", type=int, default=150, help="of two steps with tracking and two without")
    parser.add_argument(
        "--processor-time",
        action="store_true",
        help="on one thread, in place of wall time, for a busy machine",
    )
    parser.add_argument("--folder", help="on a disk, for the checkpoints")
    options = parser.parse_args()
    if options.only != "steps":
        saves(options)
    if options.only != "saves":
        steps(options)


if __name__ == "__main__":
    main()
