"""Checkpoints on disk: atomic, checked, and safe to load."""

import collections
import errno
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.oracle import Model, Plain, assert_same_weights, build, make_data, rank
from trainpipe import checkpoint
from trainpipe.checkpoint import CheckpointError, encoding, folder, tensor_file
from trainpipe.tables.store import memory
from trainpipe.testing import RanksFailed, run_ranks

VERSIONS = Path(__file__).parent / "versions"


def trained(steps=2, plan=None):
    pipeline = build(Model(), plan=plan)
    list(pipeline.run(make_data([steps] * 2)[rank()]))
    return pipeline


def test_keeps_the_last_n_and_nothing_else_is_touched(tmp_path):
    (tmp_path / "notes-step1").mkdir()
    pipeline = trained()
    paths = [checkpoint.save(pipeline, tmp_path, keep=2, extra=n) for n in range(4)]
    assert sorted(tmp_path.iterdir()) == [*paths[2:], tmp_path / "notes-step1"]
    assert checkpoint.latest(tmp_path) == paths[-1]
    assert (checkpoint.load(pipeline, tmp_path), checkpoint.load(pipeline, paths[2])) == (3, 2)
    assert checkpoint.latest(tmp_path / "absent") is None


def test_a_background_save_holds_the_state_at_its_call(tmp_path):
    pipeline, go_on, write = trained(), threading.Event(), tensor_file.write
    with mock.patch.object(tensor_file, "write", lambda *args: go_on.wait(30) and write(*args)):
        checkpoint.save(pipeline, tmp_path, background=True)
        list(pipeline.run(make_data([2])[0]))
        assert checkpoint.latest(tmp_path) is None
        go_on.set()
        checkpoint.load(pipeline, tmp_path)
    assert_same_weights(pipeline.model, trained().model, 0)


def full_disk(path):
    pipeline = trained(plan="row_wise")
    good = checkpoint.save(pipeline, path, keep=1)
    fsync = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device") if rank() else None)
    for background in (False, True):
        with (
            mock.patch.object(os, "fsync", fsync),
            pytest.raises(CheckpointError, match=r"No space left.*rank 1"),
        ):
            checkpoint.save(pipeline, path, keep=1, background=background)
            checkpoint.wait(pipeline)
    checkpoint.load(pipeline, path)
    assert list(path.iterdir()) == [good]


def test_a_full_disk_on_one_rank_raises_on_all_and_spares_the_last_checkpoint(tmp_path):
    run_ranks(full_disk, 2, tmp_path)


def over_the_size_limit(path):
    pipeline = trained()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))
    with pytest.raises(CheckpointError, match="File too large"):
        checkpoint.save(pipeline, path, extra=torch.ones(1 << 20))


def test_a_write_that_fails_halfway_names_its_cause(tmp_path):
    run_ranks(over_the_size_limit, 1, tmp_path)


def killed_while_saving(path, moment):
    """Dies at the nth change to the file system."""
    pipeline, changes = trained(3), itertools.count()

    def dying(real):
        return lambda *args, **kwargs: (
            os.kill(os.getpid(), signal.SIGKILL) if next(changes) == moment else real(*args, **kwargs)
        )

    for name in ("mkdir", "rename", "fsync", "unlink"):
        setattr(os, name, dying(getattr(os, name)))
    checkpoint.save(pipeline, path, keep=1, extra=3)


def test_after_a_kill_at_any_moment_the_newest_complete_one_loads(tmp_path):
    expected, found = {steps: trained(steps) for steps in (2, 3)}, []
    for moment in itertools.count():
        checkpoint.save(expected[2], tmp_path, keep=1, extra=2)
        assert len(list(tmp_path.iterdir())) == 1  # what the last kill left is gone
        try:
            run_ranks(killed_while_saving, 1, tmp_path, moment)
            break
        except RanksFailed as failure:
            assert failure.tracebacks == {0: "died with exit code -9"}
        found.append(checkpoint.load(pipeline := build(Model(seed=1)), tmp_path))
        assert_same_weights(pipeline.model, expected[found[-1]].model, 0)
    assert found == sorted(found)
    assert set(found) == {2, 3}


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def assert_refused(path, message, model=None, **options):
    pipeline = build(model or Model(seed=1))
    before = checkpoint.gather(pipeline.model)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(pipeline, path, **options)
    assert all(torch.equal(tensor, before[name]) for name, tensor in pipeline.model.state_dict().items())


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
@pytest.mark.parametrize("name", ["manifest.json", "rank-0/tensors.safetensors"])
def test_damage_is_noticed(tmp_path, name, damage):
    damage(checkpoint.save(trained(), tmp_path) / name)
    assert_refused(tmp_path, "damaged|not a trainpipe checkpoint")


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
@pytest.mark.parametrize("name", ["rank-0/.metadata", "rank-1/__0_0.distcp"])
def test_damage_to_version_1_is_noticed(tmp_path, name, damage):
    damage(shutil.copytree(VERSIONS / "1", tmp_path / "copy") / name)
    assert_refused(tmp_path / "copy", "damaged")


