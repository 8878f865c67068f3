"""What each kind of table costs, in time and in memory. All data is synthetic.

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
    """Each row's median time, and the median of its speed over the first row's in the same round."""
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
    for ranks in options.ranks:
        run_ranks(_kinds, ranks, options, timeout=3600)


def _kinds(options: argparse.Namespace) -> None:
    """No batch repeats, so maps keep admitting and caches keep missing."""
    workload, size = WORKLOADS[options.workload], dist.get_world_size()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    if dist.get_rank():
        sys.stdout = io.StringIO()
    batches = make_batches(
        workload, dist.get_rank(), options.warm_up + options.rounds * (options.batches + 1)
    )
    resident_bytes = len(KEYS) * workload.table_rows * 4 * (workload.dim + 1) // size  # a rank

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


class DeepFM(nn.Module):
    """As such libraries write it: an nn.Embedding for each column."""

    def __init__(self, rows: int, sparse: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(rows, 16, sparse=sparse) for _ in KEYS)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.01)
        self.deep = nn.Sequential(
            nn.Linear(16 * len(KEYS), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        ids, labels = batch
        vectors = torch.stack([table(ids[:, n]) for n, table in enumerate(self.tables)], 1)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        logits = pairs + self.deep(vectors.flatten(1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels), None


def embeddings(options: argparse.Namespace) -> None:
    workload = WORKLOADS["small"]
    batches = [
        (b.sparse.values().view(len(KEYS), -1).t().contiguous(), b.labels) for b in make_batches(workload, 0)
    ]

    def plain_loop(model: DeepFM, kind: Any) -> Step:
        loader, optimizers = (
            itertools.cycle(batches),
            [kind(model.tables.parameters()), torch.optim.Adam(model.deep.parameters())],
        )

        def step() -> None:
            model.zero_grad()
            model(next(loader))[0].backward()
            for optimizer in optimizers:
                optimizer.step()

        return step

    plain, ours = DeepFM(workload.table_rows, True), DeepFM(workload.table_rows, False)
    trainpipe.shard(ours, "cpu", torch.optim.SparseAdam, embeddings=True)
    pipeline = TrainPipelineSparseDist(ours, torch.optim.Adam(ours.deep.parameters()), "cpu")
    steps = {
        "plain loop, SparseAdam": plain_loop(plain, torch.optim.SparseAdam),
        "ours": _stepping(pipeline, itertools.cycle(batches)),
    }
    for step in [*steps.values()] * 10:
        step()
    gap = max(
        float((a - b).detach().abs().max())
        for a, b in zip(plain.parameters(), ours.parameters(), strict=True)
    )
    print(f"plain nn.Embedding in a DeepFM; after 10 steps the weights differ by {gap:.0e}")
    compare(
        steps | {"plain loop, dense Adam": plain_loop(DeepFM(workload.table_rows, False), torch.optim.Adam)},
        options,
    )


def _megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Sums(nn.Module):
    """Tables, and nothing else."""

    def __init__(self, rows: int, count: int, device: str) -> None:
        super().__init__()
        self.tables = trainpipe.EmbeddingBags([Table(key, rows, 64) for key in KEYS[:count]], device=device)

    def forward(self, batch: Jagged) -> tuple[Tensor, None]:
        return self.tables(batch).values().square().mean(), None


def peaks(megabytes: int, count: int, kind: Any, device: str, folder: str) -> dict[str, float]:
    """After each action: the most memory that this process had during it, over the size of all the tables."""
    found, ids = {}, [Jagged.from_columns(KEYS[:count], torch.zeros(8, count, dtype=torch.int64))]
    for size in (1, megabytes):  # the first time through pays for imports and threads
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


def memory(options: argparse.Namespace) -> None:
    print(f"a rank's peak memory over the size of the tables' weights, {options.megabytes} MB")
    for ranks, count, kind, device in [
        *[(1, 2, "adagrad", "cpu"), (1, 26, "adagrad", "cpu"), (1, 2, "sgd", "cpu"), (1, 2, "adam", "cpu")],
        *[(2, 2, "adagrad", "cpu"), (2, 2, "adagrad", "meta"), (2, 2, "adam", "meta")],
    ]:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            found = run_ranks(peaks, ranks, options.megabytes, count, kind, device, folder, timeout=600)
        worst = ", ".join(f"{action} {max(each[action] for each in found):.2f}" for action in found[0])
        print(f"  ranks: {ranks}; {count} tables built on {device}, {kind}: {worst}")


def _train(folder: str, dim: int) -> float:
    arguments = ["train", f"{folder}/log.csv", "--table-ids", "hash", "--epochs", "1", "--dim", str(dim)]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.suppress(SystemExit):
        cli.main([*arguments, "--batch-size", "2048", "--out", f"{folder}/{dim}"])
    return _megabytes("VmHWM")


def command(options: argparse.Namespace) -> None:
    """On two columns of ids. A run with narrow tables gives the memory that all the rest takes."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows = torch.randint(1_000_000, (500_000, 2)).tolist()
        Path(folder, "log.csv").write_text(
            "click,user,item\n" + "".join(f"{a % 2},u{a},i{b}\n" for a, b in rows)
        )
        narrow, wide = (run_ranks(_train, 1, folder, dim, timeout=900)[0] for dim in (4, 128))
        size = Path(folder, "128", "model.safetensors").stat().st_size / MB
    print(f"trainpipe train --out, with Adagrad: {(wide - narrow) / size:.2f} times {size:.0f} MB of weights")


def _start(folder: str, steps: int) -> str:
    began, rows = time.perf_counter(), 100 * 10**9 // 256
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
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(run_ranks(_start, 1, folder, options.steps, timeout=600)[0])


def main() -> None:
    parts = {"memory": memory, "command": command, "start": start, "kinds": kinds, "embeddings": embeddings}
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
