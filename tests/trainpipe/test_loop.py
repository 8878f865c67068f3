"""The loop in one process: batches in order, windows, iterators, threads."""

import copy
import gc
import itertools
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.oracle import Model, Plain, assert_same_weights, build, check, make_batch, make_data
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


def loader_threads():
    return sum(thread.name == "trainpipe loader" for thread in threading.enumerate())


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize(("count", "k"), [(0, 1), (1, 4), (2, 1), (7, 3), (8, 4)])
def test_every_batch_runs_once_in_order(count, k, prefetch):
    pipeline = simple(grad_accum=k, prefetch=prefetch)
    for _ in range(2):
        batches = iter(numbers(*range(count)))
        for n in range(count):
            assert pipeline.progress(batches) == n
            assert pipeline.last_step.stepped == (n % k == k - 1 or n == count - 1)
        for _ in range(2):
            with pytest.raises(StopIteration):
                pipeline.progress(batches)
    assert pipeline.last_step.step == 2 * -(-count // k)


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


def test_last_step():
    data, pipeline = make_data([1])[0], build(Model(), grad_accum=2)
    expected = Model()(data[0])[0].item()
    output = pipeline.progress(itertools.repeat(data[0]))
    step = pipeline.last_step
    assert (step.loss, step.rows, step.step, step.stepped) == (pytest.approx(expected), 3, 0, False)
    assert "rows=3" in repr(step)
    assert not output.requires_grad
    assert (pipeline._model, pipeline._optimizer, pipeline._device) == (
        pipeline.model,
        pipeline.optimizer,
        torch.device("cpu"),
    )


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
def test_any_nest_is_a_batch(wrap, pick):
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


def test_a_vector_of_losses_is_summed_and_loss_weight_replaces_the_rows():
    class TwoTasks(Model):
        def forward(self, batch):
            logits = self.logits(batch)
            return torch.stack(
                [logits[batch.label > 0].mean(), logits[batch.label > 0].square().mean()]
            ), logits

    data = make_data([9])
    data[0][4].label.zero_()  # its masked mean is NaN, and its weight 0
    check(TwoTasks(), data, 3, loss_weight=lambda batch: batch.label.sum())


def test_transform_runs_off_the_training_thread():
    threads = set()
    pipeline = simple(transform=lambda x: threads.add(threading.current_thread().name) or x + 1)
    assert list(pipeline.run(numbers(1, 2))) == numbers(2, 3)
    assert threads == {"trainpipe loader"}


@pytest.mark.parametrize("scaling", [False, True])
def test_amp_is_bfloat16_and_weights_stay_float32(scaling):
    data = make_data([4])
    pipeline = build(Model(), "sgd", enable_amp=True, enable_grad_scaling=scaling, grad_accum=2)
    assert {output.dtype for output in pipeline.run(data[0])} == {torch.bfloat16}
    assert {parameter.dtype for parameter in pipeline.model.parameters()} == {torch.float32}
    plain = Plain(Model(), "sgd")
    plain.model.forward = torch.autocast("cpu", torch.bfloat16)(plain.model.forward)
    assert_same_weights(pipeline.model, plain.train(data, 2))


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


@pytest.mark.parametrize("where", ["loader", "transform", "model"])
def test_errors_reach_the_caller_in_their_turn(where):
    def culprit(x):
        if x == 3:
            raise KeyError("boom")
        return x

    batches = map(culprit, numbers(*range(6))) if where == "loader" else iter(numbers(*range(6)))
    model = Line(culprit) if where == "model" else Line()
    reference = Plain(model, optimizers=lambda m: [torch.optim.SGD(m.parameters(), 1e-4)], loss_weight=len)
    pipeline = simple(model, grad_accum=2, transform=culprit if where == "transform" else None)
    assert [pipeline.progress(batches) for _ in range(3)] == numbers(0, 1, 2)
    with pytest.raises(KeyError, match="boom") as caught:
        pipeline.progress(batches)
    assert "culprit" in "".join(traceback.format_tb(caught.value.__traceback__))
    assert caught.value.__notes__ == ["at batch 3 on rank 0"]
    assert list(pipeline.run(batches)) == numbers(4, 5)  # only the batch that failed is lost
    assert_same_weights(model, reference.train([numbers(0, 1, 2, 4, 5)], 2))


@pytest.mark.parametrize(
    "options", [{"transform": lambda _: next(iter([]))}, {"model": Line(lambda _: next(iter([])))}]
)
def test_a_stray_stop_iteration_does_not_end_the_epoch(options):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        simple(**options).progress(numbers(1))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: loss, r"must return \(loss, output\).*not a Tensor"),
        (lambda loss: (loss.item(), None), "not a float as its loss"),
        (lambda loss: (loss.detach(), None), "the loss needs no gradient"),
    ],
)
def test_a_wrong_result_is_explained(result, message):
    model = Line()
    model.forward = lambda x: result(model.layer(x).sum())
    with pytest.raises((TypeError, RuntimeError), match=message):
        simple(model).progress(numbers(1))


