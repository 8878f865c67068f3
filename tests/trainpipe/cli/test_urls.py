"""Runs, their data and their results behind URLs: in fsspec's memory, and on S3 from a server on loopback."""

import json
import os
import re
from pathlib import Path
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import trainpipe
from tests.trainpipe.cli.conftest import command, fails, succeeds
from tests.trainpipe.following.hours import (
    AT_ONCE,
    arguments,
    follow,
    hour,
    once_each,
    text_of,
    times_trained,
    write_hours,
)
from trainpipe.cli.following import Terminal
from trainpipe.job.runs.folder import RunFolder
from trainpipe.trainer import TensorBoard

pytestmark = pytest.mark.filterwarnings("ignore:changed data")
SMALL = ["--dim", 4, "--batch-size", 64]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(url, content):
    with fsspec.open(url, "wb") as file:
        file.write(content)


def get(url):
    filesystem, path = fsspec.url_to_fs(url)
    return filesystem.cat_file(path)


@pytest.mark.parametrize("kind", ["memory_store", "s3"])
def test_a_run_behind_a_url_equals_a_local_one(kind, request):
    store = request.getfixturevalue(kind)
    write_hours([0, 1])
    Path("items.csv").write_text("item,kind\n" + "".join(f"i{item},k{item % 2}\n" for item in range(20)))
    for folder in (store, "."):
        succeeds(
            "train", "hours/0.csv", "--join", "items.csv", *SMALL, "--epochs", 1, "--out", f"{folder}/run"
        )
        succeeds("train", "--out", f"{folder}/run", "--resume", "--epochs", 2, "--trace")
        succeeds("train", "hours/1.csv", "--init", f"{folder}/run", "--epochs", 1, "--out", f"{folder}/next")
        succeeds("predict", f"{folder}/next", "hours", "--out", f"{folder}/scores.csv")
    for name in ("next/model.safetensors", "next/metrics.json", "scores.csv"):
        assert get(f"{store}/{name}") == Path(name).read_bytes()
    remote = RunFolder(f"{store}/run")
    assert {path.name for path in remote.path.iterdir()} == set(os.listdir("run"))
    assert list(remote.tensorboard.iterdir()) and sorted(os.listdir()) == [
        *("hours", "items.csv", "next", "run", "scores.csv")
    ]
    assert "already holds a run" in fails("train", "hours", "--out", f"{store}/run")
    put(f"{store}/rows.csv", text_of(hour(0)))
    assert "is the input" in fails("predict", "run", f"{store}/rows.csv", "--out", f"{store}/rows.csv")


def test_a_mistyped_bucket_is_not_made(s3):
    write_hours([0])
    result = command("train", "hours", "--out", f"{s3}-typo/run")
    assert result.code == 1 and f"{s3}-typo/run" in result.err.splitlines()[-1]
    assert not [name for name in fsspec.filesystem("s3").ls("", refresh=True) if "typo" in name]


def test_events_exports_and_overwriting_behind_a_url(memory_store):
    write_hours([0])
    run = f"{memory_store}/run"
    succeeds("train", "hours", *SMALL, "--epochs", 1, "--out", run)
    put(f"{run}/notes.txt", b"mine")
    succeeds("train", "hours", "--user", "user", "--item", "item", "--epochs", 1, "--out", run, "--overwrite")
    assert get(f"{run}/notes.txt") == b"mine" and not RunFolder(run).known_rows.exists()
    succeeds("recommend", run, "-k", 2, "--out", f"{memory_store}/top.csv")
    assert get(f"{memory_store}/top.csv").count(b"\n") == 41
    succeeds("export", run, "--embeddings", "--out", f"{memory_store}/items.parquet")
    assert get(f"{memory_store}/items.parquet").startswith(b"PAR1")

    put(f"{run}/schema.json", b"{")
    assert fails("recommend", run).startswith(
        f"trainpipe: {run}/schema.json or its vocabulary.npz is missing"
    )
    assert "one process only" in command("train", "hours", "--ranks", 2, "--out", f"{memory_store}/two").err


