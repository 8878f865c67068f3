"""Train for a long time on two ranks, with evaluations and checkpoints, and check that nothing grows.

.venv/bin/python -m benchmarks.soak [STEPS]
"""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch

from examples.train_two_towers import TwoTowers, make_batches, make_pipeline
from trainpipe import checkpoint
from trainpipe.testing import run_ranks

# This much growth is allowed between the first quarter of the run and its end.
ALLOWED = {"MB": 16.0, "threads": 1, "files": 1}


def usage(process: int | str = "self") -> dict[str, float]:
    """Return a process's resident memory, and its numbers of threads and open files."""
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    counts = {
        "threads": len(os.listdir(f"/proc/{process}/task")),
        "files": len(os.listdir(f"/proc/{process}/fd")),
    }
    return {"MB": round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1), **counts}


def soak(rank: int, steps: int, folder: str) -> list[dict[str, float]]:
    """Train one rank for `steps` optimizer steps, and return samples of `usage` from along the way."""
    training = make_batches(rank, 301 + 2 * rank)  # The ranks run out at different times.
    validation = make_batches(10 + rank, 6)
    samples = []
    with make_pipeline(TwoTowers(), torch.device("cpu"), grad_accum=2) as pipeline:
        for _ in itertools.chain.from_iterable(map(pipeline.run, itertools.repeat(training))):
            step = pipeline.last_step.step
            if not pipeline.last_step.stepped or step % 50:
                continue
            pipeline.model.eval()
            list(pipeline.run(validation))
            pipeline.progress(iter(validation))  # This iterator is dropped half read.
            pipeline.model.train()
            if step % 250 == 0:
                checkpoint.save(pipeline, folder, keep=2, background=True)
            if step % max(50, steps // 1000 * 50) == 0:
                checkpoint.wait(pipeline)
                samples.append({"step": step, **usage()})
            if step >= steps:
                return samples
    raise AssertionError("the data is endless")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = run_ranks(soak, 2, int(sys.argv[1]) if sys.argv[1:] else 20_000, folder, timeout=7200)
    grown = []
    for rank, samples in enumerate(results):
        first = samples[len(samples) // 4]
        last = samples[-1]
        print(f"rank {rank}: {first} -> {last}")
        grown += [
            f"{name} on rank {rank}" for name, limit in ALLOWED.items() if last[name] - first[name] > limit
        ]
    sys.exit(f"grew: {', '.join(grown)}" if grown else 0)
