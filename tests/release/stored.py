"""This module writes a sample of everything that a release stores, and what the release did with each.

All data is synthetic. To pin a release, check it out and run

    python -m tests.release.stored tests/release/stored-COMMIT.zip

An archive is never written again. tests/release/test_stored.py opens it with today's code.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pyarrow import csv
from safetensors.torch import save_file

import trainpipe
from batches import ClickLoader, Jagged, Schema, infer_schema
from tests import shop
from tests.trainpipe.cli.conftest import succeeds
from trainpipe import Table, TableOptimizer, checkpoint
from trainpipe.testing import run_ranks

SMALL = "hidden = [8]\nhistory_length = 6\nblocks = 1\nexperts = 2\n"
COMMON_FLAGS = "--config small.toml --dim 4 --batch-size 64 --epochs 1"
JOINS = "--join users.csv --join items.csv"
RUNS = {
    "clicks": "log.csv --label clicked --ignore rating,bought --table-ids map --ranks 2",
    "ratings": f"log.csv --label rating --ignore clicked,bought --history seen:item_id {JOINS}",
    "tasks": "log.csv --label clicked --label bought --ignore rating --table-dtype bfloat16 --cache 1MB",
    "sasrec": "events.csv --user user_id --item item_id",
    "two-tower": f"events.csv --user user_id --item item_id --model two-tower {JOINS}",
}
NEXT_ITEM_RUNS = ("sasrec", "two-tower")
REQUESTS = [
    {"user_id": "u7", "item_id": "012", "seen": ["003", "041"], "history": ["010", "012"]},
    {"user_id": "stranger", "item_id": "999", "seen": [], "history": ["059"]},
]

# The cache is too small for the table "lazy", so its rows are initialised on first use.
CACHE = trainpipe.Cache(8000)
PLAN = {"index": "column_wise", "hashed": "row_wise", "mapped": "row_wise", "narrow": "table_wise"}
OPTIMIZERS = {
    "index": TableOptimizer("adam", 0.1),
    "hashed": TableOptimizer("adagrad", 0.1, eps=1e-3),
    "mapped": TableOptimizer("adamw", 0.1, eps=1e-3),
    "narrow": TableOptimizer("sgd", 0.1),
    "lazy": TableOptimizer("rowwise_adagrad", 0.1, eps=1e-3),
}


class EveryKind(torch.nn.Module):
    """This model has one table of each kind."""

    def __init__(self):
        super().__init__()
        tables = [
            Table("index", 12, 8),
            Table("hashed", 9, 4, ids="hash"),
            Table("mapped", 10, 4, ids="map", min_count=2),
            Table("narrow", 12, 4, dtype=torch.bfloat16),
        ]
        self.bags = trainpipe.EmbeddingBags(tables)
        self.large = trainpipe.EmbeddingBags([Table("lazy", 600, 4)], device="meta")
        self.head = torch.nn.Linear(24, 1)

    def forward(self, ids):
        vectors = torch.cat([self.bags(ids).values(), self.large(ids).values()], 1)
        return (self.head(vectors) - 1).square().mean(), None


def start(seed, plan=None):
    torch.manual_seed(seed)
    model = trainpipe.shard(EveryKind(), "cpu", OPTIMIZERS, plan, cache=CACHE)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return trainpipe.TrainPipelineSparseDist(model, optimizer, "cpu")


def train(pipeline, steps):
    """Train on these global batches, of which each rank takes an equal share."""
    for step in steps:
        draw = np.random.default_rng(step)
        ids = {name: draw.integers(12, size=(6, 2)) for name in OPTIMIZERS}
        ids["mapped"] = (ids["mapped"] - 3) * 2**40
        share = slice(pipeline.rank, None, pipeline.world_size)
        pipeline.progress([Jagged.from_lists({name: bags[share].tolist() for name, bags in ids.items()})])


def vectors(model):
    """Return what the tables answer for every id that `train` uses, and for some that it does not."""
    ids = {name: [[row] for row in range(12)] for name in OPTIMIZERS}
    ids["mapped"] = [[(row - 3) * 2**40] for row in range(12)]
    ids["lazy"] = [[row * 2] for row in range(12)]
    jagged = Jagged.from_lists(ids)
    with torch.no_grad():
        return {"bags": model.bags(jagged).values(), "large": model.large(jagged).values()}


def write_checkpoint():
    pipeline = start(seed=0, plan=PLAN)
    train(pipeline, range(3))
    checkpoint.save(pipeline, "checkpoint", extra={"note": (1, "two")})
    saved = vectors(pipeline.model)
    train(pipeline, range(3, 6))
    resumed = vectors(pipeline.model)
    if dist.get_rank() == 0:
        save_file(saved, "vectors-as-saved.safetensors")
        save_file(resumed, "vectors-after-6-steps.safetensors")


def write_state_dicts():
    """A user's own checkpoint of one process holds the state dicts of the model and the optimizer."""
    pipeline = start(seed=0)
    train(pipeline, range(3))
    state = {"model": pipeline.model.state_dict(), "optimizer": pipeline.optimizer.state_dict()}
    torch.save(state, "state-dicts.pt")
    checkpoint.export(pipeline.model, "export.safetensors")


