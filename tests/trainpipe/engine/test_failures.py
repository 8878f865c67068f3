"""When one rank fails, every rank raises, and says which."""

import copy
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.oracle import Model, Plain, assert_same_weights, build, make_batch, make_data, rank, world
from tests.trainpipe.engine.test_contract import Branches
from trainpipe import RankError, TrainPipelineSparseDist
from trainpipe.engine import lockstep
from trainpipe.testing import RanksFailed, run_ranks


class Saboteur(Branches):
    """Calls `action` on the culprit's third batch."""

    def __init__(self, action, culprit=1, backward=False):
        super().__init__()
        self.action, self.culprit, self.backward, self.calls = action, culprit, backward, 0

    def logits(self, batch):
        self.calls += 1
        due = self.calls == 3 and rank() == self.culprit
        if due and not self.backward:
            self.action()
        logits = super().logits(batch)
        if due and self.backward:
            logits.register_hook(lambda _: self.action())
        return logits


def boom(*_):
    raise KeyError("boom")


def raises_everywhere(kind, text, culprit=1):
    return pytest.raises(
        kind if rank() == culprit else RankError,
        match=text if rank() == culprit else f"rank {culprit} failed.*{text}",
    )


CASES = []


def case(function):
    CASES.append(function)
    return function


# After these, the ranks raise at the same call and can go on.


@case
def the_forward_raises():
    data = make_data([7] * world())
    for k in (1, 4):
        pipeline, batches = build(Saboteur(boom), plan="row_wise", grad_accum=k), iter(data[rank()])
        pipeline.progress(batches), pipeline.progress(batches)
        with raises_everywhere(KeyError, "boom"):
            pipeline.progress(batches)
        plain = Plain(Branches()).train([own[:2] if k == 1 else [] for own in data])
        assert_same_weights(pipeline.model, plain)
        # If any rank had begun its backward, the call's batches are spent.
        left = sum(output is not None for output in pipeline.run(batches))
        counts = [None] * world()
        dist.all_gather_object(counts, left)
        assert counts[1] == 4
        opened = 2 if k == 4 and counts[0] == 5 else 0  # and if none had, the window is kept
        rest = [own[:opened] + own[-n:] for own, n in zip(data, counts, strict=True)]
        assert_same_weights(pipeline.model, plain.train(rest, k))


class LooksUpOnTheSpot(Model):
    def forward(self, batch):
        if rank() == 1 and batch.batch_size == 1:
            boom()
        return super().forward(copy.deepcopy(batch))


@case
def the_forward_raises_while_another_rank_has_no_rows():
    """An error of a forward without rows is put down to that, but not one that it has heard of meanwhile."""
    data = [[make_batch(n + own) for n in (0, 10)] for own in range(world())]
    pipeline = build(LooksUpOnTheSpot(), plan="row_wise")
    batches = iter([data[rank()][0], make_batch(0, rows=int(rank() == 1)), data[rank()][1]])
    pipeline.progress(batches)
    with raises_everywhere(KeyError, "boom"):
        pipeline.progress(batches)
    for _ in pipeline.run(batches):
        pass
    # No rank had begun its backward, so only the culprit's batch is spent.
    trained = [own if n == 1 else [own[0], make_batch(0, rows=0), own[1]] for n, own in enumerate(data)]
    assert_same_weights(pipeline.model, Plain(Model()).train(trained))


@case
def the_loader_raises():
    data = make_data([7] * world())
    pipeline = build(Model(), plan="table_wise", grad_accum=4)
    batches = map(lambda batch: boom() if rank() == 1 and batch is data[1][2] else batch, data[rank()])
    pipeline.progress(batches), pipeline.progress(batches)
    with raises_everywhere(KeyError, "boom"):
        pipeline.progress(batches)
    list(pipeline.run(batches))  # no other batch is lost
    assert_same_weights(
        pipeline.model, Plain(Model()).train([own[:2] + own[2 + (n == 1) :] for n, own in enumerate(data)], 4)
    )


