"""Checkpoints behind a URL: in fsspec's memory, and in S3 on a server of the tests' own."""

import itertools
import traceback
from unittest import mock

import fsspec
import pytest
from safetensors.torch import load

from tests.oracle import Model, Plain, assert_same_weights, build, make_data, rank
from tests.trainpipe.checkpoint.chains import assert_resumes, assert_same, server, some_ids, start, train
from tests.trainpipe.checkpoint.test_files import VERSIONS
from trainpipe import checkpoint
from trainpipe.checkpoint import CheckpointError, increments
from trainpipe.checkpoint.storage import as_path


def the_whole_loop(url):
    pipeline, served = start("mapped"), server("mapped")
    assert checkpoint.latest(url) is None
    with mock.patch.object(increments, "MOST_INCREMENTS", 1):
        for seed in range(4):
            train(pipeline, some_ids(seed))
            path = checkpoint.save(pipeline, url, incremental=True, keep=1, background=bool(seed % 2))
            checkpoint.wait(pipeline)
            assert checkpoint.refresh(served, url) == checkpoint.latest(url) == path
            assert_same(served, pipeline.model)
    assert [str(each) for each in as_path(url).iterdir()] == [f"{url}/000003-step3", f"{url}/000004-step4"]
    checkpoint.export(pipeline.model, f"{url}/model.safetensors")
    served.load_state_dict(load((as_path(url) / "model.safetensors").read_bytes()))
    assert_same(served, pipeline.model)
    assert_resumes(pipeline, start("mapped", seed=1), str(path))


def test_in_memory_with_no_rename_and_no_local_file(memory_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("mv", "cp_file"):
        monkeypatch.setattr(type(fsspec.filesystem("memory")), name, None)
    the_whole_loop(f"{memory_store}/run")
    assert list(tmp_path.iterdir()) == []


def test_in_s3_on_two_ranks(on_ranks, s3):
    on_ranks(2, the_whole_loop, f"{s3}/run")


def not_shared():
    with pytest.raises(CheckpointError, match="does not see it; use a shared folder"):
        checkpoint.save(start(), "memory://each/its/own")
    assert checkpoint.latest("memory://each/its/own") is None
    return rank()


def test_a_store_that_the_ranks_do_not_share_is_named(on_ranks):
    assert on_ranks(2, not_shared) == [0, 1]


class Killed(BaseException):
    """Nothing catches this, so nothing is cleared away."""


@pytest.mark.parametrize("incremental", [True, False])
def test_a_checkpoint_exists_once_its_manifest_does(memory_store, incremental):
    """The save stops at its nth change to the store."""
    kind, found = type(fsspec.filesystem("memory")), []

    def dying(name, changes, moment):
        real = getattr(kind, name)

        def change(*args, **kwargs):
            if (name != "_open" or "w" in kwargs["mode"]) and next(changes) == moment:
                raise Killed
            return real(*args, **kwargs)

        return mock.patch.object(kind, name, change)

    for moment in itertools.count():
        pipeline, changes, expected = start("mapped"), itertools.count(), []
        for seed in range(2):
            checkpoint.save(train(pipeline, some_ids(seed)), memory_store, incremental=True, keep=1, extra=0)
        assert len(list(as_path(memory_store).iterdir())) == 2  # What the last attempt left is gone.
        expected += [checkpoint.gather(pipeline.model), checkpoint.gather(train(pipeline, some_ids(2)).model)]
        try:
            with dying("_open", changes, moment), dying("rm_file", changes, moment):
                checkpoint.save(pipeline, memory_store, incremental=incremental, keep=1, extra=1)
            break
        except Killed:
            found.append(checkpoint.load(resumed := start("mapped", seed=1), memory_store))
            assert_same(resumed.model, expected[found[-1]])
    assert found == sorted(found) and set(found) == {0, 1}


@pytest.mark.parametrize("version", ["1", "2"])
def test_earlier_versions_open_from_a_store(memory_store, version):
    fsspec.filesystem("memory").put(str(VERSIONS / version), f"{memory_store}/old", recursive=True)
    checkpoint.load(pipeline := build(Model(seed=1)), f"{memory_store}/old", position=False)
    assert_same_weights(pipeline.model, Plain(Model()).train([own[:2] for own in make_data([4, 4])]))


def assert_no_secret(action, message):
    with pytest.raises(CheckpointError, match=message) as raised:
        action()
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


def test_no_password_reaches_a_stored_file_or_a_message(memory_store):
    url, pipeline = memory_store.replace("://", "://name:hunter2@") + "/run", start()
    assert_no_secret(lambda: checkpoint.load(pipeline, url), f"no checkpoint at {memory_store}/run")
    paths = [checkpoint.save(train(pipeline, some_ids(seed)), url, incremental=True) for seed in range(3)]
    assert "hunter" not in f"{paths} {paths[0]}"
    memory = fsspec.filesystem("memory")
    assert [b"hunter" in data for data in memory.cat(memory.find(url)).values()] == [False] * 6
    (paths[1] / "rank-0/tensors.safetensors").unlink()
    assert_no_secret(lambda: checkpoint.load(pipeline, url), "damaged.*The one before it is memory://bucket")
    assert_no_secret(lambda: checkpoint.refresh(server(), url), "damaged")
    memory.rm(url, recursive=True)


def test_nor_does_one_that_the_store_quotes(s3):
    url, pipeline = s3.replace("://", "://name:hunter2@") + "/run", start()
    assert_no_secret(lambda: checkpoint.save(pipeline, url), f"cannot save to {s3}/run")
    assert_no_secret(lambda: checkpoint.load(pipeline, url), f"cannot load {s3}/run")
    assert_no_secret(lambda: checkpoint.refresh(server(), url), f"cannot refresh from {s3}/run")
    assert_no_secret(lambda: checkpoint.export(pipeline.model, url), f"cannot export to {s3}/run")
