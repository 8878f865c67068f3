"""Writes the results of `trainpipe predict` and `trainpipe recommend` as CSV or Parquet."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batches import Source
from batches.columns import names
from batches.files.location import Location
from batches.fit.drift import Drift
from batches.values.text import buffers, holds, is_list, is_text, matches, plain, to_text
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.job.planning.columns import split_names
from trainpipe.job.planning.settings import JobError
from trainpipe.job.runs.predictor import Predictor, scored_chunks
from trainpipe.job.runs.transfer import check_destination, is_among, replacing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_scores(
    predictor: Predictor, source: Source, keep: tuple[str, ...], out: AnyPath | None, drift: Drift
) -> int:
    """Write each row's score beside its columns to `keep`, and return the number of rows.

    `drift` collects how the rows differ from the training data.
    """
    wanted = split_names(keep, source)
    labels = predictor.schema.targets
    source = predictor.source(source, wanted)
    kept = list(dict.fromkeys(names.match(wanted, source.names, source.name)))
    score_names = ["score"]
    if len(labels) > 1:
        score_names = [f"score_{target.name}" for target in labels]
    if taken := [name for name in kept if name in score_names]:
        raise JobError(f"cannot keep a column named {taken[0]!r}: the scores have that name")
    tables = (
        pa.table([*map(chunk.column, kept), *scores.reshape(len(chunk), -1).T], [*kept, *score_names])
        for chunk, scores in scored_chunks(predictor, source, drift, kept)
    )
    empty = pa.schema(
        [*((name, pa.string()) for name in kept), *((name, pa.float32()) for name in score_names)]
    )
    return write_tables(tables, empty.empty_table(), out, source.locations)


def write_tables(
    tables: Iterator[pa.Table], empty: pa.Table, out: AnyPath | None, inputs: list[Location]
) -> int:
    """Write the tables to `out`, or to standard output, and return the number of rows.

    `empty` has the columns, for when there is no table. None of the `inputs` is ever replaced.
    """
    if out is None:
        return _write_text(tables, empty.column_names, ",", sys.stdout.buffer)
    suffix = check_destination(out, (*_SEPARATORS, ".parquet"))
    if is_among(out, inputs):
        raise JobError(f"{out} is the input; write the scores to another file")
    with replacing(out) as partial, partial.open("wb") as file:
        if suffix == ".parquet":
            return _write_parquet(tables, empty, file)
        return _write_text(tables, empty.column_names, _SEPARATORS[suffix], file)


def _write_parquet(tables: Iterator[pa.Table], empty: pa.Table, file: BinaryIO) -> int:
    first = next(tables, empty)
    rows = first.num_rows
    with pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
            rows += table.num_rows
    return rows


def _write_text(tables: Iterator[pa.Table], header: list[str], separator: str, file: BinaryIO) -> int:
    file.write(separator.join(_cells(pa.array(header)).to_pylist()).encode() + b"\n")
    rows = 0
    for table in tables:
        lines = pc.binary_join_element_wise(*(_cells(plain(column)) for column in table.columns), separator)
        with_line_ends = pc.binary_join_element_wise(lines, "", "\n")
        _, all_bytes = buffers(with_line_ends)  # Arrow stores an array's strings end to end.
        file.write(all_bytes.tobytes())
        rows += table.num_rows
    return rows


def _cells(values: pa.Array) -> pa.Array:
    """Return the values as CSV cells. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if is_list(values.type):
        values = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    elif pa.types.is_nested(values.type):
        raise JobError(f"a kept column of type {values.type} does not fit a CSV file; write .parquet")
    if is_text(values.type):
        text = values.cast(pa.string()).fill_null("")
    else:
        text = to_text(values)
    if holds(text, b"=+-@\t\r"):
        number = matches(text, r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
        formula = matches(text, r"(?s)(?:\s*[=+\-@]|[\t\r]).*") & ~number
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    # Semicolons are quoted too, because in some countries they separate cells.
    if holds(text, b',;\t"\r\n'):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(pc.match_substring_regex(text, r'[,;\t"\r\n]'), quoted, text)
    return text