def test_the_tensors_are_a_safetensors_file_whatever_their_blocks(tmp_path):
    from safetensors.torch import load_file

    extra = [torch.tensor(True), torch.rand(3, 5).t().half(), torch.rand(2, 3, 4).double(), torch.ones(0, 3)]
    with mock.patch.object(memory, "BLOCK_BYTES", 100):
        path = checkpoint.save(first := trained(), tmp_path, extra=extra)
        torch.testing.assert_close(checkpoint.load(second := build(Model(seed=1)), path), extra)
        torch.testing.assert_close(checkpoint.gather(second.model), dict(first.model.state_dict()))
    stored = load_file(path / "rank-0/tensors.safetensors")
    torch.testing.assert_close([stored[f"rank-0/extra/{n}"] for n in range(4)], extra)


def exports(path):
    from safetensors.torch import load_file

    model = trained(plan=PLAN).model
    with mock.patch.object(memory, "BLOCK_BYTES", 300):
        with pytest.raises(CheckpointError, match=r"cannot export.*No such file"):
            checkpoint.export(model, path / "absent" / "model.safetensors")
        checkpoint.export(model, path / "model.safetensors")
    expected = Plain(Model()).train(make_data([2, 2])).model.state_dict()
    torch.testing.assert_close(load_file(path / "model.safetensors"), dict(expected))


def test_a_sharded_model_exports_as_the_plain_one(on_ranks, tmp_path):
    on_ranks(2, exports, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_damaged_checkpoint_points_to_the_one_before(tmp_path):
    older, newest = (checkpoint.save(trained(), tmp_path, extra=n) for n in range(2))
    flip(newest / "rank-0/tensors.safetensors")
    assert_refused(tmp_path, f"damaged.*The one before it is {older}: load that, or move {newest.name}")
    newest.rename(tmp_path / "aside")
    assert checkpoint.load(build(Model()), tmp_path) == 0


def test_foreign_things_are_refused(tmp_path):
    assert_refused(tmp_path / "absent", "does not exist")
    torch.save(Model().state_dict(), tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", "not a trainpipe checkpoint")
    path = checkpoint.save(trained(), tmp_path)
    other = Model()
    other.head = nn.Linear(8, 2)
    assert_refused(path, r"another model's: head.weight has shape \[1, 8\], but \[2, 8\] is needed", other)
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    assert_refused(path, "format version 99")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(tmp_path):
    path = shutil.copytree(VERSIONS / "1", tmp_path / "copy")  # later versions hold no pickle at all
    (path / "rank-0/.metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with mock.patch.object(folder, "verify"):  # whoever edits a checkpoint can redo its checksums
        assert_refused(path, "could run code", position=False)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(CheckpointError, match="extra/x is a Payload, which only a pickle could store"):
        checkpoint.save(trained(), tmp_path, extra={"x": Payload(tmp_path)})


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=3)
    | st.binary(max_size=3)
    | st.sampled_from(["$", "a/b"])
)
pytrees = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(scalars, inner)
        | st.lists(st.integers()).map(collections.Counter)
    ),
    max_leaves=12,
)


@given(pytrees)
@settings(max_examples=200, derandomize=True, deadline=None)
def test_plain_values_survive_json(value):
    assert repr(encoding.decode(json.loads(json.dumps(encoding.encode(value, {}))))) == repr(value)


def test_extra_may_hold_tensors_and_arrays(tmp_path):
    checkpoint.save(
        pipeline := trained(),
        tmp_path,
        extra={"t": (torch.arange(3),), 1: np.ones(2, np.uint32), "0/t": torch.ones(0)},
    )
    extra = checkpoint.load(pipeline, tmp_path)
    assert (extra["t"][0].tolist(), extra[1].dtype, extra["0/t"].shape) == ([0, 1, 2], np.uint32, (0,))


def write_version(path):
    """A stored sample: two ranks, by mixed plans, saved after 1 and, incrementally, after 2 of 4 batches."""
    pipeline, data = build(Model(), plan=PLAN), make_data([4, 4])[rank()]
    for _ in range(2):
        pipeline.progress(data)
        checkpoint.save(pipeline, path, incremental=True, extra={"note": (1, "two")})


PLAN = {
    "user": "row_wise",
    "item": "column_wise",
    "tags": "data_parallel",
    "bias": "table_wise",
    "query": "row_wise",
    "history": "table_wise",
}


def resume_version(path):
    pipeline, data = build(Model(seed=1), plan=PLAN), make_data([4, 4])
    assert checkpoint.load(pipeline, path) == {"note": (1, "two")}
    assert len(list(pipeline.run(data[rank()]))) == 2
    assert_same_weights(pipeline.model, Plain(Model()).train(data))


@pytest.mark.parametrize("version", range(1, folder.VERSION + 1))
def test_every_format_version_still_resumes(version):
    run_ranks(resume_version, 2, VERSIONS / str(version))


if __name__ == "__main__":  # python -m tests.trainpipe.checkpoint.test_files, once for each new version
    run_ranks(write_version, 2, VERSIONS / str(folder.VERSION))
