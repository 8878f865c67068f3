"""A schema in words, for the terminal and the report."""

from __future__ import annotations

from batches import Schema
from batches.errors import shown
from batches.schema import FEATURE_KINDS, Column
from trainpipe.job.settings import Settings

HEADINGS = ("column", "kind", "missing", "distinct", "encoding", "table rows", "memory", "why")


def schema_rows(schema: Schema, settings: Settings) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for column in schema.columns:
        table_rows = sum(column.table_rows().values()) if column.kind in FEATURE_KINDS else 0
        counted = column.distinct or column.missing
        missing = f"{column.missing / max(schema.fitted_rows, 1):.1%}" if counted else ""
        sizes = (f"{table_rows:,}", size(table_rows * settings.dim * 4)) if table_rows else ("", "")
        distinct = f"{column.distinct:,}" if counted else ""
        rows.append((column.name, column.kind, missing, distinct, _encoding(column), *sizes, column.reason))
    return rows


def _encoding(column: Column) -> str:
    if column.holds_ids:
        extras = {"amount": column.amount, "weights": column.weighted, "0 pads": column.padded}
        return ", ".join(["hash" if column.hashed_rows else "vocabulary", *filter(extras.get, extras)])
    if column.kind == "vector":
        return f"{column.width} numbers, scaled"
    if column.kind == "timestamp":
        return "hour, weekday, time"
    if column.kind == "numeric":
        return ("log" if column.log else "scaled") + (", buckets" if column.edges else "")
    return ""


def totals(schema: Schema, settings: Settings) -> str:
    rows = sum(feature.rows for feature in schema.features)
    rate = "" if schema.positive_rate is None else f", {schema.positive_rate:.1%} positive"
    memory = f"{len(schema.features)} tables of dimension {settings.dim} take {size(rows * settings.dim * 4)}"
    return f"{schema.rows:,} rows{rate}; {memory}"


def remarks(schema: Schema) -> list[str]:
    ignored = [
        column for column in schema.columns if column.kind == "ignored" and column.reason != "as asked"
    ]
    return [
        *(f"column {shown(column.name)} is left out: {column.reason}" for column in ignored),
        *schema.notes,
    ]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
