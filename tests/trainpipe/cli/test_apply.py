"""inspect, evaluate, predict and trainpipe.load."""

import csv
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

import trainpipe
from tests.trainpipe.cli.conftest import fails, log_table, succeeds


def test_inspect(logs):
    out = succeeds("inspect", logs / "train.csv", "--dim", 8).out
    lines = {line.split()[0]: line.split()[1:] for line in out.splitlines()}
    assert lines["site_id"][:7] == ["categorical", "0.0%", "50", "vocabulary", "51", "1.6", "kB"]
    assert lines["price"][:2] == ["numeric", f"{log_table(4000)['price'].null_count / 4000:.1%}"]
    assert "4,000 rows" in out and "unique in every row" in out
    described = json.loads(succeeds("inspect", logs / "train.csv", "--json", "--dim", 8).out)
    assert described["columns"][3]["table_bytes"] == 51 * 8 * 4


def test_evaluate_repeats_the_test_metrics(run, logs):
    trained = json.loads((run[0] / "metrics.json").read_text())["test"]
    results = json.loads(succeeds("evaluate", run[0], logs / "test.csv", "--json").out)
    for name in ("rows", "auc", "logloss", "grouped_auc"):
        assert results[name] == pytest.approx(trained[name], abs=1e-5)
    assert succeeds("evaluate", run[0], logs / "test.csv").out.splitlines()[-1] == run[1].out.splitlines()[-1]


def test_predict_gives_a_row_for_each_row_in_order(run, tmp_path):
    table = log_table(500, seed=1)
    pq.write_table(table.select(table.column_names[:0:-1]), tmp_path / "new.parquet")
    succeeds(
        "predict", run[0], tmp_path / "new.parquet", "--keep", "Request,user_id", "--out", tmp_path / "s.csv"
    )
    succeeds(
        "predict", run[0], tmp_path / "new.parquet", "--keep", "user_id", "--out", tmp_path / "s.parquet"
    )
    header, *rows = csv.reader((tmp_path / "s.csv").read_text().splitlines())
    assert (
        header == ["request", "user_id", "score"] and [row[0] for row in rows] == table["request"].to_pylist()
    )
    scores, stored = np.array([row[2] for row in rows], np.float32), pq.read_table(tmp_path / "s.parquet")
    assert roc_auc_score(table["clicked"], scores) == pytest.approx(run[1].number("AUC"), abs=1e-4)
    assert stored["user_id"].equals(table["user_id"]) and stored["score"].to_pylist() == scores.tolist()

    before = torch.get_rng_state()
    assert trainpipe.load(run[0]).predict(table).tolist() == scores.tolist()
    assert torch.get_rng_state().equal(before)


def test_unknown_ids_are_fine_and_kept_text_is_no_formula(run, tmp_path):
    notes = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=x", "-12", "007", 'a,"b"\nc', "x;=1"]
    table = (
        log_table(9).set_column(1, "user_id", pa.array(["stranger"] * 9)).append_column("=n", pa.array(notes))
    )
    pq.write_table(table, tmp_path / "new.parquet")
    out = succeeds("predict", run[0], tmp_path / "new.parquet", "--keep", "=n").out
    rows = list(csv.reader(io.StringIO(out)))
    assert [row[0] for row in rows] == ["'=n", *(f"'{note}" for note in notes[:5]), *notes[5:]]
    assert all(0 < float(row[1]) < 1 for row in rows[1:])


def test_no_rows_give_a_header(run, logs, tmp_path):
    (tmp_path / "none.csv").write_text((logs / "test.csv").read_text().splitlines()[0])
    assert succeeds("predict", run[0], tmp_path / "none.csv").out == "score\n"
    succeeds("predict", run[0], tmp_path / "none.csv", "--out", tmp_path / "s.parquet")
    assert pq.read_table(tmp_path / "s.parquet").to_pydict() == {"score": []}


def test_mistakes_leave_no_file(run, tmp_path):
    data, out = tmp_path / "new.parquet", tmp_path / "s.csv"
    pq.write_table(log_table(9).drop_columns(["price", "clicked"]), data)
    assert "no column 'price'" in fails("predict", run[0], data, "--out", out)
    assert "'clicked'" in fails("evaluate", run[0], data)
    assert "no column 'who'" in fails("predict", run[0], data, "--keep", "who", "--out", out)
    assert "is the input" in fails("predict", run[0], data, "--out", data)
    assert ".csv, .tsv or .parquet" in fails("predict", run[0], data, "--out", tmp_path / "s.xlsx")
    assert "not a run" in fails("predict", tmp_path, data)
    assert "abacus" in fails("predict", run[0], data, "--device", "abacus")
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "has not finished"),
        ("model.safetensors", "junk", "damaged"),
        ("settings.json", '{"version": 4}', "format version 4"),
        ("settings.json", "[]", "damaged"),
        ("schema.json", "{", "damaged"),
    ],
)
def test_a_damaged_run(name, content, message, run, logs, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    assert message in fails("evaluate", folder, logs / "test.csv")
