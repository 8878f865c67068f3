"""Iterators, loaders and the thread that reads them ahead."""

import gc
import itertools
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.oracle import assert_same_weights
from tests.trainpipe.simple import Line, numbers, simple


def loader_threads():
    return sum(thread.name == "trainpipe loader" for thread in threading.enumerate())


def test_a_loader_starts_a_new_epoch_after_its_end_or_a_break():
    pipeline, loader = simple(), numbers(0, 1, 2)
    assert [pipeline.progress(loader) for _ in range(3)] == loader
    with pytest.raises(StopIteration):
        pipeline.progress(loader)
    for output in pipeline.run(loader):
        assert output == 0
        break
    assert list(pipeline.run(loader)) == loader
    batches = iter(loader)
    assert next(pipeline.run(batches)) == 0
    assert list(pipeline.run(batches)) == loader[1:]


@dataclass
class Plainly:
    x: torch.Tensor
    note: str = "kept"


class OwnPipelineable:
    moves = 0

    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking):
        OwnPipelineable.moves += 1
        return OwnPipelineable(self.x.to(device))

    def record_stream(self, stream):
        pass


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda x: {"a": [None, x]}, lambda batch: batch["a"][1]),
        (lambda x: (x, "text"), lambda batch: batch[0]),
        (Plainly, lambda batch: batch.x),
        (OwnPipelineable, lambda batch: batch.x),
    ],
)
def test_any_pytree_is_a_batch(wrap, pick):
    pipeline, moves = simple(Line(pick)), OwnPipelineable.moves
    assert pipeline.progress([wrap(torch.ones(5, 1))]).shape == (5, 1)
    assert pipeline.last_step.rows == 5
    assert OwnPipelineable.moves - moves == (wrap is OwnPipelineable)


def test_a_loader_may_reuse_its_buffers():
    def overwriting():
        array = np.zeros((1, 1), np.float32)
        for n in range(9):
            array[:] = n
            yield torch.from_numpy(array)

    assert list(simple(grad_accum=3).run(overwriting())) == numbers(*range(9))


def test_transform_runs_off_the_training_thread():
    threads = set()
    pipeline = simple(transform=lambda x: threads.add(threading.current_thread().name) or x + 1)
    assert list(pipeline.run(numbers(1, 2))) == numbers(2, 3)
    assert threads == {"trainpipe loader"}


def test_reading_ahead_does_not_disturb_dropout():
    def run(train):
        torch.manual_seed(0)
        model = Line()
        model.layer = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1))
        train(model, DataLoader(torch.arange(40.0)[:, None], 4, shuffle=True))
        return model

    def plainly(model, loader):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for batch in itertools.chain(loader, loader):
            optimizer.zero_grad()
            model(batch)[0].backward()
            optimizer.step()

    def pipelined(model, loader):
        with simple(model) as pipeline:
            return list(pipeline.run(loader)), list(pipeline.run(loader))

    assert_same_weights(run(pipelined), run(plainly), 0)


def test_loading_overlaps_the_forward():
    """By order of events: the forward of batch 0 does not end until batch 2 has been read."""
    read = threading.Event()

    def loader():
        yield from numbers(0, 1)
        read.set()
        yield from numbers(2)

    pipeline = simple(Line(lambda batch: batch if read.wait(30) else None))
    assert list(pipeline.run(loader())) == numbers(0, 1, 2)


def test_read_ahead_is_bounded():
    counter = itertools.count()
    with simple(grad_accum=2, prefetch=3) as pipeline:
        pipeline.progress(torch.ones(1, 1) * n for n in counter)
    assert next(counter) <= 2 + 3 * 2


@pytest.mark.parametrize("make", [iter, list, lambda batches: (batch for batch in batches), itertools.cycle])
def test_dropped_iterators_do_not_pile_up(make):
    before, pipeline, kept = loader_threads(), simple(), iter(numbers(*range(99)))
    for n in range(40):
        assert pipeline.progress(kept) == n
        assert pipeline.progress(make(numbers(*range(20)))) == 0
    assert loader_threads() - before <= 6
    assert len(pipeline.engine.feed._open_epochs) <= 6
    pipeline.close()
    assert loader_threads() <= before
    with pytest.raises(RuntimeError, match="closed"):
        pipeline.progress(kept)


def test_a_loader_that_is_still_held_is_never_taken_for_dropped():
    class Files:
        def read(self, first):
            yield from numbers(*range(first, first + 5))

        def __iter__(self):
            return itertools.chain(*[self.read(first) for first in (0, 5, 10, 15)])

    pipeline, loader = simple(prefetch=0), Files()
    for n in range(20):
        assert pipeline.progress(loader) == n
        pipeline.progress(numbers(0))


def test_evaluating_on_the_training_loader_is_a_pass_of_its_own():
    pipeline, loader, trained = simple(), numbers(0, 1, 2), []
    for output in pipeline.run(loader):
        trained.append(output)
        pipeline.model.eval()
        assert list(pipeline.run(loader)) == loader
        pipeline.model.train()
    assert trained == loader


def test_release_and_garbage_collection_stop_the_thread():
    gc.collect()
    before, pipeline, endless = loader_threads(), simple(), itertools.cycle(numbers(1))
    pipeline.progress(endless)
    pipeline.release(endless)
    assert loader_threads() == before
    pipeline.progress(endless)
    assert loader_threads() == before + 1
    del pipeline
    assert loader_threads() == before


STUCK = """
import sys, threading, torch
for name in ("torchrec", "fbgemm_gpu", "pyarrow"):
    sys.modules[name] = None
import trainpipe
from tests.oracle import Model, build, make_batch, make_data

def stuck():
    yield from make_data([2])[0]
    threading.Event().wait()

def busy():
    yield from make_data([1])[0]
    while True:
        torch.ones(99, 99) @ torch.ones(99, 99)

pipeline, batches = build(Model()), stuck()
pipeline.progress(batches), pipeline.progress(batches), pipeline.progress(busy())
print(pipeline.last_step.step)
"""


def test_a_stuck_loader_does_not_block_exit_and_torch_alone_is_enough():
    assert (
        subprocess.run([sys.executable, "-c", STUCK], capture_output=True, check=True, timeout=100).stdout
        == b"3\n"
    )


def test_a_stuck_loader_times_out_and_loses_nothing():
    go_on, earlier_threads = threading.Event(), set(threading.enumerate())

    def slow():
        yield from numbers(0)
        go_on.wait()
        yield from numbers(1)

    pipeline, batches = simple(grad_accum=2, timeout=0.1), slow()
    with pytest.raises(TimeoutError, match="the loader gave no batch"):
        pipeline.progress(batches)
    go_on.set()
    for thread in set(threading.enumerate()) - earlier_threads:
        thread.join(60)  # it has queued all that there is, so the timeout cannot strike again
    assert list(pipeline.run(batches)) == numbers(0, 1)
