"""The check before a kernel's first use: it must give the torch kernel's results on a tiny table."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from trainpipe.errors import describe
from trainpipe.streams import Streams
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors, RowOptimizer
from trainpipe.tables.store.row_store import Slots

_ROWS = 12
_BAGS = 40


def find_fault(
    make: Callable[[Streams], Kernel],
    width: int,
    dtype: torch.dtype,
    optimizer: RowOptimizer,
    device: torch.device,
) -> str | None:
    """Return what is wrong with the kernel that `make` gives, if anything."""
    streams = Streams(device)
    expected = _results(TorchKernel(streams), width, dtype, optimizer, device)
    try:
        found = _results(make(streams), width, dtype, optimizer, device)
    except Exception as error:  # Importing, compiling and launching can each fail in many ways.
        return describe(error)
    for name, wanted in expected.items():
        if not _agree(found[name], wanted):
            return f"the {name} differ from the torch kernel's"
    return None


def _agree(found: Tensor, wanted: Tensor) -> bool:
    close = torch.isclose(found.double(), wanted.double(), rtol=1e-4, atol=1e-5)
    if wanted.dtype.itemsize != 2:
        return bool(close.all())
    # The last bit of a sum can tip the rounding of a half-precision number, but seldom.
    near = torch.isclose(found.double(), wanted.double(), rtol=2**-6, atol=1e-5)
    return bool(near.all() and close.double().mean() > 0.9)


def _results(
    kernel: Kernel, width: int, dtype: torch.dtype, optimizer: RowOptimizer, device: torch.device
) -> dict[str, Tensor]:
    """Train two shards, with empty bags, bags that were not reached, and one row in half of the ids.

    The first step has weights for the ids, and a rate for each shard. The second has no weights and one rate.
    The values come from a generator of their own, so the check changes no run.
    """
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    lengths = torch.arange(_BAGS, device=device) % 8
    count = int(lengths.sum())
    ids = (uniform(count) * 2 * _ROWS - _ROWS).clamp(0, _ROWS - 2).long()
    state = {each.name: uniform(_ROWS, 1 if each.row_wise else width) + 0.1 for each in optimizer.state}
    weight = (uniform(_ROWS, width) - 0.5).to(dtype)
    slots = Slots(weight, state, [_ROWS // 2, _ROWS])
    reached = (uniform(_BAGS) > 0.3).float()
    gradients = [BagGradients((uniform(_BAGS, width) - 0.5) * reached[:, None], reached)]
    first = ShardStep(Factors(rate=0.1, root_scale=1.5), salt=1, key_shift=2, column=3)
    second = ShardStep(Factors(rate=0.2), salt=-(2**62), key_shift=-4, column=0)

    weighted = Bags(ids, lengths, uniform(count))
    plain = Bags(ids, lengths)
    results = {"pooled vectors": torch.cat([kernel.pool(weight, weighted), kernel.pool(weight, plain)])}
    results["outputs"] = kernel.pool(weight, plain, features=4)
    runs = kernel.prepare(weighted, _ROWS)
    results["norms"] = kernel.squared_norms(runs, gradients, slots.ends)
    kernel.update(runs, gradients, slots, optimizer, [first, second], uniform(1)[0] + 0.5)
    kernel.update(kernel.prepare(plain, _ROWS), gradients, slots, optimizer, [second, second])
    results["rows"] = weight
    return results | {f"values of {name}": each for name, each in state.items()}
