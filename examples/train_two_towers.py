"""Train a two-tower retrieval model with in-batch negatives, on synthetic pairs of a user and an item.

    torchrun --standalone --nproc-per-node 2 examples/train_two_towers.py

A row's negatives are the other items of its own batch, as in a plain loop over the same batches.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import trainpipe
from batches import DataclassBatch, Jagged

USERS = 200
ITEMS = 100
DIM = 16
TABLE_OPTIMIZER = trainpipe.TableOptimizer("rowwise_adagrad", lr=0.1, eps=1e-4)


@dataclass
class Pairs(DataclassBatch):
    """A batch, in which each row has a user and the item that they chose."""

    users: Jagged
    items: Jagged


class Tower(nn.Module):
    """Turns ids into vectors of length 1, by a table and a linear layer."""

    def __init__(self, table: trainpipe.Table) -> None:
        super().__init__()
        self.table = trainpipe.EmbeddingBags([table])
        self.project = nn.Linear(DIM, DIM)

    def forward(self, ids: Jagged) -> Tensor:
        vectors = self.table(ids).values()
        return nn.functional.normalize(self.project(vectors))


class TwoTowers(nn.Module):
    """Scores each user of a batch against each of its items. A row's own item should score highest."""

    def __init__(self) -> None:
        super().__init__()
        self.user = Tower(trainpipe.Table("user", USERS, DIM, init_range=0.5))
        self.item = Tower(trainpipe.Table("item", ITEMS, DIM, init_range=0.5))

    def forward(self, batch: Pairs) -> tuple[Tensor, Tensor]:
        scores = 4 * self.user(batch.users) @ self.item(batch.items).T
        own_items = torch.arange(len(scores), device=scores.device)
        return nn.functional.cross_entropy(scores, own_items), scores


def make_batches(rank: int, count: int = 200) -> list[Pairs]:
    """Return this rank's synthetic batches, in which each user always chooses the same item."""
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for users in torch.randint(USERS, (count, 32, 1), generator=generator):
        items = users * 7 % ITEMS
        batches.append(Pairs(Jagged.from_columns(["user"], users), Jagged.from_columns(["item"], items)))
    return batches


def make_pipeline(
    model: nn.Module, device: torch.device, grad_accum: int
) -> trainpipe.TrainPipelineSparseDist:
    """Shard the model's tables, and return a pipeline that trains it."""
    model = trainpipe.shard(model, device, TABLE_OPTIMIZER)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    return trainpipe.TrainPipelineSparseDist(model, optimizer, device, grad_accum=grad_accum)


if __name__ == "__main__":
    with make_pipeline(TwoTowers(), trainpipe.init_distributed(), grad_accum=4) as pipeline:
        losses = [pipeline.last_step.loss for _ in pipeline.run(make_batches(pipeline.rank))]
    print(f"rank {pipeline.rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
