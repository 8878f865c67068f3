"""The kinds of table, from the command line."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import trainpipe
from tests.trainpipe.cli.conftest import fails, log_table, succeeds
from trainpipe.job.planning import tables


def train(logs, folder, *flags):
    options = ["--test", logs / "test.csv", "--epochs", 2, "--batch-size", 256, "--dim", 8, "--out", folder]
    succeeds("train", logs / "train.csv", *options, *flags)
    return json.loads((folder / "metrics.json").read_text())["test"]["auc"]


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "flags",
    [
        "--table-optimizer adamw --table-weight-decay 0.01 --table-dtype bfloat16",
        "--table-ids hash --table-dtype float16",
        "--table-ids map --table-optimizer partial_rowwise_adam --cache 3MB",
    ],
)
def test_the_saved_model_scores_as_the_run_did_and_goes_on_tomorrow(logs, tmp_path, flags):
    auc = train(logs, tmp_path / "run", *flags.split())
    scores = trainpipe.load(tmp_path / "run").predict(logs / "test.csv")
    labels = log_table(500, seed=1)[trainpipe.load(tmp_path / "run").schema.label].to_numpy()
    assert auc > 0.6 and roc_auc_score(labels, scores) == pytest.approx(auc, abs=1e-3)
    request = log_table(500, seed=1).slice(3, 1).to_pylist()[0]
    assert trainpipe.load(tmp_path / "run").predict(request) == pytest.approx(scores[3], abs=1e-5)
    if "float16" in flags:
        assert {t.dtype.itemsize for name, t in weights(tmp_path / "run").items() if "embedding" in name} == {
            2
        }
    # At rates of zero, tomorrow's model is yesterday's, but for the rows of new ids.
    still = ["--lr", 0, "--table-lr", 0, "--epochs", 1, "--out", tmp_path / "next"]
    succeeds("train", logs / "train.csv", "--init", tmp_path / "run", *still)
    again = trainpipe.load(tmp_path / "next").predict(logs / "test.csv")
    assert np.median(np.abs(again - scores)) < 1e-6


@pytest.mark.parametrize("large", [False, True])
def test_a_cache_changes_no_result(logs, tmp_path, large):
    with mock.patch.object(tables, "_LARGE_BYTES", 0 if large else 1 << 28):
        train(logs, tmp_path / "resident")
        train(logs, tmp_path / "cached", "--cache", "50kB", "--cache-folder", tmp_path / "rows")
        for name in ("resident", "cached"):
            cache = ["--cache", "50kB"] * (name == "cached")
            succeeds(
                "train",
                logs / "test.csv",
                "--init",
                tmp_path / name,
                "--epochs",
                1,
                *cache,
                "--out",
                tmp_path / f"{name}2",
            )
    assert (tmp_path / "rows").is_dir()
    for ending in ("", "2"):
        torch.testing.assert_close(
            *(weights(tmp_path / f"{name}{ending}") for name in ("cached", "resident"))
        )


def test_mapped_ids_on_two_ranks_are_those_of_one(logs, tmp_path):
    """A batch is the whole file, as the ranks would otherwise divide it into other batches than one does."""
    (tmp_path / "job.toml").write_text("dropout = 0.0\nmin_count = 3")
    whole = ["--batch-size", 8000, "--epochs", 4]
    for ranks in (1, 2):
        train(
            logs,
            tmp_path / str(ranks),
            "--config",
            tmp_path / "job.toml",
            "--table-ids",
            "map",
            "--ranks",
            ranks,
            *whole,
        )
    scores = [trainpipe.load(tmp_path / name).predict(logs / "test.csv") for name in "12"]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cache lots", "--cache must be a size, such as 4GB"),
        ("--cache-folder rows", "--cache-folder must be given with --cache"),
        ("--table-dtype int8", "--table-dtype must be one of float32"),
        ("--table-ids map --staleness 1", "--staleness must be 0 with"),
    ],
)
def test_bad_flags_are_named(logs, flags, message):
    assert message in fails("train", logs / "train.csv", *flags.split())
