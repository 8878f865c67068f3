"""Is reading faster than training, does memory stay flat as the file grows, and do ranks share the work?

    .venv/bin/python -m benchmarks.reading [--rows 5000000] [--ranks]

Writes two synthetic Criteo-shaped files to a temporary folder, one with a tenth of the rows (1.4 GB in all
at the default size). Each measurement runs on one thread in a process of its own, so that its peak memory
is its own. Times are CPU times.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv, parquet

import trainpipe
from batches import ClickBatch, ClickLoader, Jagged, Schema, Source, Split, infer_schema
from trainpipe.models import DLRM
from trainpipe.testing import run_ranks

BATCH_ROWS, DIM, RANKS = 256, 16, 8
LAYOUTS = ("raw Criteo", "quoted CSV", "Parquet", "Parquet of one row group", "one gzip file")
# As in click logs, from a handful of values to millions, so that some columns are hashed.
CARDINALITIES = np.geomspace(4, 10_000_000, 26)


def log_uniform(draw: np.random.Generator, count: float, shape: Any) -> np.ndarray:
    return (count ** draw.random(shape)).astype(np.int64) - 1


def criteo_rows(draw: np.random.Generator, rows: int) -> pa.Table:
    columns = [pa.array((draw.random(rows) < 0.25).astype(np.int8))]
    columns += [pa.array(log_uniform(draw, 2000, rows), mask=draw.random(rows) < 0.2) for _ in range(13)]
    for count in CARDINALITIES:
        scrambled = (log_uniform(draw, count, rows) * 2_654_435_761 + 12_345).astype(">u4")
        digits = np.frombuffer(scrambled.tobytes().hex().encode(), "S8")
        columns.append(pa.array(digits, mask=draw.random(rows) < 0.1).cast(pa.string()))
    return pa.table(columns, [str(index) for index in range(40)])


def generate(path: Path, rows: int) -> None:
    draw = np.random.default_rng(0)
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for first in range(0, rows, 100_000):
            csv.write_csv(criteo_rows(draw, min(100_000, rows - first)), file, options)


def pipeline_of(model: DLRM) -> Any:
    sharded = trainpipe.shard(model, "cpu", trainpipe.TableOptimizer("rowwise_adagrad", 0.05))
    return trainpipe.TrainPipelineSparseDist(sharded, torch.optim.SGD(model.layers.parameters(), 0.05), "cpu")


def training_speed(steps: int) -> float:
    """Rows a second on the workload "small", from batches that are ready in memory."""
    draw, keys = np.random.default_rng(0), [f"c{index}" for index in range(26)]
    ids = torch.from_numpy(log_uniform(draw, 100_000, (64, BATCH_ROWS, 26)))
    labels = torch.rand(BATCH_ROWS).round()
    batches = cycle(
        [ClickBatch(torch.randn(BATCH_ROWS, 13), Jagged.from_columns(keys, i), labels) for i in ids]
    )
    with pipeline_of(DLRM([trainpipe.Table(key, 100_000, DIM) for key in keys], 13)) as pipeline:
        sum(1 for _ in pipeline.run(islice(batches, 50)))
        start = time.process_time()
        return sum(BATCH_ROWS for _ in pipeline.run(islice(batches, steps))) / (time.process_time() - start)


def job(path: Path) -> dict[str, float]:
    """Infers the schema, times an epoch of reading alone, then trains an epoch on the file."""
    start = time.process_time()
    schema = infer_schema(path, rows=Split().train)
    inferred = time.process_time()
    loader = ClickLoader(path, schema, BATCH_ROWS, shuffle=True)
    rows = sum(len(batch.dense) for batch in loader)
    read = time.process_time()
    with pipeline_of(DLRM.from_schema(schema, DIM)) as pipeline:
        trainpipe.Trainer(pipeline).fit(loader, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    tables = sum(feature.rows for feature in schema.features) * (DIM + 1) * 4  # with Adagrad's state
    speeds = {"schema": rows / (inferred - start), "reading": rows / (read - inferred)}
    return {**speeds, "peak": peak / 1e6, "tables": tables / 1e6}


def cpu_seconds(source: Source, schema: Schema, rank: int, ranks: int) -> float:
    """One rank's time for an epoch."""
    start = time.process_time()
    for _ in ClickLoader(source, schema, BATCH_ROWS, shuffle=True, rank=rank, world_size=ranks):
        pass
    return time.process_time() - start


