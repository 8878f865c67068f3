"""What a step costs on a GPU, by count: bytes uploaded, launches, temporaries, and the order of collectives.

Every test here also checks that the host does not wait: see tests/emulated_cuda/plugin.py.
"""

import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainpipe
from batches import Jagged
from batches.containers import tree
from tests.emulated_cuda import is_active
from tests.oracle import Clicks, Model, build, check, dense_optimizer, make_data, rank
from tests.trainpipe.dense.test_early import Deep, small_buckets
from trainpipe import BatchError, Table, TableOptimizer
from trainpipe.comm import peers
from trainpipe.streams import SideStreams, streams_for
from trainpipe.tables.fused import SparseGradient
from trainpipe.tables.kernels import reference
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.gpu import general_kernel
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import AdagradRule
from trainpipe.tables.store.row_store import Slots

pytestmark = pytest.mark.cuda


class Counting(TorchDispatchMode):
    """The operators that run on the device, and the bytes that go up to it."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        launches = not (operator.is_view or name in ("record_stream", "unsafe_split_with_sizes"))
        if launches and any(tensor.is_cuda for tensor in tree.tensors([args, result])):
            self._counts[name] += 1
        if name in ("_to_copy", "copy_") and result.is_cuda and (source := args[name == "copy_"]).is_cpu:
            self._counts["bytes up"] += source.nbytes
        return result


class ManyTables(nn.Module):
    def __init__(self, tables, pooled, **more):
        super().__init__()
        kind = trainpipe.EmbeddingBags if pooled else trainpipe.Embeddings
        self.tables = kind([Table(f"f{n}", 40 + n, 8, **more) for n in range(tables)])
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))

    def forward(self, batch):
        found = self.tables(batch.ids)
        vectors = (
            torch.cat([each.values() for each in found.values()])
            if isinstance(found, dict)
            else found.values()
        )
        return self.layers(vectors.view(-1, 8)).square().mean(), None


def batches_for(tables, rows, count):
    """With int32 ids, and keys in another order than the tables'."""
    keys, lengths = (
        [f"f{n}" for n in reversed(range(tables))],
        torch.full((tables * rows,), 3, dtype=torch.int32),
    )
    ids = [torch.randint(40, (3 * len(lengths),), dtype=torch.int32) for _ in range(count)]
    return [Clicks(torch.zeros(rows, 1), Jagged(keys, each, lengths), torch.zeros(rows)) for each in ids]


def counts_of(tables, pooled, plan=None, rows=50):
    """Of two windows, on the training thread and on the loader thread; and the bytes of their batches."""
    device = "cuda" if plan is None else trainpipe.init_distributed()
    model = trainpipe.shard(ManyTables(tables, pooled), device, TableOptimizer("rowwise_adagrad"), plan)
    training, loading, data = Counter(), Counter(), batches_for(tables, rows, 4)
    enter_thread = SideStreams.enter_thread

    def counted_thread(streams):
        enter_thread(streams).__enter__()
        return Counting(loading)

    with trainpipe.TrainPipelineSparseDist(
        model, dense_optimizer(model), device, grad_accum=2, clip_norm=1.0
    ) as pipeline:
        list(pipeline.run(data[:2]))
        with mock.patch.object(SideStreams, "enter_thread", counted_thread), Counting(training):
            list(pipeline.run(data))
    return training, loading, sum(tensor.nbytes for tensor in tree.tensors(data))


def launches_do_not_grow(plan=None):
    for pooled in (True, False):
        few, many = (counts_of(tables, pooled, plan)[:2] for tables in (4, 12))
        for counts in (*few, *many):
            counts.pop("bytes up", None)
        assert few == many and all(counts.total() > 20 for counts in few)


def test_launches_do_not_grow_with_the_number_of_tables():
    launches_do_not_grow()


@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "data_parallel"])
def test_launches_do_not_grow_on_two_ranks(on_ranks, plan):
    pytest.importorskip("torchrec")
    on_ranks(2, launches_do_not_grow, plan, backend="nccl")


