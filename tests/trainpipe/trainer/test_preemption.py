"""SIGTERM on one rank makes all of them save at the end of the window, and exit."""

import os
import signal

import pytest

from tests.oracle import Model, Plain, assert_same_weights, build, make_data, rank, world
from trainpipe import checkpoint
from trainpipe.trainer import Checkpoints, Trainer


class Preempted(Model):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        if self.calls == 3 and rank() == world() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().forward(batch)


def preempted_and_resumed(folder):
    data = make_data([7] * world())

    def fit(model):
        pipeline = build(model, grad_accum=2)
        Trainer(pipeline, [Checkpoints(folder, resume=True)]).fit(data[rank()], progress=False)
        return pipeline

    with pytest.raises(SystemExit) as exit:
        fit(Preempted())
    assert (exit.value.code, checkpoint.latest(folder).name) == (143, "000001-step2")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert_same_weights(fit(Model(seed=1)).model, Plain(Model()).train(data, 2))


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_saves_and_exits(on_ranks, tmp_path, ranks):
    on_ranks(ranks, preempted_and_resumed, tmp_path)
