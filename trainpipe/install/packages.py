"""Installs torchrec and fbgemm with pip, or with uv in an environment that has no pip.

`pip install torchrec` would bring the GPU build of fbgemm to every machine, and might replace torch. So the
two are installed without their dependencies, which then follow by themselves.
"""

from __future__ import annotations

import importlib
import importlib.util
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from trainpipe.install.machine import CPU_BUILD, GPU_BUILD, Machine


def install_torchrec(machine: Machine) -> bool:
    """Install the torchrec and the one fbgemm that match the machine's torch. Return whether that worked."""
    with tempfile.TemporaryDirectory() as download_folder:
        for command in _commands(machine, download_folder):
            if not run_pip(command):
                return False
    # Naming the installed torch makes pip fail rather than replace it.
    keep_torch = f"torch=={machine.versions['torch']}"
    return run_pip(["install", keep_torch, *_torchrec_dependencies()])


def _commands(machine: Machine, download_folder: str) -> list[list[str]]:
    """Return the pip commands that leave one matching fbgemm and torchrec, without their dependencies."""
    build = GPU_BUILD if machine.wants_gpu_build else CPU_BUILD
    fbgemm = [f"{build}=={machine.matching_release}.*"]
    # A version such as 2.13.0+cu126 comes from PyTorch's own index, as must kernels for that toolkit.
    toolkit = Version(machine.versions["torch"]).local
    if machine.wants_gpu_build and toolkit:
        fbgemm += ["--index-url", f"https://download.pytorch.org/whl/{toolkit}"]
    install_torchrec = ["install", "--no-deps", f"torchrec=={machine.matching_release}.*"]
    if not machine.fbgemm_builds:
        return [["install", "--no-deps", *fbgemm], install_torchrec]
    # Even the right build is reinstalled, because removing another one, now or earlier, takes the files that
    # they share. Nothing is removed before its replacement has been downloaded.
    return [
        ["download", "--no-deps", "--dest", download_folder, *fbgemm],
        ["uninstall", *machine.fbgemm_builds],
        ["install", "--no-deps", "--find-links", download_folder, *fbgemm],
        install_torchrec,
    ]


def _torchrec_dependencies() -> list[str]:
    """Return what torchrec declares, without fbgemm, and with iopath, which its datasets import."""
    importlib.invalidate_caches()
    dependencies = []
    for text in metadata.requires("torchrec") or []:
        requirement = Requirement(text)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and not requirement.name.startswith("fbgemm"):
            dependencies.append(str(requirement))
    return [*dependencies, "iopath"]


def run_pip(arguments: list[str]) -> bool:
    """Print a pip command and run it. Return whether it succeeded."""
    action, *rest = arguments
    uv = shutil.which("uv")
    if uv and importlib.util.find_spec("pip") is None:
        if action == "download":
            # uv has no such command, but installing into another folder fills its cache.
            action = "install"
            rest = ["--target" if argument == "--dest" else argument for argument in rest]
        command = [uv, "pip", action, "--python", sys.executable, *rest]
    else:
        # Without --no-warn-conflicts, pip reports as an error that torchrec lacks the GPU build of fbgemm.
        flags = {"uninstall": ["--yes"], "install": ["--no-warn-conflicts"], "download": []}[action]
        command = [sys.executable, "-m", "pip", action, "--quiet", *flags, *rest]
    print(f"pip {shlex.join(arguments)}", flush=True)
    return subprocess.run(command).returncode == 0
