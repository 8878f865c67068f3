"""scripts/check_gpu, at a tiny size on the emulated device, with torch, Triton, NumPy and pytest alone."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.emulated_cuda import SITE, native

ROOT = Path(__file__).parents[1]
NEEDED = ["torch", "triton", "numpy", "pytest"]


def all_other_packages():
    """The modules of every installed package that neither is needed nor comes with one that is."""
    needed, todo = {"trainpipe"}, list(NEEDED)
    while todo:
        if (name := canonicalize_name(todo.pop())) not in needed:
            needed.add(name)
            required = map(Requirement, importlib.metadata.requires(name) or [])
            todo += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
    modules = importlib.metadata.packages_distributions()
    return [module for module, names in modules.items() if needed.isdisjoint(map(canonicalize_name, names))]


@pytest.mark.skipif(
    torch.version.cuda is not None or not shutil.which("c++"), reason="needs the emulated device"
)
def test_it_runs_the_tests_and_the_benchmark_and_writes_json(tmp_path):
    native.build(Path(importlib.util.find_spec("torch").origin).parent)
    hidden = [name for name in all_other_packages() if name.isidentifier() and name != "__pycache__"]
    assert {"torchdata", "torchrec", "hypothesis", "pytest_timeout"} <= set(hidden)
    # Both `import` and `find_spec` take such an entry for a package that is not installed.
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden!r}))"
    emulate = f"import runpy; runpy.run_path({str(SITE / 'sitecustomize.py')!r})"
    (tmp_path / "sitecustomize.py").write_text(f"{hide}\n{emulate}")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(SITE)]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-k 'go_up_once or order_of_collectives'",  # but every file has to import
    }
    command = [sys.executable, ROOT / "scripts/check_gpu", "--tiny"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "check_gpu.json").read_text())
    assert (report["version"], report["emulated"]) == (2, True) and "say nothing about a GPU" in done.stdout
    assert (report["tests"]["passed"], report["tests"]["failed"]) == (1, {})
    assert any("order_of_collectives" in name for name in report["tests"]["skipped"])
    kernels, steps = report["benchmark"]["kernels"], report["benchmark"]["steps"]
    assert all(kernels["ours"][name]["share of the copy bandwidth"] > 0 for name in ("pool", "update"))
    assert steps["speed over resident batches"] > 0
    assert "not run" in kernels["fbgemm"] and "not run" in steps["torchrec"]


PEERS = """
import json, torch
from benchmarks.pipeline import gpu, mlperf
bench = gpu.Bench(mlperf.Shape(50, 4, 8, 16), torch.device("cpu"), 1, 1)
print(json.dumps([bench.kernels()["fbgemm"], bench.steps()["torchrec"]]))
"""


def test_the_peers_run_on_a_cpu():
    """On a GPU their failure is only reported, and the emulated device cannot run them."""
    pytest.importorskip("torchrec")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", PEERS], capture_output=True, text=True, timeout=200, env=environment
    )
    assert done.returncode == 0, done.stderr
    fbgemm, torchrec = json.loads(done.stdout.splitlines()[-1])
    assert fbgemm["update"]["ms"] > 0 and torchrec["speed over torchrec"] > 0
