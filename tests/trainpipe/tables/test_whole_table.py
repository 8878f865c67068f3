"""From outside, every kind of table under every plan is the whole table, or raises an error that names it."""

import copy
import errno
import io
import os
import resource
import sys
from collections import deque
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainpipe
from batches import Jagged
from tests.oracle import rank, world
from trainpipe import Cache, Table, TableOptimizer, TrainPipelineSparseDist, checkpoint
from trainpipe.checkpoint import CheckpointError
from trainpipe.comm import meeting, ranks
from trainpipe.retrieval import Catalogue
from trainpipe.tables.store import growing
from trainpipe.tables.store.rows import RowBlock
from trainpipe.tables.table import table_of
from trainpipe.testing import run_ranks

ROWS, DIM = 64, 8
KEY = "bags.embedding_bags.item.weight"
ADAM = TableOptimizer("adam", 0.05, 1e-3)
KINDS = {
    "index": {},
    "hashed": {"ids": "hash"},
    "mapped": {"ids": "map"},
    "cached": {},
    "lazy": {},
    "half": {"dtype": torch.bfloat16},
}
PLANS = ["row_wise", "table_wise", "column_wise", "data_parallel"]
CASES = []


def case(function):
    """It runs for every kind of table, in one process and on two ranks."""
    CASES.append(function)
    return function


class Net(nn.Module):
    def __init__(self, kind="index", seed=0, has_head=True, rows=ROWS):
        super().__init__()
        torch.manual_seed(seed)
        self.head = nn.Linear(DIM, 1) if has_head else nn.Identity()
        table = Table("item", rows, DIM, init_range=0.5, **KINDS[kind])
        self.bags = trainpipe.EmbeddingBags([table], device="meta" if kind == "lazy" else None)

    @property
    def weight(self):
        return self.bags.embedding_bags["item"].weight

    def forward(self, ids):
        scores = self.head(self.bags(ids).values())[:, 0]
        return (scores - ids.values() % 2).square().mean(), scores


def ids_of(numbers):
    return Jagged.from_columns(["item"], torch.as_tensor(numbers)[:, None])


def data(count=6, seed=1):
    """Every rank gets the same batches, so one plain process on them is the oracle."""
    generator = torch.Generator().manual_seed(seed)
    return [ids_of(torch.randint(ROWS - 8, (5,), generator=generator)) for _ in range(count)]


def shard(kind, plan, optimizer=ADAM, model=None, **options):
    # The cache holds a window's rows with Adam's state, but not a rank's shard even without it.
    size = {"column_wise": 576, "row_wise": 960}.get(plan, 1152)
    cache = Cache(size) if kind in ("cached", "lazy") and plan != "data_parallel" else None
    return trainpipe.shard(model or Net(kind, **options), "cpu", optimizer, plan, cache=cache)


def pipeline_of(model, optimizer=None, **options):
    return TrainPipelineSparseDist(
        model, optimizer or torch.optim.SGD(model.head.parameters(), 0.1), "cpu", **options
    )


def train(pipeline, batches=None):
    list(pipeline.run(batches or data()))
    return pipeline.model


def vectors(model):
    """Return what the table answers for each id, by a call outside the pipeline."""
    with torch.no_grad():
        return model.bags(ids_of(range(ROWS))).values()


def table(model):
    """Return the table by the numbers of its rows, or by its ids if it is mapped."""
    return vectors(model) if model.bags.tables[0].ids == "map" else checkpoint.gather(model)[KEY].float()


def assert_same(first, second, tolerance=1e-6):
    torch.testing.assert_close(table(first), table(second), atol=tolerance, rtol=0)


def is_sharded(plan):
    return plan not in (None, "data_parallel")


def refused(text):
    return pytest.raises((NotImplementedError, CheckpointError, RuntimeError, ValueError), match=text)


