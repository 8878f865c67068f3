"""The benchmark of scripts/check_gpu: the table kernels and a whole step, on one card, at MLPerf's shape."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import trainpipe
from benchmarks.pipeline import contenders, mlperf
from benchmarks.pipeline.contenders import DENSE_LR, TABLE_LR
from benchmarks.pipeline.mlperf import BAG_LENGTHS, Network, Shape
from benchmarks.pipeline.workloads import KEYS
from trainpipe.errors import describe
from trainpipe.streams import resolve, streams_for
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, ShardStep
from trainpipe.tables.kernels.gpu import general_kernel
from trainpipe.tables.kernels.gpu.fbgemm_kernel import FbgemmKernel
from trainpipe.tables.optim.base import Factors
from trainpipe.tables.optim.rules import RowWiseAdagradRule
from trainpipe.tables.store.row_store import Slots

TARGETS = {
    "share of the copy bandwidth": 0.7,
    "speed over torchrec": 1.1,
    "speed over resident batches": 0.95,
}
Run = Callable[[], object]


class Bench:
    """The parts of the benchmark. Each builds its own tables, one copy of which takes a third of the card.

    The peers also run on a CPU, where the tests can see that they work.
    """

    def __init__(self, shape: Shape, device: torch.device, rounds: int, repeats: int) -> None:
        self._shape = shape
        self._device = device
        self._rounds = rounds
        self._repeats = repeats
        self._on_gpu = device.type == "cuda"
        self._batches = mlperf.make_batches(shape, min(8, repeats))
        if self._on_gpu:
            self._batches = [batch.pin_memory() for batch in self._batches]

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _race(self, runs: Mapping[str, Run]) -> dict[str, list[float]]:
        """Return each contender's milliseconds in interleaved rounds, after one round that warms up."""
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(1 + self._rounds):
            for name, run in runs.items():
                run()  # A pipeline that is given other batches starts to read ahead anew.
                start = self._now()
                for _ in range(self._repeats):
                    run()
                times[name].append(1000 * (self._now() - start) / self._repeats)
        return {name: rounds[1:] for name, rounds in times.items()}

    def _device_milliseconds(self, run: Run) -> float:
        """Return the median time that the device takes, with a cold cache and the host out of the way."""
        if torch.version.cuda is None:
            return statistics.median(self._race({"run": run})["run"])
        cache_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        larger_than_the_cache = torch.empty(cache_bytes, dtype=torch.float32, device=self._device)
        times = []
        for _ in range(1 + self._repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            larger_than_the_cache.sum()
            torch.cuda._sleep(4_000_000)  # Meanwhile the host queues all of the launches.
            start.record()
            run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return statistics.median(times[1:])

    def kernels(self) -> dict[str, Any]:
        """Time each kernel on the same table.

        The bytes that a kernel must move are each distinct row, each bag's vector and each id, once.
        """
        shape = self._shape
        device = self._device
        ends = list(itertools.accumulate(shape.rows))
        weight = torch.rand(ends[-1], shape.dim, device=device)
        slots = Slots(weight, {"sum": torch.zeros(ends[-1], 1, device=device)}, ends)
        sparse = self._batches[0].sparse
        shifts = torch.tensor([0, *ends[:-1]]).repeat_interleave(torch.tensor(BAG_LENGTHS) * shape.batch)
        bags = Bags((sparse.values() + shifts).to(device), sparse.lengths().to(device, torch.int64))

        source = weight[: 1 << 21]
        copy = functools.partial(source.clone().copy_, source)
        bandwidth = 2 * source.nbytes / self._device_milliseconds(copy)
        streams = streams_for(device)
        ours = general_kernel(shape.dim, weight.dtype, RowWiseAdagradRule(), streams)

        def of_fbgemm() -> dict[str, Any]:
            return self._time_kernel(FbgemmKernel(streams, ours), slots, bags, bandwidth)

        return {
            "copy GB/s": bandwidth / 1e6,
            "ours": self._time_kernel(ours, slots, bags, bandwidth),
            "fbgemm": self._peer(of_fbgemm),
        }

    def _time_kernel(self, kernel: Kernel, slots: Slots, bags: Bags, bandwidth: float) -> dict[str, Any]:
        """Time one kernel's pooling, norm, update and sort. Only fbgemm sorts inside its update."""
        weight = slots.weight
        gradient = torch.randn(len(bags.lengths), weight.shape[1], device=self._device)
        gradients = [BagGradients(gradient)]
        steps = [ShardStep(Factors(TABLE_LR))] * len(slots.ends)
        runs = kernel.prepare(bags, len(weight))
        of_rows = len(bags.ids.unique()) * weight[0].nbytes
        of_bags = gradient.nbytes + bags.ids.nbytes
        update = functools.partial(kernel.update, runs, gradients, slots, RowWiseAdagradRule(), steps)
        result: dict[str, Any] = {"name": kernel.name}
        for name, must_move, run in (
            ("pool", of_bags + of_rows, lambda: kernel.pool(weight, bags, len(KEYS))),
            ("norm", of_bags, lambda: kernel.squared_norms(runs, gradients, slots.ends)),
            ("update", of_bags + 2 * of_rows, update),
        ):
            ms = self._device_milliseconds(run)
            share = must_move / ms / bandwidth
            result[name] = {"ms": ms, "bytes": must_move, "share of the copy bandwidth": share}
        result["sort"] = {"ms": self._device_milliseconds(lambda: kernel.prepare(bags, len(weight)))}
        return result

    def steps(self) -> dict[str, Any]:
        """Time whole steps: ours with batches from the host and with resident ones, and torchrec's."""
        with contextlib.ExitStack() as cleanup:
            pipeline = cleanup.enter_context(self._our_pipeline())
            from_host = itertools.cycle(self._batches)
            resident = itertools.cycle([batch.to(self._device) for batch in self._batches])
            runs: dict[str, Run] = {"ours": functools.partial(pipeline.progress, from_host)}
            peer = self._peer(lambda: {"step": cleanup.enter_context(self._torchrec_step())})
            if "step" in peer:
                runs["torchrec"] = peer.pop("step")
            times = self._race(runs)
            result = {"bottleneck": pipeline.stats.bottleneck(), "explain": pipeline.explain()}
            times |= self._race({"resident": functools.partial(pipeline.progress, resident)})
            if not math.isfinite(pipeline.last_step.loss):
                raise FloatingPointError("the loss is not finite")

        ms = {name: statistics.median(rounds) for name, rounds in times.items()}
        if "torchrec" in times:
            speeds = [theirs / ours for theirs, ours in zip(times["torchrec"], times["ours"], strict=True)]
            peer = {
                "ms": ms["torchrec"],
                "speed over torchrec": statistics.median(speeds),
                "by round": speeds,
            }
        return result | {
            "ms": ms["ours"],
            "resident ms": ms["resident"],
            "speed over resident batches": ms["resident"] / ms["ours"],
            "torchrec": peer,
        }

    def _our_pipeline(self) -> Any:
        shape = self._shape
        tables = [trainpipe.Table(key, rows, shape.dim) for key, rows in zip(KEYS, shape.rows, strict=True)]
        with torch.device("meta"):
            bags = trainpipe.EmbeddingBags(tables)
        table_optimizer = trainpipe.TableOptimizer("rowwise_adagrad", TABLE_LR)
        model = trainpipe.shard(Network(bags, shape, self._device), self._device, table_optimizer)
        optimizer = torch.optim.SGD(model.dense_parameters(), DENSE_LR)
        return trainpipe.TrainPipelineSparseDist(model, optimizer, self._device)

    @contextlib.contextmanager
    def _torchrec_step(self) -> Iterator[Run]:
        import torchrec
        from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

        device = self._device
        configs = [
            torchrec.EmbeddingBagConfig(rows, self._shape.dim, key, feature_names=[key])
            for key, rows in zip(KEYS, self._shape.rows, strict=True)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        dist.init_process_group(streams_for(device).backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            network = Network(tables, self._shape, device)
            pipeline = TrainPipelineSparseDist(*contenders.distribute(network, "tables", device), device)
            loader = itertools.cycle([contenders.for_torchrec(batch, device) for batch in self._batches])
            pipeline.progress(loader)
            assert pipeline._pipelined_modules, "torchrec's tracing found no module to pipeline"
            yield functools.partial(pipeline.progress, loader)
        finally:
            dist.destroy_process_group()

    def _peer(self, part: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Run a part that needs fbgemm, or say why it cannot run."""
        if self._on_gpu and torch.version.cuda is None:
            return {"not run": "fbgemm has no kernels for an emulated device"}
        try:
            with warnings.catch_warnings(action="ignore"):
                return part()
        except Exception as error:  # It is absent, or was built for another torch.
            return {"not run": describe(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    device = resolve("cuda")
    if options.tiny:
        shape = Shape(50, 4, 8, 16)
        bench = Bench(shape, device, rounds=1, repeats=1)
    else:
        shape = Shape.within(torch.cuda.get_device_properties(device).total_memory // 3)
        bench = Bench(shape, device, rounds=7, repeats=30)
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device),
        "shape": vars(shape),
        "targets": TARGETS,
    }
    for part in (bench.kernels, bench.steps):
        report[part.__name__] = part()
        options.json.write_text(json.dumps(report))  # This keeps each part, in case the time runs out.
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
