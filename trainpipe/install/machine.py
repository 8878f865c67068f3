"""Finds out which torch, torchrec and fbgemm are installed, and whether they fit each other and the GPUs.

Nothing here imports torch. A mismatched native library can abort the process that loads it, so all loading is
done by a child process.
"""

from __future__ import annotations

import importlib
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

from packaging.version import Version

# For each release of torch, this is the release of both torchrec and fbgemm that was built against it.
_MATCHING_RELEASES = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
CPU_BUILD = "fbgemm-gpu-cpu"
GPU_BUILD = "fbgemm-gpu"
# These all unpack into one folder, so a second one damages the first.
_FBGEMM_BUILDS = (CPU_BUILD, GPU_BUILD, "fbgemm-gpu-nightly", "fbgemm-gpu-nightly-cpu")
_ASK_TORCH = """
import torch
print(torch.version.cuda is not None)
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_name(index))
"""


@dataclass(frozen=True)
class Machine:
    """The installed packages, and the devices that torch sees.

    Attributes:
        versions: The version of each relevant package that is installed.
        gpus: The names of the GPUs.
        torch_error: The reason why torch does not import, if it does not.
        cuda_build: Whether torch was built for CUDA.
    """

    versions: dict[str, str]
    gpus: tuple[str, ...] = ()
    torch_error: str | None = None
    cuda_build: bool = False

    @property
    def wants_gpu_build(self) -> bool:
        """Whether fbgemm should be the GPU build. A login node has no GPU, but installs for nodes that do."""
        return bool(self.gpus) or self.cuda_build

    @property
    def waits_for_a_gpu(self) -> bool:
        """Whether the GPU builds are installed with no GPU in sight, so that fbgemm cannot import here."""
        return self.cuda_build and not self.gpus and GPU_BUILD in self.versions

    @property
    def has_custom_torch(self) -> bool:
        """Whether torch is a vendor's or a nightly build, which no published fbgemm was built against."""
        version = Version(self.versions["torch"])
        return version.is_prerelease or not re.fullmatch(r"(cpu|cu\d+)?", version.local or "")

    @property
    def matching_release(self) -> str:
        """The release of torchrec and fbgemm that goes with the installed torch."""
        return _MATCHING_RELEASES[_release(self.versions["torch"])]

    @property
    def fbgemm_builds(self) -> list[str]:
        """The names of the builds of fbgemm that are installed."""
        return [name for name in _FBGEMM_BUILDS if name in self.versions]


def inspect() -> Machine:
    """Return what is installed now."""
    importlib.invalidate_caches()  # pip may just have run.
    versions = {}
    for name in ("trainpipe", "torch", "torchrec", *_FBGEMM_BUILDS):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    answer, error = run_python(_ASK_TORCH)
    cuda_build, *gpus = answer.splitlines() or [""]
    return Machine(versions, tuple(gpus), error, cuda_build == "True")


def run_python(code: str) -> tuple[str, str | None]:
    """Run the code in a child process. Return what it printed, and the last line of any error."""
    child = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if child.returncode == 0:
        return child.stdout, None
    error_lines = child.stderr.strip().splitlines() or [f"the process died with code {child.returncode}"]
    return "", error_lines[-1]


def torch_problem(machine: Machine) -> str | None:
    """Return what is wrong with the installed torch, if anything is."""
    if "torch" not in machine.versions:
        return "torch is not installed; install the build for your machine first"
    if machine.torch_error:
        return f"torch does not import: {machine.torch_error}"
    version = machine.versions["torch"]
    if not machine.has_custom_torch and _release(version) not in _MATCHING_RELEASES:
        return f"no torchrec is known to match torch {version}; use torch {', '.join(_MATCHING_RELEASES)}"
    return None


def torchrec_problems(machine: Machine) -> list[str]:
    """Return what is wrong with the installed torchrec and fbgemm. It is no problem if both are absent."""
    versions = machine.versions
    if machine.has_custom_torch:
        # A vendor's torchrec has version numbers of its own too, so only importing it can tell.
        error = _import_error(machine)
        return [f"torchrec does not import: {error}; {custom_torch_advice(machine)}"] if error else []

    problems = []
    builds = machine.fbgemm_builds
    wanted = machine.matching_release
    for name in ("torchrec", *builds):
        if name in versions and _release(versions[name]) != wanted:
            problems.append(f"torch {versions['torch']} needs {name} {wanted}, not {versions[name]}")
    if len(builds) > 1:
        problems.append(f"{' and '.join(builds)} are both installed, and overwrite each other's files")
    elif machine.gpus and CPU_BUILD in versions:
        problems.append(f"{CPU_BUILD} has no kernels for this machine's GPUs")
    elif "torchrec" in versions and not builds:
        problems.append("torchrec is installed without fbgemm")
    if not problems and (cause := _import_error(machine)):
        if GPU_BUILD in versions and not machine.gpus:
            cause = f"{GPU_BUILD} is a GPU build, and torch sees no GPU"
        problems.append(f"torchrec does not import: {cause}")
    return [f"{problem}; run `trainpipe setup`" for problem in problems]


def custom_torch_advice(machine: Machine) -> str:
    """Return what to tell a user whose torch is a vendor's or a nightly build."""
    return (
        f"torch {machine.versions['torch']} is a vendor's or a nightly build; "
        "install the torchrec and fbgemm that were built for it"
    )


def _import_error(machine: Machine) -> str | None:
    """Return why torchrec does not import, if it is installed and should import on this machine."""
    if "torchrec" not in machine.versions or machine.waits_for_a_gpu:
        return None
    _, error = run_python("import torchrec")
    return error


def _release(version: str) -> str:
    """Return a version's first two numbers, such as "2.13" for "2.13.0+cpu"."""
    parsed = Version(version)
    return f"{parsed.major}.{parsed.minor}"
