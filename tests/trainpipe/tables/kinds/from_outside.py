"""What scripts do to a model between windows, for the random runs. None of these changes its results."""

import copy
import io

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from trainpipe import checkpoint


def scatter_what_was_gathered(pipeline):
    checkpoint.scatter(pipeline.model, checkpoint.gather(pipeline.model))


def load_its_own_state_dicts(pipeline):
    torch.save((pipeline.model.state_dict(), pipeline.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    for parameter in pipeline.model.parameters():
        parameter.data.mul_(3)
    pipeline.model.load_state_dict(weights)
    pipeline.optimizer.load_state_dict(state)


def swap_with_a_copy(pipeline):
    copied = copy.deepcopy(pipeline.model)
    for parameter, kept in zip(pipeline.model.parameters(), copied.parameters(), strict=True):
        parameter.data[..., :1].neg_()
        parameter.data.copy_(kept)


def average_it(pipeline):
    average = AveragedModel(pipeline.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(pipeline.model)
    torch.testing.assert_close(checkpoint.gather(average.module), checkpoint.gather(pipeline.model))


FROM_OUTSIDE = [scatter_what_was_gathered, load_its_own_state_dicts, swap_with_a_copy, average_it]
