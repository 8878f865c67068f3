"""The Triton kernels without a GPU: interpreted against the torch kernel, and compiled for real cards."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.trainpipe.tables.kernels import interpreted
from trainpipe.streams import Streams
from trainpipe.tables.kernels import gpu
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.rules import AdamWRule, PartialRowWiseAdamRule, RowWiseAdagradRule, SGDRule

triton = pytest.importorskip("triton")

EVERY_CASE = f"""
import json, traceback, {interpreted.__name__} as module
module.hurry_the_interpreter()
faults = {{}}
for case in module.CASES:
    try:
        faults[case.__name__] = case("cpu")
    except Exception:
        faults[case.__name__] = traceback.format_exc()
print(json.dumps(faults))
"""


@pytest.fixture(scope="module")
def faults_in_a_subprocess():
    command, environment = [sys.executable, "-c", EVERY_CASE], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[4], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", [case.__name__ for case in interpreted.CASES])
def test_interpreted(faults_in_a_subprocess, case):
    assert faults_in_a_subprocess[case] is None, faults_in_a_subprocess[case]


TYPES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def compile_for(architecture, program, arguments, constants):
    """As a launch would, with the alignment that it finds for torch's tensors."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from trainpipe.tables.kernels.gpu.triton_kernel import OPTIONS

    signature, aligned = {}, {}
    for n, (parameter, value) in enumerate(zip(program.params, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[parameter.name] = f"*{TYPES[value.dtype]}"
            if not parameter.do_not_specialize_on_alignment:
                aligned[n,] = [["tt.divisibility", 16]]
        else:
            assert isinstance(value, float) or parameter.do_not_specialize
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    source = ASTSource(program, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), OPTIONS)


def resources(compiled, folder):
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.run(
        [tool, "-res-usage", folder / "kernel.cubin"], capture_output=True, text=True
    ).stdout
    return {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


# MLPerf's tables, and the variants that need the most registers.
MLPERF = RowWiseAdagradRule(), 128, torch.float32
HEAVIEST = AdamWRule(weight_decay=0.1), 8, torch.float16
WIDEST = PartialRowWiseAdamRule(weight_decay=0.1), 301, torch.bfloat16


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_they_compile_with_no_spills_and_no_atomics(architecture, tmp_path):
    from trainpipe.tables.kernels.gpu import triton_kernel

    kernel = triton_kernel.TritonKernel(Streams(torch.device("cpu")))
    for variant in (MLPERF, HEAVIEST, WIDEST):
        with mock.patch.object(triton_kernel, "launch") as launch:
            interpreted.one_step(kernel, "cpu", *variant, *interpreted.few_bags())
        assert len(launch.call_args_list) == 10
        for (program, _, *arguments), constants in launch.call_args_list[0 if variant is MLPERF else -1 :]:
            compiled = compile_for(architecture, program, arguments, constants)
            used = resources(compiled, tmp_path)
            assert used["STACK"] == used["LOCAL"] == 0 < used["REG"], (program, variant, used)
            assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
            if variant is MLPERF and "WIDTH" in constants:
                assert "ld.global.v4" in compiled.asm["ptx"]  # 16 bytes a load


class Wrong(TorchKernel):
    def update(self, runs, gradients, slots, optimizer, steps, scale=1.0):
        super().update(runs, gradients, slots, optimizer, [step._replace(salt=0) for step in steps], scale)


@pytest.mark.parametrize(
    ("stand_in", "complaint"),
    [
        (Wrong, "the rows differ"),
        (mock.Mock(side_effect=RuntimeError("ptxas is missing")), "ptxas is missing"),
    ],
)
def test_kernels_that_fail_their_check_give_way_with_a_warning(monkeypatch, stand_in, complaint):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(gpu, "_faults", {})
    monkeypatch.setattr(gpu, "_triton", stand_in)
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"failed their check .* {complaint}") as warned:
        chosen = [
            gpu.kernel_for_a_gpu(8, torch.bfloat16, SGDRule(), Streams(torch.device("cpu"))) for _ in "12"
        ]
    assert len(warned) == 1
    assert {(type(each), each.name) for each in chosen} == {(TorchKernel, "torch (Triton failed its check)")}
    assert torch.equal(random_state, torch.get_rng_state())


def test_without_triton_the_torch_kernel_runs(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "triton", None)
    kernel = gpu.kernel_for_a_gpu(8, torch.float32, None, Streams(torch.device("cpu")))
    assert (type(kernel), kernel.name) == (TorchKernel, "torch (Triton is not installed)")
