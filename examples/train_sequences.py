"""Train a GRU to predict the next item, on synthetic histories of unequal length, with a masked loss.

    torchrun --standalone --nproc-per-node 2 examples/train_sequences.py

The loss is a mean over the positions that are not padding, so `loss_weight` counts those, not the rows.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

import trainpipe
from batches import Jagged

ITEMS = 60
DIM = 16
LONGEST = 8  # No history has more items.
PADDING = -100  # This label marks a position beyond the end of its history.
TABLE_OPTIMIZER = trainpipe.TableOptimizer("adagrad", lr=0.2, eps=1e-4)


class NextItem(nn.Module):
    """At each position of a history, scores all items for coming next."""

    def __init__(self) -> None:
        super().__init__()
        self.items = trainpipe.Embeddings([trainpipe.Table("item", ITEMS, DIM, features=["history"])])
        self.reader = nn.GRU(DIM, 32, batch_first=True)
        self.head = nn.Linear(32, ITEMS)

    def forward(self, batch: dict) -> tuple[Tensor, Tensor]:
        history = self.items(batch["ids"])["history"].to_padded_dense(LONGEST)
        states, _ = self.reader(history)
        logits = self.head(states)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), batch["next"], ignore_index=PADDING)
        return loss, logits


def positions(batch: dict) -> int:
    """Count the positions that the batch's loss is a mean over."""
    return int((batch["next"] != PADDING).sum())


def make_batches(rank: int, count: int = 200, rows: int = 16) -> list[dict]:
    """Return this rank's synthetic batches, in which item n is always followed by item n + 7."""
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for _ in range(count):
        lengths = torch.randint(LONGEST + 1, (rows,), generator=generator)
        first_items = torch.randint(ITEMS, (rows, 1), generator=generator)
        walks = (first_items + 7 * torch.arange(LONGEST + 1)) % ITEMS
        seen = torch.arange(LONGEST) < lengths[:, None]
        ids = Jagged(["history"], walks[:, :-1][seen], lengths)
        batches.append({"ids": ids, "next": walks[:, 1:].where(seen, PADDING)})
    return batches


def make_pipeline(
    model: nn.Module, device: torch.device, grad_accum: int
) -> trainpipe.TrainPipelineSparseDist:
    """Shard the model's tables, and return a pipeline that trains it."""
    model = trainpipe.shard(model, device, TABLE_OPTIMIZER, plan="row_wise")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    return trainpipe.TrainPipelineSparseDist(
        model, optimizer, device, grad_accum=grad_accum, loss_weight=positions
    )


if __name__ == "__main__":
    with make_pipeline(NextItem(), trainpipe.init_distributed(), grad_accum=4) as pipeline:
        losses = [pipeline.last_step.loss for _ in pipeline.run(make_batches(pipeline.rank))]
    print(f"rank {pipeline.rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
