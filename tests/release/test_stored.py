"""What the first release stored still opens whole.

`run-folder-1/run` is that release's, less its report and its TensorBoard log. On the synthetic clicks beside
it, and with `hidden = [8]` in job.toml, it was written by

    trainpipe train clicks.csv --config job.toml --dim 4 --batch-size 64 --grad-accum 2 --epochs 1 \\
        --checkpoint-every 3 --ranks 2 --out run

`scores.csv` is what that release predicted, and `metrics-after-2-epochs.json` what it got on resuming.
`pickled-model.pt` is `torch.save(model)` of two table modules, after one step of its pipeline.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainpipe
from batches import Jagged
from tests.trainpipe.cli.conftest import succeeds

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


class Squares(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids):
        return self.tables[0](ids).values().square().sum(), None


def test_a_pickled_model_opens_and_trains():
    model = Squares(torch.load(Path(__file__).with_name("pickled-model.pt"), weights_only=False))
    model.load_state_dict(model.state_dict())
    weight = model.tables[0].embedding_bags["item"].weight
    expected = weight.detach().clone()
    assert float(expected.sum()) == pytest.approx(-1.262589)
    with trainpipe.TrainPipelineSparseDist(
        model, torch.optim.SGD(model.parameters(), 0.1), "cpu"
    ) as pipeline:
        pipeline.progress([Jagged.from_lists({"item": [[2]]})])
    expected[2] *= 0.8
    torch.testing.assert_close(weight.detach(), expected)
