"""Encodes raw values as a schema describes, and turns encoded rows into batches.

Ids become rows of their tables. Numbers become standardised values, and also buckets that have a table.
`trainpipe/serving/inputs.py` repeats these rules for single requests, so a change here is needed there too.
"""

from __future__ import annotations

import numpy as np
import torch

from batches.columns.cells import read_groups, read_ids, read_numbers, read_weights
from batches.columns.labels import read_labels
from batches.columns.schema import Column, Schema
from batches.containers.clicks import ClickBatch
from batches.containers.jagged import Jagged
from batches.files.chunk import Chunk
from batches.fit.drift import Drift
from batches.loading.rows import WEIGHTED_ID, Rows, spans
from batches.values.numbers import signed_log

_CLIP = 6.0  # Numbers are clipped at this many standard deviations, so that one outlier cannot swamp a batch.
_MAX_ITEM_WEIGHT = 100.0  # In a list of `id:weight` items, a weight is clipped at this size.


class Encoder:
    """Encodes chunks by a schema. It keeps no state, so several threads may share it.

    `columns` names the columns that it reads. With `labelled`, those include the labels, weights and groups.
    `row_bytes` estimates the size of an encoded row.
    """

    def __init__(self, schema: Schema, labelled: bool) -> None:
        self._inputs = schema.inputs
        self._keys = [feature.key for feature in schema.features]
        self._id_type: np.dtype = np.dtype(np.int32)
        # A mapped table assigns its rows itself, and so takes the ids' 64-bit hashes.
        if any(column.mapped for column in self._inputs):
            self._id_type = np.dtype(np.int64)
        self._weighted = schema.weighted_ids
        self._labels = []
        self._weight = None
        self._group = None
        if labelled:
            self._labels = schema.targets
            self._weight = schema.weight
            self._group = schema.group
        other_columns = [target.column for target in self._labels]
        other_columns += [name for name in (self._weight, self._group) if name is not None]
        self.columns = list(dict.fromkeys([column.name for column in self._inputs] + other_columns))

        # This has each column's places among the features, and among the dense numbers.
        self._places: dict[str, tuple[slice, slice]] = {}
        features = numbers = 0
        for column in self._inputs:
            ends = features + len(column.table_rows()), numbers + len(column.dense_names())
            self._places[column.name] = slice(features, ends[0]), slice(numbers, ends[1])
            features, numbers = ends
        self._dense = numbers
        lists = [column for column in self._inputs if column.kind == "list"]
        # A list has its ids, any weights, and a length. A row has 24 more bytes for its number, label, weight
        # and group.
        list_entries = sum(column.mean_length * (1 + column.weighted) + 2 for column in lists)
        self.row_bytes = self._id_type.itemsize * (features + list_entries) + 4 * numbers + 24

    def encode(self, chunk: Chunk, drift: Drift | None = None) -> Rows:
        """Return the chunk's rows, encoded. A `drift` counts their values, to warn of changed data."""
        ids = np.zeros((len(self._keys), len(chunk)), self._id_type)
        dense = np.zeros((self._dense, len(chunk)), np.float32)
        bags = {}
        for column in self._inputs:
            features, dense_places = self._places[column.name]
            position = features.start
            if column.holds_ids:
                hashed = read_ids(chunk, column)
                table_rows = column.table_rows_of(hashed.ids)
                if hashed.lengths is None:
                    ids[position] = table_rows
                elif column.history_of:  # Of a user's past items, only the latest count.
                    bags[position] = _latest(table_rows, hashed.lengths, column.history_length)
                else:
                    bags[position] = _bag_items(table_rows, hashed.weights, column), hashed.lengths
                position += 1
                if drift is not None:
                    drift.saw_ids(column, hashed, table_rows)
            if column.dense_names():
                numbers = read_numbers(chunk, column)
                dense[dense_places] = _normalised(numbers, column).T
                for offset, bucket in enumerate(_buckets(numbers, column)):
                    ids[position + offset] = bucket
                if drift is not None:
                    drift.saw_numbers(column, numbers)
        if drift is not None:
            drift.unmatched.update(chunk.unmatched())
        fields = {"rows": chunk.rows, "ids": ids.T.copy(), "dense": dense.T.copy(), **self._targets(chunk)}
        return Rows(fields, bags)

    def _targets(self, chunk: Chunk) -> dict[str, np.ndarray]:
        """Return those of the fields `labels`, `weights` and `groups` that the encoder reads."""
        fields = {}
        if self._labels:
            labels = read_labels(chunk, self._labels)
            if len(self._labels) > 1:
                fields["labels"] = labels
            else:
                fields["labels"] = labels[:, 0]
        if self._weight is not None:
            fields["weights"] = read_weights(chunk, self._weight)
        if self._group is not None:
            fields["groups"] = read_groups(chunk, self._group).view(np.int64)
        return fields

    def with_column_of(self, rows: Rows, other: Rows, name: str) -> Rows:
        """Return `rows` with all the features and numbers of one column replaced by those of `other`."""
        fields = dict(rows.fields)
        bags = dict(rows.bags)
        features, numbers = self._places[name]
        for field, places in (("ids", features), ("dense", numbers)):
            fields[field] = fields[field].copy()
            fields[field][:, places] = other.fields[field][:, places]
        if features.start in bags and features.stop > features.start:
            bags[features.start] = other.bags[features.start]
        return Rows(fields, bags)

    def batch(self, rows: Rows) -> ClickBatch:
        """Return the rows as a batch of tensors, which may share memory with them."""
        fields = dict(rows.fields)
        ids = fields.pop("ids").T
        lengths = np.ones(ids.shape, np.int64)
        if rows.bags:
            pieces = list(ids)
            for position, (items, bag_lengths) in rows.bags.items():
                if items.dtype == WEIGHTED_ID:
                    pieces[position] = items["id"]
                else:
                    pieces[position] = items
                lengths[position] = bag_lengths
            values = np.concatenate(pieces, dtype=np.int64)
        else:
            values = ids.astype(np.int64, order="C").reshape(-1)
        if self._weighted:
            weights = torch.from_numpy(self._id_weights(rows))
        else:
            weights = None
        sparse = Jagged(self._keys, torch.from_numpy(values), torch.from_numpy(lengths.reshape(-1)), weights)
        return ClickBatch(sparse=sparse, **{name: torch.from_numpy(field) for name, field in fields.items()})

    def _id_weights(self, rows: Rows) -> np.ndarray:
        """Return a weight for each id.

        Weighted tables only sum, so a plain list gets weights that give its mean.
        """
        pieces = [np.ones(len(rows))] * len(self._keys)
        for position, (items, lengths) in rows.bags.items():
            weighted = items.dtype == WEIGHTED_ID
            if weighted:
                pieces[position] = items["weight"]
            else:
                pieces[position] = 1 / np.repeat(lengths, lengths)
        return np.concatenate(pieces, dtype=np.float32)


