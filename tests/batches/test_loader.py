import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from batches import ClickLoader, DataError, Source, Split, infer_schema, synthetic_clicks
from batches.files import part

TABLE = synthetic_clicks(1003)
SCHEMA = infer_schema(TABLE)
SMALL = 9000  # bytes: about ten windows


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(part, "PIECE_ROWS", 150)


def loader(**options):
    return ClickLoader(TABLE, SCHEMA, **{"batch_size": 32, "shuffle": True, "buffer_bytes": SMALL, **options})


def numbers(batches):
    return [row for batch in batches for row in batch.rows.tolist()]


def by_row(batches):
    found = {}
    for batch in batches:
        bags = [ids.to_padded_dense(5, -1) for ids in batch.sparse.to_dict().values()]
        found.update(
            zip(
                batch.rows.tolist(),
                torch.cat([batch.dense, batch.labels[:, None], *bags], 1).tolist(),
                strict=True,
            )
        )
    return found


def test_shuffling_moves_whole_rows():
    ordered = list(loader(shuffle=False))
    assert numbers(ordered) == list(range(1003))
    assert [batch.batch_size for batch in ordered] == [32] * 31 + [11]
    assert by_row(loader()) == by_row(ordered)


@pytest.mark.parametrize("buffer_bytes", [SMALL, 2**20])
def test_the_seed_and_the_epoch_set_the_order(buffer_bytes):
    first, again = loader(buffer_bytes=buffer_bytes), loader(buffer_bytes=buffer_bytes)
    epochs = [numbers(first), numbers(first)]
    again.set_epoch(1)
    assert epochs[0] != epochs[1] == numbers(again) != numbers(loader(seed=1, buffer_bytes=buffer_bytes))
    assert sorted(epochs[0]) == sorted(epochs[1])


@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_ranks_share_the_rows_evenly_with_none_lost_or_doubled(world_size):
    split = Split()
    shares = [numbers(loader(rank=r, world_size=world_size, rows=split.train)) for r in range(world_size)]
    assert (
        sorted(row for share in shares for row in share)
        == np.flatnonzero(split.train(np.arange(1003))).tolist()
    )
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_workers_share_a_ranks_rows():
    for rank in range(2):
        through_workers = DataLoader(loader(rank=rank, world_size=2), batch_size=None, num_workers=2)
        assert sorted(numbers(through_workers)) == list(range(rank, 1003, 2))


@pytest.mark.parametrize("buffer_bytes", [SMALL, 2**20])
@pytest.mark.parametrize("done", [0, 1, 3, 6, 7, 16])
def test_resume(done, buffer_bytes):
    options = {"rank": 1, "world_size": 2, "buffer_bytes": buffer_bytes}
    original, resumed = loader(**options), loader(**options)
    list(original)
    batches = iter(original)
    list(islice(batches, done))
    resumed.load_state_dict(original.state_dict())
    resumed.set_epoch(1)
    assert numbers(resumed) == numbers(batches)
    assert numbers(resumed) == numbers(original)


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"buffer_bytes": 2**20}, {"shuffle": False}])
@pytest.mark.parametrize(
    "legs", [[(2, 5), (3, 2), (1, 3), (4, None)], [(3, 16), (2, None)], [(1, 3), (2, None)]]
)
def test_other_ranks_take_an_epoch_over_with_no_row_lost_or_doubled(legs, options):
    """Each leg is a number of ranks, and how many batches they run before they are stopped."""
    seen, states = [], None
    for size, batches in legs:
        ranks = [loader(rank=rank, world_size=size, batch_size=64 // size, **options) for rank in range(size)]
        for own in ranks:
            own.set_epoch(1) if states is None else own.take_over(states)
            seen += numbers(islice(own, batches))
        states = [own.state_dict() for own in ranks]
    assert sorted(seen) == list(range(len(TABLE)))
    fresh = loader(rank=0, world_size=size, batch_size=64 // size, **options)
    fresh.set_epoch(2)
    assert numbers(ranks[0]) == numbers(fresh)


def test_an_epoch_that_was_taken_over_resumes_like_any_other():
    first, second, third = loader(rank=1, world_size=2), loader(), loader()
    next(iter(first))
    second.take_over([first.state_dict()])
    batches = iter(second)
    next(batches)
    third.load_state_dict(second.state_dict())
    assert numbers(third) == numbers(batches) != []
    with pytest.raises(DataError, match="seed was 0"):
        loader(seed=1).take_over([first.state_dict()])


def test_a_position_in_another_order_is_refused():
    with pytest.raises(DataError, match="batch_size was 32"):
        loader(batch_size=16).load_state_dict(loader().state_dict())


def test_writing_to_a_batch_does_not_reach_the_next_epoch():
    cached = loader(buffer_bytes=2**20)
    for batch in cached:
        batch.dense.zero_()
    assert by_row(cached) == by_row(loader())


def test_the_split():
    rows, split = np.arange(50_000), Split()
    assert np.flatnonzero(split.test(rows))[:2].tolist() == [9, 19]
    assert (split.train(rows).astype(int) + split.validate(rows) + split.test(rows) == 1).all()
    assert split.validate(rows).mean() == pytest.approx(0.09, abs=0.005)


def test_batches_models_metrics_and_the_trainer_need_torch_alone():
    absent = ["pyarrow", "torchrec", "rich", "typer", "safetensors", "tensorboard", "numpy"]
    imports = "import batches, trainpipe.models, trainpipe.metrics, trainpipe.trainer, trainpipe.timeline"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); {imports}"
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=False).returncode == 0


def test_the_reading_benchmark_runs_on_raw_criteo(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "reading.py"))
    script["generate"](tmp_path / "clicks.txt", 600)
    assert Source(tmp_path / "clicks.txt").raw_criteo
    found = script["job"](tmp_path / "clicks.txt")
    assert found["peak"] > found["tables"] > 0
