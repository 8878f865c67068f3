"""DeepCTR-Torch's DeepFM on Criteo's ids, unmodified, in a plain loop and after `shard(embeddings=True)`.

The library is no dependency of this project. These cases are there once it has been installed, with
`.venv/bin/pip install --no-deps deepctr-torch`.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import trainpipe
from benchmarks.pipeline import real_ids
from benchmarks.pipeline.contenders import Contender, Setup
from benchmarks.pipeline.workloads import DENSE, KEYS, Workload
from trainpipe.tables.weight import local_tensors

# Without `table_rows`, a table has a row for each id in the file, as in the library's own example.
WORKLOAD = Workload(16, (), (256, 128), 256, 1, table_rows=0, data="criteo")
LARGE = dataclasses.replace(WORKLOAD, table_rows=20_000)
_RATE = 0.001


def can_run() -> bool:
    return importlib.util.find_spec("deepctr_torch") is not None and real_ids.FILES["criteo"].exists()


def import_deepctr() -> Any:
    """Import the library without its check for a newer version, which would ask the network."""
    sys.modules.setdefault("deepctr_torch.utils", SimpleNamespace(check_version=lambda _: None))  # type: ignore[arg-type]
    return importlib.import_module("deepctr_torch")


class WithLoss(nn.Module):
    """The library's model, with the loss that its own `fit` minimises."""

    def __init__(self, model: Any, has_penalty: bool) -> None:
        super().__init__()
        self.model = model
        self._has_penalty = has_penalty

    def forward(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        features, labels = batch
        loss = nn.functional.binary_cross_entropy(self.model(features)[:, 0], labels)
        if self._has_penalty:
            loss = loss + self.model.get_regularization_loss()[0]
        return loss, loss.detach()


def _build(has_penalty: bool, setup: Setup) -> tuple[WithLoss, Any]:
    """Return the model and its batches."""
    library = import_deepctr()
    workload = setup.workload
    labels, dense, raw = real_ids.read_criteo()
    vocabularies = [column.unique(return_inverse=True) for column in raw.unbind(1)]
    columns = [
        library.inputs.SparseFeat(key, workload.table_rows or len(distinct), workload.dim)
        for key, (distinct, _) in zip(KEYS, vocabularies, strict=True)
    ]
    columns += [library.inputs.DenseFeat(f"count{n}") for n in range(DENSE)]
    model = library.models.DeepFM(columns, columns, dnn_hidden_units=workload.top)
    features = torch.cat([torch.stack([ids for _, ids in vocabularies], 1).float(), dense / 4], 1)
    chosen = real_ids.samples(len(labels), workload, dist.get_rank(), 48)
    return WithLoss(model, has_penalty), itertools.cycle([(features[rows], labels[rows]) for rows in chosen])


def _embeddings(model: nn.Module) -> list[nn.Embedding]:
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def _dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    tables = {module.weight for module in _embeddings(model)}
    return [parameter for parameter in model.parameters() if parameter not in tables]


def plain(has_penalty: bool, setup: Setup) -> Contender:
    """Build the plain loop. Without a penalty it uses sparse gradients and SparseAdam, which is faster."""
    model, batches = _build(has_penalty, setup)
    tables = [module.weight for module in _embeddings(model)]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(model.parameters(), _RATE)]
    if not has_penalty:
        for module in _embeddings(model):
            module.sparse = True
        optimizers = [
            torch.optim.Adam(_dense_parameters(model), _RATE),
            torch.optim.SparseAdam(tables, _RATE),
        ]
    if dist.get_world_size() == 1:
        wrapped = model
    else:
        wrapped = DistributedDataParallel(model)

    def step() -> Tensor:
        loss, output = wrapped(next(batches))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return output

    return Contender(step, lambda: tables)


def ours(has_penalty: bool, setup: Setup) -> Contender:
    model, batches = _build(has_penalty, setup)
    if has_penalty:
        table_optimizer = None
    else:
        table_optimizer = (torch.optim.SparseAdam, {"lr": _RATE})
    trainpipe.shard(model, setup.device, table_optimizer, embeddings=True)
    optimizer = torch.optim.Adam(model.parameters() if has_penalty else _dense_parameters(model), _RATE)
    pipeline = trainpipe.TrainPipelineSparseDist(model, optimizer, setup.device)

    def tables() -> list[Tensor]:
        return [local for module in _embeddings(model) for local in local_tensors(module.weight)]

    return Contender(lambda: pipeline.progress(batches), tables, pipeline)
