"""Measures what each kind of table costs, in time and in memory. All data is synthetic.

Run it as `.venv/bin/python -m benchmarks.tables`, with the names of parts or none.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import trainpipe
from batches import Jagged
from benchmarks.pipeline.workloads import DENSE, KEYS, WORKLOADS, make_batches
from trainpipe import Cache, Table, TableOptimizer, TrainPipelineSparseDist, checkpoint, cli
from trainpipe.models import DLRM
from trainpipe.testing import run_ranks

Step = Callable[[], Any]
MB = 2**20


def compare(steps: dict[str, Step], options: argparse.Namespace) -> None:
    """Time the steps in turn, and print each one's median time and its median speed over the first's."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        for _ in range(options.warm_up):
            step()
    for turn in range(options.rounds):
        names = list(steps)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            steps[name]()
            start = time.perf_counter()
            for _ in range(options.batches):
                steps[name]()
            times[name].append((time.perf_counter() - start) / options.batches)
    for name, own in times.items():
        speed = statistics.median(
            first / each for first, each in zip(next(iter(times.values())), own, strict=True)
        )
        print(f"  {name:<36}{1000 * statistics.median(own):8.2f} ms{speed:7.2f}x")


def kinds(options: argparse.Namespace) -> None:
    """Print the time of a training step for each kind of table."""
    for ranks in options.ranks:
        run_ranks(_kinds, ranks, options, timeout=3600)


