"""The command in processes of its own."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from tests.trainpipe.cli.conftest import succeeds
from trainpipe.job.planning.settings import JobError
from trainpipe.job.reporting.outcome import Outcome
from trainpipe.job.training.launch import outcome_of


def test_a_rank_that_dies_fails_the_command_only_before_the_outcome():
    outcome, death = Outcome({}, 0.0, "", "", {}), RuntimeError("SIGABRT")
    assert outcome_of([outcome], death) is outcome
    with pytest.raises(JobError, match=r"^line 7$"):
        outcome_of([JobError("line 7")], death)
    with pytest.raises(JobError, match="a rank died: SIGABRT"):
        outcome_of([], death)


def test_two_ranks_match_one_on_criteo_and_predict_without_torchrec(real_data, tmp_path, monkeypatch):
    (tmp_path / "torchrec.py").write_text("raise ImportError('the ranks must do without it')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    data = real_data("criteo/train-10k.txt")
    one = succeeds("train", data, "--split", "tenth", "--grad-accum", 4)
    two = succeeds(
        "train", data, "--split", "tenth", "--grad-accum", 4, "--ranks", 2, "--out", tmp_path / "run"
    )
    assert two.number("AUC") >= 0.72 and two.number("held-out rows") == 1000
    assert two.number("log loss") == pytest.approx(one.number("log loss"), abs=0.003)
    assert (
        "table-wise on rank 0" in two.out and "table-wise on rank 1" in two.out and "parallel" not in two.out
    )

    (tmp_path / "held.txt").write_text("".join(data.read_text().splitlines(keepends=True)[9::10]))
    script = "import sys; sys.modules['torchrec'] = None; from trainpipe.cli import main; main()"
    arguments = [sys.executable, "-c", script, "evaluate", tmp_path / "run", tmp_path / "held.txt", "--json"]
    alone = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert alone["auc"] == pytest.approx(two.number("AUC"), abs=1e-4)


def test_stages_under_torchrun_train_like_one_process(logs, tmp_path):
    (tmp_path / "job.toml").write_text("dropout = 0\nepochs = 2")
    job = ["train", logs / "train.csv", "--config", tmp_path / "job.toml", "--out"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "trainpipe"]
    result = subprocess.run([*launcher, *job, tmp_path / "two", "--stages=2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("AUC") == 1
    succeeds(*job, tmp_path / "one")
    one, two = (json.loads((tmp_path / name / "metrics.json").read_text())["test"] for name in ("one", "two"))
    assert (two["rows"], two["logloss"]) == (one["rows"], pytest.approx(one["logloss"], abs=1e-4))
    scores = [
        succeeds("evaluate", tmp_path / name, logs / "test.csv").number("log loss") for name in ("one", "two")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=2e-4)
    one, two = (
        json.loads((tmp_path / name / "metrics.json").read_text())["importance"] for name in ("one", "two")
    )
    assert two == [pytest.approx(entry, abs=2e-3) for entry in one] != []


def test_two_ranks_divide_a_file_of_weighted_ids_split_by_time_and_train_like_one(tmp_path):
    draw = np.random.default_rng(0)
    values = draw.normal(size=40_000).round(2)
    tags = [f"a:{value}|b:1" for value in values]
    table = pa.table(
        {"click": values + draw.normal(size=40_000) > 0, "tags": tags, "shelf": ["x|y", "y"] * 20_000}
    )
    csv.write_csv(table, tmp_path / "log.csv")
    job = ["train", tmp_path / "log.csv", "--split", "time", "--epochs", 1, "--workers", 1]
    one, two = succeeds(*job), succeeds(*job, "--ranks", 2)
    assert two.number("held-out rows") == one.number("held-out rows") == 4000 and one.number("AUC") > 0.8
    assert two.number("log loss") == pytest.approx(one.number("log loss"), abs=0.003)


# Step 150 lies in the second epoch: after the first best weights, and ten steps past a checkpoint.
KILLS_ITSELF = """
import os, signal
from trainpipe.cli import main
from trainpipe.trainer import TensorBoard

def on_step(self, trainer):
    if trainer.state.step == 150:
        os.kill(os.getpid(), signal.SIGKILL)

TensorBoard.on_step = on_step
main()
"""


def test_a_run_killed_and_resumed_ends_with_the_same_metrics(logs, tmp_path):
    job = [
        "train",
        logs / "train.csv",
        "--batch-size",
        "32",
        "--epochs",
        "3",
        "--checkpoint-every",
        "70",
        "--out",
    ]
    folder = tmp_path / "killed"
    killed = subprocess.run([sys.executable, "-c", KILLS_ITSELF, *job, folder], stderr=subprocess.DEVNULL)
    assert killed.returncode == -signal.SIGKILL and list(folder.glob("checkpoints/best-*"))
    assert not (folder / "metrics.json").exists()
    assert "Resuming" in succeeds("train", "--out", folder, "--resume").err
    succeeds(*job, tmp_path / "whole")
    for name in ("metrics.json", "model.safetensors"):
        assert (folder / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
