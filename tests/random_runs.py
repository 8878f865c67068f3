"""The loop of the seeded random runs: a pipeline and the plain loop side by side, interrupted at random."""

import pytest
import torch

from tests.oracle import rank
from trainpipe import checkpoint

EVENTS = ["nothing", "nothing", "evaluate", "flush", "resume", "increment", "refresh"]


def poison(draw, data, column):
    """One batch in twenty gets a NaN, for which its window is to be skipped. Returns their ids."""
    chosen = [batch for own in data for batch in own if draw.random() < 0.05]
    for batch in chosen:
        column(batch).fill_(float("nan"))
    return {id(batch) for batch in chosen if column(batch).numel()}


def run_beside(pipeline, plain, data, *, k, poisoned, draw, start, folder, evaluate, server, user_code=None):
    """Through all of `data`, with an event after every call. Returns the last pipeline.

    `start()` builds the one that resumes. `evaluate` and `user_code` take a pipeline. `server` is a plain
    model, which is refreshed from the checkpoints.
    """
    events = EVENTS if user_code is None else ["nothing", *EVENTS, "user code"]
    calls, call, opened = max(map(len, data)), 0, 0

    def close_window():
        window = [batch for own in data for batch in own[opened:call]]
        if window and poisoned.isdisjoint(map(id, window)):
            plain.step(window)
        return call

    def save():
        options = {"keep": draw.randint(1, 2), "background": draw.random() < 0.5}
        checkpoint.save(pipeline, folder, incremental=draw.random() < 0.9, **options)

    def refresh():
        save()
        checkpoint.wait(pipeline)
        checkpoint.refresh(server, folder)
        torch.testing.assert_close(
            checkpoint.gather(server), checkpoint.gather(pipeline.model), atol=0, rtol=0
        )

    while call < calls:
        assert (pipeline.progress(data[rank()]) is None) == (call >= len(data[rank()]))
        call += 1
        if call - opened == k or call == calls:
            opened = close_window()
        event = draw.choice(events)
        if event == "evaluate":
            pipeline.model.eval()
            evaluate(pipeline)
            pipeline.model.train()
        elif event == "flush":
            pipeline.flush()
            opened = close_window()
        elif event == "user code" and call == opened:
            user_code(pipeline)
        elif event == "resume":  # perhaps by another plan, from the start of the open window
            save()
            checkpoint.wait(pipeline)
            checkpoint.load(pipeline := start(), folder)
            call = opened
        elif event == "increment":
            save()
        elif event == "refresh":
            refresh()
    with pytest.raises(StopIteration):
        pipeline.progress(data[rank()])
    refresh()
    return pipeline
