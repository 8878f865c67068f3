"""A followed run that is killed or stopped ends with the weights of one that never was."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainpipe
from batches.files.location import Location
from tests.trainpipe.cli.conftest import command, succeeds
from tests.trainpipe.following.hours import (
    AT_ONCE,
    arguments,
    follow,
    hour,
    metrics,
    once_each,
    published_model,
    times_trained,
    write_hours,
)
from trainpipe.checkpoint import folder as folders
from trainpipe.comm import ranks
from trainpipe.job.following import history, learner, ledger
from trainpipe.job.following.arrivals import Arrival
from trainpipe.testing import RanksFailed, run_ranks


def killed_in_a_save(folder, words):
    """Rank 1 dies when both ranks have written their rows of the second slice, but no manifest yet."""
    report = folders.report

    def die(draft, part, files):
        if draft.name.endswith("step4") and ranks.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        report(draft, part, files)

    folders.report = die
    in_folder(folder, words)


def stopped_in_a_slice(folder, words):
    def on_step(self, trainer):
        if (trainer.pipeline.last_step.step, ranks.rank()) == (7, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    learner._StopWhenAsked.on_step = on_step
    os.chdir(folder)
    return command(*words)


def in_folder(folder, words):
    os.chdir(folder)
    torch.set_num_threads(1)
    succeeds(*words)


def without_times(run):
    return [file | {"time": None} for file in metrics(run)["recent"]]


def test_kill_and_sigterm_on_two_ranks(on_ranks, tmp_path, monkeypatch):
    write_hours(range(3), rows=256)
    flags = ["--checkpoint-every", 2, "--ranks", 2]  # Each file has two slices of two steps.
    on_ranks(2, in_folder, tmp_path, arguments(*flags, out="unbroken"))

    with pytest.raises(RanksFailed):
        run_ranks(killed_in_a_save, 2, tmp_path, arguments(*flags))
    assert len(times_trained()) == 128
    first, second = run_ranks(stopped_in_a_slice, 2, tmp_path, arguments(*flags))
    assert (first.code, second.code, "Stopping, as asked" in first.err) == (143, 143, True), first.err
    assert "file 1  0.csv  256 rows" in first.out and len(times_trained()) == 384
    shutil.copytree("run", "fewer")

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    follow(*flags)  # This time the command starts the ranks itself.
    expected = published_model("unbroken").state_dict()
    torch.testing.assert_close(published_model().state_dict(), expected, rtol=0, atol=0)
    assert without_times("run") == without_times("unbroken")
    follow("--ranks", 1, "--checkpoint-every", 1, out="fewer")
    assert times_trained() == times_trained("fewer") == once_each(*(hour(number, 256) for number in range(3)))


def fails_on_one_rank(folder, words):
    train = learner.Learner._train

    def without_its_file(self, source, is_new, rows):
        if ranks.rank() == 1 and source.name.endswith("1.csv"):
            source.parts[0].pieces = mock.Mock(side_effect=learner.DataError("1.csv: the connection broke"))
        return train(self, source, is_new, rows)

    with mock.patch.object(learner.Learner, "_train", without_its_file):
        in_folder(folder, words)


def test_a_file_that_one_rank_cannot_read_is_set_aside_by_all(on_ranks, tmp_path):
    write_hours(range(3))
    write_hours([3], rows=1)
    Path("hours/4.csv").write_text("not,a\nlog,at all\n")
    on_ranks(2, fails_on_one_rank, tmp_path, arguments())
    assert metrics()["set_aside"][0] == {"name": "1.csv", "reason": "1.csv: the connection broke"}
    assert times_trained() == once_each(hour(0), hour(2), hour(3, 1))


def test_two_ranks_take_over_the_vocabularies_of_an_earlier_run(on_ranks, tmp_path):
    write_hours([0], "history")
    write_hours([5], "today")
    os.mkdir("empty")
    succeeds("train", "history", "--epochs", 1, "--dim", 4, "--out", "first")
    on_ranks(2, in_folder, tmp_path, ["train", "today", "--init", "first", "--epochs", 1, "--out", "base"])
    words = ["train", "empty", "--init", "base", *AT_ONCE]
    on_ranks(2, in_folder, tmp_path, [*words, "--out", "two"])
    succeeds(*words, "--out", "one")

    base = trainpipe.load("base")
    known = [row for row in hour(5).to_pylist() if base.inputs([row])["ids"].all()]
    np.testing.assert_allclose(trainpipe.load("two").predict(known), base.predict(known), atol=1e-6)
    # The optimizer's state shows in what the next file does to the weights.
    write_hours([6], "empty")
    for run in ("one", "two"):
        succeeds(*words, "--out", run, "--ranks", 1)
    np.testing.assert_array_equal(trainpipe.load("two").predict(known), trainpipe.load("one").predict(known))
    assert len(known) > 100


def content(name, rows, stamp=""):
    arrival = Arrival(name, Location(name, name, len(rows), stamp=f"{len(rows)} {stamp}"))
    return ledger.Content(arrival, ledger.mix(np.array(rows, np.uint64)))


STEPS = st.tuples(
    st.sampled_from(["new", "append", "rename", "copy"]), st.integers(0, 99), st.integers(5, 30)
)


@settings(max_examples=100)
@given(st.lists(STEPS, max_size=15), st.integers(5, 20))
def test_the_ledger_hands_out_every_row_once(steps, slice_rows):
    files = {}
    trained = []
    written = 0
    book = ledger.Ledger()
    for number, (action, which, count) in enumerate(steps):
        fresh = list(range(written, written + count))
        old = sorted(files)[which % len(files)] if files else None
        if old is None or action == "new":
            files[f"{number}.csv"] = fresh
        elif action == "append":
            files[old] = files[old] + fresh
        else:
            files[f"{number}.csv"] = files.pop(old) if action == "rename" else files[old]
            count = 0
        written += count
        for name, rows in files.items():
            while not book.is_done((own := content(name, rows)).arrival.version):
                start = book.trained_part(own).rows
                trained += rows[start : start + slice_rows]
                book.record(own, min(start + slice_rows, len(rows)))
                book = ledger.Ledger(book.as_tensor())  # The run is restarted after each slice.
    assert sorted(trained) == list(range(written))


def test_the_files_of_a_folder_that_was_out_of_reach_do_not_train_again(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_GONE", 1)
    write_hours(range(3), rows=20)
    follow("mounted/*.csv")
    os.rename("hours", "away")
    write_hours([3], "mounted", rows=20)
    os.mkdir("hours")
    assert "holds no data file" in follow("mounted/*.csv").err
    follow("--init", "run", out="next", folder="away")
    assert times_trained("next") == once_each(*(hour(number, 20) for number in range(4)))


def test_the_ledger_and_the_history_stay_small(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_GONE", 10)
    book = ledger.Ledger()
    past = history.History()
    kept = content("kept.csv", range(5))
    book.record(kept, 5)
    for number in range(1, 2001):
        own = content(f"{number}.csv", range(5 * number, 5 * number + 5))
        book.record(own, 5)
        book.forget(book.outdated([kept.arrival.version, own.arrival.version]))
        past.add(own.arrival.name, 5, {"auc": number}, [], [])
    assert book.as_tensor().nbytes == 12 * 64 and book.is_done(kept.arrival.version)
    curve = past.curves["auc"]
    assert len(past.recent) == 100 and len(curve) <= 200 and sum(count for *_, count in curve) == 2000
    assert all(mean == pytest.approx(last - (count - 1) / 2) for last, mean, count in curve)
