import copy
from itertools import accumulate, combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.trainpipe.stages.nets import Add, Stash
from trainpipe import stages
from trainpipe.stages import LayerSpec, Namespace, balance


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_no_other_cut_has_a_cheaper_dearest_stage(costs, data):
    count = data.draw(st.integers(1, len(costs)))

    def dearest(cuts):
        return max(sum(costs[start:end]) for start, end in pairwise([0, *cuts]))

    found = stages.balance_by_cost(costs, count)
    assert len(found) == count and min(found) >= 1 and sum(found) == len(costs)
    every_cut = combinations(range(1, len(costs)), count - 1)
    assert dearest(accumulate(found)) == min(dearest([*cuts, len(costs)]) for cuts in every_cut)


def test_by_layers_and_by_parameters():
    layers = [LayerSpec(nn.Linear, 10**6, 10**6), nn.Linear(2, 2), torch.relu, nn.Linear(2, 2), nn.ReLU()]
    assert stages.balance_by_layers(layers, 2) == [3, 2]
    assert stages.balance_by_parameters(layers, 2) == [1, 4]
    assert stages.balance_by_parameters([nn.ReLU()] * 6, 3) == [2, 2, 2]


def test_by_time_follows_the_clock_and_leaves_the_model_alone(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(balance, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda x: now.append(now.pop() + seconds) or x

    space = Namespace()
    norm = nn.BatchNorm1d(2)
    layers = [
        Stash(norm).isolate(space),
        nn.Dropout(inplace=True),
        taking(1),
        taking(2),
        taking(3),
        Add().isolate(space),
    ]
    sample, weights, random = torch.ones(4, 2), copy.deepcopy(norm.state_dict()), torch.get_rng_state()
    assert stages.balance_by_time(layers, 2, sample) == [4, 2]
    torch.testing.assert_close(norm.state_dict(), weights)
    assert norm.weight.grad is None and torch.equal(torch.get_rng_state(), random)


def test_impossible_requests():
    with pytest.raises(ValueError, match="2 layers cannot fill 3 stages"):
        stages.balance_by_layers(2, 3)
    with pytest.raises(ValueError, match="finite and not negative"):
        stages.balance_by_cost([1, float("nan")], 2)
    with pytest.raises(TypeError, match="layer 1 is <class"):
        stages.balance_by_layers([nn.ReLU(), nn.ReLU], 2)
    with pytest.raises(TypeError, match="not an instance of ReLU"):
        LayerSpec(nn.ReLU())
