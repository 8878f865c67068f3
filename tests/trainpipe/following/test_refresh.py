"""`trainpipe.load(run).refresh()`."""

import copy
import gc
import os
import shutil
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import trainpipe
from batches import ClickLoader, Schema
from tests.trainpipe.cli.conftest import fails, succeeds
from tests.trainpipe.following.hours import AT_ONCE, follow, hour, published_model, write_hours
from trainpipe import checkpoint
from trainpipe.checkpoint.chain import MOST_INCREMENTS
from trainpipe.cli.following import Terminal

pytestmark = pytest.mark.filterwarnings("ignore:changed data")
PROBE = hour(30, 60)


def trainers_scores():
    (batch,) = ClickLoader(PROBE, Schema.load("run"), 512)
    with torch.no_grad():
        return published_model().eval()(batch)[1].scores.numpy()


def test_a_server_equals_the_trainer_after_every_file_while_ids_come_and_go(monkeypatch):
    files = MOST_INCREMENTS + 4
    write_hours(range(files), rows=40)
    Path("small.toml").write_text('max_table_rows = 30\ndim = 4\nhidden = [4]\nignore = ["request", "price"]')
    requests = PROBE.to_pylist()
    servers = []
    versions = []
    answers = []
    done = threading.Event()

    def serve(predict):
        while not done.wait(0.002):
            answers.append(predict(requests).tobytes())

    def after_a_file(self, file, history):
        if not servers:
            servers.extend(trainpipe.load("run") for _ in range(3))
            threading.Thread(target=serve, args=[servers[0].predict], daemon=True).start()
        else:
            assert servers[0].refresh()
        assert not servers[0].refresh()
        if file.number % 5 == 0:
            assert servers[1].refresh()
            np.testing.assert_array_equal(servers[1].predict(requests), servers[0].predict(requests))
        versions.append(servers[0].predict(requests).tobytes())
        np.testing.assert_allclose(servers[0].predict(PROBE), trainers_scores(), atol=1e-6)

    monkeypatch.setattr(Terminal, "trained", after_a_file)
    try:
        succeeds("train", "hours", "--config", "small.toml", "--table-ttl", 6, "--out", "run", *AT_ONCE)
    finally:
        done.set()
    assert len(set(versions)) == files and set(answers) <= set(versions) and len(set(answers)) > 1
    assert trainpipe.id_counts(published_model())["t1_user"].evictions > 30
    assert len(os.listdir("run/checkpoints")) < MOST_INCREMENTS  # The first chain has been removed.
    assert servers[2].refresh() and servers[2].predict(requests).tobytes() == versions[-1]


def test_a_failed_refresh_leaves_the_old_model_serving():
    write_hours([0])
    follow()
    served = trainpipe.load("run")
    before = served.predict(PROBE)
    write_hours([1, 30])
    follow()

    file = checkpoint.latest("run/checkpoints") / "rank-0/tensors.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2] + bytes(len(whole) - len(whole) // 2))
    with pytest.raises(checkpoint.CheckpointError, match="damaged"):
        served.refresh()
    os.rename("run", "away")
    with pytest.raises(ValueError, match="not a run"):
        served.refresh()
    np.testing.assert_array_equal(served.predict(PROBE), before)

    os.rename("away", "run")
    file.write_bytes(whole)
    # The checkpoints that the server has seen are not read again, so it does not miss them.
    for path in sorted(Path("run/checkpoints").iterdir())[:2]:
        shutil.move(path, path.name)
    known = len(served.schema["user"].vocabulary)
    assert served.refresh() and len(served.schema["user"].vocabulary) > known
    for path in Path().glob("0*-step*"):
        shutil.move(path, "run/checkpoints")
    np.testing.assert_allclose(served.predict(PROBE), trainers_scores(), atol=1e-6)
    assert not copy.deepcopy(trainpipe.load("run")).refresh()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_old_tables_are_freed_without_the_garbage_collector(dtype):
    write_hours([0])
    follow("--table-dtype", dtype)
    served = trainpipe.load("run")
    served.predict(PROBE.to_pylist())
    memory = [weakref.ref(weight.untyped_storage()) for weight in served.model.parameters()]
    write_hours([1])
    follow()
    gc.disable()
    try:
        assert served.refresh() and not any(each() is not None for each in memory)
    finally:
        gc.enable()


def test_it_follows_hashed_tables_and_a_run_that_is_replaced():
    write_hours([0])
    Path("hashed.toml").write_text('max_table_rows = 500\ntable_ids = "hash"\ndim = 4')
    hashed = ["train", "hours", "--config", "hashed.toml", "--out", "run", *AT_ONCE]
    succeeds(*hashed)
    served = trainpipe.load("run")
    old = served.current
    before = old.predict(PROBE)
    write_hours([1])
    succeeds(*hashed)
    assert served.refresh()
    np.testing.assert_allclose(served.predict(PROBE), trainers_scores(), atol=1e-6)
    np.testing.assert_array_equal(old.predict(PROBE), before)

    succeeds("train", "hours", "--epochs", 1, "--out", "run", "--overwrite")
    assert served.refresh() and not served.refresh()
    succeeds("train", "--epochs", 2, "--out", "run", "--resume")
    assert served.refresh()
    np.testing.assert_array_equal(served.predict(PROBE), trainpipe.load("run").predict(PROBE))

    succeeds(
        "train", "hours", "--user", "user", "--item", "item", "--epochs", 1, "--out", "run", "--overwrite"
    )
    assert served.refresh() and served.recommend(["u1"], 3).num_rows == 3


def test_the_other_commands_take_a_followed_run(monkeypatch):
    write_hours([0])
    with monkeypatch.context() as patch:
        patch.setattr("trainpipe.job.following.loop._Loop.run", lambda self: None)
        follow()
    assert "has not trained on a file yet" in fails("predict", "run", "hours")
    follow()
    assert len(succeeds("predict", "run", "hours").out.splitlines()) == 201
    assert "vectors in" in succeeds("export", "run", "--out", "vectors.parquet", "--embeddings").out
