"""The cases of test_triton.py. On a CPU they need a process in which Triton is interpreted from the start."""

import mmap
import warnings
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.oracle import Model, check, make_data
from trainpipe.streams import Streams
from trainpipe.tables import random
from trainpipe.tables.kernels import gpu
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import (
    RULES,
    AdagradRule,
    AdamRule,
    PartialRowWiseAdamRule,
    RowWiseAdagradRule,
    SGDRule,
)
from trainpipe.tables.store.row_store import Slots
from trainpipe.testing import SimulatedDevice


def hurry_the_interpreter():
    """It checks each operation for an overflow, only to ignore what it finds. That is most of its time."""
    from triton.language.semantic import TritonSemantic

    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None


def kernels(device):
    from trainpipe.tables.kernels.gpu.triton_kernel import TritonKernel

    streams = Streams(torch.device(device))
    return TorchKernel(streams), TritonKernel(streams)


def one_step(kernel, device, optimizer, width, dtype, lengths, ids, rows, keyed=False, plain=False):
    """`plain` leaves out the ids' weights, the flags, and the scale on the device."""
    torch.manual_seed(0)
    state = {s.name: torch.rand(rows, 1 if s.row_wise else width).to(device) for s in optimizer.state}
    keys = torch.randint(-(2**62), 2**62, (rows,)).to(device) if keyed else None
    slots = Slots(torch.randn(rows, width).to(device, dtype), state, [1, 1, rows // 2, rows], keys)
    bags = Bags(ids.to(device), lengths.to(device), None if plain else torch.rand(len(ids)).to(device))
    reached = torch.ones(len(lengths)) if plain else (torch.rand(len(lengths)) > 0.4).float()
    values, reached = (torch.randn(len(lengths), width) * reached[:, None]).to(device), reached.to(device)
    # The pieces are read where they are: one is whole, and the others are columns of wider matrices.
    aligned, unaligned = (torch.nn.functional.pad(values, (n, 8 - n))[:, n : n + width] for n in (4, 1))
    pieces = (values, slice(3)), (values, slice(0)), (aligned, slice(3, 6)), (unaligned, slice(6, None))
    gradients = [BagGradients(matrix[n], None if plain else reached[n]) for matrix, n in pieces]
    steps = [
        ShardStep(optimizer.factors(0.1 * n, n), random.salt_of(7, n), 5 - n, 3 * n) for n in (1, 2, 3, 4)
    ]
    pooled, runs = kernel.pool(slots.weight, bags), kernel.prepare(bags, rows)
    squares = kernel.squared_norms(runs, gradients, slots.ends)
    kernel.update(runs, gradients, slots, optimizer, steps, 0.5 if plain else torch.tensor(0.5).to(device))
    return [pooled, squares, *state.values(), slots.weight]


def agree(device, optimizer, width, dtype, *case, tolerance=1e-5, **options):
    expected, found = (
        one_step(k, device, optimizer, width, dtype, *case, **options) for k in kernels(device)
    )
    if dtype != torch.float32:  # other draws would move half of the numbers
        wanted, rows = expected.pop(), found.pop()
        assert (rows != wanted).sum() <= 1 + wanted.numel() // 100, (optimizer, width, dtype)
        torch.testing.assert_close(rows.float(), wanted.float(), rtol=2**-7, atol=1e-6)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def few_bags():
    return torch.tensor([0, 2, 1, 0, 3, 1, 2, 0]), torch.tensor([0, 4, 4, 1, 4, 6, 0, 2, 5]), 8


def every_optimizer_decay_and_dtype(device):
    decays = [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled": True}]
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    for n, rule in enumerate(RULES):
        for m in (0, 1):
            optimizer, dtype = rule(eps=1e-3, **decays[(n + m) % 3]), dtypes[(n // 2 + 2 * m) % 3]
            agree(device, optimizer, 12, dtype, *few_bags(), keyed=n % 2, plain=m == n % 2)


def any_width(device):
    for width in (1, 128, 300):
        agree(device, PartialRowWiseAdamRule(eps=1e-3, weight_decay=0.1), width, torch.float32, *few_bags())
    agree(device, AdagradRule(eps=1e-3), 300, torch.bfloat16, torch.tensor([2]), torch.tensor([1, 1]), 2)


def no_ids_and_no_bags(device):
    nothing = torch.zeros(0, dtype=torch.int64)
    for lengths in (nothing, torch.zeros(5, dtype=torch.int64)):
        agree(device, AdagradRule(), 4, torch.float32, lengths, nothing, 8)


def the_same_draws_at_the_edges_of_half_precision(device):
    """The gradient is zero and `shrink` is exact, so that the rounding alone decides."""
    edges = torch.tensor([0, 2**-24, 3e-6, 2**-14, 1e-3, 1, 43000, 43680, 6e4, 3e38, torch.inf, torch.nan])
    for dtype in (torch.float16, torch.bfloat16):
        found = []
        for kernel in kernels(device):
            slots = Slots(torch.cat([edges, -edges]).repeat(8, 1).to(device, dtype), {}, [8])
            runs = kernel.prepare(Bags(torch.arange(8).to(device), torch.tensor([8]).to(device)), 8)
            step = ShardStep(Factors(0.0, shrink=1.5), -(2**63), 2**40, 7)
            kernel.update(
                runs, [BagGradients(torch.zeros(1, 24).to(device))], slots, SGDRule(decoupled=True), [step]
            )
            found.append(slots.weight)
        torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


def one_row_takes_half_of_all_ids(device):
    """Where it is interpreted, with chunks so small that 300 ids have several long runs."""
    from trainpipe.tables.kernels.gpu import triton_sums as programs

    count, chunk = (300, 4) if device == "cpu" else (300_000, programs.CHUNK.value)
    torch.manual_seed(0)
    ids = torch.randint(8, (count,)).where(torch.rand(count) < 0.5, 3)
    case = device, RowWiseAdagradRule(), 4, torch.float32, torch.full((count // 3,), 3), ids, 8
    with mock.patch.object(programs, "CHUNK", type(programs.CHUNK)(chunk)):
        agree(*case, tolerance=1e-5 if device == "cpu" else 1e-3)
        if device != "cpu":  # where a race would show
            assert all(map(torch.equal, *(one_step(kernels(device)[1], *case) for _ in range(2))))


def runs_of_every_length_at_every_offset(device):
    """They begin and end on the edges of chunks and off them, and the backward misses some runs wholly."""
    from trainpipe.tables.kernels.gpu import triton_sums as programs

    chunk = 2 if device == "cpu" else programs.CHUNK.value
    torch.manual_seed(0)
    counts = torch.randint(1, 3 * chunk + 2, (24 if device == "cpu" else 20_000,))
    ids = torch.repeat_interleave(counts)
    case = ids[torch.randperm(len(ids))], ids  # In the second order, one bag has all ids of a run.
    with mock.patch.object(programs, "CHUNK", type(programs.CHUNK)(chunk)):
        for order in case:
            agree(device, AdamRule(eps=1e-3), 4, torch.float32, counts, order, len(counts), tolerance=1e-4)


def more_than_2_to_the_31_elements(device):
    """On a CPU the table is memory of which only the pages of two rows ever exist."""
    rows, width = 2**25 + 2, 64
    if device == "cpu":
        memory = mmap.mmap(-1, 2 * rows * width, flags=mmap.MAP_PRIVATE)
        weight = torch.frombuffer(memory, dtype=torch.bfloat16).view(rows, width)
    else:
        weight = torch.zeros(rows, width, dtype=torch.bfloat16, device=device)
    kernel, bags = (
        kernels(device)[1],
        Bags(torch.tensor([rows - 1, 1]).to(device), torch.tensor([1, 1]).to(device)),
    )
    gradient = torch.arange(2.0 * width).view(2, width).to(device)
    runs, steps = kernel.prepare(bags, rows), [ShardStep(Factors(-1.0))]
    kernel.update(runs, [BagGradients(gradient)], Slots(weight, {}, [rows]), SGDRule(), steps)
    assert torch.equal(weight[[rows - 1, 1]].float(), gradient)
    assert torch.equal(kernel.pool(weight, bags), gradient)


def observing_launches(simulated):
    """Show the race checker what each program reads and changes.

    Left alone, the interpreter copies every argument back after a launch, which would count as a write.
    """
    from trainpipe.tables.kernels.gpu import triton_kernel

    launch = triton_kernel.launch

    def as_bytes(tensor):
        return tensor.flatten().contiguous().view(torch.uint8).clone()

    def observed(program, grid, *arguments, **constants):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        with _disable_current_modes():
            before = list(map(as_bytes, tensors))
            launch(program, grid, *arguments, **constants)
            pairs = zip(tensors, before, strict=True)
            changed = [tensor for tensor, old in pairs if not torch.equal(as_bytes(tensor), old)]
        simulated.checker.observe("a Triton program", reads=tensors, writes=changed)

    return mock.patch.object(triton_kernel, "launch", observed)


def a_pipeline_checks_them_and_trains_on_them(device):
    without_fbgemm = mock.patch.object(gpu, "_fbgemm_runs_on", return_value=False)
    with warnings.catch_warnings(), mock.patch.dict(gpu._faults, clear=True), without_fbgemm:
        warnings.filterwarnings("error", message=".*Triton")
        if device == "cpu":
            with SimulatedDevice() as simulated, observing_launches(simulated):
                pipeline = check(
                    Model(), make_data([2]), 2, "rowwise_adagrad", device=simulated, clip_norm=0.1
                )
        else:
            pipeline = check(Model(), make_data([6]), 2, "rowwise_adagrad", device=device, clip_norm=0.1)
        assert list(gpu._faults.values()) == [None, None]  # for two widths
    assert pipeline.explain().endswith("Table kernels here: Triton")


CASES = [
    every_optimizer_decay_and_dtype,
    any_width,
    no_ids_and_no_bags,
    the_same_draws_at_the_edges_of_half_precision,
    one_row_takes_half_of_all_ids,
    runs_of_every_length_at_every_offset,
    more_than_2_to_the_31_elements,
    a_pipeline_checks_them_and_trains_on_them,
]
