"""`train --follow`: what it learns, what it shows, and what it makes of the files that it finds."""

import gzip
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import log_loss

import trainpipe
from batches import ClickLoader, Schema
from batches.values.ids import hash_text
from tests.trainpipe.cli.conftest import command, fails, succeeds
from tests.trainpipe.following.hours import (
    AT_ONCE,
    arguments,
    follow,
    hour,
    metrics,
    once_each,
    published_model,
    text_of,
    times_trained,
    write_hours,
)
from trainpipe.checkpoint.chain import open_state
from trainpipe.job.following import arrivals, learner
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import build_model


def test_it_scores_each_file_and_then_trains_as_the_plain_loop_does():
    write_hours(range(4))
    Path("plain.toml").write_text('dropout = 0.0\ntable_optimizer = "sgd"\ndim = 4\n')
    result = succeeds("train", "hours", "--config", "plain.toml", "--out", "run", *AT_ONCE)

    # The plain model has a row for every id from the start. It holds zeros until its id first trains.
    settings = RunFolder("run").read_settings()[0]
    schema = Schema.load("run")
    mapped = build_model(schema, settings)
    everything = pa.concat_tables(map(hour, range(4)))
    for name in ("user", "item"):
        ids = np.unique(hash_text(everything[name].combine_chunks()))
        vars(schema[name]).update(mapped=False, hashed_rows=0, vocabulary=ids)
    model = build_model(schema, settings)
    first_values = {}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            own = mapped.get_parameter(name)
            if own.shape == weight.shape:
                weight.copy_(own)
            else:
                key = name.split(".")[-2]
                ids = torch.from_numpy(schema[key.partition("_")[2]].vocabulary.view(np.int64))
                first_values[key] = weight.zero_(), own.rows.first_values(ids)
    optimizers = [
        torch.optim.Adam(model.layers.parameters(), settings.lr),
        torch.optim.SGD(model.front.parameters(), settings.table_lr),
    ]
    for number, scored in enumerate(metrics()["recent"]):
        (batch,) = ClickLoader(hour(number), schema, 512)
        with torch.no_grad():
            expected = log_loss(batch.labels, model.eval()(batch)[1].scores)
            for key, (weight, values) in first_values.items():
                rows = batch.sparse.to_dict()[key].values()
                new = rows[~weight[rows].any(1)]
                weight[new] = values[new - 1]
        assert scored["scores"]["logloss"] == pytest.approx(expected, abs=1e-5)
        assert f"file {number + 1}  {number}.csv  200 rows  AUC {scored['scores']['auc']:.4f}" in result.out
        model.train()(batch)[0].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        expected = model.eval()(batch)[1].scores
    np.testing.assert_allclose(trainpipe.load("run").predict(hour(3)), expected, atol=1e-5)
    assert (metrics()["files"], metrics()["train_rows"], metrics()["steps"]) == (4, 800, 4)
    report = Path("run/report.html").read_text()
    assert (
        "Scores over time" in report and f"{scored['scores']['auc']:.4f}" in report and "<polyline" in report
    )