@case
def the_weight_has_the_whole_shape_and_reads_give_the_whole_table(kind, plan):
    model = Net(kind)
    before = model.weight
    assert shard(kind, plan, model=model) is model and model.weight is before
    assert model.weight.shape == (ROWS, DIM) and isinstance(model.weight, nn.Parameter)
    train(pipeline_of(model))
    whole = table(model)
    for read in (torch.sum, lambda weight: weight.norm(), lambda weight: torch.tensor(weight.tolist()).sum()):
        if kind == "mapped":
            with refused('table "item"'):
                read(model.weight)
        else:
            assert read(model.weight).item() == pytest.approx(read(whole).item(), rel=0.01)


@case
def writes_to_rows_and_elements(kind, plan):
    model = train(pipeline_of(shard(kind, plan)))
    expected = table(model).to(model.weight.dtype)
    rows = torch.tensor([3, 40, 61])
    ones = torch.ones(3, DIM, dtype=expected.dtype)
    for weight in (model.weight.data, expected):
        weight.mul_(0.5).clamp_(-0.125, 0.125)
        weight[0] = 0
        weight[33].fill_(2)
        weight[33, 1:6] += 1
        weight[rows] = ones * torch.arange(DIM)
        weight.index_add_(0, rows.flip(0), ones)
        weight.index_fill_(0, rows[:1], 7)
        weight[:, 2] = 0
        weight.copy_(weight * 2 - weight.abs())
        if kind != "mapped":
            weight[30:35] = torch.arange(5.0)[:, None]
            weight[-1] = 4
            weight[torch.arange(ROWS) % 9 == 0] = 5
    torch.testing.assert_close(table(model), expected.float())
    # Training goes on from what was written, also where a cache has the rows.
    twin = shard(kind, plan)
    checkpoint.scatter(twin, checkpoint.gather(model))
    assert_same(twin, model)
    (output,) = pipeline_of(model.eval()).run([ids_of(range(30, 36))])
    torch.testing.assert_close(output, twin(ids_of(range(30, 36)))[1])


@case
def nn_init(kind, plan):
    inits = [nn.init.zeros_, nn.init.xavier_uniform_, lambda weight: nn.init.normal_(weight, 1.0, 0.02)]
    if kind != "mapped":
        inits += [lambda weight: nn.init.trunc_normal_(weight, 0.0, 1.0, -1.0, 1.0)]
    if kind not in ("mapped", "half"):
        inits += [nn.init.orthogonal_, nn.init.eye_]
    for init in inits:
        model = shard(kind, plan, TableOptimizer("sgd", 0.0))
        expected = torch.empty(ROWS, DIM, dtype=model.weight.dtype)
        for weight in (model.weight, expected):
            torch.manual_seed(3)
            init(weight)
        if kind not in ("mapped", "lazy"):
            torch.testing.assert_close(table(model), expected.float())
            continue
        # Their rows are drawn on first use, and so are other numbers of the same distribution.
        train(pipeline_of(model), [ids_of(range(first, first + 8)) for first in range(0, ROWS, 8)])
        found = table(model)
        assert found.std().item() == pytest.approx(expected.std().item(), rel=0.15, abs=1e-6)
        assert found.mean().item() == pytest.approx(
            expected.mean().item(), abs=0.2 * expected.std().item() + 1e-6
        )


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@case
def a_scripts_own_state_dicts_resume(kind, plan):
    for holds_tables, loads_first in ((True, True), (False, True), (False, False)):
        models = [shard(kind, plan, seed=seed) for seed in (0, 1)]
        optimizers = [torch.optim.Adam((each if holds_tables else each.head).parameters()) for each in models]
        train(unbroken := pipeline_of(models[0], optimizers[0]))
        saved = through_a_file((models[0].state_dict(), optimizers[0].state_dict()))
        resumed = None if loads_first else pipeline_of(models[1], optimizers[1])
        models[1].load_state_dict(saved[0])
        optimizers[1].load_state_dict(saved[1])
        assert_same(train(resumed or pipeline_of(models[1], optimizers[1])), train(unbroken), 0)