def launches_behind_a_cache(tables):
    """Of the windows in which the caches are full, so that rows both come and go."""
    model, counts, rows = ManyTables(tables, True), Counter(), 4
    model = trainpipe.shard(model, "cuda", "rowwise_adagrad", cache=trainpipe.Cache(tables * 30 * 4 * 9))
    batches = iter(batches_for(tables, rows, 16))
    with trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cuda") as pipeline:
        for _ in range(10):
            pipeline.progress(batches)
        with Counting(counts):
            for _ in range(3):
                pipeline.progress(batches)
    del counts["bytes up"]
    return counts


@pytest.mark.cuda(waits=["SideStreams.download"])
def test_launches_do_not_grow_with_the_number_of_cached_tables():
    pytest.importorskip("numpy")
    few, many = map(launches_behind_a_cache, (4, 12))
    assert few == many and few["index_copy_"] >= 3 * 2


def launches_of_maps(tables, plan=None):
    """Of the windows in which the maps have stopped growing, and both admit and evict ids."""
    device = "cuda" if plan is None else trainpipe.init_distributed()
    model = trainpipe.shard(ManyTables(tables, True, ids="map"), device, "rowwise_adagrad", plan)
    counts, data = Counter(), batches_for(tables, 50, 12)
    for n, batch in enumerate(data):
        ids = batch.ids.values()
        ids.copy_(torch.arange(len(ids)) % 40 + 40 * (n % 3))
    batches = iter(data)
    with trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), device) as pipeline:
        for _ in range(6):
            pipeline.progress(batches)
        with Counting(counts):
            for _ in range(3):
                pipeline.progress(batches)
    assert all(each.evictions for each in trainpipe.id_counts(model).values())
    del counts["bytes up"]
    return counts


def launches_of_maps_do_not_grow(plan=None):
    few, many = (launches_of_maps(tables, plan) for tables in (4, 12))
    assert few == many and few["index_copy_"] >= 3 * 3


@pytest.mark.cuda(waits=["SideStreams.download", "reached_ids"])
def test_launches_do_not_grow_with_the_number_of_mapped_tables(on_ranks):
    pytest.importorskip("numpy")
    launches_of_maps_do_not_grow()
    on_ranks(2, launches_of_maps_do_not_grow, "row_wise", backend="nccl")


@pytest.mark.skipif(not is_active(), reason="only the emulated device tells what the host has waited for")
@pytest.mark.cuda(waits=["SideStreams.download"])
@pytest.mark.parametrize("ids", ["index", "map"])
def test_tables_that_find_their_slots_on_the_host_leave_it_a_window_ahead(ids):
    from tests.emulated_cuda.monitor import monitor

    cache = trainpipe.Cache(3 * 30 * 4 * 9) if ids == "index" else None
    model = trainpipe.shard(ManyTables(3, True, ids=ids), "cuda", "rowwise_adagrad", cache=cache)
    batches = iter(batches_for(3, 4, 20))
    with trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cuda") as pipeline:
        compute = monitor._current(pipeline.device)
        for _ in range(19):
            issued_before = compute.clock[compute]
            pipeline.progress(batches)
            monitor.catch_up()
            assert monitor._checker.host.clock.get(compute, 0) <= issued_before < compute.clock[compute]
        assert cache is None or pipeline.engine.tables._caches[0].memory._downloading


def test_ids_go_up_once_in_their_own_dtype():
    training, loading, of_batches = counts_of(4, True, rows=1000)
    # Beyond the batches, a few numbers for each table.
    assert of_batches < loading["bytes up"] <= of_batches + 4 * 4 * 64
    assert training["bytes up"] <= 4 * 64
    assert "sort" in training and "aminmax" in loading and "aminmax" not in training


def test_a_bad_id_is_refused_before_anything_trains():
    data = make_data([1])[0]
    data[0].ids.values()[0] = 5000
    with build(Model(), device="cuda") as pipeline, pytest.raises(BatchError, match='"user" has id 5000'):
        pipeline.progress(data)
    torch.testing.assert_close(pipeline.model.cpu().state_dict(), Model().state_dict())


