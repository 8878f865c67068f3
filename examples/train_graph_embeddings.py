"""Train translation embeddings (TransE) of a synthetic user-item graph, written with torchrec's own API.

    torchrun --standalone --nproc-per-node 2 examples/train_graph_embeddings.py

Each row has two ids, the ends of an edge. Each table has a learning rate of its own, and the sharded model
sits inside a wrapper that adds the loss. Only the pipeline comes from trainpipe.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torchrec
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.optimizers import in_backward_optimizer_filter

import trainpipe

NODES = {"user": 300, "item": 200}
DIM = 16
RELATIONS = 3
RATES = {"user": 2.0, "item": 1.0}


@dataclass
class Edges:
    """A batch of edges. `nodes` has the two ends of each, under the keys of their types."""

    nodes: torchrec.KeyedJaggedTensor
    relations: Tensor


class Translations(nn.Module):
    """Returns the vectors of each edge's two ends, the second shifted by the edge's relation."""

    def __init__(self) -> None:
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in NODES.items()
        ]
        self.nodes = torchrec.EmbeddingBagCollection(tables)
        self.shifts = nn.Parameter(torch.zeros(RELATIONS, DIM))

    def forward(self, edges: Edges) -> tuple[Tensor, Tensor]:
        # An end has an id in one table and an empty bag in the other, so their sum is its vector.
        ends = self.nodes(edges.nodes).values().view(-1, 2, len(NODES), DIM).sum(2)
        return ends[:, 0], ends[:, 1] + self.shifts[edges.relations]


class WithLoss(nn.Module):
    """Adds a loss that prefers each true edge to one whose far end is taken from the row before."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, edges: Edges) -> tuple[Tensor, Tensor]:
        left, right = self.model(edges)
        true_scores = (left * right).sum(1)
        false_scores = (left * right.roll(1, 0)).sum(1)
        loss = nn.functional.softplus(4 * (false_scores - true_scores)).mean()
        return loss, true_scores


def make_batches(rank: int, count: int = 800, rows: int = 32) -> list[Edges]:
    """Return this rank's synthetic batches, in which each user has one edge, to an item."""
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for users in torch.randint(NODES["user"], (count, rows), generator=generator):
        items = users * 3 % NODES["item"]
        # An edge's first end is in the user table, and its second in the item table.
        user_lengths = torch.tensor([1, 0]).repeat(rows)
        item_lengths = torch.tensor([0, 1]).repeat(rows)
        lengths = torch.cat([user_lengths, item_lengths])
        nodes = torchrec.KeyedJaggedTensor(list(NODES), torch.cat([users, items]), lengths=lengths)
        batches.append(Edges(nodes, users % RELATIONS))
    return batches


def make_pipeline(
    wrapper: WithLoss, device: torch.device, grad_accum: int
) -> trainpipe.TrainPipelineSparseDist:
    """Shard the model in torchrec's way, and return a pipeline that trains it."""
    for name, lr in RATES.items():
        table = wrapper.get_submodule(f"model.nodes.embedding_bags.{name}")
        _apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": lr})
    wrapper.model = DistributedModelParallel(wrapper.model, device=device)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(wrapper.named_parameters())]
    optimizer = torch.optim.SGD(dense, lr=0.05)
    return trainpipe.TrainPipelineSparseDist(wrapper, optimizer, device, grad_accum=grad_accum)


if __name__ == "__main__":
    with make_pipeline(WithLoss(Translations()), trainpipe.init_distributed(), grad_accum=4) as pipeline:
        losses = [pipeline.last_step.loss for _ in pipeline.run(make_batches(pipeline.rank))]
    print(f"rank {pipeline.rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