def test_it_waits_for_files_and_reads_none_that_is_still_being_written():
    os.mkdir("hours")
    whole = text_of(hour(1))
    middle = whole.index(b"\n", len(whole) // 2) + 1

    def has_trained(files):
        deadline = time.monotonic() + 100
        while not (Path("run/metrics.json").exists() and metrics()["files"] >= files):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def produce():
        with open("hours/1.csv", "wb", buffering=0) as slow:
            slow.write(whole[:middle])
            Path("hours/3.csv.part").write_bytes(text_of(hour(3)))
            write_hours([0])
            has_trained(1)
            write_hours([2])
            has_trained(2)
            slow.write(whole[middle:])
        os.rename("hours/3.csv.part", "hours/3.csv")

    producer = threading.Thread(target=produce)
    producer.start()
    result = follow("--settle", 0.1, "--max-wait", 1.5)
    producer.join()
    if sys.platform == "linux":  # Elsewhere the first half trains early, and the second once it is there.
        assert [(file["name"], file["rows"]) for file in metrics()["recent"]] == [
            (f"{number}.csv", 200) for number in (0, 2, 1, 3)
        ]
    assert times_trained() == once_each(*map(hour, range(4))) and "Waiting for files" in result.err


def test_a_file_must_rest_and_longer_if_it_stops_in_the_middle_of_a_line(monkeypatch):
    write_hours([0, 1])
    Path("hours/2.csv").write_bytes(text_of(hour(2))[:-10])
    watcher = arrivals.Arrivals(["hours"], settle=5)

    def complete_at(seconds):
        monkeypatch.setattr(arrivals, "monotonic", lambda: 1000 + seconds)
        return [arrival.name for arrival in watcher.complete(lambda version: False)]

    assert complete_at(0) == [] and watcher.expects_more
    write_hours([1], rows=300)
    assert complete_at(4) == [] and complete_at(5) == ["0.csv"]
    assert complete_at(29) == ["0.csv", "1.csv"] and complete_at(30) == ["0.csv", "1.csv", "2.csv"]


def test_bad_files_are_named_and_set_aside_until_they_are_mended():
    write_hours([1, 7])
    parquet.write_table(hour(2), "2.parquet")
    bad = {
        "0.csv": (b"name,size\nfoo,1\n", "no column"),
        "2.parquet": (Path("2.parquet").read_bytes()[:-20], "damaged or unfinished"),
        "3.csv.gz": (gzip.compress(text_of(hour(3)))[:-30], "3.csv.gz"),
        "4.csv": (text_of(hour(4)) + b'"r","u1","i1",3.5,maybe\n', "line 202"),
        "5.csv": (text_of(hour(5).drop_columns("item")), "'item'"),
        "6.png": (b"\x89PNG\r\n\x1a\n\0\0\0\0", "a picture"),
    }
    for name, (content, _) in bad.items():
        Path("hours", name).write_bytes(content)
    result = follow("--label", "clicked")
    reasons = {file["name"]: file["reason"] for file in metrics()["set_aside"]}
    for name, (content, reason) in bad.items():
        assert result.err.count(f"warning: set aside {name}: ") == 1 and reason in reasons[name]
        assert f"Set aside {name}" in Path("run/report.html").read_text()
        assert Path("hours", name).read_bytes() == content
    assert times_trained() == once_each(hour(1), hour(7))

    write_hours([4])
    shutil.copy("2.parquet", "hours")
    follow()
    assert times_trained() == once_each(*map(hour, (1, 2, 4, 7))) and len(metrics()["set_aside"]) == 4


def test_a_quiet_first_hour_and_a_stray_file_among_json_lines_stop_nothing():
    os.mkdir("hours")
    Path("hours/0.csv").write_bytes(text_of(hour(0).slice(0, 0)))
    assert "no file to start from" in command(*arguments()).err
    for number in (1, 2):
        Path(f"hours/{number}.json").write_text(
            "".join(f"{json.dumps(row)}\n" for row in hour(number).to_pylist())
        )
    Path("hours/notes.txt").write_text("The export runs every hour.\n")
    assert "set aside notes.txt" in follow().err
    assert times_trained() == once_each(hour(1), hour(2))


def test_a_file_that_was_out_of_reach_is_tried_again(monkeypatch):
    write_hours([0])
    watcher = arrivals.Arrivals(["hours"], settle=0)
    for seconds, is_offered in ((0, True), (59, False), (60, True), (179, False), (180, True)):
        monkeypatch.setattr(arrivals, "monotonic", lambda seconds=seconds: 1000 + seconds)
        arrival = watcher.next(lambda version: False)
        assert (arrival is not None) == is_offered
        if is_offered:
            assert watcher.put_aside(arrival, "the connection broke") == (seconds == 0)


def test_rows_train_once_whatever_becomes_of_their_file():
    write_hours(range(5))
    cut = text_of(hour(5).select(["request", "clicked", "user", "item", "price"]))
    Path("hours/5.csv").write_bytes(cut[: cut.index(b"\n", len(cut) // 2) - 2])
    follow()

    os.mkdir("hours/done")
    os.rename("hours/0.csv", "hours/done/first.csv")
    Path("hours/1.csv.gz").write_bytes(gzip.compress(Path("hours/1.csv").read_bytes()))
    with open("hours/2.csv", "ab") as grown:
        grown.write(text_of(hour(6)).partition(b"\n")[2])
    Path("hours/3.csv").write_bytes(text_of(hour(3).slice(1)))
    Path("hours/4.csv").write_bytes(text_of(hour(7)))
    Path("hours/5.csv").write_bytes(cut)
    Path("hours/00-late.csv").write_bytes(text_of(hour(8)))
    result = follow()
    assert "set aside 3.csv: " in result.err and "edited since it was trained on" in result.err
    assert "trained before it was complete" in result.err
    assert times_trained() == once_each(*map(hour, range(9)))

    shutil.copytree("hours", "moved", copy_function=shutil.copyfile)
    assert "file " not in follow(folder="moved").out
    follow("--init", "run", out="next")
    assert times_trained("next") == times_trained()


@pytest.mark.parametrize("fault", ["grows", "vanishes", "diverges"])
def test_a_file_that_fails_while_it_trains_leaves_no_trace(monkeypatch, fault):
    write_hours([0])
    follow()
    shutil.copytree("run", "undisturbed")
    write_hours([1, 2])
    train = learner.Learner._train

    def disturbed(self, source, is_new, rows):
        monkeypatch.setattr(learner.Learner, "_train", train)
        if fault == "vanishes":
            os.remove("hours/1.csv")
        if fault == "diverges":
            next(self._pipeline.model.layers.parameters()).data.fill_(torch.inf)
        admitted = train(self, source, is_new, rows)
        write_hours([1], rows=250)
        return admitted

    monkeypatch.setattr(learner.Learner, "_train", disturbed)
    result = follow()
    assert ("training on it diverges" in result.err) == (fault == "diverges")
    late = [hour(1, 250)] * (fault == "grows")
    assert times_trained() == once_each(hour(0), hour(2), *late)
    for table in (hour(2), *late):
        write_hours([], "clean")
        Path("clean", f"{len(os.listdir('clean'))}.csv").write_bytes(text_of(table))
    follow(folder="clean", out="undisturbed")
    torch.testing.assert_close(
        published_model().state_dict(), published_model("undisturbed").state_dict(), rtol=0, atol=0
    )


def test_it_warns_when_the_data_changes_and_not_before():
    def changed(number, name, values):
        table = hour(number, 600)
        table = table.set_column(table.column_names.index(name), name, values(table[name]))
        Path(f"hours/{number}.csv").write_bytes(text_of(table))

    write_hours(range(13), rows=600)
    changed(8, "price", lambda prices: pc.multiply(prices, 1.5))
    changed(9, "price", lambda prices: pa.nulls(600, pa.float64()))
    changed(10, "item", pc.utf8_upper)
    changed(11, "clicked", lambda labels: pc.subtract(1, labels))
    changed(12, "clicked", lambda labels: pc.multiply(labels, 0))
    result = succeeds("train", "hours", "--dim", 4, "--batch-size", 200, "--out", "run", *AT_ONCE)
    warnings = ["; ".join(file["warnings"]) for file in metrics()["recent"]]
    assert warnings[:8] == [""] * 8
    expected = ["'price' are around 1", "100% of the values in column 'price' are missing"]
    expected += ["100% of the ids in column 'item' are unknown", "has fallen to 0.", "positive in 0.0% of"]
    for text, found in zip(expected, warnings[8:], strict=True):
        assert text in found and text in result.err
    assert "positive in 0.0% of" in Path("run/report.html").read_text()


def test_init_keeps_what_the_earlier_run_has_learned_and_skips_its_rows():
    write_hours(range(3), rows=400)
    succeeds("train", "hours", "--epochs", 2, "--dim", 4, "--out", "base")
    os.mkdir("empty")
    succeeds("train", "empty", "--init", "base", "--out", "run", *AT_ONCE)
    np.testing.assert_allclose(
        trainpipe.load("run").predict(hour(0)), trainpipe.load("base").predict(hour(0)), atol=1e-6
    )
    before, after = (open_state(f"{run}/checkpoints")["optimizer"] for run in ("base", "run"))
    for name in (name for name in before if name.endswith(("_item.weight", "_user.weight"))):
        (sums,) = [value for value in before[name]["state"].values() if len(getattr(value, "shape", ())) == 2]
        (mapped,) = [value["part 0"] for value in after[name]["state"].values() if isinstance(value, dict)]
        rows = Schema.load("base")[name.split(".")[-2].partition("_")[2]].table_rows_of(
            mapped["ids"].numpy().view(np.uint64)
        )
        assert torch.equal(mapped["weight"].whole(), sums.whole()[rows]) and len(rows) == sums.shape[0] - 1

    write_hours([3], rows=400)
    succeeds("train", "hours", "--out", "run", *AT_ONCE)
    assert metrics()["train_rows"] == pytest.approx(1600 - metrics("base")["train_rows"], abs=5)
    assert metrics()["recent"][-1]["rows"] == 400

    write_hours([4], "today", rows=400)
    succeeds("train", "today", "--init", "run", "--epochs", 1, "--lr", 0, "--table-lr", 0, "--out", "frozen")
    np.testing.assert_allclose(
        trainpipe.load("frozen").predict(hour(0)), trainpipe.load("run").predict(hour(0)), atol=1e-6
    )


def test_init_takes_a_run_of_the_first_release():
    stored = Path(__file__).parents[2] / "release/run-folder-1"
    os.mkdir("hours")
    shutil.copy(stored / "clicks.csv", "hours")
    succeeds("train", "hours", "--init", stored / "run", "--out", "run", *AT_ONCE)
    expected = trainpipe.load(stored / "run").evaluate("hours")["logloss"]
    assert metrics()["recent"][0]["scores"]["logloss"] == pytest.approx(expected, abs=0.01)


def test_a_side_table_is_taken_up_when_it_is_written_anew():
    def write_items(count, kinds="kind"):
        lines = [f"i{item},{'ab'[item % 2]}\n" for item in range(count)]
        Path("hours/items.csv").write_text(f"item,{kinds}\n" + "".join(lines))

    write_hours([0])
    write_items(10)
    assert "no match in items.csv" in follow("--join", "hours/items.csv").err
    served = trainpipe.load("run")
    write_items(20, "colour")
    assert "the side tables stay as they were" in follow().err and not served.refresh()
    write_items(20)
    write_hours([1])
    assert "no match" not in follow().err and metrics()["set_aside"] == []
    request = {"request": "r", "user": "u1", "item": "i15", "price": 9.0}
    assert served.refresh() and served.predict(request) == served.predict(request | {"kind": "b"})


def test_lists_histories_weights_and_several_labels_follow_too():
    os.mkdir("hours")
    for number in range(2):
        table = hour(number).drop_columns("request")
        table = table.append_column("seen", pa.array([f"i{row % 20}|i{row % 7}" for row in range(200)]))
        table = table.append_column("tags", pa.array([f"t{number}:0.5|t{row % 9}:2" for row in range(200)]))
        os.mkdir(f"hours/day={number}")
        parquet.write_table(table, f"hours/day={number}/part-0.parquet")
    parquet.write_table(table.append_column("day", pa.array([1] * 200)), "test.parquet")
    flags = ["--label", "clicked", "--label", "price", "--history", "seen:item", "--table-dtype", "bfloat16"]
    result = succeeds("train", "hours", *flags, "--test", "test.parquet", "--out", "run", *AT_ONCE)
    assert "day=1/part-0.parquet  200 rows  clicked: AUC" in result.out and "price: RMSE" in result.out
    served = trainpipe.load("run")
    assert served.schema["tags"].weighted and len(served.schema["tags"].vocabulary) == 9
    found = served.evaluate("test.parquet")["tasks"]["price"]["rmse"]
    assert found == pytest.approx(metrics()["recent"][-1]["test"]["price: rmse"], rel=1e-4)


def test_mistakes_are_refused_before_anything_is_written():
    write_hours([0])
    for flags, message in {
        ("hours", "--follow"): "--out",
        ("hourz", "--follow", "--out", "run"): "no such folder to follow",
        ("hours", "--follow", "--out", "hours/run"): "would follow its own files",
        ("hours", "--follow", "--out", "run", "--epochs", 2): "--epochs does not go with --follow",
        ("hours", "--follow", "--out", "run", "--user", "user", "--item", "item"): "with --init",
        ("hours", "--follow", "--out", "run", "--ranks", 2, "--stages", 2): "--stages",
        ("hours", "--follow", "--out", "run", "--trace"): "--trace",
        ("hours", *AT_ONCE, "--out", "run", "--label", "clickd"): "'clickd'",
        ("hours", "--settle", 1): "add --follow",
        ("hours", "--table-ttl", 5): "--table-ids map",
    }.items():
        assert message in fails("train", *flags)
    assert "no file to start from" in command("train", "hours/*.tsv", "--out", "run", *AT_ONCE).err
    assert not Path("run").exists()

    succeeds("train", "hours", "--epochs", 1, "--out", "plain")
    assert "give it as --init" in fails("train", "hours", "--out", "plain", *AT_ONCE)
    follow()
    assert "cannot resume with --dim 8" in fails(*arguments("--dim", 8))
    assert "already holds a run" in fails("train", "hours", "--out", "run")
    follow("--dim", 8, "--overwrite")
    assert times_trained() == once_each(hour(0))
