"""Topology and StagedModel, before any training."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.trainpipe.stages.nets import Stash
from tests.trainpipe.stages.oracle import Case, close, mlp, own_batches, plain_loop
from trainpipe import RankError
from trainpipe.stages import LayerSpec, StagedModel, Topology, TrainPipelineStaged, build_sequential
from trainpipe.testing import run_ranks


def grid(rank):
    topology = Topology(pipe=2)
    topology.check()
    assert (topology.data, topology.rank_of(topology.pipe_rank, topology.data_rank)) == (2, rank)
    assert (topology.is_first_stage, topology.is_last_stage) == (rank < 2, rank >= 2)
    assert dist.get_process_group_ranks(topology.pipe_group) == [rank % 2, rank % 2 + 2]
    assert dist.get_process_group_ranks(topology.data_group) == [[0, 1], [2, 3]][rank // 2]
    for shape in ({"pipe": 3}, {"pipe": 2, "data": 4}, {"data": 8}, {"pipe": 8}):
        with pytest.raises(ValueError, match="does not fit the world size of 4"):
            Topology(**shape)
    return list(topology.sampler(range(10)))


def specs(rank):
    built = []

    def linear(index):
        built.append(index)
        return nn.Linear(3, 3)

    layers = [LayerSpec(linear, index) for index in range(4)]
    expected = dict(build_sequential(layers).state_dict())
    assert not torch.equal(expected["0.weight"], expected["1.weight"])
    assert not torch.equal(expected["0.weight"], build_sequential(layers, seed=1)[0].weight)
    for pipe, per_rank, own in [(4, 1, [rank]), (2, 2, [rank // 2, rank // 2 + 2]), (1, 1, [0, 1, 2, 3])]:
        built.clear()
        state = torch.manual_seed(rank).get_state()
        model = StagedModel(layers, Topology(pipe=pipe), stages_per_rank=per_rank)
        assert built == own and torch.equal(torch.get_rng_state(), state)
        close(model.full_state_dict(), expected, 0)


def mistakes(rank):
    topology = Topology(pipe=2)
    for layers, options, message in [
        (mlp(3), {"balance": [1, 1, 1]}, "needs a multiple of pipe=2"),
        (mlp(4), {"balance": [2, 2], "stages_per_rank": 2}, "but it needs 4"),
        (mlp(3), {"balance": [1, 2] if rank else [2, 1]}, "the ranks disagree"),
        (mlp(1), {}, "1 layers cannot fill 2 stages"),
        ([LayerSpec(nn.Linear, 2, 2 + rank), nn.ReLU()], {}, r"0.weight has the shape \[2, 2\]"),
        ([nn.ReLU(), LayerSpec(Stash)], {}, "never popped"),
    ]:
        with pytest.raises(ValueError, match=message):
            StagedModel(layers, topology, **options)
    with pytest.raises(TypeError if topology.is_last_stage else RankError, match="out_features"):
        StagedModel([nn.ReLU(), LayerSpec(nn.Linear, 2)], topology)
    with pytest.raises(ValueError, match="the same micro_batches"):
        TrainPipelineStaged(StagedModel(mlp(2), topology), None, "cpu", micro_batches=1 + rank)


def wrapped_in_ddp():
    torch.manual_seed(0)
    topology, case = Topology(pipe=2), Case([nn.Sequential(layer) for layer in mlp(2)])
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(2)
    expected = plain_loop(plain, case, turns)
    wrap, stage = (
        partial(DistributedDataParallel, process_group=topology.data_group),
        case.layers[topology.pipe_rank],
    )
    stage = wrap(stage) if topology.is_first_stage else nn.Sequential(wrap(stage[0]))
    model = StagedModel.from_stage(stage, topology, case.loss)
    pipeline = TrainPipelineStaged(model, case.optimizer(model.parameters()), "cpu", 3)
    close([loss.item() for loss in pipeline.run(own_batches(turns, topology))], expected)


def test_stages_wrapped_in_ddp(on_ranks):
    on_ranks(4, wrapped_in_ddp)


def test_a_rank_builds_only_its_own_layers(on_ranks):
    on_ranks(4, lambda: specs(dist.get_rank()))


def test_mistakes_are_named_on_every_rank(on_ranks):
    on_ranks(4, lambda: mistakes(dist.get_rank()))


def test_the_grid_and_its_sampler(on_ranks):
    rows = on_ranks(4, lambda: grid(dist.get_rank()))
    assert rows[:2] == rows[2:] and sorted(rows[0] + rows[1]) == list(range(10))


def silent_neighbour(rank):
    topology = Topology(pipe=2)
    bystander = dist.new_group()
    if rank == 0:
        with pytest.raises(RankError, match="the link from rank 1"):
            topology.check(timeout=0.2)
    dist.barrier(bystander)


def test_check_names_a_dead_link():
    assert run_ranks(silent_neighbour, 2) == [None, None]


def test_without_a_process_group():
    with pytest.raises(ValueError, match="start ranks with torchrun"):
        Topology(pipe=2)
    with pytest.raises(TypeError, match="from_stage"):
        StagedModel(nn.Linear(2, 2), Topology())


def test_a_sequential_keeps_its_names_and_weights():
    layers = nn.Sequential()
    layers.add_module("body", nn.Linear(2, 2))
    close(StagedModel(layers, Topology()).full_state_dict(), dict(layers.state_dict()), 0)
    layers.add_module("topology", nn.ReLU())
    with pytest.raises(ValueError, match="uses the name 'topology'"):
        StagedModel(layers, Topology())
