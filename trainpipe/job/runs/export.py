"""Does `trainpipe export`: writes a model that runs without trainpipe, or the tables' vectors by id."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from batches import DataError, Source
from batches.columns import names
from batches.columns.cells import read_id_texts
from batches.columns.schema import Column
from batches.files import stored
from batches.values.ids import MISSING, hash_text
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.job.inputs.data import open_log
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.predictor import Predictor
from trainpipe.job.runs.recommender import Recommender
from trainpipe.job.runs.transfer import check_destination, is_among, replacing, uploading
from trainpipe.serving import formats, inputs
from trainpipe.serving.description import plain
from trainpipe.serving.graphs import tables_in

_VECTORS_AT_A_TIME = 2**16


class _IdsWithRows(NamedTuple):
    """Some ids of a column, the column's embedding table, and each id's row in that table."""

    column: str
    ids: pa.Array
    table: Tensor
    rows: np.ndarray


def export_model(run: Predictor | Recommender, out: AnyPath, int8: bool) -> list[AnyPath]:
    """Write the model and what makes its inputs. Return the files, which appear once all are done."""
    check_destination(out, formats.SUFFIXES)
    graph = run.graph(int8)
    stem = Path(out.name).stem
    with (
        uploading(out.parent) as local,
        tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=local) as folder,
    ):
        formats.write_graph(graph, _example(run.inputs.description), Path(folder, out.name))
        described = json.dumps(run.inputs.description, default=plain)
        Path(folder, f"{stem}.inputs.json").write_text(described + "\n", "utf-8")
        module = re.sub(r"\W", "_", stem)
        shutil.copyfile(inputs.__file__, Path(folder, f"{module}_inputs.py"))
        written = sorted(Path(folder).iterdir(), key=lambda file: (file.name != out.name, file.name))
        for file in written:
            os.replace(file, local / file.name)
    return [out.with_name(file.name) for file in written]


def _example(description: Any) -> dict[str, np.ndarray]:
    """Return the inputs on which the model is traced: three empty requests, with lists of five."""
    empty = {column["name"]: None for column in description["columns"]} | {"history": None}
    arrays = inputs.Inputs(description)([empty] * 3)
    for name in arrays.keys() - {"dense", "ids"}:
        arrays[name] = np.zeros((3, 5), arrays[name].dtype)
    return arrays


def export_embeddings(
    run: Predictor | Recommender, settings: Settings, files: Sequence[str], out: AnyPath
) -> dict[str, int]:
    """Write a Parquet file with rows of `column`, `id` and `embedding`.

    A run that predicts labels keeps only hashes of its ids, so their text comes from `files`. Return the
    number of `ids` written, and that of the `unnamed` table rows, whose ids were in none of the files.
    """
    check_destination(out, (".parquet",))
    unnamed: list[int] = []
    if isinstance(run, Recommender):
        items = run.events.items
        parts = iter([_IdsWithRows(run.item, items, run.item_vectors, rows=np.arange(len(items)))])
    else:
        parts = _named_rows(run, run.source(_files_with_ids(settings, files, out)), unnamed)
    fields = [
        ("column", pa.string()),
        ("id", pa.string()),
        ("embedding", pa.list_(pa.float32(), settings.dim)),
    ]
    schema = stored.stamped(pa.schema(fields))
    count = 0
    with replacing(out) as partial, pq.ParquetWriter(partial, schema) as writer:
        for column, ids, table, rows in parts:
            for start in range(0, len(rows), _VECTORS_AT_A_TIME):
                some_ids = ids.slice(start, _VECTORS_AT_A_TIME).cast(pa.string())
                their_rows = rows[start : start + len(some_ids)].astype(np.int64)
                numbers = table[their_rows].float().reshape(-1).numpy()
                vectors = pa.FixedSizeListArray.from_arrays(numbers, settings.dim)
                column_names = pa.repeat(column, len(some_ids))
                writer.write_table(pa.table([column_names, some_ids, vectors], schema=schema))
            count += len(rows)
    return {"ids": count, "unnamed": sum(unnamed)}


def _files_with_ids(settings: Settings, files: Sequence[str], out: AnyPath) -> Source:
    """Open the files of --ids, or else the run's training files."""
    if files:
        source = Source(list(files), **settings.reading)
    else:
        try:
            source = open_log(settings)
        except DataError as error:
            advice = "A run keeps only hashes of its ids; name files that hold them with --ids"
            raise JobError(f"{error}. {advice}") from None
    if is_among(out, source.locations):
        raise JobError(f"{out} is an input; write the embeddings to another file")
    return source


def _named_rows(run: Predictor, source: Source, unnamed: list[int]) -> Iterator[_IdsWithRows]:
    """Yield each id of the source that has a row, once. `unnamed` gets the counts of the other rows."""
    present = set(map(names.key, source.names))
    tables = tables_in(run.model)
    columns = [
        column for column in run.schema.inputs if column.holds_ids and names.key(column.name) in present
    ]
    if not columns:
        raise JobError(f"{source.name} has none of the model's columns of ids")
    # If a column has several features, the reversal makes its first one win.
    keys = {feature.column: feature.key for feature in reversed(run.schema.features)}
    # A column that lists a user's earlier items has no table of its own, and uses the item column's.
    table_columns = {column.name: run.schema[column.history_of or column.name] for column in columns}
    seen = {table_column.name: np.array([MISSING]) for table_column in table_columns.values()}
    for chunk in source.chunks(list(table_columns)):
        for column in columns:
            table_column = table_columns[column.name]
            ids = read_id_texts(chunk, column).unique()
            hashes = hash_text(ids)
            rows = table_column.table_rows_of(hashes)
            # Row 0 is for unknown ids, unless the table is hashed.
            new = ~np.isin(hashes, seen[table_column.name]) & ((rows > 0) | bool(table_column.hashed_rows))
            seen[table_column.name] = np.concatenate([seen[table_column.name], hashes[new]])
            yield _IdsWithRows(table_column.name, ids.filter(new), tables[keys[table_column.name]], rows[new])
    unnamed += [_unnamed(run.schema[name], hashes) for name, hashes in seen.items()]


def _unnamed(column: Column, seen: np.ndarray) -> int:
    """Count the ids of the column's vocabulary whose hashes are not among those `seen`."""
    return int((~np.isin(column.vocabulary, seen)).sum())
