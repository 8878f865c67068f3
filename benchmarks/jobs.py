"""The figures of docs/tasks.md, docs/next-item.md, docs/serving.md and docs/continuous.md, on real data.

    .venv/bin/python -m benchmarks.jobs [--data ../shared/data] [NAME ...]

It prints each command before its results. `ml-1m` takes half an hour, and runs only if it is named.
"""

import argparse
import contextlib
import io
import json
import shlex
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import log_loss, roc_auc_score

import trainpipe
from trainpipe import cli
from trainpipe.job.reporting.describe import PARTS, RULES

ATOMIC = "ml-100k/atomic/ml-100k"
JOINS = f"--join data/{ATOMIC}.user --join data/{ATOMIC}.item"
EVENTS = "--user user_id --item item_id"
RANKING = ["hr@10", "ndcg@10", "precision@10", "recall@10", "mrr"]


def run(line: str) -> None:
    print(f"$ trainpipe {line}", flush=True)
    log = io.StringIO()
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            cli.main(shlex.split(line))
    except SystemExit as ending:
        if ending.code:
            raise SystemExit(log.getvalue()) from None


def train(line: str, out: str, keys: list[str]) -> dict[str, Any]:
    """Prints `keys` of the test's results, for each task."""
    wall, cpu = time.perf_counter(), time.process_time()
    run(f"train {line} --out {out} --overwrite")
    metrics = json.loads(Path(out, "metrics.json").read_text())
    test = metrics["test"]
    parts = test.get("tasks", {"model": test}) | rules_and_parts(test)
    for name, results in parts.items():
        print(f"  {name}:", *(f"{key} {results[key]:.4f}" for key in keys))
    best = metrics["validation"]
    print(f"  epoch {best['epoch']} validated at", *(f"{key} {best[key]:.4f}" for key in keys if key in best))
    print(f"  {time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU", flush=True)
    return dict(test)


def rules_and_parts(results: dict[str, Any]) -> dict[str, Any]:
    """Return the results of the simple rules, and the model's on parts of the baskets, if there are any."""
    return {name: results[name] for name in (*RULES, *PARTS) if name in results}


def ratings() -> None:
    train(f"data/{ATOMIC}.inter --label rating --split tenth", "run", ["rmse", "mae"])
    train(f"data/{ATOMIC}.inter --label rating {JOINS} --split tenth", "run", ["rmse", "mae"])


def census() -> None:
    train(
        "data/census/census.csv.gz --label high_income --label never_married --split tenth",
        "run",
        ["auc", "logloss"],
    )


def atomic_events() -> pd.DataFrame:
    events = pd.read_csv(f"data/{ATOMIC}.inter", sep="\t").rename(columns=lambda name: name.partition(":")[0])
    return events.sort_values("timestamp", kind="stable").reset_index(drop=True)


def history() -> None:
    """Each row's history is the last 50 films that its user had rated 4 or 5. No user id is given."""
    events, liked, histories = atomic_events(), {}, []
    for user, item, rating in events[["user_id", "item_id", "rating"]].itertuples(index=False):
        histories.append("|".join(liked.setdefault(user, [])[-50:]))
        liked[user] += [str(item)] * (rating >= 4)
    events.assign(liked=histories)[["item_id", "rating", "liked"]].to_csv("histories.csv", index=False)
    for split in ("tenth", "time"):
        for flag in ("--ignore liked", "--list liked", "--history liked:item_id"):
            train(f"histories.csv --label 'rating>=4' --split {split} {flag}", "run", ["auc", "logloss"])


def next_item() -> None:
    """Published figures take the ratings of one second in the file's order, as a run without times does."""
    atomic_events()[["user_id", "item_id"]].to_csv("in-order.csv", index=False)
    train(f"in-order.csv {EVENTS}", "run", RANKING)
    train(f"in-order.csv {EVENTS} --model two-tower {JOINS}", "run", RANKING)
    train(f"data/{ATOMIC}.inter {EVENTS}", "run", RANKING)


def beauty() -> None:
    train("data/amazon-beauty/Beauty.txt.xz", "run", RANKING)


