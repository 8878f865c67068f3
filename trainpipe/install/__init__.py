"""The commands `trainpipe setup`, which installs torchrec and fbgemm, and `trainpipe doctor`, which checks.

Both packages must match the installed torch, and fbgemm has one build for CPUs and another for GPUs.
`machine.py` finds out what is there and what does not fit, and `packages.py` runs pip.
"""

from __future__ import annotations

import platform
import sys
from dataclasses import replace

from trainpipe.install.machine import (
    Machine,
    custom_torch_advice,
    inspect,
    run_python,
    torch_problem,
    torchrec_problems,
)
from trainpipe.install.packages import install_torchrec

__all__ = ["doctor", "setup"]

# This script prints which implementation of the table lookups each device gets, for rows of a typical width.
_ASK_KERNELS = """
import torch
from trainpipe.streams import Streams
from trainpipe.tables.fused import kernel_for_copies
for name in ["cpu", "cuda:0"][: 1 + torch.cuda.is_available()]:
    print(kernel_for_copies(128, Streams(torch.device(name))).name, "on", name)
"""


def setup(cpu: bool = False) -> int:
    """Install the torchrec and fbgemm that match this torch, which stays as it is. Return an exit code.

    A CUDA build of torch gets fbgemm's GPU build. With `cpu`, it gets the CPU build if there is no GPU.
    """
    machine = inspect()
    if cpu:
        machine = replace(machine, cuda_build=False)
    if problem := torch_problem(machine):
        return _setup_failed(problem)
    if "torchrec" in machine.versions and not torchrec_problems(machine):
        print(f"torchrec {machine.versions['torchrec']} already matches torch {machine.versions['torch']}")
        return 0
    if machine.has_custom_torch:
        return _setup_failed(custom_torch_advice(machine))
    if not install_torchrec(machine):
        return _setup_failed(
            "pip failed; torchrec and fbgemm may have no build for this Python or this system. "
            "torch is unchanged, and whatever does not use torchrec works"
        )
    return doctor()


def _setup_failed(reason: str) -> int:
    print(f"trainpipe setup: {reason}", file=sys.stderr)
    return 1


def doctor() -> int:
    """Print the versions and devices, and explain what does not fit. Return 1 if something does not."""
    machine = inspect()
    for name, value in _facts(machine).items():
        print(f"{name:<16}{value}")

    problem_with_torch = torch_problem(machine)
    problems = [problem_with_torch] if problem_with_torch else torchrec_problems(machine)
    for problem in problems:
        print(f"problem: {problem}")
    if problems:
        return 1

    if machine.waits_for_a_gpu:
        print("Ready, with torchrec where there is a GPU. To use torchrec here: `trainpipe setup --cpu`.")
    elif "torchrec" in machine.versions:
        print("Ready, with torchrec.")
    else:
        print("Ready, without torchrec. If you need it, `trainpipe setup` adds it.")
    return 0


def _facts(machine: Machine) -> dict[str, str]:
    """Return the lines of the doctor's report, by their labels."""
    facts = {"python": f"{platform.python_version()} ({platform.system()} {platform.machine()})"}
    fbgemm_names = machine.fbgemm_builds or ["fbgemm"]
    for name in ("trainpipe", "torch", "torchrec", *fbgemm_names):
        facts[name] = machine.versions.get(name, "not installed")
    gpus = [f"cuda:{index} ({name})" for index, name in enumerate(machine.gpus)]
    facts["devices"] = ", ".join(["cpu", *gpus])
    if "torch" in machine.versions and not machine.torch_error:
        answer, error = run_python(_ASK_KERNELS)
        facts["table kernels"] = ", ".join(answer.splitlines()) or f"unknown ({error})"
    return facts
