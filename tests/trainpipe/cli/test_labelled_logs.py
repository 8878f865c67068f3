"""Click and rating models on logs as shops have them: leaks, counts, overlapping days and the top k."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainpipe
from batches import infer_schema
from tests.trainpipe.cli.conftest import fails, succeeds
from tests.trainpipe.cli.test_train import metrics

ROWS = 1500


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def draw():
    return np.random.default_rng(0)


def saved(frame, name="log.csv"):
    pd.DataFrame(frame).to_csv(name, index=False)
    return name


def test_a_leak_into_any_label_is_named(draw):
    bought = draw.random(ROWS) < 0.15
    seconds = draw.exponential(20, ROWS)
    stars = draw.integers(1, 6, ROWS)
    log = {
        "clicked": draw.random(ROWS) < 0.5,
        "bought": bought,
        "seconds": seconds,
        "stars": stars,
        "order_value": bought * draw.uniform(5, 90, ROWS),
        "play_ms": seconds * 1000 + draw.integers(50, size=ROWS),
        "verdict": np.array(["bad", "poor", "fair", "good", "fine"])[stars - 1],
        "mean_seconds": seconds + draw.normal(0, 10, ROWS),
        "session_id": draw.integers(ROWS // 2, size=ROWS),
    }
    warnings = infer_schema(pd.DataFrame(log), ["clicked", "bought", "seconds", "stars"]).warnings
    assert [text.partition(":")[0] for text in warnings] == [
        f"a likely leak in column '{column}', for the label '{label}'"
        for column, label in [("order_value", "bought"), ("play_ms", "seconds"), ("verdict", "stars")]
    ]


@pytest.mark.parametrize("leaks", [True, False])
def test_a_history_that_holds_its_rows_own_click_is_named(draw, leaks):
    item = draw.integers(60, size=ROWS)
    clicked = draw.random(ROWS) < 0.4
    holds = clicked if leaks else draw.random(ROWS) < np.where(clicked, 0.6, 0.2)
    seen = [
        f"i{draw.integers(60, 99)}" + f"|i{own}" * int(held) for own, held in zip(item, holds, strict=True)
    ]
    log = pd.DataFrame({"item_id": [f"i{own}" for own in item], "seen": seen, "clicked": clicked})
    warnings = infer_schema(log, histories={"seen": "item_id"}).warnings
    assert ["the history holds the row's own item" in text for text in warnings] == [True] * leaks


def test_counts_are_learned_by_their_own_loss_and_never_negative(draw):
    user, item = draw.integers(30, size=(2, ROWS))
    rates = np.exp(1.2 * draw.normal(size=30)[user] + 1.2 * draw.normal(size=30)[item])
    log = pd.DataFrame({"user_id": user, "item_id": item, "plays": draw.poisson(rates)})
    result = succeeds(
        "train", saved(log), "--label", "plays", "--batch-size", 64, "--epochs", 4, "--out", "run"
    )
    model = trainpipe.load("run")
    scores = model.predict(log)
    assert "Poisson" in result.err and scores.min() > 0
    assert np.corrcoef(np.log(scores), np.log(rates))[0, 1] > 0.9
    assert model.predict(log[:5].to_dict("records")) == pytest.approx(scores[:5], rel=1e-4)
    assert model.evaluate(log)["mae"] == pytest.approx(np.abs(scores - log.plays).mean(), rel=1e-4)
    assert infer_schema(log.assign(plays=draw.integers(1, 6, ROWS)), "plays").targets[0].kind == "regression"


def test_whole_numbers_that_are_mostly_one_value_are_an_amount(draw):
    gap = np.where(draw.random(20_000) < 0.8, -1, draw.integers(1, 300, 20_000))
    chance = 1 / (1 + np.exp(-0.6 * draw.normal(size=300)[gap] * (gap > 0)))
    schema = infer_schema(pd.DataFrame({"gap": gap, "label": draw.random(20_000) < chance}))
    assert schema["gap"].kind == "numeric"


def test_init_never_tests_on_rows_that_any_earlier_run_trained_on(draw):
    coin_flips = pd.DataFrame(draw.integers(400, size=(2600, 3)), columns=["user_id", "item_id", "shop_id"])
    coin_flips["clicked"] = draw.integers(2, size=2600)
    by_heart = ["--validation", 0, "--epochs", 3, "--batch-size", 100]
    succeeds("train", saved(coin_flips[:1000], "monday.csv"), *by_heart, "--out", "monday")
    succeeds("train", saved(coin_flips[1000:1500], "tuesday.csv"), "--init", "monday", "--out", "tuesday")
    untrained = metrics(Path("monday"))["test"]["rows"] + metrics(Path("tuesday"))["test"]["rows"]

    held_out = ["--test", saved(coin_flips[:1500].sample(frac=1, random_state=0), "test.csv"), "--epochs", 1]
    result = succeeds("train", saved(coin_flips[1500:]), "--init", "tuesday", *held_out, "--out", "later")
    assert (
        result.number("held-out rows") == untrained
        and f"{1500 - untrained:,} rows are not held out" in result.err
    )

    result = succeeds("train", saved(coin_flips[150:]), "--init", "tuesday", "--out", "window")
    found = metrics(Path("window"))["test"]
    assert 100 < found["rows"] < 150 and found["auc"] == pytest.approx(0.5, abs=0.12)
    succeeds("train", "--resume", "--out", "window")
    assert metrics(Path("window"))["test"] == found


def test_init_notices_a_retry_and_respelled_ids_but_not_rows_that_are_equal_by_chance(draw):
    def day():
        return pd.DataFrame({"item_id": draw.integers(9, size=500), "clicked": draw.integers(2, size=500)})

    succeeds("train", saved(day(), "monday.csv"), "--epochs", 1, "--out", "monday")
    assert "nothing is new" in succeeds("train", "monday.csv", "--init", "monday").err
    result = succeeds("train", saved(day()), "--init", "monday")
    assert result.number("held-out rows") == metrics(Path("monday"))["test"]["rows"]
    assert "changed data" not in result.err
    respelled = day().assign(item_id=lambda rows: "0" + rows.item_id.astype(str))
    assert "changed data: all of the ids" in succeeds("train", saved(respelled), "--init", "monday").err


def test_by_time_the_rows_just_before_the_test_train_too(draw):
    """Other items are sold in the last fifth of the time, of which the first half validates."""
    late = np.arange(ROWS) >= 0.8 * ROWS
    item = draw.integers(20, size=ROWS) + 20 * late
    log = pd.DataFrame({"item_id": item, "clicked": draw.random(ROWS) < np.where(item % 2, 0.85, 0.15)})
    log["day"], log["second"] = np.divmod(np.arange(ROWS), 100)
    flags = ["--split", "time", "--time", "day,second", "--ignore", "day,second", "--batch-size", 100]
    file = saved(log.sample(frac=1, random_state=0))
    result = succeeds("train", file, *flags, "--epochs", 2)
    assert result.number("held-out rows") == 150 and result.number("AUC") > 0.8
    assert succeeds("train", file, *flags, "--epochs", 2, "--no-refit").number("AUC") < 0.7


def test_a_rating_model_gives_each_users_best_unseen_items(draw):
    pairs = draw.choice(20 * 30, 300, replace=False)
    log = pd.DataFrame({"user_id": [f"u{n}" for n in pairs // 30], "item_id": [f"i{n}" for n in pairs % 30]})
    log["device"] = draw.choice(["phone", "desk"], 300)
    # The first rows have a few items at an older discount.
    log["discount"] = pairs % 30 / 100 + 0.5 * (np.arange(300) < 3)
    log["rating"] = 1 + pairs % 30 % 5
    saved({"item_id": [f"i{n}" for n in range(30)], "price": np.arange(30) + 0.5}, "items.csv")
    succeeds("train", saved(log), "--label", "rating", "--join", "items.csv", "--epochs", 1, "--out", "run")

    model = trainpipe.load("run")
    unseen = [f"i{n}" for n in range(20) if f"i{n}" not in set(log.item_id[log.user_id == "u3"])]
    users = pd.DataFrame({"user_id": ["u3"], "device": ["desk"]})
    scores = model.predict(
        [
            {"user_id": "u3", "item_id": item, "device": "desk", "discount": int(item[1:]) / 100}
            for item in unseen
        ]
    )
    top = model.recommend(users, k=4, where="price<20")
    assert top["item_id"].to_pylist() == [unseen[place] for place in np.argsort(-scores)[:4]]
    assert top["score"].to_pylist() == pytest.approx(np.sort(scores)[:-5:-1], abs=1e-5)

    result = succeeds("recommend", "run", "-k", 2)
    assert len(result.out.splitlines()) == 1 + 2 * 20 and "'device' describe" in result.err
    result = succeeds("recommend", "run", "--users", saved({"user_id": ["stranger"]}, "users.csv"))
    assert result.out.count("popularity") == 10
    Path("log.csv").rename("moved.csv")
    assert "--log" in fails("recommend", "run")
    assert len(succeeds("recommend", "run", "--log", "moved.csv").out.splitlines()) > 100