def retail() -> None:
    """Train on January to March, and compare each customer's top 10 with their first basket of April."""
    lines = pd.read_csv("data/online-retail/2011-01-to-04.csv.xz", dtype=str)
    lines = lines[lines["CustomerID"].notna() & ~lines["InvoiceNo"].str.startswith("C")]
    past = lines[lines["InvoiceDate"] < "2011-04"]
    past.to_csv("past.csv", index=False)
    train("past.csv --user CustomerID --item StockCode", "run", RANKING)

    april = lines[(lines["InvoiceDate"] >= "2011-04") & lines["CustomerID"].isin(past["CustomerID"])]
    april = april[april["InvoiceDate"] == april.groupby("CustomerID")["InvoiceDate"].transform("min")]
    model = trainpipe.load("run")
    found = model.evaluate(april)
    for name, results in ({"model": found} | rules_and_parts(found)).items():
        print(f"  April, {name}:", results["rows"], *(f"{key} {results[key]:.4f}" for key in RANKING))

    # The written recommendations are scored here too, without the product's metrics.
    top = model.recommend().to_pandas()
    top["CustomerID"] += ".0"  # The file has its customers as pandas writes floats.
    hits = top.merge(april.drop_duplicates(["CustomerID", "StockCode"]), on=["CustomerID", "StockCode"])
    print(f"  April, as written: precision@10 {len(hits) / 10 / april['CustomerID'].nunique():.4f}")


def ml_1m() -> None:
    config = Path(__file__).resolve().parents[1] / "docs/ml-1m.toml"
    train(f"data/ml-1m/events.parquet --config {config}", "run", RANKING)


def tomorrow() -> None:
    """The first 80% of the ratings are yesterday's, the next 15% today's, and the last 5% tomorrow's."""
    events = atomic_events().drop(columns="timestamp")
    for name, part in (
        ("yesterday", events[:80_000]),
        ("today", events[80_000:95_000]),
        ("tomorrow", events[95_000:]),
    ):
        part.to_csv(f"{name}.csv", index=False)
    job = f"--label 'rating>=4' {JOINS} --test tomorrow.csv"
    train(f"yesterday.csv {job}", "yesterday", ["auc", "logloss"])
    train(f"today.csv {job}", "alone", ["auc", "logloss"])

    Path("hours").mkdir()
    for hour, first in enumerate(range(80_000, 95_000, 1000)):
        events[first : first + 1000].to_csv(f"hours/{hour}.csv", index=False)
    for seed in range(5):
        train(f"today.csv --init yesterday --test tomorrow.csv --seed {seed}", "next", ["auc", "logloss"])
        run(f"train hours --follow --init yesterday --out live --overwrite --max-wait 0 --seed {seed}")
        results = trainpipe.load("live").evaluate("tomorrow.csv")
        print(f"  model: auc {results['auc']:.4f} logloss {results['logloss']:.4f}", flush=True)


def serving() -> None:
    """One request at a time from each test row, in CPU time; and the exported models on all of them."""
    import onnxruntime

    ids = [f"C{index}" for index in range(1, 27)]
    columns = ["label", *(f"I{index}" for index in range(1, 14)), *ids]
    criteo = pd.read_csv("data/criteo/train-10k.txt", sep="\t", names=columns, dtype=dict.fromkeys(ids, str))
    movielens = pd.read_csv("data/ml-100k/test.csv", dtype={"zip": str})
    for job, rows, label in (
        ("data/ml-100k/train.csv --label liked --test data/ml-100k/test.csv", movielens, "liked"),
        ("data/criteo/train-10k.txt --split tenth", criteo[9::10], "label"),
    ):
        train(job, "run", ["auc", "logloss"])
        model, requests = trainpipe.load("run"), rows.to_dict("records")
        model.predict(requests[0])
        start = time.process_time()
        for request in requests[:1000]:
            model.predict(request)
        print(f"  one request: {time.process_time() - start:.3f} ms of CPU")
        with warnings.catch_warnings(action="ignore"):
            expected = model.predict(rows)
        for flag in ("", "--int8"):
            run(f"export run --out model.onnx {flag}")
            (scores,) = onnxruntime.InferenceSession("model.onnx").run(None, model.inputs(requests))
            size, error = Path("model.onnx").stat().st_size, np.abs(scores - expected).max()
            auc, loss = roc_auc_score(rows[label], scores), log_loss(rows[label], scores)
            print(f"  {size / 1e3:.0f} kB, auc {auc:.5f} logloss {loss:.5f}, off by at most {error:.1e}")


CASES: dict[str, Callable[[], None]] = {
    case.__name__.replace("_", "-"): case
    for case in (ratings, census, history, next_item, beauty, retail, tomorrow, serving, ml_1m)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared/data")
    arguments = parser.parse_args()
    print(f"threads: {torch.get_num_threads()}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data").symlink_to(arguments.data.resolve())
        with contextlib.chdir(folder):
            for name in arguments.names or list(CASES)[:-1]:
                CASES[name]()


if __name__ == "__main__":
    main()
