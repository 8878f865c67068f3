"""A staged run beside the plain single-process loop that it must equal."""

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close

from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged, build_sequential


def close(actual, expected, tolerance=1e-5):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def sgd(parameters):
    # Weight decay tells a gradient of zeros from no gradient.
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def mlp(depth=8):
    return [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth)]


def regression(rows):
    return torch.randn(rows, 4), torch.randn(rows, 4)


@dataclass
class Case:
    """`rows[turn][replica]` sizes the batches; a replica whose list has run out has none."""

    layers: Any
    loss: Any = field(default_factory=nn.MSELoss)
    batch: Any = regression
    rows: Any = ((8, 8, 8, 8), (7, 3, 5, 1), (1, 9, 2, 6), (12, 0, 4, 4), (0, 2, 0, 0), (5,))
    optimizer: Any = sgd
    model: dict = field(default_factory=dict)
    pipeline: dict = field(default_factory=dict)

    def turns(self, replicas):
        return [[self.batch(count) for count in counts[:replicas]] for counts in self.rows]


def plain_loop(model, case, turns):
    """Trains `model`, and returns each turn's loss."""
    optimizer, losses = case.optimizer(model.parameters()), []
    window, clip = case.pipeline.get("grad_accum", 1), case.pipeline.get("clip_norm")
    weigh = case.pipeline.get("loss_weight", lambda batch: len(batch[0]))
    for start in range(0, len(turns), window):
        weighed = [[(b, float(weigh(b))) for b in turn if weigh(b)] for turn in turns[start : start + window]]
        total = sum(weight for turn in weighed for _, weight in turn)
        for turn in weighed:
            terms = [case.loss(model(copy.deepcopy(x)), y).sum() * weight for (x, y), weight in turn]
            losses.append(sum(terms).item() / sum(weight for _, weight in turn) if turn else None)
            if turn:
                (sum(terms) / total).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def staged_pipeline(case, topology):
    model = StagedModel(case.layers, topology, case.loss, **case.model)
    return TrainPipelineStaged(model, case.optimizer(model.parameters()), "cpu", **case.pipeline)


def own_batches(turns, topology):
    return [turn[topology.data_rank] for turn in turns if topology.data_rank < len(turn)]


def check(case, topology):
    """Every rank holds its losses, and all the weights, against the plain loop."""
    plain, turns = build_sequential(copy.deepcopy(case.layers)), case.turns(topology.data)
    expected = plain_loop(plain, case, turns)
    with staged_pipeline(case, topology) as pipeline:
        losses = [
            None if loss is None else loss.item() for loss in pipeline.run(own_batches(turns, topology))
        ]
    close(losses, expected)
    close(pipeline.model.full_state_dict(), dict(plain.state_dict()))
    for name, parameter in pipeline.model.named_parameters():  # this replica's too
        close(parameter, plain.get_parameter(name))
    return pipeline


@functools.cache
def topology_of(pipe):
    """One for all the tests of a launch, since each has process groups of its own."""
    return Topology(pipe=pipe)


def check_named(cases, name, pipe):
    """`cases()` is a dict of them, the same on every rank."""
    torch.manual_seed(0)
    check(cases()[name], topology_of(pipe))
