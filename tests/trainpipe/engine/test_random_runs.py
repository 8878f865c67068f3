"""Seeded random jobs, each compared with the plain loop."""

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
from tests.random_runs import poison, run_beside
from tests.trainpipe.engine.test_contract import Branches
from tests.trainpipe.engine.user_code import USER_CODE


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
    poisoned = poison(draw, data, lambda batch: batch.dense)
    pipeline, plain = start(), Plain(model(), kind, clip_norm=clip)

    def evaluate(pipeline):
        outputs = itertools.islice(pipeline.run(iter(validation[rank()])), draw.randint(1, 4))
        for output, batch in zip(list(outputs), validation[rank()], strict=False):
            torch.testing.assert_close(output, plain.predict(batch))

    def user_code(pipeline):
        draw.choice(USER_CODE)(pipeline, plain, validation[0])

    events = {"start": start, "folder": folder, "evaluate": evaluate, "user_code": user_code}
    pipeline = run_beside(pipeline, plain, data, k=k, poisoned=poisoned, draw=draw, server=model(), **events)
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
