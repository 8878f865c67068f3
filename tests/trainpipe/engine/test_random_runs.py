"""Seeded random jobs, each held against the plain loop."""

import itertools
import random

import pytest
import torch

from tests.oracle import (
    BAGS,
    KINDS,
    SEQUENCES,
    WEIGHTED,
    Model,
    Plain,
    assert_same_weights,
    build,
    make_batch,
    rank,
    world,
)
from tests.trainpipe.engine.test_contract import Branches
from tests.trainpipe.engine.user_code import USER_CODE
from trainpipe import checkpoint


def random_run(seed, folder):
    draw = random.Random(seed)
    kind, k, clip = draw.choice(KINDS), draw.randint(1, 4), draw.choice([None, 0.2])
    plans = ["table_wise", "row_wise", "data_parallel"] + ["column_wise"] * (kind != "rowwise_adagrad")
    model, options = (
        draw.choice([Model, Branches]),
        {"grad_accum": k, "clip_norm": clip, "skip_nonfinite": True},
    )

    def start():
        plan = {table.name: draw.choice(plans) for table in BAGS + WEIGHTED + SEQUENCES}
        return build(model(), kind, plan if world() > 1 else None, prefetch=draw.randint(0, 2), **options)

    def batches(most):
        return [
            [make_batch(draw.getrandbits(30), draw.randint(0, 7)) for _ in range(draw.randint(0, most))]
            for _ in range(world())
        ]

    data, validation = batches(12), batches(3)
    for batch in (batch for own in data for batch in own if draw.random() < 0.05):
        batch.dense.fill_(torch.nan)
    pipeline, plain = start(), Plain(model(), kind, clip_norm=clip)
    calls, call, opened = max(map(len, data)), 0, 0

    def close_window():
        window = [batch for own in data for batch in own[opened:call]]
        if not any(batch.dense.isnan().any() for batch in window):
            plain.step(window)
        return call

    while call < calls:
        assert (pipeline.progress(data[rank()]) is None) == (call >= len(data[rank()]))
        call += 1
        if call - opened == k or call == calls:
            opened = close_window()
        event = draw.choice(["nothing", "nothing", "nothing", "evaluate", "flush", "resume", "user code"])
        if event == "evaluate":
            pipeline.model.eval()
            outputs = itertools.islice(pipeline.run(iter(validation[rank()])), draw.randint(1, 4))
            for output, batch in zip(list(outputs), validation[rank()], strict=False):
                torch.testing.assert_close(output, plain.predict(batch))
            pipeline.model.train()
        elif event == "flush":
            pipeline.flush()
            opened = close_window()
        elif event == "user code" and call == opened:
            draw.choice(USER_CODE)(pipeline, plain, validation[0])
        elif event == "resume":  # by another plan, from the start of the open window
            checkpoint.save(pipeline, folder)
            checkpoint.load(pipeline := start(), folder)
            call = opened
    with pytest.raises(StopIteration):
        pipeline.progress(data[rank()])
    assert_same_weights(pipeline.model, plain, label=f"seed {seed}")


@pytest.mark.parametrize("seed", range(25))
def test_one_process(tmp_path, seed):
    random_run(seed, tmp_path)


@pytest.mark.parametrize("seed", range(100, 112))
def test_two_ranks(on_ranks, tmp_path, seed):
    on_ranks(2, random_run, seed, tmp_path)


@pytest.mark.parametrize("seed", range(200, 206))
def test_three_ranks(on_ranks, tmp_path, seed):
    on_ranks(3, random_run, seed, tmp_path)
