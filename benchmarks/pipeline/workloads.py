"""The benchmark's workloads: the sizes of each model, and synthetic batches for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from batches import ClickBatch, Jagged

KEYS = [f"f{n}" for n in range(26)]
DENSE = 13


@dataclass(frozen=True)
class Workload:
    """The sizes of a DLRM and of its batches."""

    dim: int
    bottom: tuple[int, ...]  # These leave out the last layer, which has `dim` units.
    top: tuple[int, ...]  # These leave out the logit.
    batch: int  # Each rank's batch has this many rows.
    ids: int  # A bag has this many ids on average.
    table_rows: int = 100_000
    data: str | None = None  # This names a data set of real_ids.py. By default the ids are synthetic.


WORKLOADS = {
    "small": Workload(16, (128,), (128, 64), 256, 1),
    "wide": Workload(64, (512, 256), (512, 256), 1024, 1),
    "multi-hot": Workload(64, (256,), (256,), 512, 10),
}
# Its batch is too small to matter, so a step's time is the host's own work.
TINY = Workload(16, (128,), (128, 64), 8, 1)
REAL_IDS = {
    "criteo": Workload(64, (), (16,), 1024, 1, data="criteo"),
    "histories": Workload(64, (), (16,), 128, 200, data="histories"),
}


def make_batches(workload: Workload, rank: int, count: int = 48) -> list[ClickBatch]:
    """Return batches of log-uniform ids. The label follows the first dense feature, so it can be learned."""
    generator = torch.Generator().manual_seed(rank)
    made = []
    for _ in range(count):
        lengths = torch.randint(1, 2 * workload.ids, (len(KEYS) * workload.batch,), generator=generator)
        logarithms = torch.rand(int(lengths.sum()), generator=generator) * math.log(workload.table_rows)
        dense = torch.randn(workload.batch, DENSE, generator=generator)
        labels = torch.bernoulli((3 * dense[:, 0] - 4).sigmoid(), generator=generator)
        made.append(
            ClickBatch(dense=dense, sparse=Jagged(KEYS, logarithms.exp().long() - 1, lengths), labels=labels)
        )
    return made
