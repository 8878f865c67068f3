"""float16 and bfloat16 rows."""

from unittest import mock

import pytest
import torch
import torchrec

import trainpipe
from batches import Jagged
from tests.oracle import make_data, table_parameters, world
from tests.trainpipe.tables.kinds.nets import OPTIMIZERS, Net, SparsePlain, start, train
from trainpipe import checkpoint
from trainpipe.streams import Streams
from trainpipe.tables import random
from trainpipe.tables.kernels import native
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.reference import TorchKernel
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.store.row_store import Slots

HALF = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
needs_c = pytest.mark.skipif(native.extension is None, reason="the C kernel needs a compiler at install time")


@HALF
@pytest.mark.parametrize("value", [1.0003, -0.0123, 3e-6, -1e-8, 300.1])
def test_rounding_is_to_a_neighbour_and_right_on_average(dtype, value):
    drawn = random.draws(7, torch.arange(1000)[:, None], torch.arange(100))
    rounded = random.round_stochastically(torch.full((1000, 100), value), dtype, drawn)
    low, high = rounded.unique()
    assert (
        float(low) < value < float(high)
        and abs(int(high.abs().view(torch.int16)) - int(low.abs().view(torch.int16))) == 1
    )
    assert abs(float(rounded.double().mean()) - value) < 0.01 * (float(high) - float(low))


@needs_c
@HALF
def test_the_kernels_read_and_round_every_number_alike(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 16)
    bags, results = Bags(torch.arange(len(every)), torch.ones(len(every), dtype=torch.int64)), []
    gradient = every.float() * torch.randn(every.shape, generator=torch.Generator().manual_seed(0))
    for kernel in (TorchKernel(Streams(torch.device("cpu"))), native.NativeKernel()):
        slots, steps = Slots(every.clone(), {}, [99, len(every)]), [ShardStep(Factors(0.5), -5, 3, 8)] * 2
        torch.testing.assert_close(kernel.pool(every, bags), every.float(), atol=0, rtol=0, equal_nan=True)
        kernel.update(kernel.prepare(bags, len(every)), [BagGradients(gradient)], slots, SGDRule(), steps)
        results.append(slots.weight)
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)


def test_first_values_never_change():
    """A checkpoint leaves out the rows that were never used."""
    uniform, normal = (
        random.initial_rows(-3, torch.tensor([2**50]), range(4, 6), b) for b in ((-0.5, 0.25), None)
    )
    assert uniform.tolist() == [[-0.18587934970855713, -0.4368281960487366]]
    assert normal[0].tolist() == pytest.approx([-0.20489377, -1.37717485])


@needs_c
@pytest.mark.parametrize("bounds", [None, (-0.5, 0.25)])
def test_first_values_are_the_same_without_the_c_kernel(bounds):
    keys = torch.arange(-500, 500) * 2**50
    rows = random.initial_rows(-3, keys, range(4, 104), bounds)
    with mock.patch.object(random, "extension", None):
        assert torch.equal(rows, random.initial_rows(-3, keys, range(4, 104), bounds))
    expected = (0, 1) if bounds is None else (-0.125, 0.75 / 12**0.5)
    assert (float(rows.mean()), float(rows.std())) == pytest.approx(expected, abs=0.01)


def test_the_draws_are_part_of_the_formats():
    """SplitMix64's first output for the seed 0 is 0xE220A8397B1DCDAF."""
    assert int(random.mix(torch.tensor(0x9E3779B97F4A7C15 - 2**64))) == 0xE220A8397B1DCDAF - 2**64
    assert random.draws(0, torch.tensor([[0]]), torch.tensor([1])).tolist() == [[0xE220A8]]


def exact(dtype, name, plan=None, cache=None):
    """A sum that differs in its last float32 bit may, very rarely, round to the other neighbour."""
    data = make_data([5, 4][: world()])
    plain = SparsePlain(Net(dtype=dtype), OPTIMIZERS[name]).train(data, 2).model.state_dict()
    pipeline = train(start(Net(dtype=dtype), OPTIMIZERS[name], plan, cache, grad_accum=2), data)
    for key, value in checkpoint.gather(pipeline.model).items():
        if "embedding" in key:
            assert value.dtype == dtype and (value != plain[key]).sum() <= 2, key
        torch.testing.assert_close(value, plain[key], atol=1e-4, rtol=torch.finfo(dtype).eps)
    state = (
        pipeline.state_dict()["optimizer"]["bags.embedding_bags.tags.weight"]["state"] if world() == 1 else {}
    )
    assert all(value.dtype == torch.float32 for key, value in state.items() if key != "step")


@HALF
@pytest.mark.parametrize("name", ["sgd, L2", "row-wise adagrad, L2", "adam"])
@pytest.mark.parametrize("kernel", ["C", "torch"])
def test_one_process(dtype, name, kernel):
    with mock.patch.object(native, "extension", native.extension if kernel == "C" else None):
        exact(dtype, name)


@HALF
@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_the_draws_do_not_depend_on_the_ranks(on_ranks, dtype, plan):
    on_ranks(2, exact, dtype, "adagrad", plan)


@HALF
def test_nor_on_the_cache(dtype):
    exact(dtype, "adagrad", cache=trainpipe.Cache(15_000))


def test_steps_too_small_for_the_dtype_add_up():
    class Sum(trainpipe.Embeddings):
        def __call__(self, batch):
            return super().__call__(batch)["t"].values().sum(), None

    model = Sum([trainpipe.Table("t", 1, 512, init_range=0, dtype=torch.bfloat16)])
    table_parameters(model)[0].data.fill_(1)
    pipeline = trainpipe.TrainPipelineSparseDist(
        trainpipe.shard(model, "cpu", ("sgd", {"lr": 1e-4})), None, "cpu"
    )
    train(pipeline, [[Jagged.from_lists({"t": [[0]]})] * 200])
    assert float(table_parameters(model)[0].float().mean()) == pytest.approx(0.98, abs=0.002)


@pytest.mark.parametrize(("name", "dtype"), [("FP16", torch.float16), ("BF16", torch.bfloat16)])
def test_torchrecs_data_type(name, dtype):
    model = Net()
    config = torchrec.EmbeddingBagConfig(19, 24, "query", torchrec.DataType[name], ["query"])
    model.weighted = torchrec.EmbeddingBagCollection([config], is_weighted=True)
    before = table_parameters(model.weighted)[0].float().clone()
    pipeline = train(start(model, "adagrad"), make_data([7], torchrec=True))
    after = table_parameters(model.weighted)[0]
    assert after.dtype == dtype and after.isfinite().all() and (after - before).abs().max() > 0.005
    assert f"19 x 24 {str(dtype)[6:]}, local, sparse adagrad" in pipeline.explain()
