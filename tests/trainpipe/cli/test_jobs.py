"""Ratings, several tasks, side tables, histories, next items, --init and export, as in the manual."""

import contextlib
import csv
import io
import json
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import trainpipe
from tests import shop
from tests.test_docs import samples
from tests.trainpipe.cli.conftest import command, fails, succeeds
from tests.trainpipe.cli.test_train import Page, metrics
from tests.trainpipe.serving.test_inputs import in_onnx_runtime, without_debug_logs
from trainpipe.checkpoint import matrices
from trainpipe.checkpoint.chain import open_state
from trainpipe.models import ClickModel
from trainpipe.trainer import TensorBoard

PAGES = ["docs/tasks.md", "docs/next-item.md", "docs/serving.md"]
EVENTS = ["events.csv", "--user", "user_id", "--item", "item_id"]


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """A folder in which every command of the pages has run, on the synthetic shop."""
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    folder = shop.write(tmp_path_factory.mktemp("shop"))
    (folder / "new.csv").write_text("user_id,item_id\n=1+1,010\n=1+1,012\n=1+1,nothing\n007,\nu3,\n")
    (folder / "recalled.txt").write_text("013\n")
    with contextlib.chdir(folder), without_debug_logs():
        for line in (line for page in PAGES for block in samples(page, "sh") for line in block.splitlines()):
            small = ["--batch-size", 200, "--epochs", 6] if " train " in line else []
            succeeds(*shlex.split(line)[1:], *small)
    return folder


@pytest.fixture(autouse=True)
def in_the_shop(manual, monkeypatch):
    monkeypatch.chdir(manual)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("page", PAGES)
def test_the_python_of_the_manual(page):
    exec("\n".join(samples(page)), {"__name__": "sample"})


def test_a_rating_is_learned_from_side_tables_and_scored_from_the_log_alone(manual, tmp_path):
    found = metrics(manual / "stars")["test"]
    assert found["mae"] < found["rmse"] < 0.6 * found["constant_rmse"]
    assert [join["unmatched"] for join in metrics(manual / "joined")["joins"]] == [0, 0]
    shutil.copytree("joined", tmp_path / "run"), shutil.copy("today.csv", tmp_path)
    result = succeeds("predict", tmp_path / "run", tmp_path / "today.csv", "--keep", "rating,shelf")
    strangers = sum(int(user[1:]) >= 120 for user in shop.log(1000, 1, 150)["user_id"].to_pylist())
    assert f"{strangers} rows have no match in users.csv by 'user_id'" in result.err
    rows = rows_of(result.out)
    errors = [float(row["score"]) - int(row["rating"]) for row in rows]
    assert succeeds("evaluate", "joined", "today.csv").number("MAE") == pytest.approx(
        np.abs(errors).mean(), abs=1e-4
    )
    assert "RMSE" in Page(manual / "joined/report.html").text and rows[0]["shelf"].startswith("s")
    (tmp_path / "users.csv").write_text("user_id,age\n" + "".join(f"u{n},30\n" for n in range(150)))
    assert (
        succeeds("predict", "joined", "today.csv", "--join", tmp_path / "users.csv").out
        != succeeds("predict", "joined", "today.csv").out
    )


def test_each_task_has_its_rows_its_metrics_and_its_scores(manual):
    found = metrics(manual / "both")["test"]
    clicked, bought = found["tasks"].values()
    assert (clicked["rows"], bought["rows"]) == (found["rows"], clicked["positives"])
    assert succeeds("evaluate", "both", "today.csv").number("bought: AUC") > 0.7
    scores = rows_of((manual / "scores.csv").read_text())
    assert list(scores[0]) == ["score_clicked", "score_bought"]
    expected = [[float(value) for value in row.values()] for row in scores]
    np.testing.assert_allclose(trainpipe.load("both").predict(shop.log().to_pylist()), expected, atol=1e-6)
    assert "bought: AUC" in Page(manual / "both/report.html").text


def test_attention_finds_the_candidate_in_its_history(manual):
    pooled = succeeds("train", "log.csv", "--ignore", "rating,bought", "--batch-size", 200, "--epochs", 6)
    assert metrics(manual / "attended")["test"]["auc"] > max(0.8, pooled.number("AUC"))
    assert not any("seen" in name for name in load_file("attended/model.safetensors"))