@case
def a_ranks_state_dict_never_passes_for_the_whole(kind, plan):
    model = train(pipeline_of(shard(kind, plan)))
    saved = through_a_file(model.state_dict())
    plain = Net("index" if kind == "lazy" else kind, seed=1)
    if is_sharded(plan) and kind != "mapped" and rank() == 0:
        with mock.patch.object(meeting, "PATIENCE_SECONDS", 0.01), refused("trainpipe.checkpoint"):
            plain.load_state_dict(saved)
    ranks.gather(None)
    if not is_sharded(plan) or kind != "mapped":  # All ranks together have the whole table.
        plain.load_state_dict(saved)
        assert_same(plain, model)
    elif plan != "table_wise" or rank() == 1:  # Rank 0 has all of a table-wise one.
        with refused("trainpipe.checkpoint"):
            plain.load_state_dict(saved)


@case
def a_state_dict_and_a_catalogue_stay_live(kind, plan):
    model = shard(kind, plan)
    if kind == "hashed":
        with refused('table "item" hashes its ids'):
            trainpipe.top_k(model, "item", torch.ones(1, DIM), 1)
        return
    catalogue, state = Catalogue.of_table(model, "item"), model.state_dict()
    train(pipeline_of(model))
    queries = torch.randn(4, DIM, generator=torch.Generator().manual_seed(rank()))
    scores = queries @ table(model).T
    scores[:, table(model).abs().sum(1) == 0] = -torch.inf  # A mapped table has no row for these ids.
    best = scores.topk(4).indices
    assert torch.equal(catalogue.top_k(queries, 3, exclude=best[:, :1].tolist()).ids, best[:, 1:])
    assert catalogue.ranks(queries, best[:, 2]).tolist() == [3] * 4
    if kind != "mapped":  # Its state dict is a copy.
        (twin := shard(kind, plan, seed=1)).load_state_dict(state)
        assert_same(twin, model, 0)


@case
def copies_and_pickles(kind, plan):
    pipeline = pipeline_of(shard(kind, plan))
    expected = table(train(pipeline))
    copies = copy.deepcopy(pipeline.model), through_a_file(pipeline.model, weights_only=False)
    train(pipeline)
    for each in copies:
        torch.testing.assert_close(table(each), expected, atol=0, rtol=0)
    assert_same(train(pipeline_of(copies[1])), pipeline.model, 0)


@case
def averaged_models(kind, plan):
    model = shard(kind, plan)
    averages = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75)), AveragedModel(model)
    seen = []
    for _ in pipeline_of(model).run(data()):
        seen.append(table(model))
        for average in averages:
            average.update_parameters(model)
    decayed = seen[0]
    for weights in seen[1:]:
        decayed = decayed.lerp(weights, 0.25)
    tolerance = 0.01 if kind == "half" else 1e-6
    for average, expected in zip(averages, (decayed, torch.stack(seen).mean(0)), strict=True):
        torch.testing.assert_close(table(average.module), expected, atol=tolerance, rtol=0)


@case
def scatter_and_load_state_dict_keep_the_optimizers_state(kind, plan):
    pipelines = [pipeline_of(shard(kind, plan)) for _ in range(2)]
    untouched, swapped = map(train, pipelines)
    checkpoint.scatter(swapped, checkpoint.gather(swapped))
    swapped.load_state_dict(swapped.state_dict())
    swapped.load_state_dict(checkpoint.gather(swapped))
    for pipeline in pipelines:
        train(pipeline)
    assert_same(swapped, untouched, 0)


