"""The benchmark of scripts/check_gpu: the table kernels and a whole step, on one card, at MLPerf's shape."""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import trainpipe
from batches import ClickBatch
from benchmarks import contenders, mlperf
from benchmarks.contenders import DENSE_LR, TABLE_LR
from benchmarks.mlperf import BAG_LENGTHS, Network, Shape
from benchmarks.workloads import KEYS
from trainpipe.errors import describe
from trainpipe.streams import resolve, streams_for
from trainpipe.tables.kernels.base import BagGradients, Bags, ShardStep
from trainpipe.tables.kernels.gpu import kernel_for_a_gpu
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import RowWiseAdagradRule
from trainpipe.tables.store.row_store import Slots

TARGETS = {
    "share of the copy bandwidth": 0.7,
    "speed over torchrec": 1.1,
    "speed over resident batches": 0.95,
}


class Bench:
    """Each part builds its own tables, which take a third of the card.

    The peers also run on a CPU, where the tests can see that they work.
    """

    def __init__(self, shape: Shape, device: torch.device, repeats: int) -> None:
        self._shape, self._device, self._repeats = shape, device, repeats
        self._batches = mlperf.make_batches(shape, min(8, repeats))
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._batches = [batch.pin_memory() for batch in self._batches]

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _milliseconds(self, run: Callable[[], object]) -> float:
        """The median of three rounds, after one that compiles and warms up."""
        rounds = []
        for _ in range(4):
            start = self._now()
            for _ in range(self._repeats):
                run()
            rounds.append(1000 * (self._now() - start) / self._repeats)
        return statistics.median(rounds[1:])

    def kernels(self) -> dict[str, Any]:
        """The bytes that a kernel must move are each distinct row, each bag and each id, once."""
        shape, device, optimizer = self._shape, self._device, RowWiseAdagradRule()
        ends = list(itertools.accumulate(shape.rows))
        weight = torch.rand(ends[-1], shape.dim, device=device)
        slots = Slots(weight, {"sum": torch.zeros(ends[-1], 1, device=device)}, ends)
        sparse = self._batches[0].sparse
        shifts = torch.tensor([0, *ends[:-1]]).repeat_interleave(torch.tensor(BAG_LENGTHS) * shape.batch)
        bags = Bags((sparse.values() + shifts).to(device), sparse.lengths().to(device, torch.int64))
        gradients = [BagGradients(torch.randn(len(bags.lengths), shape.dim, device=device))]
        kernel = kernel_for_a_gpu(shape.dim, weight.dtype, optimizer, streams_for(device))
        runs, steps = kernel.prepare(bags, ends[-1]), [ShardStep(Factors(TABLE_LR))] * len(ends)

        source = weight[: 1 << 21]
        bandwidth = 2 * source.nbytes / self._milliseconds(functools.partial(source.clone().copy_, source))
        rows, once = len(bags.ids.unique()) * weight[0].nbytes, gradients[0].values.nbytes + bags.ids.nbytes
        result: dict[str, Any] = {"kernel": kernel.name, "copy GB/s": bandwidth / 1e6}
        for name, must_move, run in (
            ("pool", once + rows, lambda: kernel.pool(weight, bags)),
            ("norm", once, lambda: kernel.squared_norms(runs, gradients, ends)),
            ("update", once + 2 * rows, lambda: kernel.update(runs, gradients, slots, optimizer, steps)),
        ):
            ms = self._milliseconds(run)
            result[name] = {
                "ms": ms,
                "bytes": must_move,
                "share of the copy bandwidth": must_move / ms / bandwidth,
            }
        return result | {"sort": {"ms": self._milliseconds(lambda: kernel.prepare(bags, ends[-1]))}}

    def fbgemm(self) -> dict[str, Any]:
        """Its backward is our sort and our update."""
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
        if not self._on_gpu:
            place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, self._shape.dim, *place) for rows in self._shape.rows],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=TABLE_LR,
            device=self._device,
        )
        sparse = self._batches[0].sparse.to(self._device)
        forward = functools.partial(tables, sparse.values().long(), sparse.offsets())
        gradient, alone = torch.randn_like(forward()), self._milliseconds(forward)
        return {
            "forward ms": alone,
            "backward ms": self._milliseconds(lambda: forward().backward(gradient)) - alone,
        }

    def _loader(self, convert: Callable[[ClickBatch], Any]) -> Iterator[Any]:
        return itertools.cycle([convert(batch) for batch in self._batches])

    def ours(self) -> dict[str, Any]:
        shape, device = self._shape, self._device
        with torch.device("meta"):
            tables = [
                trainpipe.Table(key, rows, shape.dim) for key, rows in zip(KEYS, shape.rows, strict=True)
            ]
            bags = trainpipe.EmbeddingBags(tables)
        table_optimizer = trainpipe.TableOptimizer("rowwise_adagrad", TABLE_LR)
        model = trainpipe.shard(Network(bags, shape, device), device, table_optimizer)
        optimizer = torch.optim.SGD(model.dense_parameters(), DENSE_LR)
        with trainpipe.TrainPipelineSparseDist(model, optimizer, device) as pipeline:
            ms = self._milliseconds(functools.partial(pipeline.progress, self._loader(lambda batch: batch)))
            result = {"ms": ms, "bottleneck": pipeline.stats.bottleneck(), "explain": pipeline.explain()}
            resident = self._loader(lambda batch: batch.to(device))
            result["resident ms"] = self._milliseconds(functools.partial(pipeline.progress, resident))
            if not math.isfinite(pipeline.last_step.loss):
                raise FloatingPointError("the loss is not finite")
        return result | {"speed over resident batches": result["resident ms"] / ms}

    def torchrec(self) -> dict[str, Any]:
        import torchrec
        from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

        configs = [
            torchrec.EmbeddingBagConfig(rows, self._shape.dim, key, feature_names=[key])
            for key, rows in zip(KEYS, self._shape.rows, strict=True)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        dist.init_process_group(
            streams_for(self._device).backend, store=dist.HashStore(), rank=0, world_size=1
        )
        try:
            network = Network(tables, self._shape, self._device)
            pipeline = TrainPipelineSparseDist(
                *contenders.distribute(network, "tables", self._device), self._device
            )
            loader = self._loader(functools.partial(contenders.for_torchrec, device=self._device))
            ms = self._milliseconds(functools.partial(pipeline.progress, loader))
            assert pipeline._pipelined_modules, "torchrec's tracing found no module to pipeline"
            return {"ms": ms}
        finally:
            dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--tiny", action="store_true")
    options, device = parser.parse_args(), resolve("cuda")
    memory = torch.cuda.get_device_properties(device).total_memory
    shape = Shape(50, 4, 8, 16) if options.tiny else Shape.within(memory // 3)
    bench = Bench(shape, device, 1 if options.tiny else 20)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device),
        "shape": vars(shape),
        "targets": TARGETS,
    }
    for part in (bench.kernels, bench.ours, bench.fbgemm, bench.torchrec):
        report[part.__name__] = part() if part in (bench.kernels, bench.ours) else _peer(part)
        if "ms" in report.get("torchrec", {}):
            report["ours"]["speed over torchrec"] = report["torchrec"]["ms"] / report["ours"]["ms"]
        options.json.write_text(json.dumps(report))  # after each part, in case the time runs out
        gc.collect()
        torch.cuda.empty_cache()


def _peer(part: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if torch.version.cuda is None:
        return {"not run": "fbgemm has no kernels for an emulated device"}
    try:
        with warnings.catch_warnings(action="ignore"):
            return part()
    except Exception as error:  # absent, or built for another torch
        return {"not run": describe(error)}


if __name__ == "__main__":
    main()
