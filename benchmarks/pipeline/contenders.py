"""The loops that are timed. Each trains its own copy of one model on the same batches."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import trainpipe
from batches import ClickBatch
from benchmarks.pipeline import real_ids
from benchmarks.pipeline.workloads import DENSE, KEYS, Workload, make_batches
from trainpipe.comm import shared_memory
from trainpipe.models import DLRM
from trainpipe.tables.modules import Pooled

DENSE_LR = 0.05
TABLE_LR = 0.01


@dataclass
class Contender:
    """A training loop that is ready to be timed, with access to its tables to check that they train."""

    step: Callable[[], Any]  # This runs one batch, and returns its loss.
    tables: Callable[[], list[Tensor]] = list
    pipeline: Any = None


@dataclass(frozen=True)
class Setup:
    """The conditions under which every contender of a case is built on one rank."""

    workload: Workload
    k: int
    device: torch.device
    # The loader sleeps this many seconds for each batch.
    wait: list[float] = field(default_factory=lambda: [0.0])

    def loader(self, convert: Callable[[Any], Any] = lambda batch: batch) -> Iterator[Any]:
        if self.workload.data:
            make = real_ids.make_batches
        else:
            make = make_batches
        return self._cycle([convert(batch) for batch in make(self.workload, dist.get_rank())])

    def _cycle(self, batches: list[Any]) -> Iterator[Any]:
        for batch in itertools.cycle(batches):
            if self.wait[0]:
                time.sleep(self.wait[0])
            yield batch


def torchrec_dlrm(setup: Setup) -> nn.Module:
    import torchrec
    from torchrec.models import dlrm

    w = setup.workload
    torch.manual_seed(0)
    configs = [torchrec.EmbeddingBagConfig(w.table_rows, w.dim, key, feature_names=[key]) for key in KEYS]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    return dlrm.DLRMTrain(dlrm.DLRM(tables, DENSE, [*w.bottom, w.dim], [*w.top, 1], setup.device))


def for_torchrec(batch: ClickBatch, device: torch.device) -> Any:
    """Convert a batch for torchrec. For a GPU it is pinned, or torchrec could not overlap the copy."""
    from torchrec.datasets.utils import Batch

    if device.type == "cuda":
        batch = batch.pin_memory()
    return Batch(batch.dense, batch.sparse.to_torchrec(), batch.labels)


def _unique_indices(_: Tensor, __: Tensor, offsets: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    """Return one feature's distinct ids, shared evenly among its bags, and each id's place among them."""
    distinct, places = ids.unique(return_inverse=True)
    offsets = torch.arange(len(offsets)) * len(distinct) // (len(offsets) - 1)
    return offsets.diff(), offsets, distinct, places


@functools.cache
def _lend_fbgemm_a_cpu_kernel() -> None:
    """Register a CPU kernel for the operator of torchrec's index dedup, which fbgemm has only for CUDA."""
    torch.library.register_kernel("fbgemm::jagged_unique_indices", "cpu", _unique_indices)


def distribute(
    model: nn.Module, path: str, device: torch.device, index_dedup: bool = False
) -> tuple[Any, Any]:
    """Shard a model as torchrec's documentation does, with fused row-wise Adagrad and a combined optimizer.

    The tables at `path` are table-wise if they pool, and row-wise if they are sequences.
    """
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    tables = model.get_submodule(path)
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": TABLE_LR})
    if hasattr(tables, "embedding_bags"):
        places = {key: sharding_plan.table_wise(n % dist.get_world_size()) for n, key in enumerate(KEYS)}
    else:
        places = dict.fromkeys(tables.embeddings, sharding_plan.row_wise(compute_kernel="fused"))
    plan = sharding_plan.construct_module_sharding_plan(tables, places, device_type=device.type)
    if index_dedup:
        _lend_fbgemm_a_cpu_kernel()
    sharders = None
    if index_dedup:
        sharders = [EmbeddingCollectionSharder(use_index_dedup=True)]
    sharded = DistributedModelParallel(
        model, device=device, plan=ShardingPlan({path: plan}), sharders=sharders
    )
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    keyed = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.SGD(parameters, DENSE_LR))
    return sharded, CombinedOptimizer([sharded.fused_optimizer, keyed])


def sharded_by_torchrec(
    setup: Setup, index_dedup: bool = False
) -> tuple[Any, Any, Iterator[Any], Callable[[], list[Tensor]]]:
    if setup.workload.data:
        torch.manual_seed(0)
        model = real_ids.SmallHead(setup.workload, setup.device)
        path = "tables"
    else:
        model = torchrec_dlrm(setup)
        path = "model.sparse_arch.embedding_bag_collection"
    sharded, optimizer = distribute(model, path, setup.device, index_dedup)
    loader = setup.loader(functools.partial(for_torchrec, device=setup.device))
    return sharded, optimizer, loader, lambda: list(model.get_submodule(path).parameters())


def our_dlrm(setup: Setup) -> nn.Module:
    w = setup.workload
    torch.manual_seed(0)
    with torch.device("meta"):
        tables = trainpipe.EmbeddingBags([trainpipe.Table(key, w.table_rows, w.dim) for key in KEYS])
    model = DLRM([trainpipe.Table(key, 1, w.dim) for key in KEYS], DENSE, w.bottom, w.top)
    model.front.tables = tables
    return model


