"""Measures how much the model relies on each column, for the terminal and the report.

This is permutation importance: it shuffles one column among a sample of the validation rows, and sees how
much worse the model scores them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batches import Schema
from batches.files.chunk import Chunk
from batches.loading.encode import Encoder
from batches.loading.rows import Rows
from batches.values.ids import row_keys
from trainpipe.job.inputs.data import Selection, readers_of
from trainpipe.job.planning.plan import Setup
from trainpipe.trainer import Trainer

# The sample of validation rows has a size between these two.
_MOST_ROWS = 8192
_FEWEST_ROWS = 512
# The sample is sized to stay within this many lookups. Each column costs a pass, and makes every pass dearer.
_LOOKUPS = 2**24
_BATCH_ROWS = 4096
# These arbitrary salts make the two draws independent of each other, and of all other uses of `row_keys`.
_SHUFFLE_SALT = 9
_SAMPLE_SALT = 10


def column_importance(
    trainer: Trainer, plan: Setup, validation: Selection | None, validation_rows: int
) -> list[dict[str, Any]]:
    """Return the rise in `loss` when each column is shuffled, largest first. Every rank must call it.

    For a click model, the entries have the rise in `logloss` and the fall in `auc` instead.
    """
    encoder = Encoder(plan.schema, labelled=True)
    if (rows := _sample(plan, validation, encoder, validation_rows)) is None:
        return []
    replica, replicas = plan.replica()
    rows_of_this_rank = np.arange(replica, len(rows), replicas)

    def score(variant: Rows) -> dict[str, Any]:
        parts = (
            rows_of_this_rank[first : first + _BATCH_ROWS]
            for first in range(0, len(rows_of_this_rank), _BATCH_ROWS)
        )
        return trainer.evaluate([encoder.batch(variant.take(part)) for part in parts])

    predicts_clicks = plan.schema.one_binary_label
    unshuffled = score(rows)
    loss = "loss"
    required_metric = "loss"
    if predicts_clicks:
        loss = "logloss"
        required_metric = "auc"
    if unshuffled[required_metric] is None:
        return []
    shuffled = rows.take(np.argsort(row_keys(rows.fields["rows"], plan.settings.seed, _SHUFFLE_SALT)))
    entries = []
    for column in plan.schema.inputs:
        results = score(encoder.with_column_of(rows, shuffled, column.name))
        entries.append({"column": column.name, loss: results[loss] - unshuffled[loss]})
        if predicts_clicks:
            entries[-1]["auc"] = unshuffled["auc"] - results["auc"]
    return sorted(entries, key=lambda entry: -entry[loss])


def _sample(plan: Setup, validation: Selection | None, encoder: Encoder, validation_rows: int) -> Rows | None:
    """Return an encoded sample of the validation rows, which is the same for any rank and world size."""
    if validation is None or not validation_rows:
        return None
    source, chosen = validation
    share = _affordable_rows(plan.schema) / validation_rows

    def sampled(rows: np.ndarray) -> np.ndarray:
        drawn = row_keys(rows, _SAMPLE_SALT) < share * 2.0**64  # The keys are uniform over 64 bits.
        if chosen is None:
            return drawn
        return drawn & chosen(rows)

    readers = readers_of(plan.settings)
    parts = readers.summarise(source, encoder.columns, lambda: _Encoded(encoder), sampled).parts
    if not parts:
        return None
    rows = Rows.join(parts)
    return rows.take(np.argsort(rows.fields["rows"]))


def _affordable_rows(schema: Schema) -> int:
    """Return the size of the sample, which is smaller for a schema with more columns."""
    rows = _LOOKUPS // (len(schema.inputs) * len(schema.features))
    return min(max(rows, _FEWEST_ROWS), _MOST_ROWS)


class _Encoded:
    """A summary for `Readers.summarise` that encodes and keeps every row that it is given."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.parts: list[Rows] = []

    def add(self, chunk: Chunk) -> None:
        self.parts.append(self._encoder.encode(chunk))

    def merge(self, other: _Encoded) -> None:
        self.parts += other.parts