@case
def blocks_of_rows_carry_their_state(kind, plan):
    pipelines = [pipeline_of(shard(kind, plan)) for _ in range(2)]
    models = [train(pipelines[0]), pipelines[1].model]
    source, target = (table_of(each.bags.embedding_bags["item"]) for each in models)
    for block in source.read_rows():
        assert isinstance(block, RowBlock) and list(block.values) == ["weight", "exp_avg", "exp_avg_sq"]
        target.write_rows(block)
    target.steps = source.steps
    models[1].head.load_state_dict(models[0].head.state_dict())
    assert_same(*map(train, pipelines), 0)


@case
def the_pipelines_optimizer_trains_a_table_that_has_none(kind, plan):
    makers = [lambda weights: torch.optim.Adagrad(weights, 0.1, eps=1e-3)]
    makers += [lambda weights: torch.optim.Adam(weights, 0.02, eps=1e-3)]
    makers += [lambda weights: torch.optim.AdamW(weights, 0.02, eps=1e-3, foreach=True)]
    makers += [lambda weights: torch.optim.Adam(weights, 0.02, eps=1e-3, fused=True)]
    for number, make in enumerate(makers):
        model = Net(kind)
        optimizer = make(model.parameters())  # It is built before `shard`.
        shard(kind, plan, None, model)
        if number and kind in ("mapped", "cached", "lazy") and plan != "data_parallel":
            with refused('table "item".*needs a table optimizer'):
                pipeline_of(model, optimizer)
            return
        plain = Net(kind if kind in ("hashed", "half") else "index")
        if kind == "mapped":  # It starts from the values that its ids get as they are admitted.
            model.weight.data[torch.arange(ROWS)] = plain.weight.detach()
        plain.load_state_dict({KEY: table(model)}, strict=False)
        train(pipeline_of(model, optimizer, clip_norm=0.5))
        optimizer = make(plain.parameters())
        for batch in data():
            optimizer.zero_grad()
            plain(batch)[0].backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizer.step()
        assert_same(model, plain, 0.01 if kind == "half" else 1e-5)


@case
def a_dense_optimizers_state_moves_between_plans(kind, plan, folder):
    def start(plan):
        model = shard(kind, plan, None)
        return pipeline_of(model, torch.optim.Adam(model.parameters(), 0.02, eps=1e-3))

    if kind in ("index", "hashed"):
        train(unbroken := start(plan))
        checkpoint.load(resumed := start(plan and "row_wise"), checkpoint.save(unbroken, folder))
        assert_same(train(resumed), train(unbroken))


@case
def a_backward_outside_the_pipeline_steps_nothing(kind, plan):
    model = shard(kind, plan)
    before = table(model)
    if type(model.weight) is nn.Parameter:
        for batch in data():
            model(batch)[0].backward()
    else:
        with refused('table "item".*trains only in a pipeline'):
            model(data()[0])[0].backward()
    torch.testing.assert_close(table(model), before, atol=0, rtol=0)


@case
def zero_grad_in_a_window_without_dense_layers(kind, plan):
    for set_to_none in (True, False):
        model = shard(kind, plan, has_head=False)
        pipeline, batches = TrainPipelineSparseDist(model, None, "cpu", grad_accum=2), iter(data())
        for _ in range(3):
            pipeline.progress(batches)
        model.zero_grad(set_to_none)
        with refused("as by zero_grad"):
            pipeline.progress(batches)


@case
def ddp_around_the_model(kind, plan):
    if world() > 1:
        wrapped = nn.parallel.DistributedDataParallel(model := shard(kind, plan))
        train(pipeline_of(wrapped, torch.optim.SGD(model.head.parameters(), 0.1)))
        assert_same(model, train(pipeline_of(shard(kind, plan))), 0)


