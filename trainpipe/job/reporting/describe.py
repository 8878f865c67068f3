"""Puts a schema and a test's metrics into words, so that the terminal and the report show the same text."""

from __future__ import annotations

from typing import Any

from batches import Schema
from batches.columns.schema import FEATURE_KINDS, Column, Target
from batches.errors import shown
from trainpipe.job.planning.settings import Settings

FLOAT_BYTES = 4  # A table's memory is given as for float32.
HEADINGS = ("column", "kind", "missing", "distinct", "encoding", "table rows", "memory", "why")
METRICS = {
    "normalized_entropy": "normalised entropy",
    "calibration": "calibration",
    "grouped_auc": "grouped AUC",
    "logloss": "log loss",
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "mrr": "MRR",
    "precision@10": "precision@10",
    "recall@10": "recall@10",
    "hr@10": "HR@10",
    "ndcg@10": "NDCG@10",
}
RANKING_METRICS = ("hr@10", "ndcg@10", "precision@10", "recall@10", "mrr")
# These are the simple rankings that a next-item model is compared with.
RULES = {
    "popularity": "popularity",
    "most_frequent": "the user's most frequent items",
    "most_recent": "the user's most recent items",
    "co_occurrence": "item-to-item co-occurrence",
}
# These are the parts of a next-item test that are also reported by themselves. A basket is the items that one
# user took at one moment.
PARTS = {
    "with_history": "the baskets of users with a history",
    "next_visit": "each such user's first held-out basket",
}


def schema_rows(schema: Schema, settings: Settings) -> list[tuple[str, ...]]:
    """Return a row of text for each column, under `HEADINGS`."""
    rows: list[tuple[str, ...]] = []
    for column in schema.columns:
        table_rows = table_rows_of(column)
        missing = distinct = ""
        if column.distinct or column.missing:
            missing = f"{column.missing / max(schema.fitted_rows, 1):.1%}"
            distinct = f"{column.distinct:,}"
        sizes = ("", "")
        if table_rows:
            sizes = (f"{table_rows:,}", size(table_rows * settings.dim * FLOAT_BYTES))
        rows.append((column.name, column.kind, missing, distinct, _encoding(column), *sizes, column.reason))
    return rows


def table_rows_of(column: Column) -> int:
    """Return the number of rows in a column's own embedding tables.

    A history, which is a list of a user's earlier items, shares the item's table and so has none.
    """
    if column.kind == "item":
        return column.distinct
    if column.kind not in FEATURE_KINDS or column.history_of:
        return 0
    return sum(column.table_rows().values())


def _encoding(column: Column) -> str:
    """Describe in a few words how a column's values reach the model."""
    if column.history_of:
        return f"the last {column.history_length}, in order"
    if column.holds_ids:
        extras = {"amount": column.amount, "weights": column.weighted, "0 pads": column.padded}
        lookup = "vocabulary"
        if column.mapped:
            lookup = "map"
        elif column.hashed_rows:
            lookup = "hash"
        return ", ".join([lookup, *filter(extras.get, extras)])
    if column.kind == "vector":
        return f"{column.width} numbers, scaled"
    if column.kind == "timestamp":
        return "hour, weekday, time"
    if column.kind == "numeric":
        scale = "scaled"
        if column.log:
            scale = "log"
        if column.edges:
            return f"{scale}, buckets"
        return scale
    return ""


def totals(schema: Schema, settings: Settings) -> str:
    """Return one line with the number of rows, the share of positives and the size of the tables."""
    rows = sum(map(table_rows_of, schema.columns))
    tables = len(schema.features) - len(schema.histories) + (schema.column_of_kind("item") is not None)
    rate = ""
    if schema.positive_rate is not None:
        rate = f", {schema.positive_rate:.1%} positive"
    take = "take"
    if any(column.mapped for column in schema.inputs):  # Such a table gets each row only when its id arrives.
        take = "take at most"
    total_size = size(rows * settings.dim * FLOAT_BYTES)
    memory = f"{tables} tables of dimension {settings.dim} {take} {total_size}"
    if tables == 1:
        memory = f"1 table of dimension {settings.dim} takes {total_size}"
    return f"{schema.rows:,} rows{rate}; {memory}"


def _target(target: Target) -> str:
    if target.kind == "binary":
        return f"label {shown(target.name)}: yes or no, {target.mean:.1%} positive in {target.rows:,} rows"
    kind = {"soft": "soft labels from 0 to 1", "count": "counts, by a Poisson loss"}.get(
        target.kind, target.kind
    )
    return f"label {shown(target.name)}: {kind}, with a mean of {target.mean:.4g} in {target.rows:,} rows"


def remarks(schema: Schema) -> list[str]:
    """Return the lines under the schema, which describe the labels, the ignored columns and any notes."""
    labels = []
    if not schema.one_binary_label:
        labels = [_target(target) for target in schema.targets]
    ignored = [
        column for column in schema.columns if column.kind == "ignored" and column.reason != "as asked"
    ]
    return [
        *labels,
        *(f"column {shown(column.name)} is left out: {column.reason}" for column in ignored),
        *schema.notes,
    ]


def named_metrics(results: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Return the name and the value of each metric worth showing. The most important one comes last."""
    if "tasks" in results:
        return [
            (f"{task}: {name}", value)
            for task, of_task in results["tasks"].items()
            for name, value in named_metrics(of_task)
        ]
    return [(name, results[key]) for key, name in METRICS.items() if key in results]


def size(count: float) -> str:
    """Format a number of bytes, as in "1.5 MB"."""
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if count < 1000:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"
