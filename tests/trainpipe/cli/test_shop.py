"""Logs as shops have them: baskets, repeats, guests, new items, and files that overlap from day to day."""

import contextlib
import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import trainpipe
from tests.trainpipe.cli.conftest import fails, succeeds
from tests.trainpipe.cli.test_train import Page, metrics

COLUMNS = ["user_id", "item_id", "time"]
UI = ["--user", "user_id", "--item", "item_id"]
SMALL = ["--config", "small.toml"]
START = pd.Timestamp("2024-03-01")
USERS, ITEMS, STEPS = 120, 40, 10


def walk(steps, day=0):
    """User u takes item u + step, so every item is followed by the next. A step takes a minute."""
    rows = [
        (f"{user:04}", f"{(user + step) % ITEMS:03}", START + pd.Timedelta(days=day, minutes=step))
        for user in range(USERS)
        for step in steps
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


WALK = walk(range(STEPS))


def saved(frame, name="log.csv"):
    frame.to_csv(name, index=False)
    return name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the run `walk`, whose side table has five items without an event."""
    folder = tmp_path_factory.mktemp("walk")
    with contextlib.chdir(folder):
        Path("small.toml").write_text(
            "dim = 32\nblocks = 1\nepochs = 5\nbatch_size = 200\nhistory_length = 20"
        )
        number = np.arange(ITEMS + 5)
        shelves = [f"s{n % ITEMS // 4}" for n in number]
        stock = {"item_id": [f"{n:03}" for n in number], "shelf": shelves, "in_stock": number % 2}
        saved(pd.DataFrame(stock), "items.csv")
        succeeds("train", saved(WALK, "walk.csv"), *UI, *SMALL, "--join", "items.csv", "--out", "walk")
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def trained(frame, *flags):
    """Train on the frame into the folder `run`, and return the result and the test's metrics."""
    task = [] if "--init" in flags else UI
    result = succeeds("train", saved(frame), *task, *SMALL, *flags, "--out", "run", "--overwrite")
    return result, metrics(Path("run"))["test"]


def recommended(*arguments):
    """Return each user's list."""
    lists = {}
    for row in csv.DictReader(io.StringIO(succeeds("recommend", *arguments).out)):
        lists.setdefault(row["user_id"], []).append(row["item_id"])
    return lists


def history(run, user):
    events = trainpipe.load(run).events
    number = events.users.to_pylist().index(user)
    return events.items.take(events.sequence[events.starts[number] : events.starts[number + 1]]).to_pylist()


def test_a_basket_is_held_out_whole_and_its_order_changes_nothing():
    draw = np.random.default_rng(0)
    rows = [
        (f"u{user}", f"i{item:03}", f"2024-03-0{day + 1}")
        for user in range(200)
        for day, basket in enumerate(draw.choice(200, 10, replace=False).reshape(2, 5))
        for item in sorted(basket)
    ]
    log = pd.DataFrame(rows, columns=COLUMNS)
    _, in_order = trained(log, "--epochs", 2)
    lists = recommended("run")
    _, shuffled = trained(log.sample(frac=1, random_state=0), "--epochs", 2)
    assert shuffled == in_order and recommended("run") == lists
    assert (in_order["rows"], in_order["events"]) == (200, 1000)
    assert in_order["recall@10"] == pytest.approx(10 / 195, abs=0.025)
    assert in_order["precision@10"] == pytest.approx(in_order["recall@10"] / 2)


def rebuys():
    draw = np.random.default_rng(0)
    staples = draw.integers(100, size=(100, 3))
    rows = [
        (f"u{user}", f"i{draw.choice(staples[user]) if draw.random() < 0.8 else draw.integers(100)}", day)
        for user in range(100)
        for day in pd.date_range(START, periods=14)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def test_repeats_are_recommended_where_users_come_back_and_exported_alike(tmp_path):
    log = rebuys()
    _, found = trained(log, "--epochs", 3)
    assert found["hr@10"] > 0.7 and found["most_frequent"]["hr@10"] > 0.7 > 0.4 > found["popularity"]["hr@10"]
    own = set(log.item_id[log.user_id == "u0"])
    assert recommended("run")["u0"][0] in own
    assert not own & set(recommended("run", "--no-repeats")["u0"])

    succeeds("export", "run", "--out", tmp_path / "model.pt2")
    model = trainpipe.load("run")
    requests = [
        {"user_id": "long", "history": list(log.item_id[:520])},
        {"user_id": "short", "history": ["i1"]},
    ]
    scores, _ = torch.export.load(tmp_path / "model.pt2").module()(
        torch.from_numpy(model.inputs(requests)["history"])
    )
    top = model.recommend(requests, k=100).to_pylist()
    items = model.events.items.to_pylist()
    exported = [scores[int(row["user_id"] == "short"), items.index(row["item_id"])] for row in top]
    np.testing.assert_allclose(exported, [row["score"] for row in top], atol=1e-4)


def test_without_repeats_they_are_misses_and_the_winning_rule_is_named():
    result, found = trained(rebuys(), "--no-repeats", "--epochs", 1)
    assert found["hr@10"] < 0.1 and f"{found['repeats']} of 100 held-out events repeat" in result.err
    assert "a simple rule beats the model: ranking by the user's most frequent items" in result.err
    assert len(recommended("walk", "-k", 99)["0000"]) == ITEMS - STEPS
    assert len(recommended("walk", "-k", 99, "--repeats")["0000"]) == ITEMS


def test_by_time_tomorrows_items_are_misses_and_the_reason_is_given():
    rows = [
        (f"u{day}-{user}", f"a{day}-{(user + step) % 6}", START + pd.Timedelta(days=day, minutes=step))
        for day in range(10)
        for user in range(12)
        for step in range(4)
    ]
    news = pd.DataFrame(rows, columns=COLUMNS)
    result, found = trained(news, "--epochs", 2)
    assert (found["rows"], found["unknown"], found["hr@10"]) == (48, 48, 0)
    assert "48 of 48 held-out events are of new items" in result.err
    _, found = trained(news, "--split", "last", "--epochs", 2)
    assert found["rows"] == 120 and found["hr@10"] > 0.5


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        (
            {"day": WALK.time.dt.minute // 4, "offset_ms": WALK.time.dt.minute % 4},
            ["--time", "day,offset_ms"],
        ),
        ({"timestamp": WALK.time.dt.minute + 1, "watch_time": 7 - WALK.time.dt.minute}, []),
        ({"Date": WALK.time.dt.date, "Time": WALK.time.dt.strftime("%I:%M %p")}, []),
    ],
    ids=["two columns", "small numbers", "a date and a time of day"],
)
def test_other_times_order_the_events_as_dates_do(columns, flags):
    log = WALK.drop(columns="time").assign(**columns)[::-1]
    _, found = trained(log, *flags)
    assert found == metrics(Path("walk"))["test"] and found["ndcg@10"] > 0.95
    assert "1,200 events were known" in succeeds("evaluate", "run", "log.csv").err


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"timestamp": WALK.time.dt.minute}, "is not a number"),
        ({"date": WALK.time.dt.date, "time": WALK.time.dt.time}, "is not a time of day"),
    ],
)
def test_one_bad_time_is_reported_and_does_not_hide_its_column(columns, problem):
    log = WALK.drop(columns="time").assign(**columns).astype(str)
    log.iloc[7, -1] = "#DIV/0!"
    assert f"line 9, column '{log.columns[-1]}': '#DIV/0!' {problem}" in fails("train", saved(log), *UI)