def histories():
    found = defaultdict(list)
    for row in shop.events().sort_by("time").to_pylist():
        found[row["user_id"]].append(row["item_id"])
    return found


@pytest.mark.parametrize("run", ["next", "towers"])
def test_the_test_metrics_are_those_of_what_is_recommended(manual, run, tmp_path):
    """Every user comes again as a stranger, without the last event."""
    towers = ["--model", "two-tower", "--join", "users.csv", "--join", "items.csv"] * (run == "towers")
    as_measured = ["--split", "last", "--no-refit", "--batch-size", 200, "--epochs", 6]
    run = tmp_path / run
    succeeds("train", *EVENTS, *towers, *as_measured, "--out", run)
    known = {user: items for user, items in histories().items() if len(items) > 1}
    profiles = {row["user_id"]: row for row in shop.users().to_pylist()}
    requests = [
        profiles[user] | {"user_id": f"new {user}", "history": items[:-1]} for user, items in known.items()
    ]
    top = trainpipe.load(run).recommend(requests, k=1000).to_pylist()
    places = np.array([row["rank"] for row in top if known[row["user_id"][4:]][-1] == row["item_id"]])
    assert not any(row["item_id"] in known[row["user_id"][4:]][:-1] for row in top)
    found = metrics(manual / run)["test"]
    expected = [
        len(known),
        (places <= 10).mean(),
        ((places <= 10) / np.log2(places + 1)).mean(),
        (1 / places).mean(),
    ]
    assert [found[key] for key in ("rows", "hr@10", "ndcg@10", "mrr")] == pytest.approx(expected)
    assert found["hr@10"] > 0.7 > 0.3 > found["popularity"]["hr@10"]
    assert "NDCG@10" in Page(manual / run / "report.html").text


def test_recommend_keeps_ids_as_text_and_falls_back_on_popularity(manual):
    everyone = rows_of((manual / "top.csv").read_text())
    assert len(everyone) == 1200 and {row["item_id"] for row in everyone} <= set(shop.ITEM_IDS)
    result = succeeds("recommend", "next", "-k", 3, "--users", "new.csv")
    rows, counts = rows_of(result.out), np.unique(shop.events()["item_id"], return_counts=True)
    assert [row["user_id"] for row in rows[::3]] == ["'=1+1", "007", "u3"]
    assert {row["item_id"] for row in rows[:3]} & {"013", "014", "015"}
    assert [dict(zip(*counts, strict=True))[row["item_id"]] for row in rows[3:6]] == sorted(counts[1])[:-4:-1]
    assert {(row["score"], row["source"]) for row in rows[3:6]} == {("", "popularity")}
    assert [row["item_id"] for row in rows[6:]] == [
        row["item_id"] for row in everyone if row["user_id"] == "u3"
    ][:3]
    assert "1 events are of items that the run does not know" in result.err
    again = rows_of(succeeds("recommend", "next", "--users", "events.csv").out)
    assert [(row["user_id"], row["item_id"]) for row in sorted(again, key=lambda row: row["user_id"])] == [
        (row["user_id"], row["item_id"]) for row in everyone
    ]
    assert succeeds("evaluate", "next", "later.csv").number("HR@10") > 0.5


def test_an_exported_ranker_scores_as_recommend_does(tmp_path):
    with without_debug_logs():
        succeeds("export", "towers", "--out", tmp_path / "model.onnx", "--embeddings")
    requests = [{"user_id": f"u{n}", "history": histories()[f"u{n}"]} for n in range(5)]
    batches = [requests, requests[:1], [{"user_id": "stranger", "history": []}]]
    many, one, empty = map(np.array, in_onnx_runtime(tmp_path, batches))
    vectors = pq.read_table(tmp_path / "model.embeddings.parquet")
    items = json.loads((tmp_path / "model.inputs.json").read_text())["items"]
    top = trainpipe.load("towers").recommend([f"u{n}" for n in range(5)]).to_pylist()
    found = [many[int(row["user_id"][1:]), items.index(row["item_id"])] for row in top]
    np.testing.assert_allclose(found, [row["score"] for row in top], atol=1e-5)
    np.testing.assert_allclose(one, many[:1], atol=1e-5)
    assert empty.sum() == shop.events().num_rows and vectors["id"].to_pylist() == items


