"""Tables behind a cache train to the very bits of resident ones."""

import dataclasses
import errno
import os
import re
from unittest import mock

import pytest
import torch

import trainpipe
from batches import Jagged
from tests.oracle import ROWS, make_batch, rank, table_parameters, world
from tests.trainpipe.tables.kinds.nets import ADAM, Net, SparsePlain, assert_same, start, train
from trainpipe import Cache, checkpoint
from trainpipe.tables.store import growing

TALL = 400
ROW_BYTES = 3 * 4 * 24  # of the wider tables, with Adam's moments


def tall_data(counts, seed=0):
    data = [
        [make_batch(99 * seed + 31 * r + n, 3 + (r + n) % 5) for n in range(c)] for r, c in enumerate(counts)
    ]
    generator = torch.Generator().manual_seed(seed)
    for batch in (batch for own in data for batch in own):
        batch.ids.values().copy_(TALL * torch.rand(len(batch.ids.values()), generator=generator) ** 3)
    return data


def cache_of(rows, folder=None):
    return Cache(6 * rows * ROW_BYTES, folder)


def same_as_resident(meta, rows, folder=None, plan=None):
    data = tall_data([12, 9][: world()])
    options = {"plan": plan, "grad_accum": 2, "clip_norm": 0.3}
    resident = train(start(Net(meta, rows=TALL), **options), data)
    cached = train(start(Net(meta, rows=TALL), cache=cache_of(rows, folder), **options), data)
    assert_same(cached.model, checkpoint.gather(resident.model), 1e-6)
    first = start(Net(meta, rows=TALL), plan=plan).model
    plain = Net(rows=TALL)
    plain.load_state_dict(checkpoint.gather(first))
    assert_same(cached.model, SparsePlain(plain, ADAM, 0.3).train(data, 2))
    return cached.stats.hit_rate, str(cached.stats), cached.explain()


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_one_process(tmp_path, meta, on_disk):
    small, stats, explained = same_as_resident(meta, 45, tmp_path if on_disk else None)
    assert 0 < small < same_as_resident(meta, 200)[0] < 1
    assert f"cache hit rate {small:.1%}" in stats and "behind a cache of 45 rows" in explained
    assert same_as_resident(meta, TALL)[0] is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise"])
def test_two_ranks(on_ranks, tmp_path, meta, plan):
    assert all(0 < rate < 1 for rate, *_ in on_ranks(2, same_as_resident, meta, 70, tmp_path, plan))


def test_a_window_that_does_not_fit_gives_the_bytes_that_it_needs():
    data, cache = tall_data([1]), cache_of(2)
    for _ in ROWS:  # each table says what it needs
        try:
            train(start(Net(rows=TALL), cache=cache), data)
            break
        except MemoryError as error:
            needed = int(re.search(r"it needs (\d+) bytes", str(error))[1])
            assert needed > cache.bytes
            cache = Cache(needed)
    else:
        pytest.fail("the bytes that it asked for did not do")
    with pytest.raises(MemoryError, match="a window uses"):
        train(start(Net(rows=TALL), cache=Cache(cache.bytes - 6)), data)


@pytest.mark.parametrize("meta", [False, True])
def test_fused_caches_lose_nothing_when_one_of_them_is_too_small(meta):
    data = tall_data([8])
    lengths = torch.tensor([50 if feature == "item" else 5 for feature in ROWS])
    ids = torch.cat([torch.arange(300, 300 + length) for length in lengths])
    crowded = dataclasses.replace(
        make_batch(0, 1), ids=Jagged(list(ROWS), ids, lengths, torch.ones(len(ids)))
    )
    pipeline = train(start(Net(meta, rows=TALL), cache=cache_of(45)), data)
    fused = pipeline.engine.tables._layout.fused
    assert ["user", "item"] in [[table.name for table, _ in each.members] for each in fused]
    with pytest.raises(MemoryError, match='50 rows of table "item"'):
        train(pipeline, [[crowded]])
    expected = train(train(start(Net(meta, rows=TALL)), data), data)
    assert_same(train(pipeline, data).model, checkpoint.gather(expected.model), 1e-6)