@pytest.mark.parametrize("nobody", ["", "NA", "NULL"])
def test_rows_with_no_user_are_skipped_and_counted(nobody):
    log = WALK.assign(user_id=WALK.user_id.where(WALK.user_id < "0100", nobody))
    result = succeeds("inspect", saved(log), *UI, "--json")
    schema = json.loads(result.out)
    assert "200 rows have no user, and were skipped" in schema["notes"]
    assert schema["columns"][0]["distinct"] == 100
    assert len(recommended("walk", "--users", "log.csv")) == 100


def test_a_file_with_a_user_on_each_line_needs_no_flag():
    lines = [
        f"{user} " + " ".join(str(user % 9 + step) for step in range(4 + user % 3)) for user in range(30)
    ]
    Path("lines.txt").write_text("\r\n".join(lines))
    result = succeeds("train", "lines.txt", *SMALL, "--epochs", 1, "--out", "run", "--overwrite")
    assert result.number("held-out rows") == 30 and history("run", "10") == ["1", "2", "3", "4", "5"]
    # Lines of one length may as well be a table.
    Path("lines.txt").write_text("".join(f"{user},7,8,9,{user + 10}\n" for user in range(30)))
    assert "add --separator sequences" in fails("train", "lines.txt")
    assert "120 rows" in succeeds("inspect", "lines.txt", "--separator", "sequences").out


