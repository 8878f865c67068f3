"""The shell scripts, in a copy of the checkout whose Python only records what it is asked to do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

RECORDER = """#!/bin/sh
echo "$(basename "$0") $*" >> "$LOG"
case "$*" in
    "-m venv "*) mkdir -p "$3/bin" "$3/lib"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/trainpipe" ;;
    *"pip show"* | *"${FAIL_ON:-nothing fails}"*) exit 1 ;;
    train*) pwd ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    for name in ("requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, root)
    (tmp_path / "bin").mkdir()
    for name, text in {"python3": RECORDER, "nvidia-smi": '#!/bin/sh\n[ -n "$DRIVER" ]'}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    return root


def call(checkout, script, *arguments, **variables):
    """Run a script from outside the checkout. Returns the process, and the commands that it ran."""
    outside, log = checkout.parent, checkout.parent / "log"
    log.write_text("")
    variables = {"PATH": f"{outside / 'bin'}:{os.environ['PATH']}", "LOG": str(log), **variables}
    command = [checkout / "scripts" / script, *arguments]
    process = subprocess.run(command, cwd=outside, env=variables, capture_output=True, text=True, timeout=60)
    return process, log.read_text()


def test_run_installs_once_and_keeps_the_working_directory(checkout):
    process, commands = call(checkout, "run", "clicks.txt", "--ranks", "2")
    assert process.stdout.strip() == str(checkout.parent)
    assert "+cpu" in commands and "--editable" in commands and "trainpipe.install" in commands
    assert call(checkout, "run", "clicks.txt")[1] == "trainpipe train clicks.txt\n"


def test_changed_requirements_are_installed_into_the_same_venv(checkout):
    call(checkout, "run")
    (checkout / "requirements.txt").write_text("torch==2.14.1\n")
    commands = call(checkout, "run")[1]
    assert "--requirement" in commands and "-m venv" not in commands


def test_an_interrupted_install_is_repaired(checkout):
    process, commands = call(checkout, "run", FAIL_ON="--requirement")
    assert process.returncode != 0 and "trainpipe train" not in commands
    (checkout / ".venv/lib/half-a-package").touch()
    assert call(checkout, "run")[0].returncode == 0
    assert not (checkout / ".venv/lib/half-a-package").exists()


def test_a_driver_gets_the_default_build(checkout):
    commands = call(checkout, "run", DRIVER="1")[1]
    assert "torch==" in commands and "+cpu" not in commands


def test_without_a_cpu_build_the_default_one_is_taken(checkout):
    process, commands = call(checkout, "run", FAIL_ON="+cpu", TRAINPIPE_TORCH_INDEX="file:///mirror")
    assert "--index-url file:///mirror" in commands
    assert process.returncode == 0 and "found no CPU build" in process.stderr


def test_without_a_build_of_torchrec_the_rest_is_installed(checkout):
    process, commands = call(checkout, "run", FAIL_ON="trainpipe.install")
    assert process.returncode == 0 and "trainpipe train" in commands
    assert "without torchrec and fbgemm" in process.stderr


@pytest.mark.parametrize(("minor", "accepted"), [(10, False), (11, True), (14, True), (15, False)])
def test_the_versions_of_python_that_are_accepted(checkout, minor, accepted):
    python = checkout.parent / "bin/python3"
    pretend = f'exec {sys.executable} -c "import sys; sys.version_info = (3, {minor}); $2"'
    python.write_text(RECORDER.replace('case "$*" in', f'case "$*" in\n    "-c "*) {pretend} ;;'))
    assert (call(checkout, "run", PYTHON="python3")[0].returncode == 0) == accepted


def test_an_unsupported_python_is_named(checkout):
    process, _ = call(checkout, "run", PYTHON="false")
    assert process.returncode != 0 and "needs Python 3.11 to 3.14" in process.stderr


def test_relative_test_paths_survive(checkout):
    commands = call(checkout, "test", "a checkout/scripts::name", "-k", "bin")[1]
    assert commands.endswith(f"-m pytest -n 2 {checkout}/scripts::name -k bin\n")
