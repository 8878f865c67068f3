"""Trains a fitted model further on the rows that were held out, once they have been measured.

Under a split by time, the held-out rows are the newest, and so the most like those that the model will meet.
`rank.train` refits with the validation rows before the test, and a next-item model also with the test rows
before it is saved.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

import trainpipe
from trainpipe.comm import ranks
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.pipeline import Pipeline
from trainpipe.trainer import State, Trainer

# A refit only adjusts a trained model, so it takes these shares of the fit's learning rates and epochs.
_SHARE_OF_THE_RATES = 0.5
_SHARE_OF_THE_EPOCHS = 1 / 3
_MOST_PASSES = 4
_FEWEST_STEPS = 50  # A pass over a small log has too few steps to learn a new item.


class Refit(NamedTuple):
    """The loaders of a refit. `together` has the old rows and the new, and `newest` the new rows alone.

    If there is a `newest`, the refit ends with one pass over it.
    """

    together: Any
    newest: Any = None


def passes_after(fit: State, best: dict[str, Any] | None) -> int:
    """Return how many passes a refit takes: a part of the epochs that it took to reach the `best` weights."""
    epochs = fit.epoch
    if best is not None:
        epochs = best["epoch"]
    steps_a_pass = fit.step / max(fit.epoch, 1)
    passes = min(math.ceil(_SHARE_OF_THE_EPOCHS * epochs), _MOST_PASSES)
    return max(passes, math.ceil(_FEWEST_STEPS / steps_a_pass))


def refit(pipeline: Pipeline, loaders: Refit | None, passes: int, settings: Settings) -> None:
    """Train the model further on `loaders`, if there are any, with `passes` over all the rows.

    No checkpoint is written. A resumed run starts from the last one of the fit and comes here again, with the
    same random numbers, so it ends with the same weights.
    """
    if loaders is None:
        return
    assert pipeline.optimizer is not None and settings.lr is not None and settings.table_lr is not None
    # The fit may have lowered the rates many times while it waited for a better evaluation.
    for group in pipeline.optimizer.param_groups:
        group["lr"] = settings.lr * _SHARE_OF_THE_RATES
    for group in trainpipe.table_optimizer(pipeline.model).param_groups:
        group["lr"] = settings.table_lr * _SHARE_OF_THE_RATES
    torch.manual_seed(settings.seed + ranks.rank())
    for loader, epochs in ((loaders.together, passes), (loaders.newest, 1)):
        if loader is not None:
            state = Trainer(pipeline).fit(loader, epochs=epochs, progress=False)
            if not all(math.isfinite(loss) for _, loss in state.losses):
                raise JobError("training on the held-out rows has diverged; lower --lr and --table-lr")
