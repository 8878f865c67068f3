"""Synthetic hourly files, and ways to follow them and to see what a run has trained on."""

import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from batches.values.ids import hash_text
from tests.trainpipe.cli.conftest import succeeds
from trainpipe import checkpoint
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import build_model

AT_ONCE = ["--follow", "--settle", 0, "--max-wait", 0]
# No request reaches min_count, so its table counts how often each row has trained.
COUNTING = 'min_count = 3\ncategorical = ["request"]\ndim = 4\nhidden = [8]\nbatch_size = 64\n'


def hour(number, rows=200):
    """Even items are liked. Each hour has ten users that no earlier one had."""
    random = np.random.default_rng(number)
    items = random.integers(0, 20, rows)
    columns = {
        "request": [f"r{number}-{row}" for row in range(rows)],
        "user": [f"u{user}" for user in random.integers(0, 20 + 10 * number, rows)],
        "item": [f"i{item}" for item in items],
        "price": random.normal(10, 2, rows).round(2),
        "clicked": (random.random(rows) < np.where(items % 2, 0.15, 0.85)).astype(int),
    }
    return pa.table(columns)


def text_of(table):
    text = io.BytesIO()
    csv.write_csv(table, text)
    return text.getvalue()


def write_hours(numbers, folder="hours", rows=200):
    Path(folder).mkdir(exist_ok=True)
    for number in numbers:
        Path(folder, f"{number}.csv").write_bytes(text_of(hour(number, rows)))


def arguments(*flags, folder="hours", out="run"):
    Path("counting.toml").write_text(COUNTING)
    return ["train", folder, "--config", "counting.toml", "--out", out, *AT_ONCE, *flags]


def follow(*flags, **places):
    """Train on the files that are there, and end."""
    return succeeds(*arguments(*flags, **places))


def metrics(run="run"):
    return json.loads(RunFolder(run).metrics.read_text())


def published_model(run="run"):
    """The run's newest weights in a plain model with mapped tables."""
    folder = RunFolder(run)
    model = build_model(folder.read_schema(), folder.read_settings()[0])
    checkpoint.refresh(model, folder.checkpoints)
    return model


def times_trained(run="run"):
    """How often the model has trained on each request, by the request's hash."""
    state = published_model(run).state_dict()
    (prefix,) = [name.removesuffix("waiting_ids") for name in state if name.endswith("request.waiting_ids")]
    assert not len(state[f"{prefix}ids"])
    ids = state[f"{prefix}waiting_ids"].tolist()
    return dict(zip(ids, state[f"{prefix}waiting_count"].tolist(), strict=True))


def once_each(*tables):
    hashes = hash_text(pa.concat_tables(tables)["request"].combine_chunks())
    return dict(Counter(hashes.view(np.int64).tolist()))
