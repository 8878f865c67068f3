"""One GPU, real or emulated. The local tables need torch alone."""

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward

import trainpipe
from batches.containers import tree
from tests.oracle import (
    EPS,
    KINDS,
    LR,
    Model,
    Plain,
    assert_same_weights,
    build,
    check,
    dense_optimizer,
    make_data,
    table_parameters,
)
from tests.trainpipe.engine.test_contract import Branches, Fragile, ReadsATable
from tests.trainpipe.simple import Line, numbers
from trainpipe import checkpoint

pytestmark = pytest.mark.cuda
# A lookup that was not prepared waits for its sizes, and for whether it repeats an earlier one.
UNPREPARED = ["SideStreams.read", "Request.same_as", "_on_the_device", "Jagged.to"]
# A rank that has no gradient for a dense parameter must read whether another rank has.
UNEVEN = ["Replicas._sum"]
MAY_SKIP = pytest.mark.cuda(waits=["Updater._accept"])
# With prefetch=0 there is no side stream and no pinned memory, so each copy blocks.
WITHOUT_STREAMS = ["to_device", "Streams.read"]


@pytest.mark.cuda(waits=WITHOUT_STREAMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [1, 3])
def test_streams_equal_no_streams_and_the_plain_loop(k, kind):
    data = make_data([20])
    with_streams = check(Model(), data, k, kind, device="cuda")
    without = check(Model(), data, k, kind, device="cuda", prefetch=0)
    assert_same_weights(with_streams.model, without.model)


class Slow(Model):
    """Lets the host and the copy stream run far ahead of the compute stream."""

    def forward(self, batch):
        if batch.dense.is_cuda:
            torch.cuda._sleep(20_000_000)
        return super().forward(batch)


def test_a_lagging_compute_stream_reads_the_right_batches():
    check(Slow(), make_data([30]), 2, device="cuda", clip_norm=0.1)


@pytest.mark.cuda(waits=["to_device", "fingerprint"])  # those of the loader itself
def test_batches_on_the_device_and_a_compute_stream_of_the_users():
    data = make_data([10])
    with torch.cuda.stream(torch.cuda.Stream()), build(Slow(), device="cuda") as pipeline:
        list(pipeline.run(batch.to("cuda") for batch in data[0]))
    torch.cuda.synchronize()
    assert_same_weights(pipeline.model, Plain(Slow()).train(data))


def test_a_step_never_waits_for_the_gpu():
    data = make_data([12])[0]
    with build(Model(), "rowwise_adagrad", device="cuda", grad_accum=2, clip_norm=1.0) as pipeline:
        list(pipeline.run(data[:2]))
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert len(list(pipeline.run(data))) == 12
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=MAY_SKIP)])
def test_amp(dtype):
    data = make_data([6])
    with build(Model(), "sgd", device="cuda", amp_dtype=dtype) as pipeline:
        assert {output.dtype for output in pipeline.run(data[0])} == {dtype}
    assert {parameter.dtype for parameter in pipeline.model.parameters()} == {torch.float32}


def test_pin_and_record():
    batch = make_data([1])[0][0].pin_memory()
    assert all(tensor.is_pinned() for tensor in tree.tensors(batch))
    moved = batch.to("cuda", non_blocking=True)
    moved.record_stream(torch.cuda.Stream())
    assert all(tensor.is_cuda for tensor in tree.tensors(moved))


def test_checkpoint_moves_to_the_cpu(tmp_path):
    data = make_data([4])
    checkpoint.save(check(Model(), data, device="cuda"), tmp_path)
    with build(Model(seed=1)) as pipeline:
        checkpoint.load(pipeline, tmp_path, position=False)
        list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, Plain(Model()).train(data).train(data))


@MAY_SKIP
def test_a_nan_skips_its_window():
    data = make_data([6])
    data[0][2].dense[0, 0] = torch.nan
    with build(Fragile(), device="cuda", grad_accum=2, skip_nonfinite=True) as pipeline:
        list(pipeline.run(data[0]))
    assert pipeline.skipped_windows == 1
    assert_same_weights(pipeline.model, Plain(Fragile()).train([data[0][:2] + data[0][4:]], 2))


@pytest.mark.cuda(waits=UNPREPARED)
def test_branches_and_unprepared_lookups():
    check(Branches(), make_data([7]), 3, device="cuda", clip_norm=0.1)


def test_frozen_tables_and_a_table_read_as_a_matrix():
    model = ReadsATable()
    model.bags.embedding_bags["user"].requires_grad_(False)
    check(model, make_data([4]), 2, device="cuda", clip_norm=0.1)


def test_tables_at_different_rates():
    def optimizers(model):
        tables = table_parameters(model)
        groups = [{"params": tables[:1], "lr": 0.5}, {"params": tables[1:]}]
        return [dense_optimizer(model), torch.optim.Adagrad(groups, LR, eps=EPS)]

    data = make_data([4])
    with build(Model(), device="cuda") as pipeline:
        trainpipe.table_optimizer(pipeline.model).param_groups[0]["lr"] = 0.5
        list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, Plain(Model(), optimizers=optimizers).train(data))


class Noisy(Model):
    """A model that draws from the device's generator and has buffers, both of which a checkpoint holds."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.hidden = torch.nn.Sequential(self.hidden, torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3))


@pytest.mark.parametrize("background", [False, True])
def test_a_run_resumes_inside_a_window(tmp_path, background):
    data = make_data([7])[0]
    with build(Noisy(), device="cuda", grad_accum=2) as unbroken:
        for n, _ in enumerate(unbroken.run(data)):
            if n == 2:
                checkpoint.save(unbroken, tmp_path, background=background)
        checkpoint.wait(unbroken)
    with build(Noisy(seed=1), device="cuda", grad_accum=2) as resumed:
        checkpoint.load(resumed, tmp_path)
        assert len(list(resumed.run(data))) == 5
    assert_same_weights(resumed.model, unbroken.model)


class Opaque:
    """A Pipelineable that keeps its tensor where no walk through its attributes finds it."""

    def __init__(self, tensor):
        self.get, self.batch_size = lambda: tensor, len(tensor)

    def to(self, device, non_blocking=False):
        return Opaque(self.get().pin_memory().to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.get().record_stream(stream)


def test_a_pipelineable_records_its_own_tensors():
    model = Line(lambda batch: batch["inner"].get()).cuda()
    with trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), "cuda") as pipeline:
        outputs = [output.item() for output in pipeline.run([{"inner": Opaque(x)} for x in numbers(1, 2, 3)])]
    assert outputs == [1, 2, 3]


def test_a_keyed_jagged_tensor_built_from_offsets():
    torchrec = pytest.importorskip("torchrec")
    data = make_data([4])
    for batch in data[0]:
        ids = batch.ids
        batch.ids = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights(), offsets=ids.offsets())
    check(Model(), data, 2, device="cuda")


def test_an_optimizer_declared_on_the_cpu_follows_its_tables():
    model, data = Model(), make_data([3])
    _apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
    model = trainpipe.shard(model, "cuda")
    list(trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cuda").run(data[0]))
    assert_same_weights(model, Plain(Model()).train(data))