@case
def ctrl_c_in_the_forward():
    data = make_data([7] * world())
    pipeline = build(Saboteur(lambda: signal.raise_signal(signal.SIGINT)), plan="table_wise", grad_accum=4)
    with (
        pytest.raises(KeyboardInterrupt)
        if rank() == 1
        else pytest.raises(RankError, match=r"rank 1.*KeyboardInterrupt")
    ):
        list(pipeline.run(data[rank()]))


# These stop the pipeline.


@case
def the_optimizer_raises():
    data = make_data([6] * world())[rank()]
    pipeline = build(Model(), plan="table_wise")
    if rank() == 1:
        pipeline.optimizer.register_step_pre_hook(boom)
    with raises_everywhere(KeyError, "boom"):
        list(pipeline.run(data))
    with pytest.raises(RuntimeError, match="stopped at an earlier error"):
        pipeline.progress(data)


@case
def the_backward_raises():
    data = make_data([6] * world())[rank()]
    for k in (1, 4):
        pipeline = build(Saboteur(boom, backward=True), plan="row_wise", grad_accum=k)
        with raises_everywhere(KeyError, "boom"):
            list(pipeline.run(data))
        done = make_data([2 if k == 1 else 0] * world())
        assert_same_weights(pipeline.model, Plain(Branches()).train(done))


@case
def ranks_in_different_modes():
    data = make_data([6] * world())[rank()]
    for warm in (False, True):  # at a header, and with a lookup prepared
        pipeline = build(Model(), plan="table_wise")
        if warm:
            pipeline.progress(data)
        pipeline.model.train(rank() != 1)
        with pytest.raises(RankError, match=r"out of step: .*rank 1 is"):
            pipeline.progress(data)


@case
def a_stuck_loader():
    data = make_data([6] * world())[rank()]

    def stuck():
        yield from data[:4]
        if rank() == 1:
            threading.Event().wait()
        yield from data[4:]

    with pytest.raises((RankError, TimeoutError), match=r"rank 1|the loader gave no batch"):
        list(build(Model(), plan="table_wise", timeout=2).run(stuck()))


@case
def a_stuck_model():
    data = make_data([6] * world())[rank()]
    woken = threading.Event()
    pipeline = build(Saboteur(lambda: woken.wait(6)), plan="table_wise", timeout=2)
    with pytest.raises(RankError, match="rank 1 did not arrive within the timeout of 2 s"):
        list(pipeline.run(data))


@case
def different_keywords():
    with pytest.raises(ValueError, match="grad_accum is 1 on rank 0 but 2 on rank 1"):
        build(Model(), grad_accum=1 + rank())


@case
def different_models():
    with pytest.raises(ValueError, match="different dense parameters"):
        TrainPipelineSparseDist(nn.Linear(1, 1 + rank()), None, "cpu")


@pytest.mark.parametrize("function", CASES)
def test_three_ranks(on_ranks, function):
    on_ranks(3, function)


def killed(culprit):
    pipeline = build(
        Saboteur(lambda: os.kill(os.getpid(), signal.SIGKILL), culprit), plan="row_wise", grad_accum=2
    )
    with pytest.raises(RankError) as caught:
        list(pipeline.run(make_data([6] * world())[rank()]))
    return str(caught.value)


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_killed_rank_is_named(culprit):
    with pytest.raises(RanksFailed) as caught:
        run_ranks(killed, 3, culprit)
    assert caught.value.tracebacks == {culprit: "died with exit code -9"}
    assert list(caught.value.results.values()) == [f"rank {culprit} died or exited"] * 2


class Gathers(nn.Linear):
    def forward(self, batch):
        if rank() == 1:
            boom()
        dist.all_reduce(batch)
        return super().forward(batch).sum(), None


def beside_the_models_own_collective():
    lockstep._GRACE_SECONDS = 0.5
    model = Gathers(1, 1)
    TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters()), "cpu").progress([torch.ones(1, 1)])


def test_ranks_waiting_in_the_models_own_collective_learn_the_cause():
    with pytest.raises(RanksFailed) as caught:
        run_ranks(beside_the_models_own_collective, 2)
    assert (
        caught.value.tracebacks[0].strip().endswith("RankError: rank 1 failed at batch 0: KeyError: 'boom'")
    )
    assert "KeyError: 'boom'" in caught.value.tracebacks[1]