def _normalised(numbers: np.ndarray, column: Column) -> np.ndarray:
    """Return the numbers standardised and clipped, with 0 for a missing one."""
    if column.kind == "vector":
        scaled = (numbers - column.centers) / column.scales
    else:
        if column.log:
            numbers = signed_log(numbers)
        scaled = (numbers - column.center) / column.scale
    return np.where(np.isnan(scaled), 0.0, scaled.clip(-_CLIP, _CLIP))


def _buckets(numbers: np.ndarray, column: Column) -> list[np.ndarray]:
    """Return each number's row in each of the column's tables of buckets. Row 0 is for a missing number."""
    if column.kind == "vector":
        return [~np.isnan(numbers).all(1)]
    buckets = []
    if column.edges:
        buckets.append(np.searchsorted(column.edges, numbers))
    if column.kind == "timestamp":
        buckets += [numbers // 3600 % 24, (numbers // 86_400 + 3) % 7]  # 1970 began on a Thursday.
    return [np.where(np.isnan(numbers), 0, bucket + 1) for bucket in buckets]


def _latest(items: np.ndarray, lengths: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the last `most` items of each list, and the lists' new lengths."""
    kept = np.minimum(lengths, most)
    return items[spans(np.cumsum(lengths) - kept, kept)], kept


def _bag_items(table_rows: np.ndarray, weights: np.ndarray | None, column: Column) -> np.ndarray:
    """Return the items of a list feature, each with its weight if the list has weights."""
    if weights is None:
        return table_rows
    items = np.empty(len(table_rows), WEIGHTED_ID)
    items["id"] = table_rows
    if column.log:
        weights = signed_log(weights)
    items["weight"] = weights.clip(-_MAX_ITEM_WEIGHT, _MAX_ITEM_WEIGHT)
    return items