def test_two_ranks_follow_a_bucket_and_a_server_refreshes_from_it(s3, on_ranks, tmp_path):
    def on_a_rank(words):
        os.chdir(tmp_path)
        succeeds(*words)

    places = {"folder": f"{s3}/hours", "out": f"{s3}/run"}
    put(f"{s3}/hours/0.csv", text_of(hour(0)))
    follow(**places)
    served = trainpipe.load(f"{s3}/run")
    put(f"{s3}/hours/1.csv", text_of(hour(1)))
    put(f"{s3}/hours/2.csv", b"\x89PNG\r\n\x1a\n\0\0\0\0")
    on_ranks(2, on_a_rank, arguments(**places))
    assert times_trained(f"{s3}/run") == once_each(hour(0), hour(1))
    assert b"Set aside 2.csv" in get(f"{s3}/run/report.html")
    assert served.refresh() and not served.refresh()
    np.testing.assert_array_equal(served.predict(hour(1)), trainpipe.load(f"{s3}/run").predict(hour(1)))


def test_a_run_stops_when_another_has_taken_over_its_folder(memory_store, monkeypatch):
    def another_run_starts(run):
        with RunFolder(run).claimed(overwrite=True):
            pass

    write_hours([0, 1])
    monkeypatch.setattr(Terminal, "trained", lambda *_: another_run_starts(f"{memory_store}/run"))
    assert "another run has taken over" in command(*arguments(out=f"{memory_store}/run")).err
    assert times_trained(f"{memory_store}/run") == once_each(hour(0))

    monkeypatch.setattr(TensorBoard, "on_step", lambda *_: another_run_starts(f"{memory_store}/plain"))
    assert "another run has taken over" in command("train", "hours", "--out", f"{memory_store}/plain").err
    assert trainpipe.checkpoint.latest(f"{memory_store}/plain/checkpoints") is None


class Vault(MemoryFileSystem):
    """A store in memory that wants a password in its URLs, and quotes a wrong one as real backends do."""

    protocol = "vault"
    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]
    unreadable = ()

    def __init__(self, password=None):
        if password != "s3cr3t/k3y":
            raise PermissionError(f"the password {password} is wrong")
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": (re.search(r"//ann:(.*)@", url) or [None, None])[1]}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^vault://(.*@)?|\?.*", "", path))

    def _open(self, path, *args, **kwargs):
        if path.endswith("locked.csv"):
            raise PermissionError("ann:s3cr3t/k3y may not read it with t0k3n")
        return super()._open(path, *args, **kwargs)


def test_no_password_or_token_is_stored_or_shown():
    def url(name, password="s3cr3t/k3y"):
        return f"vault://ann:{password}@host/{name}?token=t0k3n"

    fsspec.register_implementation("vault", Vault, clobber=True)
    for name, number in (("hours/0.csv", 0), ("test.csv", 1), ("validation.csv", 2), ("new/3.csv", 3)):
        put(url(name), text_of(hour(number)))
    put(url("items.csv"), b"item,kind\ni1,a\ni2,b\n")
    Vault.store["/host/new/locked.csv"] = Vault.store["/host/test.csv"]
    held_out = ["--test", url("test.csv"), "--validation", url("validation.csv"), "--join", url("items.csv")]
    results = [
        succeeds("train", url("hours"), *held_out, *SMALL, "--epochs", 1, "--out", url("run")),
        succeeds("train", url("hours"), *held_out, "--epochs", 2, "--out", url("run"), "--resume"),
        succeeds("train", url("new"), "--init", url("run"), "--out", url("live"), *AT_ONCE),
        succeeds("predict", url("live"), url("test.csv"), "--out", url("scores.csv")),
    ]
    assert "set aside locked.csv" in results[2].err
    for words in (
        ["train", "--out", url("run"), "--resume"],
        ["train", url("hours", "s3cr3t-typo")],
        ["train", url("hours"), "--out", url("run", "s3cr3t-typo")],
        ["train", url("hours"), "--init", url("run"), "--dim", 8],
        ["train", url("hours"), "--config", url("settings.toml")],
        ["train", url("hours"), "--cache", "1MB", "--cache-folder", url("cache")],
        ["evaluate", url("nothing"), url("test.csv")],
        ["recommend", url("run"), "--allow", url("nothing.csv")],
    ):
        results.append(command(*words))
        assert results[-1].code == 1
    stored = [file.getvalue() for file in Vault.store.values()]
    for text in [*stored, *(f"{result.out}{result.err}".encode() for result in results)]:
        assert not re.search(rb"s3cr3t|t0k3n", text), text
    assert json.loads(get(url("live/settings.json")))["settings"]["init"] == "vault://host/run"