def loader():
    return ClickLoader("log.csv", Schema.load("schema"), 50, shuffle=True, seed=3)


def write_loader_state():
    Path("schema").mkdir()
    infer_schema("log.csv", "clicked").save("schema")
    interrupted = loader()
    interrupted.set_epoch(2)
    batches = iter(interrupted)
    next(batches)
    state = interrupted.state_dict()
    following = [batch.sparse.values().tolist() for batch in batches]
    Path("loader.json").write_text(json.dumps({"state": state, "following": following}))


def answers(name):
    """Return the run's scores, and the inputs that it would give an exported model."""
    model = trainpipe.load(name)
    inputs = {key: value.tolist() for key, value in model.inputs(REQUESTS).items()}
    if name not in NEXT_ITEM_RUNS:
        return {"inputs": inputs, "scores": model.predict("log.csv")[:40].tolist()}
    top = model.recommend(["u1", "u2", "u3"], k=3)
    return {"inputs": inputs, "scores": top["score"].to_pylist(), "items": top["item_id"].to_pylist()}


def resume(name):
    """Train a copy of the run for a second epoch, in one process, and return its metrics."""
    copy = shutil.copytree(name, f"{name}-resumed")
    data = RUNS[name].split()[0]
    joins = JOINS.split() if JOINS in RUNS[name] else []
    succeeds("train", data, *joins, "--out", copy, "--resume", "--epochs", 2, "--ranks", 1)
    metrics = json.loads(Path(copy, "metrics.json").read_text())
    shutil.rmtree(copy)
    return metrics


def write_runs():
    expected = {}
    for name, flags in RUNS.items():
        succeeds("train", *flags.split(), *COMMON_FLAGS.split(), "--out", name)
        shutil.rmtree(Path(name, "tensorboard"))
        Path(name, "report.html").unlink()
        metrics = resume(name)
        expected[name] = answers(name) | {"steps": metrics["steps"], "test": metrics["test"]}
    Path("expected.json").write_text(json.dumps(expected))
    Path("exported").mkdir()
    succeeds("export", "ratings", "--out", "exported/model.pt2")
    Path("exported/model.pt2").unlink()  # torch's own format


def write_all(folder):
    os.chdir(folder)
    Path("small.toml").write_text(SMALL)
    data = {"log": shop.log(300, user_count=20), "events": shop.events(20), "users": shop.users(20)}
    for name, table in (data | {"items": shop.items()}).items():
        csv.write_csv(table, f"{name}.csv")
    run_ranks(write_checkpoint, 2)
    write_state_dicts()
    write_loader_state()
    write_runs()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        write_all(scratch)
        shutil.make_archive(str(archive.with_suffix("")), "zip", scratch)
