"""What each release stored still opens whole.

tests/release/stored.py describes `stored-ef1af38.zip`.

`run-folder-1/run` is the first release's, less its report and its TensorBoard log. On the synthetic clicks
beside it, and with `hidden = [8]` in job.toml, it was written by

    trainpipe train clicks.csv --config job.toml --dim 4 --batch-size 64 --grad-accum 2 --epochs 1 \\
        --checkpoint-every 3 --ranks 2 --out run

`scores.csv` is what that release predicted, and `metrics-after-2-epochs.json` what it got on resuming.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trainpipe
from tests.release import stored
from tests.trainpipe.cli.conftest import succeeds
from trainpipe import checkpoint
from trainpipe.serving.inputs import Inputs

STORED = Path(__file__).with_name("run-folder-1")


def test_a_run_folder_scores_as_it_did():
    scores = trainpipe.load(STORED / "run").predict(STORED / "clicks.csv")
    np.testing.assert_allclose(scores, np.loadtxt(STORED / "scores.csv", skiprows=1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("killed", [False, True], ids=["between epochs", "inside an epoch"])
def test_a_run_folder_resumes_on_two_ranks_as_it_did(tmp_path, killed):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    if killed:  # as the folder stood after step 3 of 4
        shutil.rmtree(run / "checkpoints/000002-step4")
        for name in ("checkpoints/best-4.safetensors", "model.safetensors", "metrics.json"):
            (run / name).unlink()
    succeeds("train", STORED / "clicks.csv", "--out", run, "--resume", "--epochs", 2)
    found = json.loads((run / "metrics.json").read_text())
    expected = json.loads((STORED / "metrics-after-2-epochs.json").read_text())
    assert found["steps"] == expected["steps"] == 8
    for part in ("validation", "test"):
        for name in ("rows", "logloss", "auc"):
            assert found[part][name] == pytest.approx(expected[part][name], abs=1e-5)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The test runs in a folder with what ef1af38 stored."""
    shutil.unpack_archive(Path(__file__).with_name("stored-ef1af38.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_resumes(pipeline):
    torch.testing.assert_close(stored.vectors(pipeline.model), load_file("vectors-as-saved.safetensors"))
    stored.train(pipeline, range(3, 6))
    torch.testing.assert_close(stored.vectors(pipeline.model), load_file("vectors-after-6-steps.safetensors"))


def test_a_checkpoint_of_every_kind_of_table_resumes(archive):
    with stored.start(seed=1) as pipeline:
        assert checkpoint.load(pipeline, "checkpoint", position=False) == {"note": (1, "two")}
        assert_resumes(pipeline)


def test_a_users_own_state_dicts_resume(archive):
    state = torch.load("state-dicts.pt")
    with stored.start(seed=1) as pipeline:
        pipeline.model.load_state_dict(state["model"])
        pipeline.optimizer.load_state_dict(state["optimizer"])
        assert_resumes(pipeline)


def test_exported_weights_load(archive):
    with stored.start(seed=1) as pipeline:
        checkpoint.scatter(pipeline.model, load_file("export.safetensors"))
        torch.testing.assert_close(stored.vectors(pipeline.model), load_file("vectors-as-saved.safetensors"))


def test_a_schema_and_a_loader_state_give_the_rest_of_the_epoch(archive):
    saved = json.loads(Path("loader.json").read_text())
    loader = stored.loader()
    loader.load_state_dict(saved["state"])
    assert [batch.sparse.values().tolist() for batch in loader] == saved["following"]


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_of_each_task_answers_and_resumes_as_it_did(archive, name):
    expected = json.loads(Path("expected.json").read_text())[name]
    found = stored.answers(name)
    assert found["inputs"] == expected["inputs"]
    assert found.get("items") == expected.get("items")
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-5, rtol=0)

    metrics = stored.resume(name)
    assert metrics["steps"] == expected["steps"]
    for key, value in expected["test"].items():
        if isinstance(value, float):
            assert metrics["test"][key] == pytest.approx(value, abs=1e-4), key


def test_the_inputs_of_an_export_are_read_as_they_were(archive):
    expected = json.loads(Path("expected.json").read_text())["ratings"]["inputs"]
    found = Inputs.load("exported/model.inputs.json")(stored.REQUESTS)
    assert {name: values.tolist() for name, values in found.items()} == expected
