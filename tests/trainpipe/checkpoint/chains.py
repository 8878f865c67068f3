"""A model with one table of any kind, for the tests of increments and refreshes."""

import json

import torch
from torch import nn

import trainpipe
from batches import Jagged
from tests.oracle import rank, world
from trainpipe import Cache, Table, checkpoint

ROWS, DIM = 20_000, 16
KEY = "tables.embedding_bags.t.weight"


class Tall(nn.Module):
    def __init__(self, meta=False, seed=0, **table):
        super().__init__()
        torch.manual_seed(seed)
        self.head = nn.Linear(DIM, 1)
        self.tables = trainpipe.EmbeddingBags(
            [Table("t", ROWS, DIM, **table)], device="meta" if meta else None
        )

    @property
    def weight(self):
        return self.tables.embedding_bags["t"].weight

    def forward(self, ids):
        scores = self.head(self.tables(ids).values())[:, 0]
        return (scores - 1).square().mean(), scores


# Each kind has the arguments of its model, of `shard`, and the class of an optimizer that trains everything.
KINDS = {
    "index": ({}, {"table_optimizer": "adam"}, torch.optim.SGD),
    "half and hashed": (
        {"ids": "hash", "dtype": torch.bfloat16},
        {"table_optimizer": "adagrad"},
        torch.optim.SGD,
    ),
    "torch's Adagrad": ({}, {}, torch.optim.Adagrad),
    "cached": ({}, {"table_optimizer": "adam", "cache": True}, torch.optim.SGD),
    "lazy": ({"meta": True}, {"table_optimizer": "adam", "cache": True}, torch.optim.SGD),
    "mapped": ({"ids": "map", "min_count": 2}, {"table_optimizer": "adam"}, torch.optim.SGD),
    "mapped and cached": (
        {"ids": "map"},
        {"table_optimizer": "rowwise_adagrad", "cache": True},
        torch.optim.SGD,
    ),
}


def start(kind="index", plan="row_wise", seed=0, device="cpu", **options):
    arguments, sharding, optimizer = KINDS[kind]
    cache = Cache(1200 * 3 * 4 * DIM) if "cache" in sharding else None
    model = trainpipe.shard(Tall(seed=seed, **arguments), device, plan=plan, **sharding | {"cache": cache})
    return trainpipe.TrainPipelineSparseDist(model, optimizer(model.parameters(), 0.05), device, **options)


def server(kind="index"):
    return Tall(seed=5, **KINDS[kind][0] | {"meta": False})


def batches(ids):
    """This rank's share of these ids, each twice."""
    chunks = torch.as_tensor(ids).split(1000)
    shares = [chunk[rank() :: world()].repeat(2) for chunk in chunks]
    return [Jagged(["t"], own, torch.ones_like(own)) for own in shares]


def train(pipeline, ids):
    list(pipeline.run(batches(ids)))
    return pipeline


def some_ids(seed, count=ROWS // 100):
    return torch.randperm(ROWS, generator=torch.Generator().manual_seed(seed))[:count]


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def is_increment(path):
    return bool(manifest_of(path).get("needs"))


def tensor_bytes(path):
    """The random state is left out, which takes as much as a small table."""
    files = manifest_of(path)["files"].values()
    return sum(checksums[-2] for checksums in files) - len(files) * torch.get_rng_state().nbytes


def assert_same(model, expected):
    expected = expected if isinstance(expected, dict) else checkpoint.gather(expected)
    torch.testing.assert_close(checkpoint.gather(model), expected, atol=0, rtol=0)


def assert_resumes(pipeline, resumed, folder):
    """Only the right optimizer state gives the same weights after another step on every row."""
    checkpoint.load(resumed, folder, position=False)
    assert_same(resumed.model, pipeline.model)
    assert_same(train(resumed, range(ROWS)).model, train(pipeline, range(ROWS)).model)
