"""Whole training scripts, as users of other pipeline tools write them."""

import copy
import logging

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from examples import train_cifar_stages as cifar
from tests.trainpipe.stages.oracle import Case, close, plain_loop
from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged, build_sequential
from trainpipe.trainer import Trainer

IMAGES = "cifar10/cifar10_jpeg_subset.tar.gz"


def small_mlp():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.ReLU())
    rows, plain, topology = torch.randn(4000, 10), copy.deepcopy(layers), Topology(pipe=2)
    model = StagedModel(layers, topology, lambda output: output.mean())
    pipeline = TrainPipelineStaged(model, torch.optim.Adam(model.parameters()), "cpu", micro_batches=4)
    loader, losses, turns = DataLoader(rows, 512, sampler=topology.sampler(rows)), [], []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        losses += [loss.item() for loss in pipeline.run(loader)]
        order = torch.randperm(4000, generator=torch.Generator().manual_seed(epoch))
        turns += [[(batch, None)] for batch in rows[order].split(512 * topology.data)]
    close(
        losses,
        plain_loop(plain, Case(None, lambda output, _: output.mean(), optimizer=torch.optim.Adam), turns),
    )
    close(model.full_state_dict(), dict(plain.state_dict()))
    return model.balance, len(losses)


def test_a_small_mlp_over_two_epochs(on_ranks):
    assert on_ranks(4, small_mlp) == [([3, 2], 8)] * 4


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normed_conv(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *normed_conv(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Sequential(*normed_conv(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def normed_conv(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18_halves():
    groups = [
        nn.Sequential(Block(a, b), Block(b, b)) for a, b in [(64, 64), (64, 128), (128, 256), (256, 512)]
    ]
    stem = [*normed_conv(3, 64, 3, 1), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return nn.Sequential(*stem, *groups[:2]), nn.Sequential(*groups[2:], *head)


def resnet_fit(dataset):
    torch.manual_seed(0)
    halves, topology, records = resnet18_halves(), Topology(pipe=2, data=2), []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("trainpipe.trainer").addHandler(handler)
    logging.getLogger("trainpipe.trainer").setLevel(logging.INFO)
    plain = nn.Sequential(*copy.deepcopy(halves))
    case = Case(
        None, nn.CrossEntropyLoss(), optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-3)
    )
    model = StagedModel.from_stage(halves[topology.pipe_rank], topology, case.loss)
    pipeline = TrainPipelineStaged(model, case.optimizer(model.parameters()), "cpu", micro_batches=2)
    train, test = (
        DataLoader(d, 4, sampler=topology.sampler(d, shuffle=False))
        for d in (dataset, Subset(dataset, range(8)))
    )
    state = Trainer(pipeline).fit(train, test, max_steps=3, eval_every=2)
    weights = model.full_state_dict()
    if topology.rank == 0:  # BatchNorm sees micro-batches, so those are the plain loop's batches
        starts = [[8 * step + at for at in (0, 4, 1, 5)] for step in range(3)]
        plain_loop(plain, case, [[dataset[at : at + 3 : 2] for at in turn] for turn in starts])
        close({name: weights[name] for name, _ in plain.named_parameters()}, dict(plain.named_parameters()))
    return state, len(records)


def test_a_resnet18_split_by_hand_under_the_trainer(on_ranks, real_data):
    results = on_ranks(4, resnet_fit, cifar.read_images(real_data(IMAGES), 40))
    assert [records for _, records in results] == [2, 0, 0, 0]
    for state, _ in results:
        assert (state.step, state.rows, set(state.seconds)) == (3, 24, {"train", "evaluate"})
        assert [(each["step"], each["rows"]) for each in state.evaluations] == [(2, 8), (3, 8)]


def alexnet_losses(dataset):
    return [
        cifar.train_staged(dataset, layers, Topology(pipe=pipe), "cpu", 3)
        for pipe in (1, 2, 4)
        for layers in (cifar.alexnet(), build_sequential(cifar.alexnet()))
    ]


def test_alexnet_in_every_topology(on_ranks, real_data):
    dataset = cifar.read_images(real_data(IMAGES), 40)
    close(on_ranks(4, alexnet_losses, dataset), [[cifar.train_plain(dataset, 3)] * 6] * 4)