def _kinds(options: argparse.Namespace) -> None:
    """Run on each rank. No batch repeats, so mapped tables keep growing and caches keep missing."""
    workload = WORKLOADS[options.workload]
    size = dist.get_world_size()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    if dist.get_rank():
        sys.stdout = io.StringIO()
    batches = make_batches(
        workload, dist.get_rank(), options.warm_up + options.rounds * (options.batches + 1)
    )
    # A rank's tables and their optimizer state take this much without a cache.
    resident_bytes = len(KEYS) * workload.table_rows * 4 * (workload.dim + 1) // size

    def build(
        kind: str = "rowwise_adagrad", cache: Cache | None = None, meta: bool = False, **more: Any
    ) -> Any:
        model = DLRM([Table(key, 1, workload.dim) for key in KEYS], DENSE, workload.bottom, workload.top)
        tables = [Table(key, **{"rows": workload.table_rows, "dim": workload.dim} | more) for key in KEYS]
        model.front.tables = trainpipe.EmbeddingBags(tables, device="meta" if meta else None)
        optimizer = torch.optim.SGD(model.layers.parameters(), 0.05)
        plan = "table_wise" if size > 1 else None
        return TrainPipelineSparseDist(
            trainpipe.shard(model, "cpu", kind, plan, cache=cache), optimizer, "cpu"
        )

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        pipelines = {
            "index, float32, row-wise Adagrad": build(),
            "Adam": build("adam"),
            "bfloat16": build(dtype=torch.bfloat16),
            "hash": build(ids="hash"),
            "map": build(ids="map"),
            "map, full at 5% of the rows": build(ids="map", rows=workload.table_rows // 20),
            "cache of 5%": build(cache=Cache(resident_bytes // 20)),
            "cache of 5%, meta, files": build(cache=Cache(resident_bytes // 20, folder), meta=True),
        }
        print(f"kinds of table, on the {options.workload} workload; ranks: {size}")
        compare(
            {name: _stepping(each, itertools.cycle(batches)) for name, each in pipelines.items()}, options
        )
    print(f"  the cache's hit rate is {pipelines['cache of 5%'].stats.hit_rate:.0%}", flush=True)


def _stepping(pipeline: Any, loader: Any) -> Step:
    return lambda: pipeline.progress(loader)


def _megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Sums(nn.Module):
    """A model that has tables and no dense layer."""

    def __init__(self, rows: int, count: int, device: str, ids: Any = "index") -> None:
        super().__init__()
        tables = [Table(key, rows, 64, ids=ids) for key in KEYS[:count]]
        self.tables = trainpipe.EmbeddingBags(tables, device=device)

    def forward(self, batch: Jagged) -> tuple[Tensor, None]:
        return self.tables(batch).values().square().mean(), None


def peaks(megabytes: int, count: int, kind: Any, device: str, folder: str) -> dict[str, float]:
    """Return this process's peak memory during each action, over the size of all the tables' weights."""
    found = {}
    ids = [Jagged.from_columns(KEYS[:count], torch.zeros(8, count, dtype=torch.int64))]
    for size in (1, megabytes):  # The first, small round pays for the imports and the threads.
        before = _megabytes("VmRSS")

        def note(action: str, before: float = before, size: int = size) -> None:
            found[action] = (_megabytes("VmHWM") - before) / size
            Path("/proc/self/clear_refs").write_text("5")

        note("shard")
        model = trainpipe.shard(Sums(size * MB // (256 * count), count, device), "cpu", kind)
        note("shard")
        with TrainPipelineSparseDist(model, None, "cpu") as pipeline:
            pipeline.progress(ids)
            note("train")
            checkpoint.save(pipeline, folder, keep=1)
            note("save")
            checkpoint.load(pipeline, folder)
            note("load")
            checkpoint.export(model, f"{folder}/model.safetensors")
            note("export")
    return found


def peak_of_growing(megabytes: int, count: int) -> float:
    """Return the highest ratio of peak memory to the weights' size, as mapped tables grow to this size."""
    ids_a_batch = 1024
    model = trainpipe.shard(Sums(10**9, count, "cpu", ids="map"), "cpu", "sgd")
    batches = (
        Jagged.from_columns(KEYS[:count], torch.arange(start, start + ids_a_batch)[:, None].repeat(1, count))
        for start in itertools.count(0, ids_a_batch)
    )
    with TrainPipelineSparseDist(model, None, "cpu") as pipeline:
        pipeline.progress(batches)
        before = _megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        worst = 0.0
        for step in itertools.count(2):
            pipeline.progress(batches)
            size = step * ids_a_batch * count * 256 / MB
            if 5 * size >= megabytes:  # Below that, the batches and the kernels' buffers would count.
                worst = max(worst, (_megabytes("VmHWM") - before) / size)
            if size >= megabytes:
                break
    return worst


def memory(options: argparse.Namespace) -> None:
    """Print a rank's peak memory while it shards, trains, saves, loads and exports."""
    print(f"a rank's peak memory over the size of the tables' weights, {options.megabytes} MB")
    for ranks, count, kind, device in [
        *[(1, 2, "adagrad", "cpu"), (1, 26, "adagrad", "cpu"), (1, 2, "sgd", "cpu"), (1, 2, "adam", "cpu")],
        *[(2, 2, "adagrad", "cpu"), (2, 2, "adagrad", "meta"), (2, 2, "adam", "meta")],
    ]:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            found = run_ranks(peaks, ranks, options.megabytes, count, kind, device, folder, timeout=600)
        worst = ", ".join(f"{action} {max(each[action] for each in found):.2f}" for action in found[0])
        print(f"  ranks: {ranks}; {count} tables built on {device}, {kind}: {worst}")
    (growing,) = run_ranks(peak_of_growing, 1, options.megabytes, len(KEYS), timeout=600)
    print(f"  {len(KEYS)} mapped tables as they grow, sgd: {growing:.2f}")


def _train(folder: str, dim: int) -> float:
    arguments = ["train", f"{folder}/log.csv", "--table-ids", "hash", "--epochs", "1", "--dim", str(dim)]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.suppress(SystemExit):
        cli.main([*arguments, "--batch-size", "2048", "--out", f"{folder}/{dim}"])
    return _megabytes("VmHWM")


def command(options: argparse.Namespace) -> None:
    """Print the peak memory of `trainpipe train`. A run with narrow tables shows what all else takes."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows = torch.randint(1_000_000, (500_000, 2)).tolist()
        Path(folder, "log.csv").write_text(
            "click,user,item\n" + "".join(f"{a % 2},u{a},i{b}\n" for a, b in rows)
        )
        narrow, wide = (run_ranks(_train, 1, folder, dim, timeout=900)[0] for dim in (4, 128))
        size = Path(folder, "128", "model.safetensors").stat().st_size / MB
    print(f"trainpipe train --out, with Adagrad: {(wide - narrow) / size:.2f} times {size:.0f} MB of weights")


def _start(folder: str, steps: int) -> str:
    began = time.perf_counter()
    rows = 100 * 10**9 // 256
    model = trainpipe.shard(
        Sums(rows, 1, "meta"), "cpu", TableOptimizer("adagrad"), cache=Cache(256 * MB, folder)
    )
    pipeline = TrainPipelineSparseDist(model, None, "cpu")
    loader = (Jagged.from_columns(KEYS[:1], torch.randint(rows, (26 * 1024, 1))) for _ in range(steps))
    pipeline.progress(loader)
    first = time.perf_counter() - began
    list(pipeline.run(loader))
    peak = _megabytes("VmHWM")
    saved = sum(file.stat().st_size for file in checkpoint.save(pipeline, folder).rglob("*"))
    return (
        f"a table of 100 GB behind a cache of 256 MB: the first step ends after {first:.1f} s; "
        f"{steps} steps of 26,624 uniform ids peak at {peak:.0f} MB, the whole process, and saving at "
        f"{_megabytes('VmHWM'):.0f} MB; the checkpoint has {saved / MB:.0f} MB"
    )


def start(options: argparse.Namespace) -> None:
    """Print the time and the memory that a table far larger than memory takes."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(run_ranks(_start, 1, folder, options.steps, timeout=600)[0])


def main() -> None:
    parts = {"memory": memory, "command": command, "start": start, "kinds": kinds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="for the kinds of table")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batches", type=int, default=8, help="that a row runs in a round")
    parser.add_argument("--warm-up", type=int, default=30, help="batches before the first round")
    parser.add_argument("--megabytes", type=int, default=1024, help="of the tables whose memory is measured")
    parser.add_argument("--steps", type=int, default=150, help="on the table of 100 GB")
    parser.add_argument("--folder", help="on a disk, for scratch files")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part is named {unknown.pop()}")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