def test_embeddings_are_the_rows_that_their_ids_read(manual, tmp_path):
    model, table = trainpipe.load("joined"), pq.read_table("vectors.parquet").to_pylist()
    vectors = {(row["column"], row["id"]): row["embedding"] for row in table}
    assert len(vectors) == len(table) and ("tags", "t5") in vectors
    key = next(feature.key for feature in model.schema.features if feature.column == "item_id")
    place = [feature.key for feature in model.schema.features if not feature.multi].index(key)
    weight = load_file("joined/model.safetensors")[f"front.tables.embedding_bags.{key}.weight"]
    for request in shop.log(20).to_pylist():
        assert (
            vectors["item_id", request["item_id"]] == weight[model.inputs(request)["ids"][0, place]].tolist()
        )
    assert (
        "known ids are not in these rows"
        in succeeds(
            "export", "joined", "--embeddings", "--ids", "new.csv", "--out", tmp_path / "v.parquet"
        ).err
    )


def test_a_loaded_model_maps_its_tables(manual):
    weight = next(trainpipe.load("joined").model.front.parameters())
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs /proc")
    spans = [
        line.split()[0].split("-") for line in maps.read_text().splitlines() if "model.safetensors" in line
    ]
    assert any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)


def on_every_rank(folder, *arguments, stop_at=None):
    """The exit code, and the rows that this rank trained on in each epoch."""
    trained, forward = [[]], ClickModel.forward

    def recording(model, batch):
        trained[-1] += batch.rows.tolist() if model.training else []
        return forward(model, batch)

    def on_step(self, trainer):
        if trainer.state.step + 1 == stop_at:
            trainer.pipeline.request_stop()

    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ClickModel, "forward", recording)
        patch.setattr(TensorBoard, "on_step", on_step)
        patch.setattr(TensorBoard, "on_epoch_end", lambda *_: trained.append([]))
        result = command("train", *arguments)
    assert result.code == (0 if stop_at is None else 143), result.err
    return trained


def test_a_run_resumes_on_other_ranks_with_no_row_lost_or_doubled(manual, on_ranks, tmp_path):
    job = ["log.csv", "--ignore", "rating,bought", "--batch-size", 200, "--epochs", 3, "--join", "users.csv"]
    resume = ["--resume", "--out", tmp_path / "run"]
    first = on_ranks(2, on_every_rank, manual, *job, *resume, stop_at=12)
    second = on_every_rank(manual, *resume, "--ranks", 1, stop_at=15)
    third = on_ranks(2, on_every_rank, manual, *resume)
    rows = sorted(first[0][0] + first[1][0])
    assert len(set(rows)) == metrics(tmp_path / "run")["train_rows"]
    assert sorted(first[0][1] + first[1][1] + second[0] + third[0][0] + third[1][0]) == rows
    assert sorted(third[0][1] + third[1][1]) == rows and len(second[0]) == 600 and third[0][0]
    # The best weights, written by two ranks, come back on one.
    done = metrics(tmp_path / "run")
    succeeds("train", *resume, "--ranks", 1)
    assert metrics(tmp_path / "run")["test"]["logloss"] == pytest.approx(done["test"]["logloss"], abs=1e-6)


@pytest.mark.parametrize(
    ("job", "key"),
    [
        ([*EVENTS, "--model", "two-tower", "--join", "items.csv", "--join", "users.csv"], "mrr"),
        (EVENTS, "mrr"),
        (["log.csv", "--label", "rating", "--label", "bought", "--history", "seen", "--stages", 2], "loss"),
    ],
    ids=["two towers", "sasrec", "tasks in stages"],
)
def test_two_ranks_train_as_one_does(manual, on_ranks, job, key, tmp_path):
    (tmp_path / "job.toml").write_text("dropout = 0\nepochs = 2\nbatch_size = 400\ndim = 8")
    config = ["--config", tmp_path / "job.toml", "--out"]
    on_ranks(2, on_every_rank, manual, *job, *config, tmp_path / "two")
    succeeds("train", *job[: -2 if "--stages" in job else None], *config, tmp_path / "one")
    one, two = (metrics(tmp_path / name)["test"] for name in ("one", "two"))
    assert (two["rows"], two[key]) == (one["rows"], pytest.approx(one[key], abs=1e-3))


