"""Honest splits, warnings and explanations, as a user of the command line meets them."""

import io
import json
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import trainpipe
from batches import ClickLoader
from tests.release.test_stored import STORED
from tests.trainpipe.cli.conftest import fails, log_table, succeeds
from trainpipe.cli import main
from trainpipe.job.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def draw():
    return np.random.default_rng(0)


def clicks(draw, logits):
    return (draw.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


def save(name="log.csv", **columns):
    csv.write_csv(pa.table(columns), name)
    return name


def metrics():
    with open("run/metrics.json") as file:
        return json.load(file)


def test_ten_results_a_query(draw):
    position, query = np.tile(np.arange(1, 11), 1000), np.repeat(np.arange(1000), 10)
    log = save(click=clicks(draw, 1.5 - 0.5 * position), query_id=query, position=position)
    assert succeeds("train", log, "--epochs", 5).number("calibration") == pytest.approx(1, abs=0.12)
    assert succeeds("train", log, "--epochs", 5, "--split", "tenth").number("calibration") > 1.5
    grouped = succeeds("train", log, "--epochs", 5, "--group", "query_id", "--split", "group")
    assert grouped.number("grouped AUC") > 0.75 and grouped.number("held-out rows") == 1000
    assert "--split group needs --group" in fails("train", log, "--split", "group")
    assert "--split must be one of" in fails("train", log, "--split", "last")


def test_a_log_with_times_gets_a_note_and_an_honest_score_by_time(draw):
    # Each item is in fashion for a while, and the past says nothing of the future.
    rows, item = np.arange(6000), draw.integers(0, 10, 6000)
    item += rows // 600 * 10
    order = draw.permutation(rows)
    columns = {
        "click": clicks(draw, draw.normal(0, 2, 100)[item]),
        "item_id": item,
        "ts": 1_700_000_000 + rows * 99,
    }
    log = save(**{name: values[order] for name, values in columns.items()})
    random = succeeds("train", log, "--epochs", 5, "--out", "run")
    assert random.number("AUC") > 0.8 and "a random split flatters" in random.err
    assert "--split time" in metrics()["notes"][0]
    by_time = succeeds("train", log, "--epochs", 5, "--split", "time", "--ignore", "ts")
    assert (
        by_time.number("AUC") == pytest.approx(0.5, abs=0.07)
        and "tested on the last rows by 'ts'" in by_time.out
    )
    assert "flatters" not in by_time.err and "no better than a constant" in by_time.err

    log = save(**columns, signup_date=columns["ts"][order])
    assert "name the one to split by with --time" in fails("train", log, "--split", "time")
    assert "--time names the column for --split time" in fails("train", log, "--time", "ts")
    assert "by 'ts'" in succeeds("train", log, "--epochs", 1, "--split", "time", "--time", "TS").out


def test_held_out_files_are_never_trained_on(tmp_path):
    (tmp_path / "data").mkdir()
    for seed, (name, rows) in enumerate({"train": 600, "test": 300, "valid": 200}.items()):
        csv.write_csv(log_table(rows, seed), f"data/{name}.csv")
    (tmp_path / "link.csv").symlink_to("data/valid.csv")
    held_out = ["--test", tmp_path / "data/../data/test.csv", "--validation", "link.csv"]
    result = succeeds("train", "data", *held_out, "--epochs", 1, "--out", "run")
    found = metrics()
    assert (found["rows"], found["train_rows"], found["validation"]["rows"], found["test"]["rows"]) == (
        600,
        600,
        200,
        300,
    )
    assert "'test.csv', 'valid.csv': held out, so left out" in result.err
    succeeds("train", "--out", "run", "--resume", "--validation", "data/valid.csv", "--workers", 2)
    assert metrics() == found
    assert "is not the data" in fails(
        "train", "data/train.csv", "--out", "run", "--resume", "--validation", "data/test.csv"
    )
    assert "none is left to train on" in fails("train", "data/test.csv", "--test", "data/test.csv")
    twice = succeeds(
        "train", "data/train.csv", "--test", "link.csv", "--validation", "data/valid.csv", "--epochs", 1
    )
    assert "the test rows also validate" in twice.err


def test_validation_may_be_a_share(logs):
    result = succeeds("train", logs / "test.csv", "--validation", 0, "--epochs", 1, "--out", "run")
    assert (
        metrics()["validation"] is None and metrics()["importance"] == [] and "importance" not in result.out
    )
    assert "--validation must be a file, or a share" in fails("train", logs / "test.csv", "--validation", 1.5)


def test_a_released_run_keeps_its_split_and_its_order(tmp_path):
    settings, _ = RunFolder(shutil.copytree(STORED / "run", tmp_path / "run")).read_settings()
    assert (settings.split, settings.streaming, settings.plateau_patience) == ("tenth", True, 0)


def test_a_run_that_has_trained_on_its_test_file_resumes_on_the_same_rows_and_says_so(tmp_path):
    (tmp_path / "data").mkdir()
    for seed, name in enumerate(["data/a.csv", "data/b.csv", "other.csv"]):
        csv.write_csv(log_table(200, seed), name)
    succeeds("train", "data", "--test", "other.csv", "--epochs", 1, "--out", "run")
    result = succeeds("train", "--out", "run", "--resume", "--test", "data/b.csv", "--epochs", 2)
    assert metrics()["rows"] == 400 and "this run began by training on 'b.csv'" in result.err


@pytest.mark.parametrize("name", ["click_time", "rating", "purchase"])
def test_a_leak_is_on_the_terminal_in_the_metrics_and_atop_the_report(name, draw, tmp_path):
    rating = draw.integers(1, 6, 600)
    click = rating >= 4
    leaks = {
        "click_time": pa.array(
            np.datetime64("2024-03-01T00:00:00") + draw.integers(0, 10**6, 600), mask=~click
        ),
        "rating": rating,
        "purchase": (click & (draw.random(600) < 0.3)).astype(int),
    }
    log = save(click=click, item_id=draw.integers(0, 9, 600), **{name: leaks[name]})
    warning = f"a likely leak in column '{name}'"
    assert warning in succeeds("train", log, "--epochs", 1, "--out", "run").err
    assert warning in metrics()["warnings"][0] and warning in succeeds("inspect", log).err
    page = (tmp_path / "run/report.html").read_text()
    places = [
        page.index(text) for text in ("a likely leak", "95% interval", "What the model uses", "<h2>Timeline")
    ]
    assert places == sorted(places)


def test_a_sound_run_has_an_interval_importances_and_no_warning(draw):
    strong, weak, noise = draw.normal(size=(3, 10_000))
    tag = draw.integers(0, 6, 10_000)
    tags = [f"t{one}|t{other}" for one, other in zip(tag, draw.integers(6, 9, 10_000), strict=True)]
    log = save(
        click=clicks(draw, 2 * strong + 0.5 * weak + 2 * (tag % 2) - 1),
        noise=noise,
        strong=strong,
        tags=tags,
        weak=weak,
    )
    result = succeeds("train", log, "--epochs", 4, "--out", "run")
    found = metrics()
    assert found["warnings"] == [] and "warning" not in result.err
    assert [entry["column"] for entry in found["importance"]] == ["strong", "tags", "weak", "noise"]
    assert abs(found["importance"][-1]["logloss"]) < 0.005 and re.search(r"\+0\.\d{4}  strong", result.out)
    low, high = found["test"]["auc_interval"]
    assert low < result.number("AUC") < high and f"95% interval: auc {low:.4f} to {high:.4f}" in result.out
    assert f"a constant scores: auc 0.5000, logloss {found['test']['constant_logloss']:.4f}" in result.out


def test_a_small_test_and_a_useless_model_are_called_so(draw):
    log = save(click=draw.integers(0, 2, 300), item_id=draw.integers(0, 9, 300))
    err = succeeds("train", log, "--epochs", 2).err
    assert "warning: too few rows" in err and "warning: the model is no better than a constant" in err


def test_ids_that_lost_their_zeros_are_reported(draw):
    user = draw.integers(100, 130, 1000)
    columns = {"click": clicks(draw, user % 3 - 1.0), "query": np.arange(1000) // 10}
    succeeds("train", save(user_id=[f"{each:06}" for each in user], **columns), "--epochs", 1, "--out", "run")
    resaved, warning = (
        save("resaved.csv", user_id=user, **columns),
        "all of the ids in column 'user_id' are unknown",
    )
    assert (
        warning in succeeds("evaluate", "run", resaved).err
        and warning in succeeds("predict", "run", resaved).err
    )
    assert warning in json.loads(succeeds("evaluate", "run", resaved, "--json").out)["warnings"][0]
    assert warning in succeeds("train", "log.csv", "--test", resaved, "--epochs", 1).err
    with pytest.warns(UserWarning, match=warning):
        trainpipe.load("run").predict(resaved)
    assert "changed" not in succeeds("evaluate", "run", "log.csv").err
    assert 0 < succeeds("evaluate", "run", "log.csv", "--group", "Query").number("grouped AUC") <= 1


def test_an_infinite_number_is_scored_and_counted(run):
    table = log_table(4)
    pq.write_table(table.set_column(5, "price", pa.array([np.inf, 1.0, -np.inf, 2.0])), "new.parquet")
    result = succeeds("predict", run[0], "new.parquet")
    assert all(0 < float(score) < 1 for score in result.out.split()[1:]) and len(result.out.split()) == 5
    assert "column 'price': 2 infinite numbers were clipped" in result.err


def test_whole_amounts_under_any_name_are_learned(draw):
    dwell, f1 = draw.integers(0, 200_000, 5000), draw.integers(0, 5000, 5000)
    log = save(click=clicks(draw, (dwell - 100_000) / 25_000 + (f1 - 2500) / 1200), dwell=dwell, f1=f1)
    assert succeeds("train", log, "--epochs", 8).number("AUC") > 0.88


def test_a_table_of_amounts_gets_its_own_defaults_unless_they_are_given(draw, run, tmp_path):
    def rates(folder):
        settings = json.loads((folder / "settings.json").read_text())["settings"]
        return settings["lr"], settings["l2"]

    log = save(click=draw.integers(0, 2, 99), a=draw.random(99), b=draw.random(99), city=["x", "y", "z"] * 33)
    succeeds("train", log, "--epochs", 1, "--out", "run")
    succeeds("train", log, "--epochs", 1, "--lr", 0.001, "--out", "given")
    assert [rates(tmp_path / "run"), rates(tmp_path / "given"), rates(run[0])] == [
        (0.003, 0.05),
        (0.001, 0.05),
        (0.001, 0.01),
    ]


def test_a_vector_alone_is_learned(draw):
    vectors = draw.normal(size=(3000, 4)).round(4)
    log = save(click=clicks(draw, vectors @ [2, -2, 1, 0]), emb=[str(each) for each in vectors.tolist()])
    assert succeeds("train", log).number("AUC") > 0.85


@pytest.mark.parametrize("model", ["deepfm", "dlrm", "dcnv2"])
def test_the_weights_of_ids_are_learned_from(model, draw, tmp_path):
    values = draw.normal(size=(2000, 2))  # every row has the same ids, so only their weights tell
    labels = clicks(draw, values @ [3, -3])
    (tmp_path / "log.libsvm").write_text(
        "".join(f"{y} 1:{a:.2f} 2:{b:.2f}\n" for y, (a, b) in zip(labels, values, strict=True))
    )
    assert (
        succeeds("train", "log.libsvm", "--model", model, "--epochs", 6, "--batch-size", 128).number("AUC")
        > 0.85
    )


def test_a_file_sorted_by_label_trains_like_a_shuffled_one(draw, monkeypatch):
    monkeypatch.setitem(ClickLoader.__init__.__kwdefaults__, "buffer_bytes", 40_000)  # a tenth of the file
    item = draw.integers(0, 50, 12_000)
    table = pa.table({"click": clicks(draw, draw.normal(-1, 1, 50)[item]), "item_id": item})
    pq.write_table(table.slice(10_000), "test.parquet")
    pq.write_table(table.slice(0, 10_000), "shuffled.parquet")
    pq.write_table(table.slice(0, 10_000).sort_by("click"), "sorted.parquet")
    options = ["--test", "test.parquet", "--epochs", 2, "--batch-size", 128]
    losses = [
        succeeds("train", f"{name}.parquet", *options).number("log loss") for name in ("shuffled", "sorted")
    ]
    assert losses[1] == pytest.approx(losses[0], abs=0.005)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("a~b~c\n1~2~3\n4~5~6\n", "add --separator '~'"),
        ('"a,b"\n"1,2"\n', "each whole line is in quotes"),
        ("a b c\nd e\nf g h i\n", "looks like lists or prose"),
        ("click\n1\n0\n", "needs a label and a feature"),
    ],
)
def test_one_column_gets_advice(content, advice, tmp_path):
    (tmp_path / "log.txt").write_text(content)
    line = fails("inspect", "log.txt")
    assert "reads as one column" in line and advice in line


