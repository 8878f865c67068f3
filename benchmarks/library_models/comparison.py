"""Trains one model in the plain loop and in a pipeline, on each rank, and compares the weights."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import trainpipe
from benchmarks.library_models import deepctr, rechub
from benchmarks.library_models.common import Trainable, make_batch
from trainpipe import checkpoint
from trainpipe.errors import describe

RANKS = 2
STEPS = 8
TOLERANCE = 1e-5
# SGD lets the table kernels step the rows. Adam steps every row, by a dense gradient.
OPTIMIZERS: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.01),
    "Adam": lambda model: torch.optim.Adam(model.parameters(), 0.001, eps=1e-3),
}
# Left to itself, the planner would replicate tables as small as these.
PLANS = {"SGD": "table_wise", "Adam": "row_wise"}


def fresh(build: Callable[[], Trainable]) -> Trainable:
    """The libraries start their tables near zero, where any result would lie within the tolerance."""
    torch.manual_seed(0)
    model = build()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.3)
    return model.train()


def difference(build: Callable[[], Trainable], optimizer_name: str) -> float:
    """Return the largest difference between the two loops' parameters. Each rank has buffers of its own."""
    by_rank = [[make_batch(STEPS * rank + step) for step in range(STEPS)] for rank in range(RANKS)]
    plain = fresh(build)
    optimizer = OPTIMIZERS[optimizer_name](plain)
    for batches in zip(*by_rank, strict=True):
        for batch in batches:
            (plain(batch)[0] / RANKS).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = trainpipe.shard(fresh(build), "cpu", plan=PLANS[optimizer_name], embeddings=True)
    with trainpipe.TrainPipelineSparseDist(
        model, OPTIMIZERS[optimizer_name](model), "cpu", prefetch=1
    ) as pipeline:
        list(pipeline.run(by_rank[dist.get_rank()]))
    found = checkpoint.gather(model)
    untrained = fresh(build).state_dict()
    if not any((found[name] - untrained[name]).abs().max() > 10 * TOLERANCE for name in untrained):
        raise RuntimeError("the weights have hardly moved")
    differences = [(found[name] - weight.detach()).abs().max() for name, weight in plain.named_parameters()]
    return float(torch.stack(differences).max())


def compare(patterns: list[str]) -> list[bool]:
    """Run on every rank, and say of each model whether it agrees."""
    warnings.simplefilter("ignore")
    builders = {f"DeepCTR-Torch/{name}": build for name, build in deepctr.builders().items()}
    builders |= {f"torch-rechub/{name}": build for name, build in rechub.builders().items()}
    agreements = []
    for name, build in builders.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        try:
            gaps = {optimizer: difference(build, optimizer) for optimizer in OPTIMIZERS}
            verdict = ", ".join(f"{gap:.0e} with {optimizer}" for optimizer, gap in gaps.items())
            agreements.append(all(gap <= TOLERANCE for gap in gaps.values()))
        except Exception as error:
            verdict = describe(error)
            agreements.append(False)
        if dist.get_rank() == 0:
            print(f"{'agrees ' if agreements[-1] else 'DIFFERS'} {name}: {verdict}", flush=True)
    return agreements
