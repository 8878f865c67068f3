"""The waits between `progress()` calls are watched too."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainpipe
from tests.oracle import Model, build, make_data, rank
from tests.trainpipe.comm.over_gloo import group_over
from tests.trainpipe.simple import numbers, simple
from trainpipe import RankError, checkpoint
from trainpipe.testing import RanksFailed, run_ranks
from trainpipe.trainer import Callback, Trainer


def absent_from(wait):
    """Rank 1 is busy elsewhere until rank 0 has given up."""
    pipeline = build(Model(), plan="table_wise", timeout=2)

    class Lingers(Callback):
        def on_report(self, trainer, loss):
            if rank() == 1:
                raise KeyError

    with pytest.raises((RankError, KeyError)) as caught:
        if wait == "report":
            Trainer(pipeline, [Lingers()], report_every=2).fit(make_data([5])[0], progress=False)
        elif rank() == 1:
            raise KeyError
        else:
            checkpoint.gather(pipeline.model)
    dist.barrier()
    if rank() == 1:
        with pytest.raises(RankError):
            pipeline.progress(make_data([1])[0])
    return str(caught.value)


@pytest.mark.parametrize("wait", ["report", "gather"])
def test_a_rank_that_does_not_come_is_named(on_ranks, wait):
    assert "rank 1 did not arrive within the timeout of 2 s" in on_ranks(2, absent_from, wait)[0]


def dies_at_a_report(busy):
    class Dies(Callback):
        def on_report(self, trainer, loss):
            if rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if rank() == 2 and busy:
                threading.Event().wait(4)  # longer than the roll call for one silent rank

    with pytest.raises(RankError) as caught:
        Trainer(simple(), [Dies()], report_every=2).fit(numbers(*range(5)), progress=False)
    return str(caught.value)


@pytest.mark.parametrize("busy", [False, True])
def test_a_rank_that_dies_in_the_trainer_is_named_and_no_other(busy):
    with pytest.raises(RanksFailed) as caught:
        run_ranks(dies_at_a_report, 3, busy)
    assert caught.value.results == {0: "rank 1 died or exited", 2: "rank 1 died or exited"}


def dies_between_hosts():
    pipeline = simple(process_group=group_over("gloo"))
    with pytest.raises(RankError) as caught:
        for output in pipeline.run(numbers(*range(9))):
            if rank() == 1 and output.item() == 3:
                os.kill(os.getpid(), signal.SIGKILL)
    return str(caught.value)


def test_a_rank_that_dies_is_named_over_gloo_too():
    with pytest.raises(RanksFailed) as caught:
        run_ranks(dies_between_hosts, 2)
    assert caught.value.results == {0: "rank 1 died or exited"}


def too_large():
    with torch.device("meta"):
        model = nn.Sequential(trainpipe.EmbeddingBags([trainpipe.Table("a", 2 * 10**11, 64)]))
    with pytest.raises(Exception, match="no plan fits the tables onto 2 ranks"):
        trainpipe.shard(model, "cpu")


def test_every_rank_says_that_no_plan_fits(on_ranks):
    on_ranks(2, too_large)


class SharesNegatives(nn.Linear):
    def forward(self, batch):
        dist.all_reduce(batch)
        return super().forward(batch).sum(), None


def uneven_with_a_collective(uneven):
    pipeline, batches = simple(SharesNegatives(1, 1), uneven=uneven), numbers(*range(3 + rank()))
    if uneven == "stop":
        return len(list(pipeline.run(batches)))
    with pytest.raises(NotImplementedError, match='pass uneven="stop"'):
        list(pipeline.run(batches))
    return pipeline.last_step.step


@pytest.mark.parametrize("uneven", ["join", "stop"])
def test_a_model_with_a_collective_of_its_own_on_uneven_ranks(on_ranks, uneven):
    assert on_ranks(2, uneven_with_a_collective, uneven) == [3, 3]
