"""Stages on GPUs, real or emulated."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import trainpipe
from tests.cuda.test_one_device import UNEVEN
from tests.trainpipe.stages.nets import Add, Stash
from tests.trainpipe.stages.oracle import Case, close, mlp, own_batches, plain_loop, sgd, topology_of
from tests.trainpipe.stages.test_front import check_dlrm
from tests.trainpipe.stages.test_pipe import MODES
from trainpipe.stages import Pipe, StagedModel, TrainPipelineStaged, build_sequential


@pytest.mark.cuda
@pytest.mark.parametrize("checkpoint", MODES)
def test_on_gpus(checkpoint):
    plain = nn.Sequential(Stash(nn.Linear(64, 64)), nn.Linear(64, 64), Add(nn.Linear(64, 64)))
    devices = [0, "cpu", torch.cuda.device_count() - 1]
    pipe, x = Pipe(copy.deepcopy(plain), [1, 1, 1], 4, checkpoint, devices), torch.randn(64, 64)
    for model in (plain, pipe):
        model(x).square().mean().backward()
    assert_close(
        [p.grad for p in pipe.parameters()], [p.grad for p in plain.parameters()], check_device=False
    )


STAGES_WAIT = [
    "StagedStep._report",  # the ranks tell each other the loss from the host
    "_same",  # and the last stage compares its targets with the first's
    *("Link.send", "Link.receive"),  # a message that has outgrown its buffer follows through the host
    "connect",  # torch's schedules exchange a number at their first step
]


def by_schedule(schedule, pipe):
    torch.manual_seed(0)
    case, topology = Case(mlp()), topology_of(pipe)
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(topology.data)
    plain_loop(plain, case, turns)
    topology.check()
    model, device = StagedModel(case.layers, topology, case.loss), trainpipe.init_distributed()
    with TrainPipelineStaged(model, sgd(model.parameters()), device, 3, schedule, 1) as pipeline:
        list(pipeline.run(own_batches(turns, topology)))
    close(model.full_state_dict(), dict(plain.state_dict()))


@pytest.mark.cuda(waits=STAGES_WAIT + UNEVEN)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble"])
@pytest.mark.parametrize(("ranks", "pipe"), [(2, 2), (2, 1), (3, 3)])
def test_every_schedule_on_nccl(on_ranks, ranks, pipe, schedule):
    on_ranks(ranks, by_schedule, schedule, pipe, backend="nccl")


def dlrm():
    torch.manual_seed(0)
    return check_dlrm(topology_of(2), "row_wise", device=trainpipe.init_distributed(), grad_accum=2)


# Each micro-batch is weighed, and its ids are cut out of the batch's, on the host.
@pytest.mark.cuda(waits=[*STAGES_WAIT, "ClickModel.loss_weight", "_jagged_rows"])
def test_stages_behind_sharded_tables_on_nccl(on_ranks):
    pytest.importorskip("torchrec")
    assert ": overlapped (" in on_ranks(2, dlrm, backend="nccl")[0]