def test_no_kernel_has_a_temporary_with_a_row_for_each_id():
    ids, width, streams = 1 << 15, 128, streams_for("cuda")
    bags = Bags(torch.randint(5000, (ids,)).cuda(), torch.full((ids // 32,), 32).cuda())
    slots = Slots(torch.zeros(5000, width).cuda(), {"sum": torch.zeros(5000, width).cuda()}, [5000])
    gradients, in_half = [BagGradients(torch.ones(ids // 32, width).cuda())], slots.weight.half()
    chosen = general_kernel(width, torch.float32, AdagradRule(), streams)
    for kernel in [reference.TorchKernel(streams), *[chosen] * (chosen.name == "Triton")]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with mock.patch.object(reference, "BLOCK_ELEMENTS", ids * width // 32):
            kernel.pool(slots.weight, bags), kernel.pool(in_half, bags)
            runs = kernel.prepare(bags, 5000)
            kernel.squared_norms(runs, gradients, slots.ends)
            kernel.update(runs, gradients, slots, AdagradRule(), [ShardStep(Factors(0.1))])
        assert torch.cuda.max_memory_allocated() - before < ids * width * 4 / 2
        assert slots.weight[bags.ids].all()


def order_of_events():
    events, all_to_all, all_reduce = [], dist.all_to_all_single, dist.all_reduce

    class Awaited:
        def __init__(self, work, name):
            self._work, self._name, self.is_completed = work, name, work.is_completed
            self.get_future_result = work.get_future_result

        def wait(self):
            events.append(f"{self._name} awaited")
            self._work.wait()

    def exchange(output, *args, **kwargs):
        work = all_to_all(output, *args, **kwargs)
        if output.dtype != torch.float32:
            return work
        events.append("gradients" if "vectors" in events else "vectors")
        return Awaited(work, events[-1])

    def reduce(*args, **kwargs):
        events.append("sum")
        return Awaited(all_reduce(*args, **kwargs), "sum")

    class Announces(Deep):
        def forward(self, batch):
            events.append("forward")
            return super().forward(batch)

        def embed(self, batch):
            vectors = super().embed(batch)
            if vectors.is_cuda:
                vectors.register_hook(lambda _: events.append("backward reaches the tables"))
            return vectors

    def step(*args):
        events.append("tables step")
        return step_tables(*args)

    step_tables, device = SparseGradient.step, trainpipe.init_distributed()
    with small_buckets(), mock.patch.object(peers, "_DIRECT_SUM_BYTES", 0):
        pipeline = build(Announces(), plan="row_wise", device=device, grad_accum=2)
        with (
            mock.patch.multiple(dist, all_to_all_single=exchange, all_reduce=reduce),
            mock.patch.object(SparseGradient, "step", step),
        ):
            list(pipeline.run(make_data([2, 2])[rank()]))
        check(Deep(), make_data([3, 3]), 2, plan="row_wise", device=device)
    return [
        event
        for event, before in zip(events, [None, *events], strict=False)
        if event != before or event == "sum"
    ]


def test_the_order_of_collectives(on_ranks):
    pytest.importorskip("torchrec")
    batch = ["forward", "vectors awaited"]
    expected = ["vectors", *batch, "backward reaches the tables", *batch]
    expected += ["sum", "sum", "sum", "backward reaches the tables"]  # the buckets
    expected += ["gradients", "sum", "gradients awaited", "tables step", "sum awaited"]
    assert on_ranks(2, order_of_events, backend="nccl") == [expected] * 2


def test_the_bottleneck_is_where_the_device_spends_its_time():
    class Heavy(Model):
        def forward(self, batch):
            torch.cuda._sleep(2_000_000_000)
            return super().forward(batch)

    model = trainpipe.shard(Heavy(), "cuda", "sgd")
    optimizer = dense_optimizer(model)
    # The host's time, behind which the device runs.
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.5))
    with trainpipe.TrainPipelineSparseDist(model, optimizer, "cuda") as pipeline:
        list(pipeline.run(make_data([1])[0]))
    assert "the dense network" in pipeline.stats.bottleneck()
