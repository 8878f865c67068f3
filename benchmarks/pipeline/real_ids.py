"""Two workloads with real ids, from other people's data in ../shared/data, under a small dense head."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from batches import ClickBatch, Jagged
from benchmarks.pipeline.workloads import DENSE, KEYS, Workload
from trainpipe.tables.random import hashed

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
FILES = {"criteo": DATA / "criteo/train-10k.txt", "histories": DATA / "ml-1m/events.parquet"}


def samples(rows: int, workload: Workload, rank: int, count: int) -> Iterator[Tensor]:
    """Yield each batch's row numbers. They are distinct, so as to add no repeats that the data lacks."""
    generator = torch.Generator().manual_seed(rank)
    for _ in range(count):
        yield torch.randperm(rows, generator=generator)[: workload.batch]


def read_criteo() -> tuple[Tensor, Tensor, Tensor]:
    """Return the labels, the logarithms of the counts, and the raw ids, where an empty field is an id too."""
    lines = [line.split("\t") for line in FILES["criteo"].read_text().splitlines()]
    labels = torch.tensor([float(line[0]) for line in lines])
    counts = torch.tensor([[float(field or 0) for field in line[1 : 1 + DENSE]] for line in lines])
    raw = torch.tensor([[int(field or "-1", 16) for field in line[1 + DENSE :]] for line in lines])
    return labels, counts.clamp(min=0).log1p(), raw


def _criteo(workload: Workload, rank: int, count: int) -> list[ClickBatch]:
    labels, dense, raw = read_criteo()
    ids = hashed(raw, workload.table_rows)
    return [
        ClickBatch(dense=dense[rows] / 4, sparse=Jagged.from_columns(KEYS, ids[rows]), labels=labels[rows])
        for rows in samples(len(labels), workload, rank, count)
    ]


def _histories(workload: Workload, rank: int, count: int) -> list[ClickBatch]:
    """Return batches of the latest events of users who have enough, labelled 1 if they have twice that."""
    from pyarrow import parquet

    events = parquet.read_table(FILES["histories"])
    users, items = (torch.tensor(events[name].to_numpy()).long() for name in ("user_id", "item_id"))
    users, order = users.sort(stable=True)
    counts = users.unique_consecutive(return_counts=True)[1]
    enough = [own for own in items[order].split(counts.tolist()) if len(own) >= workload.ids]
    # The ids are hashed, so that both halves of the table are in use.
    ids = hashed(torch.stack([own[-workload.ids :] for own in enough]), workload.table_rows)
    labels = torch.tensor([float(len(own) >= 2 * workload.ids) for own in enough])
    lengths = torch.full((workload.batch,), workload.ids)
    dense = torch.zeros(workload.batch, DENSE)
    return [
        ClickBatch(dense=dense, sparse=Jagged(KEYS[:1], ids[rows].view(-1), lengths), labels=labels[rows])
        for rows in samples(len(enough), workload, rank, count)
    ]


def make_batches(workload: Workload, rank: int, count: int = 48) -> list[ClickBatch]:
    return (_criteo if workload.data == "criteo" else _histories)(workload, rank, count)


class SmallHead(nn.Module):
    """A model of torchrec's tables and one hidden layer. It reduces a history to its mean vector."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        import torchrec

        super().__init__()
        self._workload = workload
        meta = torch.device("meta")
        if workload.data == "criteo":
            config = torchrec.EmbeddingBagConfig
            kind = torchrec.EmbeddingBagCollection
            keys = KEYS
        else:
            config = torchrec.EmbeddingConfig
            kind = torchrec.EmbeddingCollection
            keys = KEYS[:1]
        configs = [config(workload.table_rows, workload.dim, key, feature_names=[key]) for key in keys]
        self.tables = kind(configs, device=meta)
        inputs = DENSE + len(keys) * workload.dim
        hidden = workload.top[0]
        self.head = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1)).to(device)

    def forward(self, batch: Any) -> tuple[Tensor, tuple[Tensor]]:
        found = self.tables(batch.sparse_features)
        w = self._workload
        if w.data == "criteo":
            vectors = found.values()
        else:
            vectors = found[KEYS[0]].values().view(-1, w.ids, w.dim).sum(1) / w.ids
        logits = self.head(torch.cat([batch.dense_features, vectors], 1))[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, (loss.detach(),)
