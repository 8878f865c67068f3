"""scripts/check_gpu, at a tiny size on the emulated device, with torch, Triton and pytest alone."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.emulated_cuda import SITE, native

ROOT = Path(__file__).parents[1]
OTHERS = ["cloudpickle", "fbgemm_gpu", "hypothesis", "pyarrow", "rich", "safetensors", "torchrec", "typer"]


@pytest.mark.skipif(
    torch.version.cuda is not None or not shutil.which("c++"), reason="needs the emulated device"
)
def test_it_runs_the_tests_and_the_benchmark_and_writes_json(tmp_path):
    native.build(Path(importlib.util.find_spec("torch").origin).parent)
    for name in OTHERS:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SITE), str(tmp_path)]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-k 'go_up_once or order_of_collectives'",  # but every file has to import
    }
    command = [sys.executable, ROOT / "scripts/check_gpu", "--tiny"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "check_gpu.json").read_text())
    assert (report["version"], report["emulated"]) == (1, True) and "say nothing about a GPU" in done.stdout
    assert (report["tests"]["passed"], report["tests"]["failed"]) == (1, {})
    assert any("order_of_collectives" in name for name in report["tests"]["skipped"])
    benchmark = report["benchmark"]
    assert all(benchmark["kernels"][name]["share of the copy bandwidth"] > 0 for name in ("pool", "update"))
    assert benchmark["ours"]["speed over resident batches"] > 0 and "not run" in benchmark["fbgemm"]


PEERS = """
import json, torch
from benchmarks import gpu, mlperf
bench = gpu.Bench(mlperf.Shape(50, 4, 8, 16), torch.device("cpu"), 1)
print(json.dumps([bench.fbgemm(), bench.torchrec()]))
"""


def test_the_peers_run_on_a_cpu():
    """On a GPU their failure is only reported, and the emulated device cannot run them."""
    pytest.importorskip("torchrec")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts"), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-c", PEERS], capture_output=True, text=True, timeout=200, env=environment
    )
    assert done.returncode == 0, done.stderr
    fbgemm, torchrec = json.loads(done.stdout.splitlines()[-1])
    assert fbgemm["forward ms"] > 0 and torchrec["ms"] > 0