@mock.patch.object(growing, "FILE_STEP_BYTES", 0)
def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    data = tall_data([6])
    pipeline, batches = start(Net(True, rows=TALL), cache=cache_of(45, tmp_path)), iter(data[0])
    pipeline.progress(batches)
    with (
        mock.patch.object(
            os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device")
        ),
        pytest.raises(OSError, match=r"No space left on device: the tables need \d+ more bytes in"),
    ):
        list(pipeline.run(batches))
    list(pipeline.run(batches))
    assert_same(pipeline.model, checkpoint.gather(train(start(Net(True, rows=TALL)), data).model), 0)


def test_a_terabyte_starts_at_once_and_saves_only_what_was_used(tmp_path):
    def build():
        return start(Net(True, rows=10**10), cache=Cache(10**6, tmp_path / "rows"))

    data = tall_data([4])
    path = checkpoint.save(first := train(build(), data), tmp_path / "saved")
    assert sum(file.stat().st_size for file in path.rglob("*")) < 300_000
    checkpoint.load(second := build(), path)
    outputs = [list(pipeline.run(tall_data([4], seed=1)[0])) for pipeline in (first, second)]
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


def moves(folder):
    """Between lazy tables, cached ones and resident ones, by different plans."""
    data = tall_data([3, 3][: world()])
    plans = ["row_wise", "table_wise", "column_wise", "row_wise", "row_wise"] if world() > 1 else [None] * 5
    whole, path = start(Net(True, rows=TALL), plan=plans[0]), None
    for meta, cache, plan in zip([1, 1, 0, 0, 1], [70, 99, None, 70, 70], plans, strict=True):
        pipeline = start(Net(meta, rows=TALL), plan=plan, cache=cache and cache_of(cache))
        if path is not None:
            train(pipeline, data)  # so that its cache is full of other values
            checkpoint.load(pipeline, path)
        path = checkpoint.save(train(pipeline, data), folder)
        assert_same(pipeline.model, checkpoint.gather(train(whole, data).model))


def test_checkpoints_move_between_all_kinds(on_ranks, tmp_path):
    moves(tmp_path / "one")
    on_ranks(2, moves, tmp_path / "two")


def test_user_code_reads_and_writes_the_weights_as_if_they_were_resident():
    data, seen = tall_data([9]), []
    for cache in (None, cache_of(60)):
        pipeline, seen = start(Net(rows=TALL), cache=cache, grad_accum=2), [*seen, []]
        for n, _ in enumerate(pipeline.run(data[0])):
            weights = table_parameters(pipeline.model)
            seen[-1] += [weights[n % 6].sum().detach(), pipeline.model(data[0][0])[1].detach()]
            if n % 2:  # between windows
                weights[n % 6].data.mul_(0.5)
        seen[-1].append(checkpoint.gather(pipeline.model))
    torch.testing.assert_close(*seen)


def test_a_table_that_is_mapped_from_a_file_stays_on_it(on_ranks, tmp_path):
    def on_a_file():
        model = Net(rows=TALL)
        weight = model.bags.embedding_bags["user"].weight
        file = torch.from_file(f"{tmp_path}/{rank()}", shared=True, size=weight.numel()).view_as(weight)
        weight.data = file.copy_(weight.data)
        return model

    def refused():
        for chosen in ("sgd", ADAM):
            with pytest.raises(NotImplementedError, match='table "user" is mapped from'):
                start(on_a_file(), chosen)

    trained = checkpoint.gather(train(start(on_a_file(), cache=cache_of(45, tmp_path)), tall_data([5])).model)
    stored = torch.from_file(f"{tmp_path}/0", size=TALL * 24).view(TALL, 24)
    assert torch.equal(stored, trained["bags.embedding_bags.user.weight"])
    assert not torch.equal(stored, table_parameters(Net(rows=TALL))[0])
    on_ranks(2, refused)


def test_what_a_cache_cannot_follow_is_named():
    class Reads(Net):
        def embed(self, batch):
            return super().embed(batch) + table_parameters(self)[0].sum()

    with pytest.raises(NotImplementedError, match='reads the weights of table "user" directly'):
        train(start(Reads(rows=TALL), cache=cache_of(45)), tall_data([1]))
    pipeline = start(Net(rows=TALL), cache=cache_of(45))
    with pytest.raises(NotImplementedError, match=r'`\.data` of table "user" cannot be replaced'):
        table_parameters(pipeline.model)[0].data = torch.zeros(TALL, 24)
    with pytest.raises(TypeError, match=r"like trainpipe\.Cache"):
        trainpipe.shard(Net(), "cpu", cache=dataclasses.astuple(Cache(9)))
