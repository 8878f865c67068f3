"""A refreshed server equals the trainer, has read only what was new, and is never left half way."""

import shutil
import threading
from unittest import mock

import pytest
import torch

from tests.oracle import Model, Plain, assert_same_weights, make_data
from tests.trainpipe.checkpoint.chains import (
    KEY,
    ROWS,
    Tall,
    assert_same,
    batches,
    is_increment,
    server,
    some_ids,
    start,
    train,
)
from tests.trainpipe.checkpoint.test_files import VERSIONS, flip, truncate
from trainpipe import checkpoint
from trainpipe.checkpoint import CheckpointError, checksums, folder, increments

TABLE_BYTES = ROWS * 16 * 4


def publish(pipeline, where, seed, **options):
    return checkpoint.save(train(pipeline, some_ids(seed)), where, incremental=True, **options)


def share_read(model, where):
    """Refresh the model, and return the bytes that it has read, over those of the table's weights."""
    with mock.patch.object(checksums, "read_into", wraps=checksums.read_into) as read_into:
        checkpoint.refresh(model, where)
    return sum(len(call.args[2]) for call in read_into.call_args_list) / TABLE_BYTES


@pytest.mark.parametrize("kind", ["index", "mapped"])
def test_it_reads_only_the_weights_that_it_has_not_seen_also_across_a_compaction(tmp_path, kind):
    pipeline, served = train(start(kind), range(ROWS)), server(kind)
    publish(pipeline, tmp_path, 0)
    assert 1 < share_read(served, tmp_path) < 1.3
    assert share_read(served, tmp_path) == 0
    with mock.patch.object(increments, "MOST_INCREMENTS", 2):
        for seed in range(1, 5):
            assert is_increment(publish(pipeline, tmp_path, seed, keep=1)) == (seed != 3)
            assert 0.01 < share_read(served, tmp_path) < 0.02
            assert_same(served, pipeline.model)
        for seed in range(5, 8):
            publish(pipeline, tmp_path, seed)
        assert 0.03 < share_read(served, tmp_path) < 0.06
        for seed in range(8, 11):  # The links that it has missed are gone.
            publish(pipeline, tmp_path, seed, keep=1)
    assert share_read(served, tmp_path) > 1
    assert_same(served, pipeline.model)


def test_it_says_whether_anything_was_new(tmp_path):
    served = server()
    with pytest.raises(CheckpointError, match="holds no complete one"):
        checkpoint.refresh(served, tmp_path)
    path = publish(start(), tmp_path, 0, extra={"day": 3})
    prepared = checkpoint.prepare_refresh(served, tmp_path)
    assert (prepared.path, prepared.step, prepared.extra) == (path, 1, {"day": 3})
    assert_same(served, server())
    assert [checkpoint.refresh(served, tmp_path) for _ in range(2)] == [path, None]


@pytest.mark.parametrize("damage", [truncate, flip])
def test_a_refresh_that_fails_leaves_the_model_as_it_was(tmp_path, damage):
    pipeline, served = start("mapped"), server("mapped")
    checkpoint.refresh(served, publish(pipeline, tmp_path, 0))
    before = checkpoint.gather(served)
    paths = [publish(pipeline, tmp_path, seed) for seed in (1, 2, 3)]
    file = paths[1] / "rank-0/tensors.safetensors"
    whole = file.read_bytes()
    if damage is flip:
        rows = pipeline.model.weight.data[int(some_ids(2)[0])].numpy().tobytes()
        at = whole.index(rows)
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    else:
        damage(file)
    with pytest.raises(CheckpointError, match=f"needs {paths[1].name}, which is damaged"):
        checkpoint.refresh(served, tmp_path)
    assert_same(served, before)
    file.write_bytes(whole)
    checkpoint.refresh(served, tmp_path)
    assert_same(served, pipeline.model)


