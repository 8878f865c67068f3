"""The loop in one process: batches in order, windows, errors."""

import traceback

import pytest
import torch

from tests.oracle import Plain, assert_same_weights
from tests.trainpipe.simple import Line, numbers, simple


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


def test_no_grad_is_never_overridden():
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"call pipeline\.model\.eval"):
        simple().progress(numbers(1))