def schema_cpu_seconds(path: Path) -> float:
    start = time.process_time()
    infer_schema(path, rows=Split().train, across_ranks=True)
    return time.process_time() - start


def rewrite(path: Path, layout: str) -> Path:
    """The same rows in another layout."""
    table = csv.read_csv(
        path,
        csv.ReadOptions(column_names=Source(path).names),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types={f"C{i}": pa.string() for i in range(1, 27)}),
    )
    other = path.with_name(layout.replace(" ", "_"))
    if layout == "quoted CSV":
        csv.write_csv(table, other)
    elif layout.startswith("Parquet"):
        parquet.write_table(table, other, row_group_size=len(table) if "one" in layout else 50_000)
    else:
        with pa.output_stream(other, compression="gzip") as file:
            file.write(path.read_bytes())
    return other


def compare_ranks(rows: int) -> None:
    print(f"CPU time of the slowest of {RANKS} ranks, as a share of one process's, on {rows:,} rows")
    with tempfile.TemporaryDirectory() as folder:
        generate(path := Path(folder) / "clicks.txt", rows)
        schema = infer_schema(path)
        for layout in LAYOUTS:
            source = Source(path if layout == LAYOUTS[0] else rewrite(path, layout))
            whole = cpu_seconds(source, schema, 0, 1)
            # The first to read scans text for its segments, which the ranks otherwise do with the schema.
            scanning = cpu_seconds(source, schema, RANKS - 1, RANKS)
            known = max(cpu_seconds(source, schema, rank, RANKS) for rank in (0, RANKS - 1))
            print(
                f"  an epoch, {layout}: {known / whole:.2f}; {scanning / whole:.2f} with the scan", flush=True
            )
        slowest = max(run_ranks(schema_cpu_seconds, RANKS, path))
        print(f"  the schema, {LAYOUTS[0]}: {slowest / schema_cpu_seconds(path):.2f}")


def one_thread() -> None:
    torch.set_num_threads(1)
    pa.set_cpu_count(1)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), one_thread) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000, help="rows of the larger file")
    parser.add_argument("--steps", type=int, default=1000, help="timed steps of the small workload")
    parser.add_argument("--ranks", action="store_true", help="compare a rank with one process instead")
    arguments = parser.parse_args()
    if arguments.ranks:
        one_thread()
        compare_ranks(arguments.rows)
        return
    print(f"{'rows':>10} {'schema rows/s':>14} {'reading rows/s':>15} {'peak MB':>8} {'tables MB':>10}")
    results = []
    for rows in (arguments.rows // 10, arguments.rows):
        with tempfile.TemporaryDirectory() as folder:
            alone(generate, Path(folder) / "clicks.txt", rows)
            results.append(found := alone(job, Path(folder) / "clicks.txt"))
        speeds = f"{found['schema']:>14,.0f} {found['reading']:>15,.0f}"
        print(f"{rows:>10,} {speeds} {found['peak']:>8.0f} {found['tables']:>10.0f}", flush=True)
    training = alone(training_speed, arguments.steps)
    small, large = (found["peak"] - found["tables"] for found in results)
    print(f"training on the small workload: {training:,.0f} rows/s")
    print(f"reading and encoding: {results[1]['reading'] / training:.2f}x as fast as training")
    print(f"peak memory apart from the tables: {large:.0f} MB against {small:.0f} MB, {large / small:.2f}x")


if __name__ == "__main__":
    main()