def _plain_step(model: Any, optimizer: Any, loader: Iterator[Any], setup: Setup) -> Callable[[], Tensor]:
    turns = itertools.count(1)
    ddp = next((m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None)

    def step() -> Tensor:
        turn = next(turns)
        closes = turn % setup.k == 0
        # DDP's static graph refuses no_sync on the first step.
        with ddp.no_sync() if ddp is not None and turn > 1 and not closes else nullcontext():
            loss = model(next(loader).to(setup.device))[0]
            (loss / setup.k if setup.k > 1 else loss).backward()
        if closes:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return step


def plain(setup: Setup) -> Contender:
    model, optimizer, loader, tables = sharded_by_torchrec(setup)
    return Contender(_plain_step(model, optimizer, loader, setup), tables)


def plain_torch(setup: Setup) -> Contender:
    """Build the baseline for when torchrec is absent: sparse nn.EmbeddingBag under torch's Adagrad."""
    model = trainpipe.shard(our_dlrm(setup), setup.device)
    for table in model.front.tables.embedding_bags.values():
        table.sparse = True
    tables = torch.optim.Adagrad(model.front.parameters(), TABLE_LR)
    dense = torch.optim.SGD(model.layers.parameters(), DENSE_LR)
    dense.register_step_post_hook(lambda *_: tables.step())
    dense.register_step_post_hook(lambda *_: tables.zero_grad())
    return Contender(_plain_step(model, dense, setup.loader(), setup), lambda: list(model.front.parameters()))


def torchrec_pipeline(setup: Setup, index_dedup: bool = False) -> Contender:
    from torchrec.distributed.train_pipeline import TrainPipelineSparseDist, gradient_accumulation

    model, optimizer, loader, tables = sharded_by_torchrec(setup, index_dedup)
    pipeline = inner = TrainPipelineSparseDist(model, optimizer, setup.device)
    if setup.k > 1:
        config = gradient_accumulation.GradientAccumulationConfig(num_steps=setup.k)
        pipeline = gradient_accumulation.GradientAccumulationWrapper(inner, optimizer, model, config)
    for _ in range(setup.k):
        pipeline.progress(loader)
    assert inner._pipelined_modules, "torchrec's tracing found no module to pipeline"
    return Contender(lambda: pipeline.progress(loader)[0], tables)


def _ours(model: Any, optimizer: Any, loader: Any, tables: Any, setup: Setup, options: Any) -> Contender:
    pipeline = trainpipe.TrainPipelineSparseDist(
        model, optimizer, setup.device, grad_accum=setup.k, **options
    )

    def step() -> Any:
        pipeline.progress(loader)
        return pipeline.last_step

    return Contender(step, tables, pipeline)


def ours(setup: Setup, **options: Any) -> Contender:
    """Build our pipeline on the very model, plan and optimizers that torchrec's pipeline gets."""
    return _ours(*sharded_by_torchrec(setup), setup, options)


def ours_over_gloo(setup: Setup) -> Contender:
    """Build our pipeline as it runs between hosts, on a new group, since each group has one transport."""
    with mock.patch.dict(os.environ, {shared_memory.SWITCH: "0"}):
        return ours(setup, process_group=dist.new_group())


def ours_pooled(setup: Setup) -> Contender:
    """Build our pipeline with pooled vectors always, to show what sending distinct rows gains or costs."""
    contender = ours(setup)
    engine = contender.pipeline.engine
    engine.tables.repeats.are_dropped = False
    engine.feed.prepare_with(engine.tables.server.candidates)
    return contender


def ours_local(setup: Setup, resident: bool = False, **options: Any) -> Contender:
    model = trainpipe.shard(
        our_dlrm(setup), setup.device, trainpipe.TableOptimizer("rowwise_adagrad", TABLE_LR)
    )
    loader = setup.loader(lambda batch: batch.to(setup.device) if resident else batch)
    optimizer = torch.optim.SGD(model.layers.parameters(), DENSE_LR)
    return _ours(model, optimizer, loader, lambda: list(model.front.parameters()), setup, options)


class _Constant(nn.Module):
    """Stands in for the tables: fixed vectors, whose gradient is computed and dropped."""

    def __init__(self, setup: Setup, wrap: Any) -> None:
        super().__init__()
        w = setup.workload
        self.values = torch.randn(w.batch, len(KEYS) * w.dim, device=setup.device) * w.table_rows**-0.5
        self.wrap = lambda values: wrap(KEYS, [w.dim] * len(KEYS), values)

    def forward(self, features: Any) -> Any:
        return self.wrap(self.values.detach().requires_grad_())


def floor(setup: Setup) -> Contender:
    """Build the floor for torchrec's DLRM: a plain loop of the dense network alone, with no tables."""
    import torchrec

    model = torchrec_dlrm(setup)
    model.model.sparse_arch.embedding_bag_collection = _Constant(setup, torchrec.KeyedTensor)
    loader = setup.loader(functools.partial(for_torchrec, device=setup.device))
    return Contender(_plain_step(model, torch.optim.SGD(model.parameters(), DENSE_LR), loader, setup))


def floor_local(setup: Setup) -> Contender:
    """Build the floor for our DLRM: a plain loop of the dense network alone, with no tables."""
    model = our_dlrm(setup)
    model.front.tables = _Constant(setup, Pooled)
    optimizer = torch.optim.SGD(model.to(setup.device).parameters(), DENSE_LR)
    return Contender(_plain_step(model, optimizer, setup.loader(), setup))


class _Trivial(nn.Linear):
    def forward(self, batch: Tensor) -> tuple[Tensor, None]:
        return super().forward(batch).square().sum(), None


def trivial(setup: Setup, pipelined: bool) -> Contender:
    """Build a loop on a trivial model. Its two forms differ in time by the engine's own cost."""
    torch.manual_seed(0)
    model = _Trivial(1, 1).to(setup.device)
    loader = itertools.repeat(torch.ones(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    if pipelined:
        return _ours(model, optimizer, loader, list, setup, {})
    return Contender(_plain_step(model, optimizer, loader, setup))