def test_the_saved_model_has_trained_on_the_newest_events():
    launch = walk([STEPS], day=1).assign(item_id="launch")[:100]
    _, found = trained(pd.concat([WALK, launch]))
    assert found["unknown"] == 100
    lists = recommended("run", "-k", 5)
    assert all("launch" in lists[f"{user:04}"] for user in range(100, USERS))


@pytest.mark.parametrize(("split", "newest"), [("time", [USERS, USERS]), ("last", [None, None])])
def test_only_by_time_a_refit_ends_with_the_added_events_alone(monkeypatch, split, newest):
    refits = []
    monkeypatch.setattr("trainpipe.job.training.rank.refit", lambda _, loaders, *__: refits.append(loaders))
    trained(WALK, "--split", split, "--epochs", 1)
    assert [each.together.targets for each in refits] == [USERS * (STEPS - 2), USERS * (STEPS - 1)]
    assert [each.newest and each.newest.targets for each in refits] == newest


@pytest.mark.parametrize(("steps", "tested"), [(2, range(5, 25)), (3, [USERS])])
def test_sessions_without_times_train_however_short_they_are(steps, tested):
    _, found = trained(walk(range(steps)).drop(columns="time"))
    assert found["rows"] in tested and found["hr@10"] > 0.9


def next_day(others):
    """One event for each user. Every fourth walks on, and the rest take these items."""
    day = walk([STEPS], day=1)
    return day.assign(item_id=day.item_id.where(day.index % 4 == 0, others))


@pytest.mark.parametrize("timed", [True, False])
def test_evaluate_and_recommend_take_a_repeat_for_a_new_event(timed):
    day = next_day(walk([0]).item_id)
    file = saved(day if timed else day.drop(columns="time"))
    found = trainpipe.load("walk").evaluate(file)
    assert (found["rows"], found["repeats"], found["hr@10"]) == (USERS, 90, 0.25)
    again = trainpipe.load("walk").recommend({"user_id": "new", "history": [*history("walk", "0001"), "001"]})
    assert recommended("walk", "--users", file)["0001"] == again["item_id"].to_pylist()
    assert again["item_id"].to_pylist() != recommended("walk")["0001"]


def test_evaluate_counts_unknown_items_as_misses():
    found = trainpipe.load("walk").evaluate(saved(next_day("new")))
    assert (found["rows"], found["unknown"], found["hr@10"]) == (USERS, 90, 0.25)


def test_two_towers_recommend_items_that_have_only_columns():
    trained(WALK, "--model", "two-tower", "--join", "items.csv")
    # Items 040 to 043 stand on the shelf of 000 to 003, which user 30 comes to next, and 044 on another.
    new = [item for item in recommended("run", "-k", 45)["0030"] if item >= "040"]
    assert sorted(new[:4]) == ["040", "041", "042", "043"] and new[0] in recommended("run")["0030"]
    assert all(int(item) % 2 for item in recommended("run", "--where", "in_stock")["0030"])
    Path("fresh.csv").write_text("item_id,shelf,in_stock\n099,s0,1\n040,s0,0\n")
    assert recommended("run", "--join", "fresh.csv", "--where", "in_stock")["0030"] == ["099"]


