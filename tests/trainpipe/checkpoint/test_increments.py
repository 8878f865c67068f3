"""An increment holds only what has changed, and a chain of them resumes as a full checkpoint does."""

import argparse
import errno
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import trainpipe
from tests.oracle import Model, make_data, rank, world
from tests.trainpipe.checkpoint.chains import (
    DIM,
    KEY,
    KINDS,
    ROWS,
    Tall,
    assert_resumes,
    assert_same,
    batches,
    is_increment,
    manifest_of,
    server,
    some_ids,
    start,
    tensor_bytes,
    train,
)
from tests.trainpipe.checkpoint.test_files import flip, truncate
from trainpipe import checkpoint
from trainpipe.checkpoint import CheckpointError, chain, increments, tensor_file
from trainpipe.tables.store import changes, checksums


def save(pipeline, folder, **options):
    return checkpoint.save(pipeline, folder, incremental=True, **options)


def small_increments(folder, kind, plan="row_wise"):
    pipeline, served = train(start(kind, plan), range(ROWS)), server(kind)
    full = checkpoint.save(pipeline, folder)
    for seed in range(2):
        train(pipeline, some_ids(seed)).model.eval()
        train(pipeline, range(3000)).model.train()  # An evaluation changes no row.
        path = save(pipeline, folder, background=bool(seed))
        checkpoint.wait(pipeline)
        assert 0.009 < tensor_bytes(path) / tensor_bytes(full) < 0.02
        checkpoint.refresh(served, folder)
        assert_same(served, pipeline.model)
    assert_resumes(pipeline, start(kind, plan, seed=1), folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hundredth_of_the_rows_takes_about_a_hundredth_of_the_bytes(on_ranks, tmp_path, kind):
    small_increments(tmp_path / "one", kind)
    on_ranks(2, small_increments, tmp_path / "two", kind)


@pytest.mark.parametrize("plan", ["table_wise", "column_wise", "data_parallel"])
def test_under_every_plan(on_ranks, tmp_path, plan):
    on_ranks(2, small_increments, tmp_path, "index", plan)


def test_a_plain_embedding_under_torchs_own_optimizer(tmp_path):
    class Plain(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids.values()).square().mean(), None

    def build():
        model = Plain(ROWS, DIM, sparse=True)
        return trainpipe.TrainPipelineSparseDist(model, torch.optim.SparseAdam(model.parameters()), "cpu")

    save(pipeline := build(), tmp_path)
    full = save(train(pipeline, some_ids(0)), tmp_path)  # The optimizer has had no state until now.
    assert tensor_bytes(save(train(pipeline, some_ids(1)), tmp_path)) < 0.02 * tensor_bytes(full)
    assert_resumes(pipeline, build(), tmp_path)


def in_a_users_own_wrapper(folder):
    from tests.trainpipe.tables.adapters.test_sharded import combined, generators, own_dmp

    def build(seed):
        model = own_dmp(Model(torchrec=True, seed=seed), generators())
        return trainpipe.TrainPipelineSparseDist(model, combined(model), "cpu")

    pipeline = build(0)
    for batch in make_data([3] * world(), torchrec=True)[rank()]:
        list(pipeline.run([batch]))
        path = save(pipeline, folder)
    assert is_increment(path)
    checkpoint.load(resumed := build(1), folder)
    assert_same(resumed.model, pipeline.model)
    checkpoint.refresh(served := Model(torchrec=True, seed=2), folder)
    assert_same(served, pipeline.model)


def test_torchrecs_own_sharding(on_ranks, tmp_path):
    pytest.importorskip("torchrec")
    on_ranks(2, in_a_users_own_wrapper, tmp_path)


def by_index(pipeline):
    pipeline.model.weight.data[torch.tensor([3, ROWS - 3])] = 0.5


def one_number(pipeline):
    with torch.no_grad():
        pipeline.model.weight[ROWS - 7, 2].neg_()


def to_the_optimizers_state(pipeline):
    for value in pipeline.optimizer.state.get(pipeline.model.weight, {}).values():
        if isinstance(value, torch.Tensor) and value.dim() == 2:
            value.data[11] = 2.0


def to_the_memory_in_the_state_dict(pipeline):
    for tensor in torch.utils._pytree.tree_leaves(pipeline.state_dict()["model"][KEY]):
        if isinstance(tensor, torch.Tensor) and tensor.dim() == 2:
            tensor.data[5] = 0.25


def users_writes(folder, kind):
    pipeline = train(start(kind), range(ROWS))
    full = save(pipeline, folder)
    for write in (by_index, one_number, to_the_optimizers_state, to_the_memory_in_the_state_dict):
        write(pipeline)
        assert tensor_bytes(save(pipeline, folder)) < 0.01 * tensor_bytes(full)
    assert_resumes(pipeline, start(kind, seed=1), folder)


@pytest.mark.parametrize("kind", ["index", "torch's Adagrad", "cached", "lazy", "mapped"])
def test_rows_that_the_users_code_wrote_are_noticed(on_ranks, tmp_path, kind):
    users_writes(tmp_path / "one", kind)
    on_ranks(2, users_writes, tmp_path / "two", kind)


def writes_to_memory_that_was_kept(folder):
    pipeline = start()
    save(pipeline, folder)
    weight = train(pipeline, some_ids(0)).model.weight
    array = (weight.local_shards()[0].tensor if world() > 1 else weight.detach()).numpy()
    for row in range(2):
        array[row] += 1
        assert is_increment(save(pipeline, folder))
    assert_resumes(pipeline, start(seed=1), folder)


def writes_to_memory_that_was_swapped_in(folder):
    save(pipeline := start(), folder)
    weight = pipeline.model.weight
    weight.data = other = weight.data * 2
    save(pipeline, folder)
    other[17] = 0.75
    with torch.inference_mode():
        assert is_increment(save(pipeline, folder))
    assert is_increment(save(train(pipeline, some_ids(0)), folder))
    assert_resumes(pipeline, start(seed=1), folder)


def test_so_are_writes_to_a_tensor_that_has_become_the_tables_data(on_ranks, tmp_path):
    writes_to_memory_that_was_swapped_in(tmp_path / "one")
    on_ranks(2, writes_to_memory_that_was_swapped_in, tmp_path / "two")


def test_so_are_writes_through_numpy(on_ranks, tmp_path):
    writes_to_memory_that_was_kept(tmp_path / "one")
    on_ranks(2, writes_to_memory_that_was_kept, tmp_path / "two")


@pytest.mark.parametrize("extension", [checksums.extension, None], ids=["C", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 3, 16, 32])
def test_any_flipped_bit_or_swap_changes_a_rows_checksum(extension, dtype, width):
    bits = 8 * width * dtype.itemsize
    flips = torch.zeros(bits + 1, bits // 8, dtype=torch.uint8)
    flips[range(bits), torch.arange(bits) // 8] = (1 << torch.arange(bits) % 8).byte()
    rows = (flips ^ torch.ones(1, width, dtype=dtype).view(torch.uint8)).view(dtype)
    with mock.patch.object(checksums, "extension", extension):
        sums = checksums.row_checksums([rows, rows[-1:].expand_as(rows)])
        swapped = checksums.row_checksums([rows[-1:].expand_as(rows), rows])
    assert len(torch.cat([sums, swapped]).unique()) == 2 * bits + 1


@pytest.mark.parametrize("kind", ["lazy", "mapped"])
def test_new_first_values_make_a_full_checkpoint(tmp_path, kind):
    save(pipeline := train(start(kind), some_ids(0)), tmp_path)
    nn.init.normal_(pipeline.model.weight)
    assert not is_increment(save(pipeline, tmp_path))
    nn.init.normal_((resumed := start(kind, seed=1)).model.weight)
    assert_resumes(pipeline, resumed, tmp_path)


def inside_a_window(folder, kind):
    pipeline, data = start(kind, grad_accum=2), iter(batches(some_ids(0, 400)) * 2)
    pipeline.progress(data)
    save(pipeline, folder)
    pipeline.progress(data)
    assert is_increment(save(pipeline, folder))
    checkpoint.load(resumed := start(kind, seed=1), folder, position=False)
    assert_same(resumed.model, pipeline.model)


@pytest.mark.parametrize("kind", ["index", "lazy", "mapped"])
def test_rows_that_were_looked_up_before_a_save_and_stepped_after_it(on_ranks, tmp_path, kind):
    on_ranks(2, inside_a_window, tmp_path, kind)


def leg(folder, kind, plan, number):
    """Resume the chain, add two links, and return what the model then is."""
    pipeline = start(kind, plan, seed=number)
    if number:
        checkpoint.load(pipeline, folder, position=False)
    for seed in (2 * number, 2 * number + 1):
        path = save(train(pipeline, some_ids(seed, 900)), folder)
    assert len(manifest_of(path)["needs"]) == 2 * number + 1
    return checkpoint.gather(pipeline.model)


@pytest.mark.parametrize("kind", ["index", "lazy", "mapped"])
def test_a_chain_goes_on_over_other_ranks_and_plans(on_ranks, tmp_path, kind):
    leg(tmp_path, kind, None, 0)
    on_ranks(2, leg, tmp_path, kind, "row_wise", 1)
    on_ranks(2, leg, tmp_path, kind, "column_wise" if kind == "index" else "table_wise", 2)
    found = leg(tmp_path, kind, None, 3)
    unbroken = start(kind)
    for seed in range(8):
        train(unbroken, some_ids(seed, 900))
    torch.testing.assert_close(found, checkpoint.gather(unbroken.model), atol=1e-5, rtol=0)


def test_more_removed_ids_than_the_log_keeps_make_a_full_checkpoint(tmp_path):
    def build():
        model = trainpipe.shard(Tall(ids="map", ttl=1), "cpu", "adam")
        return trainpipe.TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), 0.1), "cpu")

    save(pipeline := train(build(), range(1000)), tmp_path)
    with mock.patch.object(changes, "_FEWEST_REMOVED_IDS", 2500):
        assert is_increment(save(train(pipeline, range(1000, 3000)), tmp_path))
        assert is_increment(save(train(pipeline, range(2000)), tmp_path))
        assert not is_increment(save(train(pipeline, range(3000, 6000)), tmp_path))
    assert_resumes(pipeline, build(), tmp_path)


