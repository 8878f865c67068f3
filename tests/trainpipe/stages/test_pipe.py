import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from batches import Jagged
from tests.trainpipe.stages.nets import Add, PopNone, Stash, StashNone
from trainpipe.stages import Namespace, Pipe, build_sequential
from trainpipe.stages.pipe import clock
from trainpipe.testing import SimulatedDevice, StreamRace

MODES = ["never", "always", "except_last"]


def cpu_pipe(layers, balance, chunks=1, checkpoint="except_last"):
    return Pipe(layers, balance, chunks, checkpoint, devices=["cpu"] * len(balance))


@pytest.mark.parametrize("checkpoint", MODES)
@pytest.mark.parametrize("balance", [[3], [1, 2], [2, 1], [1, 1, 1]], ids=str)
def test_a_skip_over_three_convolutions_gives_the_reference_norms(balance, checkpoint):
    torch.manual_seed(0)
    layers = nn.Sequential(Stash(nn.Conv2d(3, 3, 1)), nn.Conv2d(3, 3, 1), Add(nn.Conv2d(3, 3, 1)))
    images = torch.rand(30, 3, 224, 224, requires_grad=True)
    output = cpu_pipe(layers, balance, 3, checkpoint)(images)
    output.mean().backward()
    assert type(output) is torch.Tensor
    assert output.double().norm().item() == pytest.approx(1039.0, abs=0.6)
    assert images.grad.double().norm().item() == pytest.approx(0.0004533053, rel=1e-5)


def graph(node):
    following = [] if node is None else [graph(child) for child, _ in node.next_functions]
    return type(node).__name__, following


@pytest.mark.parametrize("checkpoint", MODES)
def test_a_none_skip_adds_nothing_to_the_graph(checkpoint):
    x = torch.rand(10, requires_grad=True)
    output = cpu_pipe([StashNone(), PopNone()], [1, 1], 5, checkpoint)(x)
    without = cpu_pipe([lambda x: x, lambda x: x], [1, 1], 5, checkpoint)(x)
    assert graph(output.grad_fn) == graph(without.grad_fn)
    output.sum().backward()
    assert torch.equal(x.grad, torch.ones(10))


@pytest.mark.parametrize("checkpoint", [*MODES, 1, 2])
@pytest.mark.parametrize("rows", [0, 2, 7])
def test_outputs_and_gradients_equal_the_unsplit_model(rows, checkpoint):
    outer, inner = Namespace(), Namespace()
    layers = [
        nn.ReLU(inplace=True),
        Stash(nn.Linear(4, 4)).isolate(outer),
        Stash().isolate(inner),
        nn.LeakyReLU(inplace=True),  # writes into the stashed tensor too
        nn.Linear(4, 4),
        Add().isolate(inner),
        Add(nn.Linear(4, 4)).isolate(outer),
        lambda x: {"y": x, "tag": "t"},
    ]
    plain, x = build_sequential(layers), torch.randn(rows, 4)
    expected = plain(x.clone())["y"]
    wanted = torch.autograd.grad(expected.square().sum(), plain.parameters())
    pipe = cpu_pipe(layers, [2, 1, 2, 3], 3, checkpoint)
    output = pipe(x)
    assert output["tag"] == "t" and list(pipe.state_dict()) == list(plain.state_dict())
    assert_close(output["y"], expected)
    assert_close(torch.autograd.grad(output["y"].square().sum(), pipe.parameters()), wanted)


@pytest.mark.parametrize("checkpoint", ["always", "except_last", 1, 2])
def test_recomputing_repeats_dropout_and_leaves_buffers_alone(checkpoint):
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))  # reads the buffers that it writes
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), normed, nn.Dropout())
    x, outcomes = torch.randn(12, 4), []
    for mode in ("never", checkpoint):
        pipe = cpu_pipe(copy.deepcopy(layers), [3, 2], 3, mode)
        torch.manual_seed(1)
        pipe(x).square().sum().backward()
        outcomes.append(([p.grad for p in pipe.parameters()], pipe.state_dict(), torch.rand(1)))
    assert_close(*outcomes, rtol=0, atol=0)
    assert pipe[1].num_batches_tracked == 3


