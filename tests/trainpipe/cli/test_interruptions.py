"""A run that is pre-empted, restarted by torchrun, or met by another in its folder."""

import errno
import subprocess
import sys
from unittest import mock

import pytest

from tests.trainpipe.cli.conftest import command, succeeds
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training import launch

# Ranks that the command starts import this script too, so they get the callback as well.
INTERRUPTED = """
import os, signal
from trainpipe.cli import main
from trainpipe.trainer import TensorBoard

def on_step(self, trainer):
    first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if first_attempt and (trainer.state.step, trainer.pipeline.rank) == (7, 1):
        {interrupt}

TensorBoard.on_step = on_step
if __name__ == "__main__":
    main()
"""


def interrupted(tmp_path, interrupt, launcher, *arguments):
    (tmp_path / "script.py").write_text(INTERRUPTED.format(interrupt=interrupt))
    words = [sys.executable, *launcher, tmp_path / "script.py", *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=240)


@pytest.fixture(scope="module")
def job(logs):
    return ["train", logs / "train.csv", "--ranks", 2, "--batch-size", 128, "--epochs", 2]


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    succeeds(*job, "--out", folder)
    return (folder / "model.safetensors").read_bytes()


def test_sigterm_to_the_command_saves_on_its_ranks(job, undisturbed, tmp_path):
    # The rank waits until the signal has come back to it, so that the run cannot finish first.
    interrupt = """handler, heard = signal.getsignal(15), []
        signal.signal(15, lambda *given: heard.append(handler(*given)))
        os.kill(os.getppid(), 15)
        while not heard: os.sched_yield()"""
    folder = tmp_path / "run"
    done = interrupted(tmp_path, interrupt, [], *job, "--out", folder)
    assert (done.returncode, "stopping at step 8" in done.stderr) == (143, True), done.stderr
    assert "Resuming" in succeeds("train", "--out", folder, "--resume").err
    assert (folder / "model.safetensors").read_bytes() == undisturbed


def test_a_run_that_torchrun_restarts_resumes_by_itself(job, undisturbed, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--checkpoint-every", 5, "--overwrite", "--out", tmp_path / "run"]
    done = interrupted(tmp_path, "os.kill(os.getpid(), 9)", torchrun, *job, *options)
    assert (done.returncode, "Resuming" in done.stderr) == (0, True), done.stderr
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == undisturbed


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]])
def test_a_folder_in_use_is_refused(logs, tmp_path, flags):
    with RunFolder(tmp_path).locked():
        result = command("train", logs / "train.csv", "--out", tmp_path, *flags)
    assert result.code == 1 and "another run is writing to" in result.err
    assert not (tmp_path / "settings.json").exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_leaves_nothing_that_keeps_a_resumed_run_out(tmp_path, code):
    without_locks = mock.patch("fcntl.flock", side_effect=OSError(code, "no locks"))
    # The first run stands for one that was killed, and so has released nothing.
    with without_locks, pytest.warns(match="has no locks") as warned, RunFolder(tmp_path).locked():
        assert len(warned) == 1
        with RunFolder(tmp_path).locked():
            assert len(warned) == 2


def test_a_run_that_finished_while_this_one_read_its_data_is_kept(logs, tmp_path, monkeypatch):
    job = ["train", logs / "train.csv", "--epochs", 1, "--out", tmp_path]
    models = []

    def after_another_run(plan):
        monkeypatch.undo()
        succeeds(*job, "--seed", 1)
        models.append((tmp_path / "model.safetensors").read_bytes())
        return launch.run(plan)

    monkeypatch.setattr(launch, "run", after_another_run)
    assert "already holds a run" in command(*job).err
    assert models == [(tmp_path / "model.safetensors").read_bytes()]
