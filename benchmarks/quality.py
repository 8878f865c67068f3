"""The quality table of docs/cli.md: `trainpipe train` beside LightGBM's defaults, on the same test rows.

    pip install lightgbm
    .venv/bin/python -m benchmarks.quality [--data ../shared/data] [NAME ...]

LightGBM trains on all the other rows, with ids as its categorical features and a flag for each genre.
trainpipe keeps a tenth of them for validation, and by time then trains on those too.
Both are scored by `ClickMetrics`.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_classification

from trainpipe import cli
from trainpipe.metrics import ClickMetrics

SYNTHETIC_ROWS, SEED = 20_000, 1
EARLIER_ENDS = (60_000, 70_000, 80_000, 90_000)


def criteo(data: Path) -> pd.DataFrame:
    ids = [f"C{index}" for index in range(1, 27)]
    names = ["label", *(f"I{index}" for index in range(1, 14)), *ids]
    return pd.read_csv(data / "criteo/train-10k.txt", sep="\t", names=names, dtype=dict.fromkeys(ids, str))


def movielens(data: Path, with_time: bool = False) -> pd.DataFrame:
    def table(ending: str) -> pd.DataFrame:
        frame = pd.read_csv(data / f"ml-100k/atomic/ml-100k.{ending}", sep="\t", dtype=str)
        return frame.rename(columns=lambda name: name.partition(":")[0])

    rows = table("inter").merge(table("user"), how="left").merge(table("item"), how="left")
    rows["label"] = (rows["rating"].astype(float) >= 4).astype(int)
    rows["age"], rows["year"] = rows["age"].astype(int), pd.to_numeric(rows["release_year"], errors="coerce")
    rows["genres"], rows["timestamp"] = rows["class"].str.replace(" ", "|"), rows["timestamp"].astype(int)
    rows = rows.drop(columns=["rating", "movie_title", "release_year", "class"])
    return rows.sort_values("timestamp", kind="stable") if with_time else rows.drop(columns="timestamp")


def first_ratings(data: Path, rows: int) -> pd.DataFrame:
    """The log as it stood earlier. One cut in time tests on few users, so several cuts tell more."""
    return movielens(data, with_time=True)[:rows]


def census(data: Path, amounts_only: bool = False) -> pd.DataFrame:
    rows = pd.read_csv(data / "census/census.csv.gz", keep_default_na=False)
    rows = rows.rename(columns={"high_income": "label"}).drop(columns="never_married")
    amounts = ["age", "wage_per_hour", "capital_gains", "capital_losses", "dividends", "weeks_worked"]
    return rows[["label", *amounts]] if amounts_only else rows


def counts(_: Path) -> pd.DataFrame:
    """Skewed whole numbers with a ratio, a threshold, a conjunction and a wave; two columns are noise."""
    draw = np.random.default_rng(SEED)
    values = draw.lognormal(5, 1.5, (SYNTHETIC_ROWS, 8)).astype(int)
    a, b, c, d, e, f = (np.log1p(values) - 5).T[:6]
    logits = 1.2 * (a - b) + 2 * ((c > 0) & (d > 0)) - 1.5 * (e > 1) + np.sin(2 * f) - 1
    labels = draw.random(SYNTHETIC_ROWS) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame(values).add_prefix("f").assign(label=labels.astype(int))


def clusters(_: Path) -> pd.DataFrame:
    options = {"n_informative": 8, "n_clusters_per_class": 4, "flip_y": 0.05, "random_state": SEED}
    values, labels = make_classification(SYNTHETIC_ROWS, 20, **options)
    return pd.DataFrame(values.round(4)).add_prefix("f").assign(label=labels)


# Each table, and its split.
CASES: dict[str, tuple[Callable[[Path], pd.DataFrame], str]] = {
    "movielens": (movielens, "tenth"),
    "movielens-by-time": (lambda data: movielens(data, with_time=True), "time"),
    **{f"movielens-first-{rows}": (partial(first_ratings, rows=rows), "time") for rows in EARLIER_ENDS},
    "criteo": (criteo, "tenth"),
    "census": (census, "tenth"),
    "census-amounts": (lambda data: census(data, amounts_only=True), "tenth"),
    "counts": (counts, "tenth"),
    "clusters": (clusters, "tenth"),
}


def with_trainpipe(rows: pd.DataFrame, split: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        rows.to_csv(f"{folder}/rows.csv", index=False)
        quiet = contextlib.redirect_stdout(io.StringIO())
        with quiet, contextlib.suppress(SystemExit):
            cli.main(["train", f"{folder}/rows.csv", "--split", split, "--out", f"{folder}/run"])
        return json.loads(Path(folder, "run/metrics.json").read_text())["test"]


def with_lightgbm(rows: pd.DataFrame, test: np.ndarray) -> dict[str, Any]:
    import lightgbm

    features, labels = rows.drop(columns="label"), rows["label"].to_numpy()
    if "genres" in features:
        features = features.join(features.pop("genres").str.get_dummies("|"))
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    options = {"objective": "binary", "verbose": -1, "num_threads": 1}
    model = lightgbm.train(options, lightgbm.Dataset(features[~test], labels[~test]))
    metrics = ClickMetrics()
    metrics.update(torch.tensor(model.predict(features[test], raw_score=True)), torch.tensor(labels[test]))
    return metrics.compute()


def cells(results: dict[str, Any]) -> str:
    low, high = results["auc_interval"]
    return f"{results['auc']:.4f} ({low:.3f} to {high:.3f}) | {results['logloss']:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    arguments = parser.parse_args()
    for name in arguments.names or CASES:
        make, split = CASES[name]
        rows = make(arguments.data)
        ours, numbers = with_trainpipe(rows, split), np.arange(len(rows))
        test = numbers % 10 == 9 if split == "tenth" else numbers >= len(rows) - ours["rows"]
        print(f"| {name} | {split} | {cells(ours)} | {cells(with_lightgbm(rows, test))} |", flush=True)


if __name__ == "__main__":
    main()