@pytest.mark.parametrize(("checkpoint", "runs"), [("never", 3), ("except_last", 5), ("always", 6), (1, 6)])
def test_how_often_a_layer_runs(checkpoint, runs):
    calls = []
    pipe = cpu_pipe([nn.Linear(2, 2), lambda x: calls.append(len(x)) or x.tanh()], [2], 3, checkpoint)
    pipe(torch.randn(6, 2)).sum().backward()
    assert calls == [2] * runs


def test_checkpointing_every_layer_keeps_only_the_layers_inputs():
    def kept(checkpoint):
        layers = [nn.Linear(4, 5), nn.ReLU(), nn.Sequential(nn.Linear(5, 99), nn.Tanh(), nn.Linear(99, 6))]
        widths = set()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: widths.add(t.shape[1:] if t.shape[:1] == (7,) else ()), id
        ):
            cpu_pipe(layers, [3], 1, checkpoint)(torch.ones(7, 4))
        return widths - {()}

    assert kept("never") == {(4,), (5,), (99,)} and kept(1) == {(4,), (5,)}


def test_micro_batches_run_on_the_clock():
    assert list(clock(3, 2)) == [[(0, 0)], [(1, 0), (0, 1)], [(2, 0), (1, 1)], [(2, 1)]]
    order = []
    layers = [lambda x, stage=stage: order.append((int(x), stage)) or x for stage in range(2)]
    cpu_pipe(layers, [1, 1], 3)(torch.arange(3))
    assert order == [pair for tick in clock(3, 2) for pair in tick]


def simulated_forward(device):
    layers = [Stash(nn.Linear(4, 4)), nn.Linear(4, 4), Add()]
    x = torch.randn(6, 4)
    with torch.no_grad(), device:
        output = Pipe(layers, [1, 1, 1], 3, devices=[device] * 3)(device.place(x))
    assert_close(output, nn.Sequential(*layers)(x))


@pytest.mark.parametrize(("left_out", "fault"), [("wait", "race"), ("retain", "freed in use")])
def test_copies_between_stages_are_ordered_by_the_device_seam(monkeypatch, left_out, fault):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor.clone())  # as between two GPUs
    simulated_forward(SimulatedDevice())
    monkeypatch.setattr(SimulatedDevice, left_out, lambda *_: None)
    with pytest.raises(StreamRace, match=fault):
        simulated_forward(SimulatedDevice())


def test_a_copy_has_weights_of_its_own():
    pipe, x = cpu_pipe([nn.Linear(2, 2, bias=False)], [1]), torch.ones(1, 2)
    duplicate = copy.deepcopy(pipe)
    nn.init.zeros_(duplicate[0].weight)
    assert pipe(x).any() and not duplicate(x).any()


def test_jagged_rows_are_split_and_scalars_averaged():
    ids = Jagged.from_lists({"a": [[1], [2, 3], []], "b": [[], [4], [5, 6]]})
    layers = [
        lambda ids: ids["a"].to_padded_dense(2) + ids["b"].to_padded_dense(2),
        lambda x: (x, x.float().mean()),
    ]
    assert_close(cpu_pipe(layers, [1, 1], 2)(ids), build_sequential(layers)(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": [1, 2]}, "adds up to 3, but there are 2 layers"),
        ({"balance": [2, 0]}, "1 or more, not 0"),
        ({"balance": "memory"}, "balance must be"),
        ({"balance": "time"}, "needs sample="),
        ({"chunks": 0}, "chunks must be"),
        ({"checkpoint": "sometimes"}, "checkpoint must be"),
        ({"balance": [1, 1], "devices": ["cpu"]}, "needs 2 devices"),
        ({"balance": [2], "devices": ["cuda:99"]}, "is absent"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Pipe([nn.ReLU(), nn.ReLU()], **{"devices": ["cpu", "cpu"], **options})


def test_a_pipe_changes_dtype_but_not_device():
    pipe = cpu_pipe([nn.Linear(2, 2)], [1]).double()
    assert pipe(torch.ones(1, 2, dtype=torch.float64)).dtype == torch.float64
    with pytest.raises(TypeError, match="stays on its devices"):
        pipe.to("meta")
