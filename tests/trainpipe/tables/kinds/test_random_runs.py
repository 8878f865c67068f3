"""Seeded random jobs that mix optimizers, hashed ids, caches and plans, each compared with the plain loop."""

import itertools
import random

import pytest
import torch

from tests.oracle import table_parameters, world
from tests.random_runs import poison, run_beside
from tests.trainpipe.tables.kinds.from_outside import FROM_OUTSIDE
from tests.trainpipe.tables.kinds.nets import NAMES, OPTIMIZERS, Net, SparsePlain, assert_same, start
from tests.trainpipe.tables.kinds.test_cache import TALL, cache_of, tall_data
from trainpipe import checkpoint


def random_run(seed, folder):
    draw = random.Random(seed)
    name, k, clip = draw.choice(list(OPTIMIZERS)), draw.randint(1, 3), draw.choice([None, 0.2])
    changes = {
        "rows": TALL,
        "ids": draw.choice(["index", "hash"]),
        "dtype": draw.choice([torch.float32] * 2 + [torch.float16]),
    }
    plans = ["table_wise", "row_wise", "data_parallel"] + ["column_wise"] * ("row-wise" not in name)

    def build():
        plan = {table: draw.choice(plans) for table in NAMES} if world() > 1 else None
        # Replicas are resident, and take their bytes first.
        rows = 130 + TALL * sum(each == "data_parallel" for each in (plan or {}).values()) // 6
        cache = draw.choice([None, cache_of(rows), cache_of(rows, folder / "rows")])
        options = {"grad_accum": k, "clip_norm": clip, "skip_nonfinite": True, "prefetch": draw.randint(0, 2)}
        return start(Net(draw.random() < 0.5, **changes), OPTIMIZERS[name], plan, cache, **options)

    data = tall_data([draw.randint(4, 10) for _ in range(world())], seed)
    poisoned = poison(draw, data, lambda batch: batch.dense)
    pipeline, model = build(), Net(**changes)
    model.load_state_dict(checkpoint.gather(pipeline.model))
    plain, seeds = SparsePlain(model, OPTIMIZERS[name], clip), itertools.count(seed + 1)
    # A half-precision weight may round the other way, where two sums differ in their last bit.
    tolerance = 1e-5 if changes["dtype"] is torch.float32 else 2e-3

    def evaluate(pipeline):
        (batch,) = tall_data([1], next(seeds))[0]
        outputs = list(pipeline.run([batch]))
        torch.testing.assert_close(outputs, [plain.predict(batch)], atol=tolerance, rtol=0)

    def user_code(pipeline):
        draw.choice(FROM_OUTSIDE)(pipeline)
        rows, number = torch.tensor(draw.sample(range(TALL // 8), 3)), draw.randrange(len(NAMES))
        for each in (pipeline.model, plain.model):
            weight = table_parameters(each)[number].data
            weight[rows] = 0.25
            weight.clamp_(-0.125, 0.5)

    events = {"start": build, "folder": folder / "saved", "evaluate": evaluate, "user_code": user_code}
    events["server"] = Net(**changes)
    pipeline = run_beside(pipeline, plain, data, k=k, poisoned=poisoned, draw=draw, **events)
    assert_same(pipeline.model, plain, tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_one_process(tmp_path, seed):
    random_run(seed, tmp_path)


@pytest.mark.parametrize("seed", range(100, 110))
def test_two_ranks(on_ranks, tmp_path, seed):
    on_ranks(2, random_run, seed, tmp_path)
