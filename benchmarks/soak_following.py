"""Feed `trainpipe train --follow` many synthetic files, and check that neither memory nor disk grows.

    .venv/bin/python -m benchmarks.soak_following [FILES [FLAG ...]]

The users never stop changing, so their table keeps evicting. Old files are deleted, as a retention rule would
delete them, and this process serves the model and refreshes it after each file. Flags go to the command.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import trainpipe
from benchmarks.soak import usage

ROWS = 1000
KEPT_FILES = 10
CONFIG = 'max_table_rows = 10000\nsettle = 0\nlabel = "clicked"\n'
# The peak of the last quarter may exceed that of the second by this much.
ALLOWED = {"trainer MB": 16.0, "server MB": 16.0, "disk MB": 2.0, "threads": 1, "files": 1}


def write_file(folder: Path, number: int) -> None:
    """Write one file. Its users come from a window that moves on by 200 ids with each file."""
    random = np.random.default_rng(number)
    items = random.integers(0, 500, ROWS)
    columns = {
        "user_id": 200 * number + random.integers(0, 600, ROWS),
        "item_id": items,
        "price": random.lognormal(2, 1, ROWS).round(2),
        "clicked": (random.random(ROWS) < 0.1 + 0.4 * (items % 2)).astype(int),
    }
    csv.write_csv(pa.table(columns), folder / "next.tmp")
    (folder / "next.tmp").rename(folder / f"{number}.csv")
    (folder / f"{number - KEPT_FILES}.csv").unlink(missing_ok=True)


def wait_for(files: int, run: Path, trainer: subprocess.Popen[bytes]) -> None:
    """Return once the run has trained on so many files."""
    while trainer.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if json.loads((run / "metrics.json").read_text())["files"] >= files:
                return
        time.sleep(0.02)
    sys.exit(f"the trainer has ended with code {trainer.returncode}")


def sample(run: Path, trainer: int) -> dict[str, float]:
    """Return what the trainer and its ranks, this server and the run's folder take."""
    children = Path(f"/proc/{trainer}/task/{trainer}/children").read_text().split()
    used = [usage(process) for process in (trainer, *children)]
    return {
        "trainer MB": round(sum(each["MB"] for each in used), 1),
        "server MB": usage()["MB"],
        "disk MB": round(sum(file.stat().st_size for file in run.rglob("*") if file.is_file()) / 2**20, 1),
        "threads": sum(each["threads"] for each in used),
        "files": sum(each["files"] for each in used),
    }


def soak(folder: Path, files: int, flags: list[str]) -> list[dict[str, float]]:
    """Return a sample from after each file."""
    hours = folder / "hours"
    run = folder / "run"
    hours.mkdir()
    (folder / "soak.toml").write_text(CONFIG)
    command = [sys.executable, "-m", "trainpipe", "train", "hours", "--follow", "--config", "soak.toml"]
    trainer = subprocess.Popen([*command, "--out", "run", *flags], cwd=folder, stdout=subprocess.DEVNULL)
    samples = []
    server = None
    try:
        for number in range(files):
            write_file(hours, number)
            wait_for(number + 1, run, trainer)
            server = server or trainpipe.load(run)
            server.refresh()
            server.predict({"user_id": 200 * number, "item_id": 7, "price": 9.5})
            samples.append(sample(run, trainer.pid))
    finally:
        trainer.terminate()
        trainer.wait()
    return samples


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        samples = soak(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:])
    grown = []
    for name, limit in ALLOWED.items():
        quarters = np.array_split([each[name] for each in samples], 4)
        peaks = [float(quarter.max()) for quarter in quarters]
        print(f"{name}, at its peak in each quarter:", *peaks)
        if peaks[3] - peaks[1] > limit:
            grown.append(name)
    sys.exit(f"grew: {', '.join(grown)}" if grown else 0)
