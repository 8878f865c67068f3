"""Every kind of table on a GPU, real or emulated. It needs no torchrec."""

import copy

import pytest
import torch

pytest.importorskip("hypothesis")  # scripts/check_gpu installs nothing
pytest.importorskip("numpy")

import trainpipe
from tests.cuda.test_one_device import UNEVEN, UNPREPARED
from tests.oracle import Plain, make_data, rank, world
from tests.trainpipe.checkpoint import chains
from tests.trainpipe.tables import test_direct_use as direct
from tests.trainpipe.tables.kinds import test_embeddings as plain
from tests.trainpipe.tables.kinds import test_fused_maps as fused_maps
from tests.trainpipe.tables.kinds.nets import ADAM, OPTIMIZERS, Net, SparsePlain, assert_same, start, train
from tests.trainpipe.tables.kinds.test_cache import TALL, cache_of, tall_data
from tests.trainpipe.tables.kinds.test_raw_ids import ByDict, Mapped, raw_data
from trainpipe import checkpoint

pytestmark = pytest.mark.cuda
# Mapped and cached tables find their rows on the host.
ON_THE_HOST = ["SideStreams.download"]
# A map has to know which bags the backward reached, and which ids have no row.
MAPPED = ["reached_ids", "SideStreams.read"]


def device():
    return trainpipe.init_distributed() if world() > 1 else "cuda"


def exact(name, plan=None, **changes):
    data = make_data([5, 5][: world()])
    expected = SparsePlain(Net(**changes), OPTIMIZERS[name], 0.3).train(data, 2)
    pipeline = start(Net(**changes), OPTIMIZERS[name], plan, device=device(), grad_accum=2, clip_norm=0.3)
    # A half-precision weight may round the other way, where two sums differ in their last bit.
    assert_same(train(pipeline, data).model, expected, 2e-3 if "dtype" in changes else 1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("adamw", {}), ("partial row-wise adam", {"ids": "hash"}), ("adagrad", {"dtype": torch.float16})],
)
def test_optimizers_dtypes_and_hashed_ids_never_make_the_host_wait(name, changes):
    exact(name, **changes)


@pytest.mark.parametrize("plan", ["row_wise", "data_parallel"])
def test_adam_on_two_ranks(on_ranks, plan):
    on_ranks(2, exact, "adam", plan, backend="nccl")


def mapped(folder):
    data = raw_data([12, 12][: world()])
    first, second = (start(Mapped(min_count=2), device=device()) for _ in range(2))
    checkpoint.load(second, checkpoint.save(train(first, data), folder))
    ByDict(12, 2).train(data, 1).train(data, 1).assert_same(train(second, data).model)


def increments(folder, kind):
    pipeline, served = chains.start(kind, device=device()), chains.server(kind).to(device())
    for seed in range(3):
        path = checkpoint.save(chains.train(pipeline, chains.some_ids(seed)), folder, incremental=True)
        checkpoint.refresh(served, folder)
    assert chains.is_increment(path)
    chains.assert_same(served, pipeline.model)
    checkpoint.load(resumed := chains.start(kind, seed=1, device=device()), folder)
    chains.assert_same(resumed.model, pipeline.model)


def test_logging_the_rows_that_change_never_makes_the_host_wait(on_ranks, tmp_path):
    increments(tmp_path / "one", "index")
    on_ranks(2, increments, tmp_path / "two", "index", backend="nccl")


@pytest.mark.cuda(waits=ON_THE_HOST + MAPPED)
@pytest.mark.parametrize("kind", ["lazy", "mapped"])
def test_increments_of_tables_that_find_their_rows_on_the_host(tmp_path, kind):
    increments(tmp_path, kind)


def cached(folder, meta=False, **changes):
    data = tall_data([9, 9][: world()])
    pipeline = start(Net(meta, rows=TALL, **changes), cache=cache_of(40, folder), device=device())
    model = Net(rows=TALL, **changes)
    model.load_state_dict(checkpoint.gather(pipeline.model))
    expected, tolerance = SparsePlain(model, ADAM).train(data), 2e-3 if changes else 1e-5
    assert_same(train(pipeline, data).model, expected, tolerance)
    assert pipeline.stats.hit_rate > 0
    output = pipeline.model(copy.deepcopy(data[rank()][0]).to(pipeline.device))[1]
    torch.testing.assert_close(output.cpu(), expected.predict(data[rank()][0]), atol=tolerance, rtol=0)


@pytest.mark.cuda(waits=ON_THE_HOST + MAPPED + UNEVEN)
def test_a_mapped_table(on_ranks, tmp_path):
    mapped(tmp_path / "one")
    on_ranks(2, mapped, tmp_path / "two", backend="nccl")


@pytest.mark.cuda(waits=ON_THE_HOST + MAPPED)
def test_mapped_tables_that_share_their_launches(tmp_path):
    assert fused_maps.each_as_alone(tmp_path, 2, device="cuda") == [4, 1]


@pytest.mark.cuda(waits=ON_THE_HOST + MAPPED)
def test_a_mapped_table_behind_a_cache():
    data = raw_data([30])
    pipeline = start(Mapped(20), cache=trainpipe.Cache(48 * 13), device="cuda")
    ByDict(20).train(data, 1).assert_same(train(pipeline, data).model)
    assert trainpipe.id_counts(pipeline.model)["t"].evictions


@pytest.mark.cuda(waits=ON_THE_HOST)
@pytest.mark.parametrize(("meta", "changes"), [(False, {}), (True, {}), (False, {"dtype": torch.float16})])
def test_cached_tables(tmp_path, meta, changes):
    cached(tmp_path, meta, **changes)


@pytest.mark.cuda(waits=ON_THE_HOST + UNEVEN)
def test_cached_tables_on_two_ranks(on_ranks, tmp_path):
    on_ranks(2, cached, tmp_path, backend="nccl")


@pytest.mark.cuda(waits=UNPREPARED)  # until a module's input is known
def test_plain_embeddings():
    data = plain.make_data([12])
    pipeline = train(plain.start(plain.Net(), device="cuda"), copy.deepcopy(data))
    assert_same(pipeline.model, plain.plain_loop(plain.Net(), data, 1))
    assert pipeline.explain().count("): overlapped") == 6


def reads_and_computed_ids():
    def extra(model, query, batch):
        computed = model.items(batch["user"].float().long() + torch.ones((), device=query.device).long())
        whole = direct.READS["a full softmax"](model, query, batch)
        return whole + direct.SUMS["L2"](model, query, batch) + (computed * query).mean()

    data = direct.make_data([8, 8])
    adam = direct.OPTIMIZERS["dense Adam"][1]
    expected = Plain(direct.Net(extra), optimizers=adam, loss_weight=direct.rows_of).train(data)
    model = trainpipe.shard(direct.Net(extra), device(), plan="row_wise", embeddings=True)
    options = {"loss_weight": direct.rows_of, "prefetch": 1}
    pipeline = train(trainpipe.TrainPipelineSparseDist(model, adam(model), device(), **options), data)
    assert_same(model, expected)
    assert "items (Embedding): overlapped" in pipeline.explain()


# A sum over a table and its gradient pass through the host, and so does the comparison of computed ids.
@pytest.mark.cuda(waits=[*UNPREPARED, *ON_THE_HOST, "WholeReads._sum", "WholeReads.send_gradients"])
def test_whole_reads_and_computed_ids(on_ranks):
    on_ranks(2, reads_and_computed_ids, backend="nccl")
