"""Describes a model's columns and inputs as plain values, with the rows of any side tables.

A side table is a file of users or of items that was joined to the training data. `inputs.py` encodes requests
by this description, and an export stores it as `model.inputs.json`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batches import Schema
from batches.columns.schema import Column
from batches.files.joins import SideTable
from batches.values.ids import id_text
from batches.values.text import HIVE_NULL
from trainpipe.serving.inputs import VERSION, hash_text

# These fields of a `Column` decide how a value is encoded.
_FIELDS = (
    *("name", "kind", "form", "null", "separator", "padded", "weighted", "history_length", "hashed_rows"),
    *("vocabulary", "amount", "log", "center", "scale", "edges", "width", "centers", "scales"),
)


def input_dtypes(schema: Schema) -> dict[str, str]:
    """Return the name and the dtype of each of a model's inputs, in order. Empty inputs are left out.

    `dense` has all the numbers, and `ids` a column for each feature with one id a row. A feature that is a
    list is an input of its own, and so are its weights.
    """
    if schema.dense:
        inputs = {"dense": "float32"}
    else:
        inputs = {}
    if any(not feature.multi for feature in schema.features):
        inputs["ids"] = "int64"
    for feature in schema.features:
        if feature.multi:
            inputs[feature.key] = "int64"
            if schema[feature.column].weighted and feature.key not in schema.histories:
                inputs[f"{feature.key}_weights"] = "float32"
    return inputs


def describe(schema: Schema, sides: Sequence[SideTable]) -> dict[str, Any]:
    """Return the description. It still has arrays and side tables, which `plain` converts for JSON."""
    list_keys = {feature.column: feature.key for feature in schema.features if feature.multi}

    def described(column: Column) -> dict[str, Any]:
        fields = {name: getattr(column, name) for name in _FIELDS}
        return fields | {"vocabulary_rows": column.rows_of_vocabulary(), "key": list_keys.get(column.name)}

    needed = {column.name for column in schema.inputs} | {side.key for side in sides}
    joins = []
    for side in sides:
        if columns := [name for name in side.columns if name in needed]:
            joins.append({"key": side.key, "columns": columns, "rows": _SideRows(side, columns)})
    columns_described = [described(column) for column in schema.inputs]
    return {"version": VERSION, "inputs": input_dtypes(schema), "columns": columns_described, "joins": joins}


def plain(value: Any) -> Any:
    """Convert an array, a side table or a date to JSON values. Pass this as `default` to json.dump."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, _SideRows):
        return value.as_dict()
    return value.isoformat()


class _SideRows(Mapping[str, list[Any]]):
    """A mapping from the text of a side table's key to that row's values, which are read on demand."""

    def __init__(self, side: SideTable, columns: list[str]) -> None:
        self._side = side
        self._arrays = [side.values[name] for name in columns]

    def __getitem__(self, key: str) -> list[Any]:
        if (row := int(self._side.rows_of(np.array([hash_text(key)], np.uint64))[0])) < 0:
            raise KeyError(key)
        return [array[row].as_py() for array in self._arrays]

    def __iter__(self) -> Iterator[str]:
        keys = self._side.values[self._side.key].take(self._side.rows)
        return iter(id_text(keys, "integer", HIVE_NULL).to_pylist())

    def __len__(self) -> int:
        return len(self._side.rows)

    def as_dict(self) -> dict[str, Any]:
        """Return all the rows as a dict, much faster than by looking up each key."""
        rows = zip(*(array.take(self._side.rows).to_pylist() for array in self._arrays), strict=True)
        return dict(zip(self, rows, strict=True))