def test_only_a_file_without_a_header_hears_of_criteo(tmp_path):
    (tmp_path / "log.csv").write_text("liked,x\n" + "1,a\n0,b\n" * 9)
    assert (
        fails("train", "log.csv") == "trainpipe: log.csv: name the label with --label; it could be 'liked'\n"
    )
    (tmp_path / "log.csv").write_text("1,a\n0,b\n" * 9)
    assert "no header, and not raw Criteo" in fails("train", "log.csv")


def test_the_list_separator_and_vector_flags():
    log = save(click=[0, 1] * 9, tags=["a/b", "b"] * 9, counts=["1 20", "3 40"] * 9)
    described = succeeds("inspect", log, "--list-separator", "/", "--vector", "counts", "--json").out
    assert [column["kind"] for column in json.loads(described)["columns"]] == ["label", "list", "vector"]


@pytest.mark.parametrize("width", [60, 80, 100, 140])
def test_the_schema_table_breaks_no_word(width, logs, monkeypatch):
    words = set(succeeds("inspect", logs / "train.csv").out.split())
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("COLUMNS", str(width))
    with pytest.raises(SystemExit):
        main(["inspect", str(logs / "train.csv")])
    shown = terminal.getvalue()
    assert max(map(len, shown.splitlines())) <= width
    assert (
        {"categorical", "user_id", "unique"} <= set(re.sub(r"(?s)\(a wider.*?\)", "", shown).split()) <= words
    )


def test_movielens_scores_lower_by_time(real_data):
    ratings = csv.read_csv(
        real_data("ml-100k/atomic/ml-100k.inter"), parse_options=csv.ParseOptions(delimiter="\t")
    )
    user, item, rating, time = (column.to_numpy() for column in ratings.columns)
    result = succeeds(
        "train",
        save(click=rating >= 4, user_id=user, item_id=item, timestamp=time),
        "--split",
        "time",
        "--epochs",
        4,
    )
    assert 0.66 < result.number("AUC") < 0.75 and "leak" not in result.err
