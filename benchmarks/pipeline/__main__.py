"""Time the pipeline against the plain loop and torchrec's, in interleaved rounds."""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import statistics
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.pipeline import timing
from benchmarks.pipeline.cases import Case, all_cases
from trainpipe.streams import resolve
from trainpipe.testing import RanksFailed, run_ranks


def measure(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    launch = {"timeout": 3600.0, "backend": "gloo" if options.device == "cpu" else "nccl"}
    arguments = case, options.device, options.rounds, options.seconds
    for attempt in range(1, case.launches + 1):
        try:
            result = run_ranks(timing.time_case, case.ranks, *arguments, **launch)[0]
            break
        except RanksFailed:
            if attempt == case.launches:
                raise
    reference = next(iter(result["ms"].values()))
    rows = {}
    for name, times in result.pop("ms").items():
        ratios = [first / own for first, own in zip(reference, times, strict=True)]
        rows[name] = {"ms": statistics.median(times), "speed": statistics.median(ratios), "rounds ms": times}
        rows[name]["speed quartiles"] = statistics.quantiles(ratios, method="inclusive")[::2]
        if sent := result.get("bytes"):
            rows[name]["bytes a batch"] = sent[name]
            rows[name]["bytes ratio"] = sent[name] / next(iter(sent.values()))
        if case.memory and not options.no_memory and name in ("torchrec", "ours"):
            rows[name]["peak MB"] = max(
                run_ranks(timing.peak_megabytes, case.ranks, case, options.device, name, **launch)
            )
    result.pop("bytes", None)
    return {"ranks": case.ranks, "k": case.k, "rows": rows, **result}


def show(name: str, result: dict[str, Any]) -> None:
    print(f"\n{name}: {result['ranks']} rank{'s' * (result['ranks'] > 1)}, K={result['k']}")
    print(f"  {'':<28}{'ms a batch':>11}{'speed':>8}  {'quartiles':<14}{'peak MB':>8}")
    for row, r in result["rows"].items():
        spread = "{:.2f} to {:.2f}".format(*r["speed quartiles"])
        peak = r.get("peak MB")
        print(
            f"  {row:<28}{r['ms']:>11.3f}{r['speed']:>7.2f}x  {spread:<14}{f'{peak:.0f}' if peak else '':>8}"
        )
    if phases := result["stages ms"].get("ours"):
        print("  ours, ms by phase:", ", ".join(f"{phase} {ms:.2f}" for phase, ms in phases.items()))
    if waits := result.get("loader ms"):
        alone, behind = (result["rows"][row]["rounds ms"] for row in ("ours, no wait", "ours"))
        ratio = statistics.median(
            cost / max(step, wait) for cost, step, wait in zip(behind, alone, waits, strict=True)
        )
        print(f"  the loader waits {statistics.median(waits):.2f} ms; ours is {ratio:.3f}x the slower one")
    if "tiny all-to-all ms" in result:
        tiny = result["tiny all-to-all ms"]
        rate = result["link Gbit/s"]
        print(
            f"  on the simulated link a tiny all-to-all takes {tiny:.1f} ms; a large one, {rate:.2f} Gbit/s"
        )
        for row, r in result["rows"].items():
            print(
                f"  {row} sends {r['bytes a batch'] / 1e6:.3f} MB a rank and batch: {r['bytes ratio']:.2f}x"
            )
    if "Python calls" in result:
        theirs, ours, floor = (result["rows"][row]["rounds ms"] for row in ("torchrec", "ours", "floor"))
        costs = [(own - dense, peer - dense) for own, peer, dense in zip(ours, theirs, floor, strict=True)]
        own_cost, peer_cost = map(statistics.median, zip(*costs, strict=True))
        share = statistics.median(own / peer for own, peer in costs)
        print(f"  CPU ms above the floor: ours {own_cost:.2f}, torchrec {peer_cost:.2f}: {share:.2f}x")
        print(f"  ours makes {result['Python calls']:.0f} Python calls a step")
    if name == "engine":
        cost = result["rows"]["ours"]["ms"] - result["rows"]["plain loop"]["ms"]
        print(f"  the engine's own cost is {1000 * cost:.0f} microseconds a batch")


def machine(device: torch.device, torchrec: bool) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    if device.type == "cuda":
        parts = [torch.cuda.get_device_name(device)]
    else:
        parts = []
    parts += [f"{len(os.sched_getaffinity(0))} cores of {cpu[0]}", f"torch {torch.__version__}"]
    return ", ".join(
        [*parts, f"torchrec {importlib.metadata.version('torchrec')}" if torchrec else "no torchrec"]
    )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns, such as k1/small or 'local/*'")
    parser.add_argument("--list", action="store_true", help="name the cases and stop")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.5, help="that one row runs in one round")
    parser.add_argument("--no-memory", action="store_true", help="skip the runs that measure peak memory")
    parser.add_argument("--json", type=Path, help="write every round's time to this file")
    options = parser.parse_args()
    try:
        device = resolve(options.device)
    except ValueError as error:
        parser.error(str(error))
    if torchrec := importlib.util.find_spec("torchrec") is not None:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("torchrec")  # Importing it once here saves an import on every rank.
    known = all_cases(device, torchrec)
    cases = [case for case in known if any(fnmatch.fnmatch(case.name, pattern) for pattern in options.cases)]
    if options.list:
        print("\n".join(case.name for case in cases))
        return
    if not cases or options.rounds < 2:
        parser.error(f"give 2 rounds or more, and cases among: {', '.join(case.name for case in known)}")
    report: dict[str, Any] = {"version": 1, "machine": machine(device, torchrec), "cases": {}}
    print(f"{report['machine']}; medians of {options.rounds} interleaved rounds")
    print("The data is synthetic, but for the ids of real/*, 2gbit/* and deepfm/*")
    for case in cases:
        report["cases"][case.name] = measure(case, options)
        show(case.name, report["cases"][case.name])
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
