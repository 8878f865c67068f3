import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

from batches import RandomSplit
from tests.trainpipe.cli.conftest import command, fails, log_table, succeeds
from trainpipe.stats import PHASES


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_with_no_file_it_learns_synthetic_clicks_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = succeeds(
        "train", "--epochs", 2, "--amp", "--grad-accum", 2, "--staleness", 1, "--wire-dtype", "float16"
    )
    assert re.fullmatch(r"AUC 0\.\d{4}", result.out.splitlines()[-1]) and result.number("AUC") > 0.69
    assert result.number("held-out rows") == 5000 and result.number("samples a second") > 0
    assert "The bottleneck" in result.out and "synthetic" in result.err
    assert not list(tmp_path.iterdir())


def test_the_runs_folder(run):
    folder, result = run
    found = metrics(folder)
    assert (found["rows"], found["test"]["rows"]) == (4000, 500)
    assert found["train_rows"] + found["validation"]["rows"] == 4000
    assert round(found["test"]["auc"], 4) == result.number("AUC")
    assert round(found["test"]["grouped_auc"], 4) == result.number("grouped AUC")
    for name in ("metrics.json", "settings.json", "schema.json"):
        assert json.loads((folder / name).read_text())["version"] == 3
    assert list((folder / "checkpoints").iterdir()) and list((folder / "tensorboard").iterdir())
    assert "column 'request' is left out: unique in every row" in result.err


