"""The C kernel, fbgemm's CPU build, the torch kernel and torch's own dense optimizers agree."""

import functools
import importlib.util
import platform
import shutil
import subprocess
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracle import KINDS, Model, build, check, make_data, plain_table_optimizer
from trainpipe.streams import Streams
from trainpipe.tables.kernels import native, reference
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.gpu.fbgemm_kernel import FbgemmKernel
from trainpipe.tables.kernels.native import NativeKernel
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim import kinds
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.store.row_store import Slots

needs_c = pytest.mark.skipif(native.extension is None, reason="the C kernel needs a compiler at install time")


class InSmallBlocks(TorchKernel):
    """So that runs reach from one block into the next, and through whole blocks."""

    small_blocks = mock.patch.object(reference, "BLOCK_ELEMENTS", 24)
    squared_norms, update = small_blocks(TorchKernel.squared_norms), small_blocks(TorchKernel.update)


CPU = Streams(torch.device("cpu"))
needs_fbgemm = pytest.mark.skipif(not importlib.util.find_spec("fbgemm_gpu"), reason="needs fbgemm")
KERNELS = [
    pytest.param(functools.partial(TorchKernel, CPU), id="torch"),
    pytest.param(functools.partial(InSmallBlocks, CPU), id="torch in blocks"),
    pytest.param(NativeKernel, id="C", marks=needs_c),
    pytest.param(functools.partial(FbgemmKernel, CPU, TorchKernel(CPU)), id="fbgemm", marks=needs_fbgemm),
]


def at(*rates):
    return [ShardStep(Factors(rate)) for rate in rates]


