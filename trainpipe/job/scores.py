"""Writing scores, with the columns that the user keeps, as CSV or Parquet."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batches import Source, names
from batches.drift import Drift
from batches.values.text import buffers, holds, is_list, is_text, matches, plain, to_text
from trainpipe.job.columns import split_names
from trainpipe.job.folder import replacing
from trainpipe.job.predictor import Predictor, scored_chunks
from trainpipe.job.settings import JobError, check_local

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def write_scores(
    predictor: Predictor, source: Source, keep: tuple[str, ...], out: Path | None, drift: Drift
) -> int:
    """To standard output if `out` is None. Returns the number of rows, and tells `drift` of them."""
    kept = list(dict.fromkeys(names.match(split_names(keep, source), source.names, source.name)))
    if "score" in kept:
        raise JobError("cannot keep a column named 'score': the scores have that name")
    tables = (
        pa.table({**{name: chunk.column(name) for name in kept}, "score": scores})
        for chunk, scores in scored_chunks(predictor, source, drift, kept)
    )
    header = [*kept, "score"]
    if out is None:
        return _write_text(tables, header, ",", sys.stdout.buffer)
    _check_destination(out, source)
    with replacing(out) as partial, partial.open("wb") as file:
        if out.suffix.lower() == ".parquet":
            return _write_parquet(tables, header, file)
        return _write_text(tables, header, _SEPARATORS[out.suffix.lower()], file)


def _check_destination(out: Path, source: Source) -> None:
    check_local(out, "--out")
    if out.suffix.lower() not in (*_SEPARATORS, ".parquet"):
        raise JobError(f"{out}: the name must end in .csv, .tsv or .parquet")
    if not out.parent.is_dir():
        raise JobError(f"{out.parent}: no such folder")
    if out.exists() and any(map(out.samefile, source.files)):
        raise JobError(f"{out} is the input; write the scores to another file")


def _write_parquet(tables: Iterator[pa.Table], header: list[str], file: BinaryIO) -> int:
    empty = pa.table(
        {name: pa.array([], pa.float32() if name == "score" else pa.string()) for name in header}
    )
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
        file.write(buffers(pc.binary_join_element_wise(lines, "", "\n"))[1].tobytes())
        rows += table.num_rows
    return rows


def _cells(values: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe first; a negative number does not."""
    if is_list(values.type):
        values = pc.binary_join(values.cast(pa.list_(pa.string())), "|")
    elif pa.types.is_nested(values.type):
        raise JobError(f"a kept column of type {values.type} does not fit a CSV file; write .parquet")
    text = values.cast(pa.string()).fill_null("") if is_text(values.type) else to_text(values)
    if holds(text, b"=+-@\t\r"):
        number = matches(text, r"[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
        formula = matches(text, r"(?s)(?:\s*[=+\-@]|[\t\r]).*") & ~number
        text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    # Semicolons too: where they separate cells, what follows one would start a cell of its own.
    if holds(text, b',;\t"\r\n'):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(pc.match_substring_regex(text, r'[,;\t"\r\n]'), quoted, text)
    return text
