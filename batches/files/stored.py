"""Writes and reads the Parquet files that the project stores itself, such as a run's side tables.

Each carries a format version and some notes in its metadata, so that a later release knows how to read it.
"""

from __future__ import annotations

import json
import os
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batches.errors import DataError

_VERSION = 1
_KEY = b"trainpipe"


def stamped(schema: pa.Schema, **notes: Any) -> pa.Schema:
    """Return the schema with the format version and the notes, which are JSON values, as its metadata."""
    return schema.with_metadata({_KEY: json.dumps({"version": _VERSION, **notes})})


def write_table(table: pa.Table, path: str | os.PathLike[str], **notes: Any) -> None:
    """Write the table as Parquet, with the notes that `read_table` gives back."""
    pq.write_table(table.replace_schema_metadata(stamped(table.schema, **notes).metadata), path)


def read_table(
    path: str | os.PathLike[str], columns: list[str], latest: int = _VERSION
) -> tuple[pa.Table, dict[str, Any]]:
    """Return the table, which must have these `columns` and a version up to `latest`, and its notes."""
    try:
        table = pq.ParquetFile(path).read()
        table.select(columns)
        notes = json.loads(table.schema.metadata[_KEY])
        version = notes["version"]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise DataError(f"{path} is missing or damaged: {error}") from None
    if version not in range(1, latest + 1):
        raise DataError(f"{path}: format version {version}, but this release reads {latest}")
    return table, notes
