"""The kernels for a GPU, and the choice among them.

    fbgemm_kernel.py   calls fbgemm's table-batched embedding, for the tables that it trains exactly
    triton_kernel.py   launches the programs of triton_*.py, which serve every table
    check.py           compares a kernel with the torch kernel on a tiny table, before its first use

A kernel that is absent, or that fails its check, gives way to the next. The last is the torch kernel.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable

import torch

from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import Kernel
from trainpipe.tables.kernels.gpu import fbgemm_kernel
from trainpipe.tables.kernels.gpu.check import find_fault
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.rules import SGDRule

_faults: dict[object, str | None] = {}  # This caches the check's finding for each kernel and kind of table.


def kernel_for_a_gpu(
    width: int, dtype: torch.dtype, optimizer: RowOptimizer | None, streams: Streams
) -> Kernel:
    """Return the kernel for such a table. Without an optimizer, its rows are only pooled and summed."""
    optimizer = optimizer or SGDRule()
    general = general_kernel(width, dtype, optimizer, streams)
    if not (fbgemm_kernel.is_exact_for(width, dtype, optimizer) and _fbgemm_runs_on(streams.device)):
        return general

    def checked(plain: Streams) -> Kernel:
        return fbgemm_kernel.FbgemmKernel(plain, TorchKernel(plain))

    if not _passes_its_check("fbgemm", checked, width, dtype, optimizer, streams.device):
        return general
    return fbgemm_kernel.FbgemmKernel(streams, general)


def general_kernel(width: int, dtype: torch.dtype, optimizer: RowOptimizer, streams: Streams) -> Kernel:
    """Return the Triton kernel; or the torch kernel, whose name then says why."""
    if reason := _obstacle_to_triton(optimizer, streams.device):
        return TorchKernel(streams, f"torch ({reason})")
    if not _passes_its_check("Triton", _triton, width, dtype, optimizer, streams.device):
        return TorchKernel(streams, "torch (Triton failed its check)")
    return _triton(streams)


def _passes_its_check(
    name: str,
    make: Callable[[Streams], Kernel],
    width: int,
    dtype: torch.dtype,
    optimizer: RowOptimizer,
    device: torch.device,
) -> bool:
    """Check a kernel once for each kind of table, and warn if it fails."""
    variant = name, device, width, dtype, type(optimizer), bool(optimizer.l2)
    if variant not in _faults:
        _faults[variant] = find_fault(make, width, dtype, optimizer, device)
        if _faults[variant]:
            warnings.warn(
                f"the {name} kernels failed their check on {device}, for {optimizer.kind} on {width} "
                f"columns of {dtype}: {_faults[variant]}. Another kernel runs instead, which may be slower",
                stacklevel=2,
            )
    return not _faults[variant]


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None


def _fbgemm_runs_on(device: torch.device) -> bool:
    if not _is_nvidia(device):
        return False
    try:
        fbgemm = importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError, RuntimeError):  # It is absent, or was built for another torch.
        return False
    return bool(getattr(fbgemm, "__variant__", None) == "cuda")


def _obstacle_to_triton(optimizer: RowOptimizer, device: torch.device) -> str | None:
    if not optimizer.follows_the_formula:
        return f"{optimizer.kind} has a step of its own"
    if not (_is_nvidia(device) or os.environ.get("TRITON_INTERPRET") == "1"):
        return "this is no NVIDIA GPU"
    if importlib.util.find_spec("triton"):
        return None
    return "Triton is not installed"


def _triton(streams: Streams) -> Kernel:
    from trainpipe.tables.kernels.gpu.triton_kernel import TritonKernel  # This imports Triton.

    return TritonKernel(streams)
