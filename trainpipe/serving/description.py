"""What `inputs.py` needs to know of a model: its columns, side tables and inputs, as plain values."""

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

_FIELDS = (
    *("name", "kind", "form", "null", "separator", "padded", "weighted", "history_length", "hashed_rows"),
    *("vocabulary", "amount", "log", "center", "scale", "edges", "width", "centers", "scales"),
)


def input_dtypes(schema: Schema) -> dict[str, str]:
    """A model's inputs, in order. One that would have no column is left out."""
    inputs = {"dense": "float32"} if schema.dense else {}
    if any(not feature.multi for feature in schema.features):
        inputs["ids"] = "int64"
    for feature in schema.features:
        if feature.multi:
            inputs[feature.key] = "int64"
            if schema[feature.column].weighted and feature.key not in schema.histories:
                inputs[f"{feature.key}_weights"] = "float32"
    return inputs


def describe(schema: Schema, sides: Sequence[SideTable]) -> dict[str, Any]:
    """Arrays and side tables stay as they are; `plain` makes JSON values of them."""
    keys = {feature.column: feature.key for feature in schema.features if feature.multi}

    def described(column: Column) -> dict[str, Any]:
        fields = {name: getattr(column, name) for name in _FIELDS}
        return fields | {"vocabulary_rows": column.rows_of_vocabulary(), "key": keys.get(column.name)}

    needed = {column.name for column in schema.inputs} | {side.key for side in sides}
    joins = []
    for side in sides:
        if columns := [name for name in side.columns if name in needed]:
            joins.append({"key": side.key, "columns": columns, "rows": _SideRows(side, columns)})
    columns_described = [described(column) for column in schema.inputs]
    return {"version": VERSION, "inputs": input_dtypes(schema), "columns": columns_described, "joins": joins}


def plain(value: Any) -> Any:
    """For the `default` of json.dump."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value.whole() if isinstance(value, _SideRows) else value.isoformat()


class _SideRows(Mapping[str, list[Any]]):
    """A side table's values by the text of its key, read from its arrays as they are asked for."""

    def __init__(self, side: SideTable, columns: list[str]) -> None:
        self._side, self._arrays = side, [side.values[name] for name in columns]

    def __getitem__(self, key: str) -> list[Any]:
        if (row := int(self._side.rows_of(np.array([hash_text(key)], np.uint64))[0])) < 0:
            raise KeyError(key)
        return [array[row].as_py() for array in self._arrays]

    def __iter__(self) -> Iterator[str]:
        keys = self._side.values[self._side.key].take(self._side.rows)
        return iter(id_text(keys, "integer", HIVE_NULL).to_pylist())

    def __len__(self) -> int:
        return len(self._side.rows)

    def whole(self) -> dict[str, Any]:
        rows = zip(*(array.take(self._side.rows).to_pylist() for array in self._arrays), strict=True)
        return dict(zip(self, rows, strict=True))