def test_the_trace_has_a_lane_for_each_phase_and_numbered_batches(run):
    events = json.loads((run[0] / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {name.split()[0] for name in lanes.values()} == set(PHASES)
    ranges = [event for event in events if event["ph"] == "X"]
    assert all(lanes[event["tid"]].startswith(event["cat"]) and event["dur"] >= 0 for event in ranges)
    assert {"dense 0", "dense 27"} <= {event["name"] for event in ranges}


def test_one_seed_gives_one_result_and_test_rows_play_no_part(tmp_path):
    table = log_table(2000)
    flipped = table["clicked"].to_numpy() ^ RandomSplit(seed=1).test(np.arange(2000))
    csv.write_csv(table, tmp_path / "a.csv")
    csv.write_csv(table.set_column(0, "clicked", pa.array(flipped)), tmp_path / "b.csv")
    weights = []
    for name, seed in (("a", 1), ("b", 1), ("a", 2)):
        succeeds("train", tmp_path / f"{name}.csv", "--seed", seed, "--out", tmp_path / "run", "--overwrite")
        weights.append((tmp_path / "run" / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]


def test_a_run_is_never_overwritten_unasked(run, logs, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    assert "--resume or --overwrite" in fails("train", logs / "train.csv", "--out", folder)
    assert "no such file" in fails("train", tmp_path / "gone.csv", "--out", folder, "--overwrite")
    assert metrics(folder) == metrics(run[0])
    succeeds("train", logs / "test.csv", "--epochs", 1, "--out", folder, "--overwrite")
    assert metrics(folder)["rows"] == 500 and (folder / "notes.txt").exists()
    assert not (folder / "trace.json").exists()
    assert "rows of its own" in fails("train", "--out", folder, "--resume", "--test", logs / "test.csv")
    (tmp_path / "checkpoints").mkdir()
    assert "is not a run" in fails("train", logs / "test.csv", "--out", tmp_path, "--overwrite")


def test_resume_checks_the_settings_and_the_data_and_can_add_epochs(run, logs, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    assert "--lr 0.5: the run has" in fails("train", "--out", folder, "--resume", "--lr", 0.5)
    assert "is not the data" in fails("train", logs / "test.csv", "--out", folder, "--resume")
    succeeds("train", "--out", folder, "--resume")
    assert metrics(folder) == metrics(run[0])
    succeeds("train", "--out", folder, "--resume", "--epochs", 4)
    assert metrics(folder)["steps"] == metrics(run[0])["steps"] // 3 * 4
    shutil.rmtree(folder / "checkpoints")
    assert "checkpoints are gone" in fails("train", "--out", folder, "--resume")


def test_flags_override_the_config(logs, tmp_path):
    shutil.copy(logs / "test.csv", tmp_path / "log.csv")
    config = 'data = "log.csv"\nmodel = "dlrm"\nepochs = 9\nhidden = [8]\nignore = ["tags", "price"]\n'
    (tmp_path / "job.toml").write_text(config + 'weight = "position"\ntable-lr = 1\n', "utf-8-sig")
    flags = ["--epochs", 1, "--numeric", "price,site_id", "--model", "DCNv2", "--out", tmp_path / "run"]
    succeeds("train", "--config", tmp_path / "job.toml", *flags)
    settings = json.loads((tmp_path / "run" / "settings.json").read_text())["settings"]
    assert [settings[key] for key in ("model", "epochs", "hidden", "table_lr")] == ["dcnv2", 1, [8], 1.0]
    columns = json.loads((tmp_path / "run" / "schema.json").read_text())["columns"]
    assert [column["kind"] for column in columns[3:7]] == ["numeric", "ignored", "numeric", "weight"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--label", "liked"], "no column 'liked'"),
        (["--ignore", "clicked"], "name the label with --label; it could be 'clicked'"),
        (["--numeric", "price", "--ignore", "price"], "cannot be both"),
        (["--model", "mlp"], "--model must be one of"),
        (["--epochs", 0], "--epochs must be 1 or more"),
        (["--lr", "nan"], "--lr must be"),
        (["--ranks", 0], "--ranks must be"),
        (["--ranks", 3, "--stages", 2], "multiple"),
        (["--device", "abacus"], "abacus"),
        (["--resume"], "--resume needs --out"),
        (["--trace"], "--trace needs --out"),
        (["--test", "gone.csv"], "gone.csv: no such file"),
        (["--config", "gone.toml"], "gone.toml"),
    ],
)
def test_wrong_flags_get_one_line(arguments, message, logs):
    assert message in fails("train", logs / "test.csv", *arguments)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.toml", "epoch = 3", "no setting 'epoch'; did you mean epochs?"),
        ("job.toml", 'epochs = "3"', "epochs must be of type int"),
        ("job.toml", "epochs = ", "not valid TOML"),
        ("log.csv", "", "is empty"),
        ("log.csv", "clicked,x\n" + "1,a\n1,b\n" * 9, "only one class"),
        ("log.csv", "clicked,x\n" + "1,a\n0,a\n" * 9, "no column is left"),
        (
            "log.csv",
            "clicked,x\n" + "1,a\n0,b\n" * 9 + "\x1b[2J,a\n",
            r"line 20, column 'clicked': '\x1b[2J'",
        ),
    ],
)
def test_wrong_files_get_one_line(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    line = fails("train", *["--config"] * name.endswith("toml"), tmp_path / name)
    assert name in line and message in line


def test_divergence_is_named(logs):
    result = command("train", logs / "test.csv", "--lr", 1e30, "--table-lr", 1e30, "--batch-size", 16)
    assert result.code == 1 and "lower --lr" in result.err.splitlines()[-1]


class Page(HTMLParser):
    """A report's tags, attributes and text."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags += [tag, *(name for name, _ in attributes)]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_is_offline_and_keeps_names_as_text(run, tmp_path):
    page = Page(run[0] / "report.html")
    assert page.tags.count("svg") == 4 and {"Schema", "Table placement", "Timeline", "local"} <= set(
        page.text
    )
    assert f"{run[1].number('AUC'):.4f}" in page.text

    name = "<script src=x>[bold]{{ 7 * 7 }}</script>"
    rows = "".join(f"{int(row % 10 < 5)},{row % 3}\n" for row in range(60))
    (tmp_path / "<img>.csv").write_text(f"clicked,{name}\n{rows}")
    result = succeeds(
        "train", tmp_path / "<img>.csv", "--epochs", 1, "--split", "tenth", "--out", tmp_path / "run"
    )
    page = Page(tmp_path / "run" / "report.html")
    assert name in page.text and name in result.err
    assert not {"script", "img", "link", "src", "href"} & set(page.tags)
    assert result.out.splitlines()[-1] == "AUC undefined (only one class: every label is 0)"


def test_help_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from trainpipe.cli import main; main(['train', '--help'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "grad-accum" in result.stdout


def test_movielens_by_default(real_data):
    train, test = real_data("ml-100k/train.csv"), real_data("ml-100k/test.csv")
    assert succeeds("train", train, "--label", "liked", "--test", test).number("AUC") >= 0.790


def test_criteo_on_every_tenth_row(real_data):
    assert (
        succeeds("train", real_data("criteo/train-10k.txt"), "--split", "tenth").number("log loss") <= 0.445
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("criteo/train.tiny.csv", ["--model", "dlrm"]),
        ("criteo/spark_day_0.parquet", ["--model", "dcnv2"]),
        ("ebnerd/behaviors.parquet", ["--label", "is_subscriber"]),
    ],
)
def test_other_real_files_train_to_better_than_a_coin(name, flags, real_data):
    assert succeeds("train", real_data(name), *flags, "--epochs", 3).number("log loss") < 0.69