@pytest.mark.parametrize("make_kernel", KERNELS)
@given(
    kind=st.sampled_from(KINDS),
    rows=st.sampled_from([2, 7, 2048, 2049, 70_000]),
    width=st.sampled_from([1, 5, 8, 16, 19]),
    lengths=st.lists(st.integers(0, 5), max_size=30),
    weighted=st.booleans(),
    scale=st.sampled_from([1.0, 0.25, torch.tensor(0.5)]),
    second_rate=st.sampled_from([0.1, 0.2]),
    seed=st.integers(0, 99),
)
@settings(max_examples=80, derandomize=True, deadline=None)
def test_one_step(make_kernel, kind, rows, width, lengths, weighted, scale, second_rate, seed):
    kernel = make_kernel()
    torch.manual_seed(seed)
    lengths, table = torch.tensor(lengths, dtype=torch.int64), torch.randn(rows, width, requires_grad=True)
    few = torch.cat([torch.randint(rows, (8,)), torch.tensor([0, rows - 1])])
    ids = few[torch.randint(10, (int(lengths.sum()),))]
    weights, upstream = torch.rand(len(ids)) if weighted else None, torch.randn(len(lengths), width)
    optimizer = kinds.KINDS[kind](eps=1e-3)
    state = {each.name: torch.zeros(rows, 1 if each.row_wise else width) for each in optimizer.state}
    slots, bags = Slots(table.detach().clone(), state, [rows // 2, rows]), Bags(ids, lengths, weights)

    pooled, runs = kernel.pool(slots.weight, bags), kernel.prepare(bags, rows)
    gradients = [BagGradients(piece) for piece in upstream.clone().tensor_split([0, seed % 7, 7])]
    squared_norms = kernel.squared_norms(runs, gradients, slots.ends)
    kernel.update(runs, gradients, slots, optimizer, at(0.1, second_rate), scale)

    before, vectors = table.detach().clone(), table[ids] * (1 if weights is None else weights[:, None])
    expected = torch.zeros_like(upstream).index_add(0, torch.repeat_interleave(lengths), vectors)
    torch.testing.assert_close(pooled, expected.detach())
    (expected * upstream).sum().backward()
    by_shard = [float(shard.square().sum()) for shard in table.grad.tensor_split([rows // 2])]
    assert squared_norms.tolist() == pytest.approx(by_shard, rel=1e-5)
    table.grad *= scale
    plain_table_optimizer([table], kind).step()
    step = table.detach() - before
    step[rows // 2 :] *= second_rate / 0.1
    torch.testing.assert_close(slots.weight, before + step, atol=1e-5, rtol=0)


@pytest.mark.parametrize("make_kernel", KERNELS)
def test_a_bag_that_the_backward_did_not_reach_touches_no_row(make_kernel):
    """With an eps of 0, Adagrad turns a row that it steps by a gradient of zero into NaN."""
    kernel = make_kernel()
    slots = Slots(torch.ones(4, 2), {"sum": torch.zeros(4, 2)}, [4])
    runs = kernel.prepare(Bags(torch.tensor([0, 1, 1, 2, 3]), torch.tensor([2, 2, 1])), 4)
    gradients = [
        BagGradients(torch.tensor([[0.0, 0.0], [3.0, -3.0]]), reached=torch.tensor([0.0, 1.0])),
        BagGradients(torch.zeros(1, 2)),
    ]
    kernel.update(runs, gradients, slots, kinds.KINDS["adagrad"](eps=0.0), at(0.5))
    assert slots.weight[:3].tolist() == [[1, 1], [0.5, 1.5], [0.5, 1.5]]
    assert slots.weight[3].isnan().all()


@pytest.mark.parametrize("make_kernel", KERNELS)
@pytest.mark.parametrize(("features", "batch"), [(3, 0), (3, 1), (1, 5), (7, 3000)])
def test_features_are_pooled_side_by_side(make_kernel, features, batch):
    torch.manual_seed(0)
    lengths = torch.randint(4, (features * batch,))
    table, bags = torch.randn(99, 8), Bags(torch.randint(99, (int(lengths.sum()),)), lengths)
    expected = reference.pool_bags(table, bags).view(features, batch, 8).transpose(0, 1).flatten(1)
    with mock.patch.object(torch, "get_num_threads", return_value=3):
        torch.testing.assert_close(make_kernel().pool(table, bags, features), expected)


@needs_c
@pytest.mark.parametrize(
    ("ids", "lengths"), [([4], [1]), ([-1], [1]), ([0], [2]), ([0, 1], [1]), ([0], [-1])]
)
def test_the_c_kernel_checks_its_bounds(ids, lengths):
    kernel, slots = NativeKernel(), Slots(torch.zeros(4, 2), {}, [4])
    with pytest.raises(IndexError):
        runs = kernel.prepare(Bags(torch.tensor(ids), torch.tensor(lengths)), 4)
        kernel.update(runs, [BagGradients(torch.ones(1, 2))], slots, SGDRule(), at(0.1))
    assert not slots.weight.any()
    with pytest.raises(IndexError):
        kernel.pool(slots.weight, Bags(torch.tensor(ids), torch.tensor(lengths)))


@needs_c
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [7, 16, 32, 64, 128, 129, 272])
def test_the_c_kernel_pools_to_torchs_bits_on_any_number_of_threads(dtype, width):
    """With empty bags at both ends, and one that is longer than a thread's share."""
    torch.manual_seed(0)
    lengths = torch.cat([torch.tensor([0, 0, 9000]), torch.randint(4, (4000,)), torch.tensor([0, 0])])
    table, bags = torch.randn(99, width).to(dtype), Bags(torch.randint(99, (int(lengths.sum()),)), lengths)
    for threads in (1, 2, 3):
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            assert torch.equal(NativeKernel().pool(table, bags), reference.pool_bags(table.float(), bags))


@needs_c
@pytest.mark.parametrize("bits", range(33))
def test_the_c_kernel_sorts_stably_at_any_size_of_table(bits):
    torch.manual_seed(bits)
    rows = min(2**bits + bits % 2, 2**32 - 1)
    ids = torch.cat([torch.randint(rows, (50,)), torch.tensor([rows - 1, 0])]).repeat(2)
    keys = NativeKernel().prepare(Bags(ids, torch.ones_like(ids)), rows).keys
    assert torch.equal(keys & 0xFFFFFFFF, ids.argsort(stable=True))


@needs_c
def test_the_c_kernel_refuses_a_table_that_has_outgrown_its_keys():
    with pytest.raises(NotImplementedError, match="shard them over more ranks"):
        NativeKernel().prepare(Bags(torch.tensor([2**32]), torch.tensor([1])), 2**32 + 1)


def test_the_c_kernel_gives_the_same_bits_on_any_number_of_threads():
    torch.manual_seed(0)
    bags, upstream, results = (
        Bags(torch.randint(99, (8000,)), torch.full((4000,), 2)),
        torch.randn(4000, 16),
        [],
    )
    for threads in (1, 3):
        slots, kernel = Slots(torch.zeros(99, 16), {}, [99]), NativeKernel()
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            kernel.update(kernel.prepare(bags, 99), [BagGradients(upstream)], slots, SGDRule(), at(0.1))
        results.append(slots.weight)
    assert torch.equal(*results) and results[0].all()


@needs_c
@pytest.mark.parametrize("kind", KINDS)
def test_a_cpu_trains_on_the_c_kernel(kind):
    with (
        mock.patch.object(TorchKernel, "update", side_effect=AssertionError),
        build(Model(), kind) as pipeline,
    ):
        assert len(list(pipeline.run(make_data([2])[0]))) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_training_without_the_c_kernel(kind):
    with mock.patch.object(native, "extension", None):
        check(Model(), make_data([5]), 2, kind, clip_norm=0.3)


@needs_c
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86 code")
def test_the_compiler_keeps_the_prefetches():
    """No result shows that they are gone; the update is only slower."""
    code = subprocess.run(["objdump", "-d", native.extension.__file__], capture_output=True, text=True).stdout
    assert "\tprefetch" in code