@pytest.mark.parametrize("keep", [1, 3])
def test_chains_are_compacted_and_every_kept_checkpoint_loads(tmp_path, keep):
    pipeline, resumed, expected, lengths = start(), start(seed=1), {}, []
    with mock.patch.object(increments, "MOST_INCREMENTS", 3):
        for seed in range(10):
            path = save(train(pipeline, some_ids(seed)), tmp_path, keep=keep)
            expected[path] = checkpoint.gather(pipeline.model)
            lengths.append(len(manifest_of(path)["needs"]))
            kept = list(expected)[-keep:]
            needed = {tmp_path / name for each in kept for name, _ in manifest_of(each)["needs"]}
            assert set(tmp_path.iterdir()) == needed.union(kept)
            checkpoint.load(resumed, kept[0])
            assert_same(resumed.model, expected[kept[0]])
    assert lengths == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_so_is_a_chain_whose_increments_outweigh_the_tables(tmp_path):
    pipeline = start()
    with mock.patch.object(increments, "_SMALL_CHAIN_BYTES", 0):
        paths = [save(train(pipeline, some_ids(seed, ROWS * 2 // 5)), tmp_path) for seed in range(6)]
    assert list(map(is_increment, paths)) == [False, True, True, True, False, True]


def test_an_increment_builds_only_on_the_folders_newest_checkpoint(tmp_path):
    pipeline, other = start("mapped"), start("mapped", seed=1)
    seeds = iter(range(99))

    def then(folder="a", incremental=True, by=pipeline):
        train(by, some_ids(next(seeds)))
        path = checkpoint.save(by, tmp_path / folder, incremental=incremental)
        checkpoint.load(loaded := start("mapped", seed=2), path)
        assert_same(loaded.model, by.model)
        return is_increment(path)

    assert [then(), then("b"), then(), then(), then("b")] == [False, False, True, True, True]
    assert [then(incremental=False), then()] == [False, True]
    assert [then(by=other), then(), then()] == [False, False, True]
    checkpoint.load(pipeline, min((tmp_path / "a").iterdir()))
    assert [then(), then("b"), then()] == [False, False, True]
    checkpoint.load(pipeline, tmp_path / "a", weights_only=True)
    assert [then(), then()] == [False, True]
    checkpoint.scatter(pipeline.model, checkpoint.gather(other.model))
    assert [then(), then()] == [False, True]


@pytest.mark.parametrize("kind", ["index", "mapped"])
def test_the_rows_of_a_save_that_failed_are_in_the_next(tmp_path, kind):
    save(pipeline := start(kind), tmp_path)
    full_disk = mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    for seed, failing in enumerate([full_disk, mock.patch.object(tensor_file, "write", side_effect=OSError)]):
        with failing, pytest.raises(CheckpointError, match="cannot save"):
            save(train(pipeline, some_ids(seed)), tmp_path, background=True)
            checkpoint.wait(pipeline)
    assert is_increment(save(train(pipeline, some_ids(2)), tmp_path))
    assert_resumes(pipeline, start(kind, seed=1), tmp_path)


@pytest.mark.parametrize("kind", ["index", "mapped"])
def test_a_background_increment_holds_the_rows_as_they_were_at_its_call(tmp_path, kind):
    save(pipeline := start(kind), tmp_path)
    expected, go_on, write = (
        checkpoint.gather(train(pipeline, some_ids(0)).model),
        threading.Event(),
        tensor_file.write,
    )
    with mock.patch.object(tensor_file, "write", lambda *args: go_on.wait(30) and write(*args)):
        save(pipeline, tmp_path, background=True)
        train(pipeline, some_ids(0))
        go_on.set()
        checkpoint.load(pipeline, tmp_path)
    assert_same(pipeline.model, expected)


def vanish(file):
    shutil.rmtree(file.parent.parent)


def replace_by_another_runs(file):
    other = save(start(seed=3), file.parents[2] / "other")
    vanish(file)
    other.rename(file.parent.parent)


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink, vanish, replace_by_another_runs])
@pytest.mark.parametrize("link", [0, 1])
def test_a_missing_or_damaged_link_is_named_and_nothing_is_loaded(tmp_path, link, damage):
    pipeline, resumed = start(), start(seed=1)
    paths = [save(train(pipeline, some_ids(seed)), tmp_path) for seed in range(3)]
    damage(paths[link] / "rank-0/tensors.safetensors")
    before = checkpoint.gather(resumed.model)
    message = f"{paths[2]} needs {paths[link].name}, which is {'missing' if damage is vanish else 'damaged'}"
    advice = f"The one before it is {paths[0]}: load that, or move {paths[1].name} and all later ones" * link
    with pytest.raises(CheckpointError, match=f"{message}.*Nothing was loaded.*{advice}"):
        checkpoint.load(resumed, tmp_path)
    assert_same(resumed.model, before)
    if damage is not flip:  # The trainer sees that much without reading the files, and begins a new chain.
        assert not is_increment(save(pipeline, tmp_path))


def test_the_benchmark_shows_an_increments_share_of_the_bytes(on_ranks, tmp_path):
    def measure():
        from benchmarks import increments

        options = argparse.Namespace(rows=ROWS, saves=1, processor_time=True)
        return increments.measure_saves(increments.Kind(2), tmp_path, options)

    share, _, _, share_of_bytes, *_ = on_ranks(2, measure)[0][2].split()
    assert share == "1.0%" and 1 < float(share_of_bytes.removesuffix("%")) < 3


def test_the_state_of_a_chain_opens_without_a_pipeline(tmp_path):
    save(pipeline := start(), tmp_path)
    save(train(pipeline, some_ids(0)), tmp_path, extra=torch.ones(2, 2))
    state = chain.open_state(tmp_path)
    checkpoint.scatter(model := Tall(seed=1), state["model"])
    assert_same(model, pipeline.model)
    assert state["extra"].sum() == 4
