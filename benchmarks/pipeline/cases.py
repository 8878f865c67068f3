"""The benchmark's cases. Each compares several loops, its *rows*, and ratios refer to the first row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.pipeline import contenders as c
from benchmarks.pipeline import deepfm
from benchmarks.pipeline.link import Link
from benchmarks.pipeline.real_ids import FILES
from benchmarks.pipeline.workloads import REAL_IDS, TINY, WORKLOADS, Workload


@dataclasses.dataclass(frozen=True)
class Case:
    """One comparison: a workload, the loops that train it, and the conditions. `k` is the batches a step."""

    name: str
    workload: Workload
    rows: dict[str, Callable[[c.Setup], c.Contender]]
    ranks: int = 1
    k: int = 1
    link: Link | None = None  # The ranks talk over this simulated link.
    slow_loader: bool = False  # The loader sleeps as long as the row "ours" takes for a batch.
    memory: bool = False
    host_work: bool = False  # The case counts the CPU time of all threads, and our Python calls.
    launches: int = 1  # If a rank dies, the case starts again, up to this many times in all.


def _resized(build: Any, changes: dict[str, int], setup: c.Setup) -> c.Contender:
    return build(dataclasses.replace(setup, workload=dataclasses.replace(setup.workload, **changes)))


def _unhurried(build: Any, setup: c.Setup) -> c.Contender:
    return build(dataclasses.replace(setup, wait=[0.0]))


def _deepfm_cases() -> list[Case]:
    """Return the DeepFM cases.

    Each may be launched again, since DDP with sparse gradients on gloo aborts now and then without trainpipe.
    """
    cases = []
    for name, penalty in (("sparse", False), ("l2", True)):
        rows = {"plain loop": partial(deepfm.plain, penalty), "ours": partial(deepfm.ours, penalty)}
        for size, workload in (("", deepfm.WORKLOAD), ("-large", deepfm.LARGE)):
            cases += [Case(f"deepfm/{name}{size}/{n}", workload, rows, n, launches=3) for n in (1, 2)]
    return cases


def all_cases(device: torch.device, torchrec: bool) -> list[Case]:
    small = WORKLOADS["small"]
    if torchrec:
        peers = {"torchrec": c.torchrec_pipeline, "plain loop": c.plain}
    else:
        peers = {"plain loop": c.plain_torch}
    local = {**peers, "ours": c.ours_local, "floor": c.floor_local}
    if device.type == "cuda":
        local["ours, batches on the device"] = partial(c.ours_local, resident=True)
    scaled = {
        "ours": c.ours_local,
        "10x the batch": partial(_resized, c.ours_local, {"batch": 10 * small.batch}),
        "10x the tables": partial(_resized, c.ours_local, {"table_rows": 10 * small.table_rows}),
    }
    engine = {"plain loop": partial(c.trivial, pipelined=False), "ours": partial(c.trivial, pipelined=True)}
    options = {
        "ours": c.ours_local,
        "check_batches=False": partial(c.ours_local, check_batches=False),
        "compile=True": partial(c.ours_local, compile=True),
    }
    cases = [Case(f"local/{name}", w, local, memory=True) for name, w in WORKLOADS.items()]
    cases += [
        Case("scaling", small, scaled),
        Case("engine", small, engine),
        Case("options/local", small, options),
    ]
    if deepfm.can_run() and device.type == "cpu":
        cases += _deepfm_cases()
    if not torchrec or (device.type == "cuda" and torch.cuda.device_count() < 2):
        return cases
    sharded = {**peers, "ours": c.ours, "floor": c.floor}
    options = {
        "ours": c.ours,
        "staleness=1": partial(c.ours, staleness=1),
        "wire_dtype=bfloat16": partial(c.ours, wire_dtype=torch.bfloat16),
        "wire_dtype=float16": partial(c.ours, wire_dtype=torch.float16),
    }
    loading = {"ours, no wait": partial(_unhurried, c.ours), "ours": c.ours, "torchrec": c.torchrec_pipeline}
    cases = [
        Case(f"k{k}/{n}", w, sharded, 2, k, memory=k == 1) for k in (1, 4) for n, w in WORKLOADS.items()
    ] + cases
    exchanges = {"pooled vectors": c.ours_pooled, "ours": c.ours}
    cases += [Case(f"distinct/{name}", w, exchanges, 2) for name, w in WORKLOADS.items()]
    cases.append(Case("slow-loader", small, loading, 2, slow_loader=True))
    cases.append(
        Case(
            "options/ranks", small, options | {"check_batches=False": partial(c.ours, check_batches=False)}, 2
        )
    )
    if device.type == "cpu":
        on_the_host = {"torchrec": c.torchrec_pipeline, "ours": c.ours, "floor": c.floor}
        cases += [Case(f"host/{ranks}", TINY, on_the_host, ranks, host_work=True) for ranks in (1, 2, 8)]
        transports = {"gloo": c.ours_over_gloo, "ours": c.ours}
        cases += [Case(f"transport/{ranks}", small, transports, ranks) for ranks in (2, 8)]
        cases.append(Case("link/k4", small, {**peers, "ours": c.ours}, 2, 4, Link(delay=0.005)))
        cases.append(Case("link/k1", small, options, 2, 1, Link(delay=0.005)))
    for name, workload in REAL_IDS.items():
        rows = {"torchrec": c.torchrec_pipeline, "ours": c.ours}
        if name == "histories":  # torchrec's pooled collections have no such option.
            rows["torchrec, index dedup"] = partial(c.torchrec_pipeline, index_dedup=True)
        if FILES[name].exists():
            cases.append(Case(f"real/{name}", workload, rows, 2, memory=True))
        if FILES[name].exists() and device.type == "cpu":
            cases.append(Case(f"2gbit/{name}", workload, rows, 2, link=Link(bits_a_second=2e9)))
    return cases