def sums_of(run, table):
    (entry,) = [
        entry for name, entry in open_state(run / "checkpoints")["optimizer"].items() if table in name
    ]
    stored = next(iter(entry["state"].values()))
    whole = torch.zeros(matrices.shape_of(stored))
    matrices.fill(whole, stored)
    return whole


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("ranks", [1, 2])
def test_init_starts_as_yesterday_ended(manual, on_ranks, ranks, tmp_path):
    job = ["today.csv", "--init", "joined", "--lr", 0, "--table-lr", 0, "--epochs", 1, "--out", tmp_path]
    on_every_rank(manual, *job) if ranks == 1 else on_ranks(2, on_every_rank, manual, *job)
    before, after = trainpipe.load("joined"), trainpipe.load(tmp_path)
    np.testing.assert_allclose(after.predict("today.csv"), before.predict("today.csv"), atol=1e-6)
    old, new = (sums_of(run, "user_id") for run in (manual / "joined", tmp_path))
    assert len(new) >= len(old) + 25 and (new[: len(old)] >= old).all() and old.sum() > 0
    total = open_state(tmp_path / "checkpoints")["optimizer"]["layers.1.linear.bias"]["state"]["step"]
    assert total == metrics(manual / "joined")["steps"] + metrics(tmp_path)["steps"]


def test_init_learns_new_users_and_continues_histories(manual):
    scores = [succeeds("evaluate", run, "today.csv").number("RMSE") for run in ("joined", "tuesday")]
    assert scores[1] < scores[0]
    for run in ("next", "towers"):
        succeeds("train", "later.csv", "--init", run, "--epochs", 1, "--out", f"{run}-2")
        before, after = trainpipe.load(run).events, trainpipe.load(f"{run}-2").events
        assert len(after.users) == 150 and after.items[: len(before.items)] == before.items
        assert len(after.sequence) == len(before.sequence) + shop.events(150, 1).num_rows
        assert metrics(manual / f"{run}-2")["test"]["hr@10"] > 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train events.csv --user user_id", "both --user and --item"),
        ("train events.csv --user user_id --item User_ID", "the same column"),
        ("train events.csv --user time --item item_id", "no user has two events"),
        ("train log.csv --user user_id --item item_id --label clicked", "--label does not go with"),
        ("train events.csv --user user_id --item item_id --model dlrm", "sasrec or two-tower"),
        ("train log.csv --model sasrec", "needs --user and --item"),
        ("train log.csv --label clicked --label bought --model dlrm", "for several, use mmoe"),
        ("train log.csv --label rating>9", "only one class: 'rating>9' is 0"),
        ("train log.csv --label bought", "an empty cell is not a label"),
        ("train log.csv --join events.csv:user_id", "is there twice"),
        ("train log.csv --join users.csv:town", "no column 'town'"),
        ("train log.csv --history seen:film", "no column 'film'"),
        ("train today.csv --init joined --dim 8", "--dim 8: it has 32"),
        ("train today.csv --init joined --out joined --overwrite", "the same folder"),
        ("train users.csv --init joined", "no column"),
        ("train today.csv --init nowhere", "not a run"),
        ("predict next events.csv", "use `trainpipe recommend`"),
        ("recommend both", "name the one to rank by with --label"),
        ("recommend next -k 0", "k must be at least 1"),
        ("recommend next --users items.csv", "no column 'user_id'"),
        ("recommend next --users new.csv --out new.csv", "is the input"),
        ("export joined --out model.bin", ".pt2 or .onnx"),
        ("export joined --out v.parquet", "--embeddings"),
    ],
)
def test_mistakes_get_one_line(line, message):
    assert message in fails(*line.split())


def test_one_epoch_on_movielens_beats_ease(real_data):
    inter = real_data("ml-100k/atomic/ml-100k.inter")
    result = succeeds(
        "train",
        inter,
        "--user",
        "user_id",
        "--item",
        "item_id",
        "--epochs",
        1,
        "--split",
        "last",
        "--no-refit",
    )
    assert result.number("HR@10") > 0.139 and result.number("NDCG@10") > 0.072  # EASE's
