"""A workload in the shape of MLPerf's DLRM-DCNv2, on synthetic ids: tables, batches and dense network."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from batches import ClickBatch, Jagged
from benchmarks.pipeline.workloads import DENSE, KEYS

_LARGE = 40_000_000
ROWS = [_LARGE, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _LARGE, 3067956, 405282, 10, 2209, 11938, 155]
ROWS += [4, 976, 14, _LARGE, _LARGE, _LARGE, 590152, 12973, 108, 36]
BAG_LENGTHS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]


@dataclass(frozen=True)
class Shape:
    """The sizes of the model and of a batch. The defaults are MLPerf's."""

    most_rows: int = _LARGE  # No table has more rows than this.
    batch: int = 8192
    dim: int = 128
    hidden: int = 1024  # This is the width of the widest hidden layer.

    @property
    def rows(self) -> list[int]:
        return [min(rows, self.most_rows) for rows in ROWS]

    @classmethod
    def within(cls, table_bytes: int) -> Shape:
        """Return the shape with its largest tables cut, so that all tables fit into `table_bytes`."""
        shape = cls()
        while sum(shape.rows) * (shape.dim + 1) * 4 > table_bytes:
            shape = cls(shape.most_rows * 9 // 10)
        return shape


def make_batches(shape: Shape, count: int) -> list[ClickBatch]:
    """Return synthetic batches with log-uniform int32 ids."""
    generator = torch.Generator().manual_seed(0)
    made = []
    lengths = torch.tensor(BAG_LENGTHS, dtype=torch.int32).repeat_interleave(shape.batch)

    def log_uniform(rows: int, size: int) -> Tensor:
        return ((torch.rand(size, generator=generator) * math.log(rows)).exp().int() - 1).clamp(0, rows - 1)

    for _ in range(count):
        ids = [log_uniform(rows, shape.batch * n) for rows, n in zip(shape.rows, BAG_LENGTHS, strict=True)]
        dense = torch.randn(shape.batch, DENSE, generator=generator)
        labels = torch.bernoulli((3 * dense[:, 0] - 4).sigmoid(), generator=generator)
        sparse = Jagged(KEYS, torch.cat(ids), lengths)
        made.append(ClickBatch(dense=dense, sparse=sparse, labels=labels))
    return made


def _mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())))


class Network(nn.Module):
    """Three low-rank cross layers between two MLPs. `tables` are ours or torchrec's."""

    def __init__(self, tables: nn.Module, shape: Shape, device: torch.device) -> None:
        super().__init__()
        torch.manual_seed(0)
        self._device_type = device.type  # While torchrec traces the forward, a batch has no device.
        self.tables = tables
        wide = (len(KEYS) + 1) * shape.dim
        hidden = shape.hidden
        self.bottom = _mlp(DENSE, hidden // 2, hidden // 4, shape.dim).to(device)
        crosses = [
            nn.Sequential(nn.Linear(wide, hidden // 2, bias=False), nn.Linear(hidden // 2, wide))
            for _ in range(3)
        ]
        self.crosses = nn.ModuleList(crosses).to(device)
        self.top = (
            _mlp(wide, hidden, hidden, hidden // 2, hidden // 4).append(nn.Linear(hidden // 4, 1)).to(device)
        )

    def dense_parameters(self) -> list[nn.Parameter]:
        return [p for part in (self.bottom, self.crosses, self.top) for p in part.parameters()]

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        is_ours = isinstance(batch, ClickBatch)
        if is_ours:
            dense = batch.dense
            sparse = batch.sparse
        else:
            dense = batch.dense_features
            sparse = batch.sparse_features
        with torch.autocast(self._device_type, torch.bfloat16):
            crossed = first = torch.cat([self.bottom(dense), self.tables(sparse).values()], 1)
            for cross in self.crosses:
                crossed = first * cross(crossed) + crossed
            logits = self.top(crossed)[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits.float(), batch.labels)
        return loss, loss.detach()
