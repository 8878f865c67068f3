"""Loaders that draw from a global generator or issue collectives, in one run and across a resume."""

import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.oracle import assert_same_weights
from tests.trainpipe.feed.test_feed import loader_threads
from tests.trainpipe.simple import Line, numbers, simple
from trainpipe import checkpoint

DRAWS = {"torch": lambda: torch.rand(()).item(), "python": random.random, "numpy": lambda: np.random.rand()}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


class Rows(torch.utils.data.Dataset):
    """Row n is n, plus a draw in the rows that `when` chooses."""

    def __init__(self, source, when):
        self.source, self.when = source, when

    def __len__(self):
        return 24

    def __getitem__(self, n):
        return torch.tensor([n + (DRAWS[self.source]() if WHEN[self.when](n) else 0.0)])


WHEN = {
    "always": lambda n: True,
    "now and then": lambda n: n % 7 == 0,
    "late": lambda n: n % 7 == 6,
    "never": lambda n: False,
}


def noisy(source):
    """A model that draws too. Its pause lets the loader thread get as far ahead as it can."""
    model = Line(lambda x: time.sleep(0.002) or x * DRAWS[source]())
    model.layer = nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1))
    return model


# What the loader draws from and when, and what the model draws from beside its dropout.
CASES = [
    *[(source, when, source) for source in DRAWS for when in ("always", "now and then")],
    ("torch", "late", "torch"),
    ("python", "late", "torch"),
    ("numpy", "late", "python"),
    ("numpy", "now and then", "torch"),
    ("torch", "never", "numpy"),
]


@pytest.mark.parametrize(("source", "when", "in_model"), CASES)
def test_the_draws_are_those_of_the_plain_loop(source, when, in_model):
    loader = DataLoader(Rows(source, when))
    seed(0)
    expected = noisy(in_model)
    optimizer = torch.optim.SGD(expected.parameters(), 1e-4)
    for batch in loader:
        optimizer.zero_grad()
        expected(batch)[0].backward()
        optimizer.step()
    seed(0)
    with simple(noisy(in_model)) as pipeline:
        list(pipeline.run(loader))
    assert_same_weights(pipeline.model, expected, 0)


def resumes_exactly(folder, source, when, in_model, kind=DataLoader, stops=(1, 4, 11, 22), **options):
    def start(number):
        seed(number)
        return simple(noisy(in_model), **options), kind(Rows(source, when))

    unbroken, loader = start(0)
    for count, _ in enumerate(unbroken.run(loader), 1):
        if count in stops:
            checkpoint.save(unbroken, folder / str(count))
    next_draws = [draw() for draw in DRAWS.values()]
    for count in stops:
        resumed, loader = start(5)
        checkpoint.load(resumed, folder / str(count))
        if count == stops[1]:  # A run may be interrupted again while it repeats the draws.
            resumed.progress(loader)
            checkpoint.save(resumed, folder / "again")
            resumed.close()
            resumed, loader = start(6)
            checkpoint.load(resumed, folder / "again")
        list(resumed.run(loader))
        assert_same_weights(resumed.model, unbroken.model, 0)
        assert [draw() for draw in DRAWS.values()] == next_draws


@pytest.mark.parametrize(("source", "when", "in_model"), CASES)
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, source, when, in_model):
    resumes_exactly(tmp_path, source, when, in_model, grad_accum=3)


@pytest.mark.parametrize(
    "options",
    [{"kind": StatefulDataLoader}, {"prefetch": 0}, {"transform": lambda x: x + torch.rand(())}],
    ids=["stateful", "no thread", "transform"],
)
def test_a_resume_with_other_ways_of_loading(tmp_path, options):
    resumes_exactly(tmp_path, "torch", "always", "torch", grad_accum=2, **options)


def test_an_order_that_cannot_be_repeated_is_refused(tmp_path):
    def shuffle_buffer():
        pool = numbers(*range(60))
        while pool:
            yield pool.pop(torch.randint(len(pool), ()))

    pipeline, batches = simple(noisy("torch")), shuffle_buffer()
    for _ in range(40):
        pipeline.progress(batches)
    checkpoint.save(pipeline, tmp_path)
    checkpoint.load(pipeline, tmp_path)
    with pytest.raises(ValueError, match="give the loader a generator of its own"):
        pipeline.progress(shuffle_buffer())


def test_other_batches_are_still_read_ahead():
    """By order of events: the forward of batch 2 does not end until batch 4 has been read."""
    read, own = threading.Event(), torch.Generator()

    def loader():
        torch.rand(())  # as a DataLoader draws the seed of its shuffle
        for batch in numbers(0, 1, 2, 3):
            torch.rand((), generator=own)
            yield batch
        read.set()
        torch.rand(())
        yield from numbers(4)

    def forward(batch):
        np.random.rand()
        assert batch < 2 or read.wait(30)
        return batch

    assert list(simple(Line(forward)).run(loader())) == numbers(0, 1, 2, 3, 4)


def test_a_thread_that_waits_for_its_turn_ends_without_drawing():
    before, pipeline = loader_threads(), simple()
    for _ in range(20):
        pipeline.progress(iter(DataLoader(Rows("torch", "always"))))
    assert loader_threads() - before <= 3
    state = torch.get_rng_state()
    pipeline.progress(kept := (Rows("torch", "late")[n][None] for n in range(5, 24)))
    pipeline.release(kept)
    pipeline.close()
    assert loader_threads() <= before
    assert torch.equal(torch.get_rng_state(), state)


def test_workers_that_are_forked_from_the_loader_thread_draw_freely():
    def loader():
        yield from numbers(0)
        yield from DataLoader(
            Rows("torch", "always"), 8, num_workers=1, generator=torch.Generator(), timeout=60
        )

    assert len(list(simple().run(loader()))) == 4


def on_two_ranks(folder):
    def loader():
        for n, batch in enumerate(numbers(*range(20))):
            if n % 8 == 7:  # as when the ranks agree on the next file
                time.sleep(0.05 * dist.get_rank())
                dist.all_reduce(total := torch.tensor([1000.0]))
                assert total == 2000
            yield batch
        dist.barrier()

    for grad_accum in (1, 3):
        with simple(grad_accum=grad_accum, timeout=30) as pipeline:
            for _ in pipeline.run(loader()):
                dist.all_reduce(total := torch.tensor([1.0]))
                assert total == 2
    # Several ranks take batches two windows before they run.
    resumes_exactly(folder / "torch", "torch", "always", "torch", stops=(3, 10, 21))
    resumes_exactly(folder / "numpy", "numpy", "late", "torch", stops=(3, 10), grad_accum=2)


def test_late_collectives_and_resumes_on_two_ranks(on_ranks, tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)