def test_it_does_without_a_damaged_link_of_an_earlier_chain(tmp_path):
    pipeline, served = start(), server()
    checkpoint.refresh(served, publish(pipeline, tmp_path, 0))
    truncate(publish(pipeline, tmp_path, 1) / "rank-0/tensors.safetensors")
    with mock.patch.object(increments.Chain, "verify_sizes"):
        checkpoint.save(pipeline, tmp_path)
    checkpoint.refresh(served, tmp_path)
    assert_same(served, pipeline.model)


def test_it_takes_the_next_checkpoint_if_the_trainer_removes_the_one_that_it_reads(tmp_path):
    pipeline, served, read_manifest = start(), server(), folder.read_manifest
    publish(pipeline, tmp_path, 0)

    def overtaken(path):
        manifest = read_manifest(path)
        with mock.patch.object(folder, "read_manifest", read_manifest):
            if path.name.startswith("000001"):
                checkpoint.save(train(pipeline, some_ids(1)), tmp_path, keep=1)
        return manifest

    with mock.patch.object(folder, "read_manifest", overtaken):
        assert checkpoint.refresh(served, tmp_path).name.startswith("000002")
    assert_same(served, pipeline.model)


def test_it_never_mixes_two_runs_or_builds_on_weights_that_have_been_changed(tmp_path):
    served = server()
    checkpoint.refresh(served, publish(start(), tmp_path / "run", 0))
    shutil.rmtree(tmp_path / "run")
    pipeline = start(seed=1)
    changes = [
        lambda: None,
        lambda: served.load_state_dict(Tall(seed=7).state_dict()),
        lambda: torch.nn.init.zeros_(served.weight),
    ]
    publish(pipeline, tmp_path / "run", 0)
    for seed, change in enumerate(changes):
        change()
        publish(pipeline, tmp_path / "run", seed)
        checkpoint.refresh(served, tmp_path / "run")
        assert_same(served, pipeline.model)

    publish(pipeline, tmp_path / "run", 4)
    outdated = checkpoint.prepare_refresh(served, tmp_path / "run")
    checkpoint.refresh(served, publish(pipeline, tmp_path / "run", 4))
    with pytest.raises(CheckpointError, match="has changed since the refresh"):
        outdated.apply()
    assert_same(served, pipeline.model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Tall().head, "another model's: weight is missing"),
        (lambda: Tall(ids="map"), "has no ids"),
        (lambda: Tall(ids="hash"), 'was saved with ids="index"'),
        (lambda: Tall(meta=True), "on the meta device"),
    ],
)
def test_another_model_is_refused(tmp_path, model, message):
    publish(start(), tmp_path, 0)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.refresh(model(), tmp_path)


def test_a_server_may_have_a_part_of_the_model_and_be_built_for_inference(tmp_path):
    pipeline = start()
    with torch.inference_mode():
        tables = server().tables
    for seed in range(2):
        publish(pipeline, tmp_path, seed)
        checkpoint.refresh(tables, tmp_path, rename={KEY: KEY.removeprefix("tables.")}.get)
    assert_same(tables, pipeline.model.tables)


@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_it_reads_every_format_version(version):
    checkpoint.refresh(served := Model(seed=1), VERSIONS / str(version))
    assert_same_weights(served, Plain(Model()).train([own[:2] for own in make_data([4, 4])]))
    assert checkpoint.refresh(served, VERSIONS / str(version)) is None


def test_a_request_on_another_thread_sees_the_old_model_or_the_new(tmp_path):
    pipeline, served, (request,) = start("mapped"), server("mapped"), batches(range(0, ROWS, 20))
    lock, done, answers, expected = threading.Lock(), threading.Event(), set(), set()

    def answer(model):
        with torch.no_grad():
            return tuple(model(request)[1].tolist())

    def serve():
        while not done.wait(0.001):
            with lock:
                answers.add(answer(served))

    expected.add(answer(served))
    (thread := threading.Thread(target=serve)).start()
    for seed in range(6):
        checkpoint.save(train(pipeline, some_ids(seed, 3000)), tmp_path, incremental=True)
        expected.add(answer(pipeline.model))
        prepared = checkpoint.prepare_refresh(served, tmp_path)
        with lock:
            prepared.apply()
    done.set()
    thread.join()
    assert len(answers) > 1 and answers <= expected
