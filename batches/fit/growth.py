"""Extends an earlier run's schema to new data, so that `--init` can go on from that run's weights.

Every value is encoded as it was before. New ids get table rows after those of the known ids.
"""

from __future__ import annotations

import copy

import numpy as np

from batches.columns.cells import read_ids
from batches.columns.schema import Column, Schema
from batches.errors import DataError, shown
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.fit.base import Encoding
from batches.fit.drift import Drift
from batches.fit.sketches import IdCounts
from batches.loading.encode import Encoder
from batches.loading.readers import Readers
from batches.loading.shares import Chooser

_NEARLY_ALL = 0.9  # If this share of a column's ids is new, they may be known ones in another spelling.


def grown(
    schema: Schema, source: Source, rows: Chooser | None, encoding: Encoding, readers: Readers
) -> Schema:
    """Check every value of `source`, and return a copy of the schema with the new ids of the chosen `rows`.

    Scales and buckets stay the same, because the weights were learned for them.
    """
    encoder = Encoder(schema, labelled=True)
    columns = encoder.columns or source.names[:1]
    seen = readers.summarise(source, columns, lambda: _NewIds(schema, encoder, rows, encoding))
    if not seen.training_rows:
        raise DataError(f"{source.name}: too few rows ({seen.rows}) to train on")
    extended = copy.deepcopy(schema)
    extended.rows = seen.rows
    extended.fitted_rows = seen.training_rows
    extended.notes = []
    for column in extended.inputs:
        column.missing = round(column.missing * extended.fitted_rows / max(schema.fitted_rows, 1))
        if column.name in seen.counts:
            extended.notes += _grow(column, seen.counts[column.name], encoding)
    extended.share_vocabularies()
    for counts in seen.drift.counts.values():
        # New ids are expected, and have just been counted. If nearly all are, they may be respelled.
        if counts["unknown"] < _NEARLY_ALL * counts["ids"]:
            del counts["unknown"]
    seen.drift.unmatched.clear()  # The caller counts the rows that have no match in a joined file.
    extended.warnings = schema.warnings + seen.drift.warnings(schema)
    return extended


def _grow(column: Column, counts: IdCounts, encoding: Encoding) -> list[str]:
    """Append the frequent new ids to the column's vocabulary, and return notes about that."""
    known_count = len(column.vocabulary)
    new = counts.at_least(encoding.min_count)
    room = max(encoding.max_table_rows - known_count - 1, 0)
    notes = []
    if len(new):
        notes.append(f"column {shown(column.name)} has {min(len(new), room):,} new ids")
    if len(new) > room or not counts.complete:
        notes.append(f"the table of column {shown(column.name)} is full; raise max_table_rows for more ids")
        new = counts.ids[np.argsort(-counts.counts.astype(np.int64), kind="stable")[: min(len(new), room)]]
    hashes = np.concatenate([column.vocabulary, new])
    rows = np.concatenate(
        [column.rows_of_vocabulary(), known_count + 1 + np.arange(len(new), dtype=np.int32)]
    )
    order = np.argsort(hashes)
    column.vocabulary = hashes[order]
    column.vocabulary_rows = rows[order]
    column.distinct = max(column.distinct, len(hashes))
    return notes


class _NewIds:
    """Counts the ids in the training rows which their column's vocabulary lacks. It is a `Summary`.

    The ids of a history, a list of past items, are counted under the item's column, whose table it reads.
    """

    def __init__(self, schema: Schema, encoder: Encoder, rows: Chooser | None, encoding: Encoding) -> None:
        self._encoder = encoder
        self._is_training = rows
        self._columns = [column for column in schema.inputs if column.holds_ids and not column.hashed_rows]
        tables = {column.history_of or column.name for column in self._columns}
        self.counts = {name: IdCounts(encoding.max_table_rows) for name in tables}
        self.drift = Drift()
        self.rows = 0
        self.training_rows = 0

    def __getstate__(self) -> dict[str, object]:
        """Send only the results to other ranks, because `merge` needs nothing else."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def add(self, chunk: Chunk) -> None:
        self._encoder.encode(chunk, self.drift)
        if self._is_training is None:
            training = chunk
        else:
            training = chunk.take(self._is_training(chunk.rows))
        self.rows += len(chunk)
        self.training_rows += len(training)
        if not len(training):
            return
        for column in self._columns:
            hashes = read_ids(training, column).ids
            self.counts[column.history_of or column.name].add(hashes[column.table_rows_of(hashes) == 0])

    def merge(self, other: _NewIds) -> None:
        self.rows += other.rows
        self.training_rows += other.training_rows
        self.drift.merge(other.drift)
        for name, counts in other.counts.items():
            self.counts[name].merge(counts)