@pytest.mark.parametrize(
    "options",
    [
        {"grad_accum": 0},
        {"grad_accum": 1.5},
        {"prefetch": -1},
        {"uneven": "pad"},
        {"clip_norm": 0},
        {"timeout": 0},
        {"staleness": 2},
        {"amp_dtype": torch.int8},
        {"transform": 3},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        simple(**options)


@pytest.mark.parametrize("prefetch", [0, 1])
def test_predicting_needs_no_optimizer_and_no_labels(prefetch):
    class Predicts(Model):
        def forward(self, batch):
            return None, self.logits(batch)

    batch = make_data([1])[0][0]
    batch.label = None
    pipeline = TrainPipelineSparseDist(
        model := Predicts(), None, "cpu", prefetch=prefetch, loss_weight=lambda b: b.label.sum()
    )
    with pytest.raises(ValueError, match="training needs an optimizer"):
        pipeline.progress([batch])
    model.eval()
    with torch.inference_mode():
        torch.testing.assert_close(pipeline.progress([batch]), model(batch)[1])
    assert pipeline.last_step.loss is None
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("make", [iter, list, lambda batches: (batch for batch in batches), itertools.cycle])
def test_dropped_iterators_do_not_pile_up(make):
    before, pipeline, kept = loader_threads(), simple(), iter(numbers(*range(99)))
    for n in range(40):
        assert pipeline.progress(kept) == n
        assert pipeline.progress(make(numbers(*range(20)))) == 0
    assert loader_threads() - before <= 6
    assert len(pipeline.engine.feed._open) <= 6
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


def test_no_grad_is_never_overridden():
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"call pipeline\.model\.eval"):
        simple().progress(numbers(1))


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
    go_on = threading.Event()

    def slow():
        yield from numbers(0)
        go_on.wait()
        yield from numbers(1)

    pipeline, batches = simple(grad_accum=2, timeout=0.1), slow()
    with pytest.raises(TimeoutError, match="the loader gave no batch"):
        pipeline.progress(batches)
    go_on.set()
    assert list(pipeline.run(batches)) == numbers(0, 1)


def test_the_model_is_untouched_outside_progress():
    data = make_data([3])
    pipeline = check(Model(), data, 2)
    assert not [module for module in pipeline.model.modules() if "forward" in vars(module)]
    twin = copy.deepcopy(pipeline.model)
    twin(data[0][0])[0].backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())


def test_compile_is_exact_and_does_not_recompile():
    """The batches differ in their numbers of rows and of ids."""
    data, plain = (
        [[make_batch(seed, rows) for seed, rows in enumerate([13, 11, 17, 11, 20, 9])]],
        Plain(Model()),
    )
    pipeline = build(Model(), compile=True, grad_accum=2)
    pipeline.progress(data[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(list(pipeline.run(data[0]))) == 5
    assert "not overlapped" not in pipeline.explain()
    assert_same_weights(pipeline.model, plain.train(data, 2))


def test_lazy_layers():
    model = Line()
    model.layer = nn.LazyLinear(1)
    assert list(simple(model).run(numbers(1, 2))) == numbers(1, 2)


def test_stats_and_profiler_ranges():
    pipeline = build(Model(), grad_accum=2)
    pipeline.stats.record_spans()
    with torch.profiler.profile() as profile:
        list(pipeline.run(make_data([4])[0]))
    assert {"trainpipe dense 3", "trainpipe lookup 2", "trainpipe update 1"} <= {
        e.name for e in profile.events()
    }
    assert [span.batch for span in pipeline.stats.spans if span.stage == "dense"] == [0, 1, 2, 3]
    assert all(span.hidden for span in pipeline.stats.spans if span.stage == "copy")
    assert pipeline.stats.batches == 4
    assert pipeline.stats.bottleneck().startswith("The bottleneck")
