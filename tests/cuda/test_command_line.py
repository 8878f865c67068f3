"""The commands with `--device cuda`, real or emulated."""

import pytest
import torch

from tests.cuda.test_stages import STAGES_WAIT

for needed in (
    "chardet",
    "filetype",
    "pyarrow",
    "rich",
    "safetensors",
    "tensorboard",
    "typer",
):  # scripts/check_gpu installs nothing
    pytest.importorskip(needed)
from tests.trainpipe.cli.conftest import logs, succeeds  # noqa: E402, F401

pytestmark = pytest.mark.cuda


@pytest.fixture
def job(logs, tmp_path):  # noqa: F811
    """Without dropout, whose draws differ between devices."""
    (tmp_path / "job.toml").write_text("dropout = 0\nepochs = 1")
    return ["train", logs / "train.csv", "--config", tmp_path / "job.toml"]


def test_train_evaluate_and_predict_give_what_the_cpu_gives(job, logs, tmp_path):  # noqa: F811
    on_cpu = succeeds(*job, "--device", "cpu")
    on_gpu = succeeds(*job, "--device", "cuda", "--out", tmp_path / "run")
    assert on_gpu.number("log loss") == pytest.approx(on_cpu.number("log loss"), abs=1e-3)
    losses, scores = [], []
    for device in ("cpu", "cuda"):
        arguments = tmp_path / "run", logs / "test.csv", "--device", device
        losses.append(succeeds("evaluate", *arguments).number("log loss"))
        scores.append(list(map(float, succeeds("predict", *arguments).out.split()[1:])))
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.cuda(waits=STAGES_WAIT))])
def test_two_ranks_give_what_one_cpu_gives(job, stages):
    pytest.importorskip("torchrec")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    two = succeeds(*job, "--device", "cuda", "--ranks", 2, "--stages", stages)
    assert two.number("log loss") == pytest.approx(
        succeeds(*job, "--device", "cpu").number("log loss"), abs=3e-3
    )


def test_criteo(real_data):
    data = real_data("criteo/train-10k.txt")
    assert succeeds("train", data, "--split", "tenth", "--device", "cuda").number("AUC") >= 0.72