@case
def a_load_that_fails_changes_nothing(kind, plan, folder):
    def start():
        model = shard(kind, plan)
        schedule = torch.optim.lr_scheduler.ExponentialLR(trainpipe.table_optimizer(model), 0.9)
        return pipeline_of(model, scheduler=schedule), schedule

    (saved, _), (pipeline, schedule), (untouched, _) = start(), start(), start()
    train(saved, data(9, seed=2))
    checkpoint.save(saved, folder)
    train(pipeline), train(untouched)
    load = schedule.load_state_dict
    failures = iter([rank() == world() - 1])

    def fails_once(state):
        load(state)
        if next(failures, False):
            raise KeyError("no such schedule")

    failing = mock.patch.object(type(schedule), "load_state_dict", lambda _, state: fails_once(state))
    with failing, refused("no such schedule.*Nothing was loaded"):
        checkpoint.load(pipeline, folder)
    other_ids = Net("hashed" if kind != "hashed" else "index")
    with refused("ids"):
        checkpoint.load(pipeline_of(trainpipe.shard(other_ids, "cpu", ADAM)), folder)
    assert_same(train(pipeline), train(untouched), 0)


def run(function, cases, folder):
    needs_folder = function.__code__.co_argcount == 3
    for kind, plan in cases:
        try:
            function(kind, plan, *[folder / f"{kind}-{plan}"][:needs_folder])
        except BaseException as error:
            error.add_note(f"for a table that is {kind}, under the plan {plan}")
            raise


@pytest.mark.parametrize("function", CASES)
def test_one_process(tmp_path, function):
    run(function, [(kind, None) for kind in KINDS], tmp_path)


@pytest.mark.parametrize("function", CASES)
def test_two_ranks(on_ranks, tmp_path, function):
    """Each kind takes the plans in turn from one case to the next, or all of them if EVERY_PLAN is set."""
    cases = []
    for turn, kind in enumerate(KINDS, CASES.index(function)):
        plans = PLANS[:2] if kind == "mapped" else PLANS
        chosen = plans if os.environ.get("EVERY_PLAN") else [plans[turn % len(plans)]]
        cases += [(kind, plan) for plan in chosen]
    on_ranks(2, run, function, cases, tmp_path)


@pytest.mark.parametrize("kind", ["index", "half"])
@pytest.mark.parametrize("holds_tables", [False, True])
def test_another_loop_steps_the_tables_when_it_steps_and_at_their_latest_rate(kind, holds_tables):
    models = [shard(kind, None) for _ in range(2)]
    tables = [trainpipe.table_optimizer(model) for model in models]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in tables]
    train(pipeline_of(models[0], scheduler=schedules[0], grad_accum=2))
    model = models[1]
    optimizer = torch.optim.SGD((model if holds_tables else model.head).parameters(), 0.1)
    for number, batch in enumerate(data()):
        (model(batch)[0] / 2).backward()
        if number % 2:
            for each in (optimizer, tables[1], schedules[1]):
                each.step()
            optimizer.zero_grad()
    assert_same(*models, 0.01 if kind == "half" else 1e-6)


def test_another_loop_that_would_leave_the_tables_out_raises():
    model = shard("index", None)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1)
    model(data()[0])[0].backward()
    optimizer.step()
    optimizer.zero_grad()
    with refused(r'table "item".*table_optimizer\(model\).step\(\)'):
        model(data()[1])[0].backward()


def test_an_optimizer_of_a_parameter_that_shard_had_to_replace_is_refused():
    model = Net()
    optimizer, view = torch.optim.SGD(model.parameters(), 0.1), model.weight[:2]
    with refused("build the optimizer after shard"):
        pipeline_of(shard("cached", None, None, model), optimizer)
    assert view.shape == (2, DIM)


def a_full_disk():
    return mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left"))


@pytest.mark.parametrize("kind", ["mapped", "lazy"])
@mock.patch.object(growing, "FILE_STEP_BYTES", 0)
def test_a_load_that_finds_the_disk_full_changes_nothing(tmp_path, kind):
    def start():
        return pipeline_of(trainpipe.shard(Net(kind), "cpu", ADAM, cache=Cache(1152, tmp_path / "rows")))

    train(saved := start(), data(30))
    checkpoint.save(saved, tmp_path / "saved")
    pipelines = start(), start()
    for pipeline in pipelines:
        train(pipeline, data(1))
    with a_full_disk(), refused("No space left.*Nothing was loaded"):
        checkpoint.load(pipelines[0], tmp_path / "saved")
    assert_same(*map(train, pipelines), 0)


