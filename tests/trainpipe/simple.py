"""A model of one weight, for tests about the loop and not about what it trains."""

import torch
from torch import nn

from trainpipe import TrainPipelineSparseDist


class Line(nn.Module):
    """Its output is its input, so that outputs name their batches."""

    def __init__(self, pick=lambda batch: batch):
        super().__init__()
        self.layer, self.pick = nn.Linear(1, 1), pick

    def forward(self, batch):
        x = self.pick(batch)
        return self.layer(x).square().mean(), x


def simple(model=None, **options):
    model = model or Line()
    return TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), 1e-4), "cpu", **options)


def numbers(*values):
    return [torch.tensor([[float(value)]]) for value in values]
