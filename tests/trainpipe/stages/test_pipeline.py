"""What the staged pipeline shares with the sparse one, and what it adds."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.trainpipe.stages.oracle import (
    Case,
    close,
    mlp,
    own_batches,
    plain_loop,
    regression,
    sgd,
    staged_pipeline,
    topology_of,
)
from trainpipe import BatchError, RankError, checkpoint
from trainpipe.stages import (
    LayerSpec,
    StagedModel,
    TiedLayerSpec,
    Topology,
    TrainPipelineStaged,
    build_sequential,
)
from trainpipe.testing import SimulatedDevice, run_ranks


def evaluating_and_predicting(topology):
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)]
    pipeline = staged_pipeline(
        Case(layers, pipeline={"micro_batches": 3, "schedule": "zero_bubble"}), topology
    )
    plain, training = build_sequential(copy.deepcopy(layers)).eval(), iter([regression(9) for _ in range(3)])
    batches = [regression(rows) for rows in (7, 1, 20)]
    for _ in range(2):
        pipeline.progress(training)
        plain.load_state_dict(pipeline.model.full_state_dict())
        outputs = list(pipeline.predict([x for x, _ in batches]))
        close(outputs, [plain(x) if topology.is_last_stage else None for x, _ in batches])
        assert pipeline.model.training
        pipeline.model.eval()
        close(list(pipeline.run(batches)), [nn.MSELoss()(plain(x), y) for x, y in batches])
        pipeline.model.train()
        close(pipeline.model.full_state_dict(), dict(plain.state_dict()), 0)
    assert plain[1].num_batches_tracked == 6 and pipeline.last_step.step == 2


def recomputing(topology):
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()]
    layers, batches, weights = layers + copy.deepcopy(layers), [regression(8) for _ in range(3)], []
    for mode in ("never", "always", "except_last", 1, 2):
        torch.manual_seed(1)
        case = Case(copy.deepcopy(layers), pipeline={"micro_batches": 2, "checkpoint": mode})
        with staged_pipeline(case, topology) as pipeline:
            list(pipeline.run(batches))
        weights.append(pipeline.model.full_state_dict())
    close(weights, [weights[0]] * 5, 0)


def mixed_precision(topology):
    case = Case(
        mlp(2), lambda x, y: ((x - y).square().mean(), x), pipeline={"enable_amp": True, "micro_batches": 2}
    )
    plain, (x, y) = build_sequential(copy.deepcopy(case.layers)), regression(6)
    pipeline = staged_pipeline(case, topology)
    output = pipeline.progress([(x, y)])
    with torch.autocast("cpu", torch.bfloat16):
        close(output, plain(x) if topology.is_last_stage else None)
    assert all(p.dtype == torch.float32 for p in pipeline.model.parameters())


def loss_scaling(topology):
    case = Case(mlp(2), rows=[[8]] * 3, pipeline={"amp_dtype": torch.float16, "micro_batches": 2})
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(1)
    plain_loop(plain, case, turns)
    pipeline = staged_pipeline(case, topology)
    list(pipeline.run(own_batches(turns, topology)))
    assert pipeline.loss_scale > 1 and pipeline.skipped_windows == 0
    close(pipeline.model.full_state_dict(), dict(plain.state_dict()), 1e-3)  # float16's own precision


def skipping_a_nan(topology):
    case = Case(mlp(2), rows=[[4]] * 3, pipeline={"skip_nonfinite": True, "micro_batches": 2})
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(1)
    plain_loop(plain, case, turns[::2])
    turns[1][0][1][3] = torch.nan
    pipeline = staged_pipeline(case, topology)
    assert [pipeline.last_step.skipped for _ in pipeline.run(own_batches(turns, topology))] == [
        False,
        True,
        False,
    ]
    close(pipeline.model.full_state_dict(), dict(plain.state_dict()))
    assert pipeline.stats.batches == 3 and pipeline.last_step.rows == 4 * topology.is_first_stage


def switching_iterators(topology):
    case = Case(mlp(2), rows=[[4], [5], [6], [7]], pipeline={"micro_batches": 2})
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(1)
    expected = plain_loop(plain, case, turns)
    pipeline, batches = staged_pipeline(case, topology), own_batches(turns, topology)
    iterators = [iter(batches[::2]), iter(batches[1::2])] * 2
    close([pipeline.progress(iterator).item() for iterator in iterators], expected)


def other_forms_of_batch_and_loss(topology):
    layers, (x, y) = mlp(2), regression(6)
    output = build_sequential(layers)(x)
    error, halves = nn.MSELoss()(output, y), [(x, None), (None, y)]
    for front, back, loss_fn, batch, expected in [
        ([], [], torch.mean, x, output.mean()),
        ([], [], lambda out: out.mean(), (x, y), output.mean()),
        ([], [], lambda out, _: out.mean(), [x], output.mean()),
        ([], [torch.mean], None, x, output.mean()),
        ([], [], nn.MSELoss(), halves[topology.pipe_rank], error),
        (
            [lambda batch: batch["x"]],
            [],
            lambda out, batch: nn.MSELoss()(out, batch["y"]),
            {"x": x, "y": y},
            error,
        ),
    ]:
        case = Case([*front, *copy.deepcopy(layers), *back], loss_fn, pipeline={"micro_batches": 4})
        close(staged_pipeline(case, topology).progress([batch]), expected)


def stages_of_the_users_own(topology):
    case = Case(mlp(2), pipeline={"micro_batches": 2})
    case.layers[1][0].weight = case.layers[0][0].weight
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(1)
    plain_loop(plain, case, turns)
    stage = case.layers[topology.pipe_rank]
    model = StagedModel.from_stage(stage, topology, case.loss, tied={"shared": stage[0].weight})
    list(TrainPipelineStaged(model, sgd(model.parameters()), "cpu", 2).run(own_batches(turns, topology)))
    close(model.full_state_dict(), dict(plain.state_dict()))


def on_two_stages(scenario):
    torch.manual_seed(0)
    scenario(topology_of(2))


@pytest.mark.parametrize(
    "scenario",
    [
        *(mixed_precision, loss_scaling, skipping_a_nan, switching_iterators),
        *(evaluating_and_predicting, recomputing, other_forms_of_batch_and_loss, stages_of_the_users_own),
    ],
)
def test_features_on_two_stages(on_ranks, scenario):
    on_ranks(2, on_two_stages, scenario)


def resumed_elsewhere(folder):
    """Each topology trains one turn from the checkpoint of the one before."""
    torch.manual_seed(0)
    tied = TiedLayerSpec("tied", nn.Linear, 4, 4)
    layers = [tied, nn.Tanh(), LayerSpec(nn.Linear, 4, 4), tied]
    case = Case(layers, rows=[[8]] * 4, optimizer=torch.optim.Adam, pipeline={"micro_batches": 2})
    plain, turns = build_sequential(layers), case.turns(1)
    plain_loop(plain, case, turns)
    for step, (pipe, [(x, y)]) in enumerate(zip((2, 4, 1, 2), turns, strict=True)):
        topology = Topology(pipe=pipe)
        with staged_pipeline(case, topology) as pipeline:
            if step:
                checkpoint.load(pipeline, folder, position=False)
            pipeline.progress([tuple(t.chunk(topology.data)[topology.data_rank] for t in (x, y))])
            checkpoint.save(pipeline, folder)
    close(pipeline.model.full_state_dict(), dict(plain.state_dict()))
    return pipeline.last_step.step


def test_a_checkpoint_loads_into_another_topology(tmp_path):
    assert run_ranks(resumed_elsewhere, 4, tmp_path) == [4] * 4


def explode(*_):
    raise ArithmeticError("boom")


def failing_backward(x):
    x.register_hook(explode)
    return x


def broken_loader():
    yield regression(4)
    explode()


def outcome(layers, batches, **options):
    """What stopped this rank."""
    pipeline = staged_pipeline(Case(layers, pipeline={"micro_batches": 2, **options}), topology_of(3))
    with pytest.raises(Exception) as caught:
        list(pipeline.run(batches))
    dist.barrier()
    return type(caught.value), str(caught.value)


def failure(name):
    torch.manual_seed(0)
    good, embedding, rank = [regression(4)], nn.Linear(4, 4), dist.get_rank()
    return {
        "forward": lambda: outcome([*mlp(1), explode, *mlp(1)], good),
        "backward": lambda: outcome([*mlp(2), failing_backward], good, schedule="zero_bubble"),
        "loader": lambda: outcome(mlp(3), broken_loader() if rank == 1 else good * 2),
        "rows": lambda: outcome(mlp(3), [tuple(tensor + rank for tensor in good[0])]),
        "surplus": lambda: outcome(mlp(3), good * (1 + rank // 2)),
        "closure": lambda: outcome([embedding, *mlp(1), lambda x: x @ embedding.weight], good),
        "unpicklable": lambda: outcome([lambda x: (x, threading.Lock()), *mlp(2)], good),
    }[name]()


@pytest.mark.parametrize(
    ("name", "culprit", "kind", "cause"),
    [
        ("forward", 1, ArithmeticError, "boom"),
        ("backward", 2, ArithmeticError, "boom"),
        ("loader", 1, ArithmeticError, "boom"),
        ("rows", 2, BatchError, "topology.sampler"),
        ("surplus", 2, BatchError, "topology.sampler"),
        ("closure", 2, RuntimeError, "another rank's layer"),
        ("unpicklable", 0, TypeError, "picklable values can pass"),
    ],
)
def test_a_failure_stops_every_stage_and_names_its_cause(on_ranks, name, culprit, kind, cause):
    kinds, texts = zip(*on_ranks(3, failure, name), strict=True)
    assert list(kinds) == [kind if rank == culprit else RankError for rank in range(3)]
    assert all(cause in text for text in texts)


def stuck(rank):
    def wait_for_the_other_to_give_up(x):
        dist.barrier()
        return x

    case = Case([wait_for_the_other_to_give_up, nn.Linear(4, 4)], pipeline={"timeout": 3})
    pipeline = staged_pipeline(case, Topology(pipe=2))
    with pytest.raises(RankError) as caught:
        pipeline.progress([regression(4)])
    if rank:
        dist.barrier()
    return str(caught.value)


def test_a_stuck_stage_times_out():
    messages = run_ranks(stuck, 2, timeout=40)
    assert all("heard nothing from a neighbouring stage" in message for message in messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batches": 0}, "micro_batches must be"),
        ({"schedule": "fastest"}, "one of gpipe, 1f1b"),
        ({"checkpoint": True}, "checkpoint must be"),
        ({"compile": True}, "call compile"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        staged_pipeline(Case(mlp(1), pipeline=options), Topology())


def test_training_without_a_loss_says_so():
    with pytest.raises(ValueError, match="give StagedModel a loss_fn"):
        staged_pipeline(Case(mlp(1), None), Topology()).progress([regression(2)])


def test_streams_are_used_safely_on_a_simulated_device():
    case = Case(mlp(2))
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(1)
    plain_loop(plain, case, turns)
    model = StagedModel(case.layers, Topology(), case.loss)
    with (
        SimulatedDevice() as device,
        TrainPipelineStaged(model, sgd(model.parameters()), device, 3) as pipeline,
    ):
        list(pipeline.run(own_batches(turns, model.topology)))
    close(model.full_state_dict(), dict(plain.state_dict()))