@mock.patch.object(growing, "FILE_STEP_BYTES", 0)
def test_a_full_disk_loses_nothing_of_ids_that_are_admitted_as_their_window_steps(tmp_path):
    def start():
        model = Net()
        model.bags = trainpipe.EmbeddingBags([Table("item", ROWS, DIM, ids="map", min_count=2)])
        return pipeline_of(trainpipe.shard(model, "cpu", ADAM, cache=Cache(1152, tmp_path)))

    batches = [ids_of([first, first, first + 1, first + 1]) for first in range(0, 20, 2)]
    pipeline, rest = start(), iter(batches)
    pipeline.progress(rest)
    with a_full_disk(), pytest.raises(OSError, match="No space left"):
        train(pipeline, rest)
    assert_same(train(pipeline, rest), train(start(), batches), 0)


def a_billion_ids_in_little_address_space():
    train(pipeline_of(shard("mapped", None)))  # Its threads take address space too.
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
    model = train(pipeline_of(shard("mapped", None, rows=10**9)))
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mapped_table_takes_room_only_as_its_ids_arrive():
    assert run_ranks(a_billion_ids_in_little_address_space, 1)[0] < 20_000


def test_a_lazy_terabyte_is_initialised_scaled_and_averaged_without_being_made(tmp_path):
    def start():
        return pipeline_of(shard("lazy", None, rows=10**11))

    model = (pipeline := start()).model
    nn.init.normal_(model.weight, std=0.02)
    model.weight.data.mul_(2)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.0))
    for _ in pipeline.run(data()):
        average.update_parameters(model)
    checkpoint.load(resumed := start(), checkpoint.save(pipeline, tmp_path))
    assert vectors(model)[-8:].std().item() == pytest.approx(0.04, rel=0.3)
    for other in (average.module, resumed.model):
        torch.testing.assert_close(vectors(other), vectors(model))


def through_torchs_distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    model = train(pipeline_of(shard("index", "row_wise")))
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dist.barrier()
    other = shard("index", "column_wise", seed=1)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same(other, model, 0)


def several_shards_on_a_rank():
    from torchrec.distributed.sharding_plan import column_wise

    def trained(optimizer, plan):
        model = trainpipe.shard(Net(), "cpu", optimizer, plan)
        return train(pipeline_of(model, torch.optim.Adam(model.parameters(), 0.02, eps=1e-3), clip_norm=0.5))

    with mock.patch.multiple(sys.modules[__name__], DIM=16):
        for optimizer in (ADAM, None):
            assert_same(trained(optimizer, column_wise([0, 1, 0, 1])), trained(optimizer, "row_wise"))


def a_matrix_that_is_column_major():
    model = Net()
    model.weight.data = model.weight.data.T.contiguous().T
    assert_same(
        train(pipeline_of(shard("index", "row_wise", model=model))),
        train(pipeline_of(shard("index", "row_wise"))),
    )


def test_other_layouts_on_two_ranks(on_ranks, tmp_path):
    on_ranks(2, through_torchs_distributed_checkpoint, tmp_path)
    on_ranks(2, a_matrix_that_is_column_major)
    pytest.importorskip("torchrec")
    on_ranks(2, several_shards_on_a_rank)


def test_extra_may_hold_a_bounded_deque_of_tensors(tmp_path):
    pipeline = pipeline_of(shard("index", None))
    checkpoint.save(pipeline, tmp_path, extra=deque([torch.tensor(1.5)], maxlen=3))
    recent = checkpoint.load(pipeline, tmp_path)
    assert (recent.maxlen, [each.item() for each in recent]) == (3, [1.5])