def test_lists_and_conditions_filter_the_ranking_and_keep_its_order():
    whole = recommended("walk", "-k", 99)["0000"]
    Path("allow.txt").write_text("011\n012\n013\n015\n003\n7\n")
    Path("block.csv").write_text("Item ID,why\n013,recalled\n")
    flags = ["--allow", "allow.txt", "--block", "block.csv", "--where", "in_stock"]
    assert recommended("walk", *flags)["0000"] == [item for item in whole if item in ("011", "015")]
    assert (
        "1 of the 6 allowed items are not in the run's catalogue" in succeeds("recommend", "walk", *flags).err
    )
    stranger = trainpipe.load("walk").recommend(["nobody"], where="shelf==s1", block=["004"])
    assert sorted(stranger["item_id"].to_pylist()) == ["005", "006", "007"]


def test_the_report_has_the_rules_the_coverage_and_some_users():
    text = "".join(Page(Path("walk/report.html")).text)
    assert "Rule: item-to-item co-occurrence" in text and "100.0% of the catalogue" in text
    assert ", ".join(history("walk", "0012")) in text and ", ".join(recommended("walk")["0012"]) in text


def test_init_adds_only_the_events_that_are_new():
    result, found = trained(pd.concat([WALK, walk(range(STEPS, 14), day=1)]), "--init", "walk", "--epochs", 1)
    assert "1,200 events were known" in result.err
    assert len(trainpipe.load("run").events.sequence) == USERS * 14 and found["rows"] == USERS
    assert "nothing is new" in fails("train", "walk.csv", "--init", "walk")


def test_init_merges_older_events_by_time():
    _, found = trained(walk(range(20, 24), day=-30), "--init", "walk", "--epochs", 1)
    assert history("run", "0000") == [f"{item:03}" for item in (*range(20, 24), *range(STEPS))]
    assert found["rows"] == USERS


def test_init_warns_of_ids_that_lost_their_zeros():
    day = walk(range(STEPS, 14), day=1).astype({"user_id": int})
    result, _ = trained(day, "--init", "walk", "--epochs", 1)
    assert "changed data: 120 of the 120 ids in column 'user_id' are known ones in another" in result.err


@pytest.mark.parametrize(("events", "split"), [(1, "time"), (2, "time"), (2, "last")])
def test_init_trains_on_a_day_with_few_events_a_user(events, split):
    _, found = trained(walk(range(STEPS, STEPS + events), day=1), "--init", "walk", "--split", split)
    assert found["rows"] == USERS and found["ndcg@10"] > 0.9
    assert recommended("run")["0000"][0] == f"{STEPS + events:03}"


def test_a_finished_run_resumes_to_the_same_model():
    trained(WALK, "--epochs", 2)
    expected = recommended("run"), metrics(Path("run"))
    trained(WALK, "--epochs", 1)
    succeeds("train", "--out", "run", "--resume", "--epochs", 2)
    assert (recommended("run"), metrics(Path("run"))) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train walk.csv --user user_id --item item_id --split random", "--split is time or last"),
        (
            "train walk.csv --user user_id --item item_id --split time --ignore time",
            "needs a column of times",
        ),
        ("train walk.csv --split last", "without --user and --item"),
        ("train walk.csv --repeats", "needs --user and --item"),
        ("recommend walk --where colour", "no column 'colour'"),
        ("recommend walk --where in_stock>5", "none of the 40 items passes"),
        ("recommend walk --label clicked", "ranks the next item"),
    ],
)
def test_no_flag_is_ignored(line, message):
    assert message in fails(*line.split())
