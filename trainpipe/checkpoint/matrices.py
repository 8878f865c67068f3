"""Converts a matrix, such as a table's weights or its optimizer's state, to and from its stored forms.

A table gives and takes it as SavedRows, which are blocks of rows with their ids. It has three stored forms:

    a tensor                                                          all of it is on this rank
    {"shape": [rows, columns], "at 0,0": block, "at 500,0": block}    blocks, by their first row and column
    {"shape": ..., "unused": the other rows, "part 0": {"ids": ..., "weight": ..., ...}}    rows by their ids

Each rank names its own blocks or part, so the ranks' dicts merge into that of the whole matrix. Any form
loads into any table, on any number of ranks. A *live* value is one that the running model or optimizer holds.

An incremental checkpoint stores a matrix's changes for each shard, as {"ids": ..., "weight": ..., ...}. When
it is read, they are put on top of the last full checkpoint's matrix, in a fourth form that is never stored:

    {"shape": ..., "base": one of the three forms, or None, "layers": [{shard: changes}, ...]}
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainpipe.checkpoint.encoding import Stored
from trainpipe.checkpoint.tensor_file import OnDisk
from trainpipe.tables import dtensors
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.rows import WEIGHT, Header, RowBlock, SavedRows, ShardChanges
from trainpipe.tables.weight import Weight, rows_of, saved_rows


def is_in_blocks(value: Any) -> bool:
    if not (isinstance(value, dict) and "shape" in value):
        return False
    return all(key == "shape" or str(key).startswith("at ") for key in value)


def is_by_id(value: Any) -> bool:
    return isinstance(value, dict) and {"shape", "unused"} <= value.keys()


def is_layered(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shape", "base", "layers"}


def is_array(value: Any) -> bool:
    """Return whether the value stands for a tensor, in any of these forms, in memory or on disk."""
    if isinstance(value, dict):
        return is_in_blocks(value) or is_by_id(value) or is_layered(value)
    return isinstance(value, Tensor | Stored | OnDisk | SavedRows)


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value["shape"] if isinstance(value, dict) else value.shape)


def parts_of(value: Any) -> list[Any]:
    """Return the ranks' parts of a matrix that is stored by its ids. Any other value has none."""
    if is_layered(value):
        value = value["base"]
    if not is_by_id(value):
        return []
    return [part for name, part in value.items() if name.startswith("part ")]


def stored(value: Any) -> Any:
    """Return a live value of the model or the optimizer as it is stored. Its tensors are views."""
    if dtensors.is_dtensor(value):
        return encode(saved_rows(value)) if value.dim() == 2 else value.detach().full_tensor()
    if not isinstance(value, Weight):
        return value.detach() if isinstance(value, Tensor) else value
    _, column = rows_of(value)
    return encode(saved_rows(value), is_state=column != WEIGHT)


def encode(rows: SavedRows, is_state: bool = False) -> Any:
    """Return the rows in a stored form. `is_state` says that they are an optimizer's, and not weights."""
    if rows.initializer is None:  # Every row exists, so no ids are needed.
        if [tuple(block.values[WEIGHT].shape) for block in rows.blocks] == [rows.shape]:
            return rows.blocks[0].values[WEIGHT]
        named = {f"at {block.ids[0]},{block.first_column}": block.values[WEIGHT] for block in rows.blocks}
        return {"shape": list(rows.shape), **named}
    value = {"shape": list(rows.shape), "unused": _unused(rows, rows.initializer, is_state)}
    for block, metadata in zip(rows.blocks, rows.metadata, strict=True):
        kept = {"ids": block.ids} if is_state else metadata
        value[f"part {Header.of(metadata).part}"] = {**kept, **block.values}
    return value


def _unused(rows: SavedRows, initializer: Initializer, is_state: bool) -> Any:
    """Describe the initial values of the rows that were never used, and so are not stored."""
    if is_state:  # An optimizer's state starts as a constant, so both bounds of its range are that.
        assert initializer.bounds is not None
        return initializer.bounds[0]
    if rows.is_mapped:  # Under ids="map", an id that has no row is looked up as zeros.
        return "zeros"
    steps = {"steps": initializer.steps} if initializer.steps else {}
    return {"seed": initializer.seed, "bounds": initializer.bounds, **steps}


def encode_changes(changes: Sequence[ShardChanges]) -> dict[str, Any]:
    """Return the changes of this rank's shards as they are stored."""
    shards = {}
    for shard, block, metadata in changes:
        shards[shard] = {"ids": block.ids, **block.values, "column": block.first_column, "metadata": metadata}
    return shards


def layered(shape: Sequence[int], base: Any, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a stored matrix with the changes of later checkpoints as layers on top of it.

    If `base` is None, loading the result applies only those changes.
    """
    return {"shape": list(shape), "base": base, "layers": layers}


def _decode_layered(value: dict[str, Any]) -> SavedRows:
    base = SavedRows(shape_of(value), [], only_changes=True)
    if value["base"] is not None:
        base = decode(value["base"])
    layers = []
    for shards in value["layers"]:
        changes = []
        for shard, each in shards.items():
            block = RowBlock(each["ids"], {WEIGHT: each[WEIGHT]}, each["column"])
            changes.append(ShardChanges(shard, block, each["metadata"]))
        layers.append(changes)
    return base._replace(changes=layers)


def decode(value: Any) -> SavedRows:
    """Return the rows of a stored matrix, or of a live one. What is on disk stays there."""
    if isinstance(value, SavedRows):
        return value
    if isinstance(value, Tensor):
        return saved_rows(value)
    if not isinstance(value, dict):
        return SavedRows.whole(value)
    if is_layered(value):
        return _decode_layered(value)
    if is_in_blocks(value):
        blocks = []
        for key, values in value.items():
            if key != "shape":
                row, column = map(int, key.removeprefix("at ").split(","))
                blocks.append(RowBlock(range(row, row + values.shape[0]), {WEIGHT: values}, column))
        return SavedRows(shape_of(value), blocks)
    unused = value["unused"]
    if isinstance(unused, dict):
        initializer = Initializer.of(**unused)
    else:
        initializer = Initializer.constant(0.0 if unused == "zeros" else unused)
    parts = parts_of(value)
    blocks = [RowBlock(part["ids"], {WEIGHT: part[WEIGHT]}) for part in parts]
    metadata = [{name: each for name, each in part.items() if name != WEIGHT} for part in parts]
    return SavedRows(shape_of(value), blocks, initializer, metadata, is_mapped=unused == "zeros")


def mismatch(target: Tensor, source: Any) -> str | None:
    """Say why `source` cannot fill the live tensor `target`, or return None if it can."""
    if not is_array(source):
        return f"is a {type(source).__name__}, not a tensor"
    if getattr(source, "is_meta", False):
        return "is on the meta device, and has no values"
    if target.dim() == len(shape_of(source)) == 2:
        rows, name = rows_of(target)
        return rows.mismatch(name, decode(source))
    if shape_of(source) != target.shape:
        return f"has shape {list(shape_of(source))}, but {list(target.shape)} is needed"
    return None


def reserve(target: Tensor, source: Any) -> None:
    """Take whatever memory or disk `fill` will need."""
    if isinstance(target, Weight):
        target.rows.reserve(decode(source))


def fill(target: Tensor, source: Any) -> None:
    """Copy `source` into a live tensor. A matrix goes a few rows at a time."""
    if target.dim() != 2 or target.is_sparse:
        whole = source if isinstance(source, Tensor) else source.whole()
        if dtensors.is_dtensor(target):
            dtensors.fill(target, whole)
        else:
            target.detach().copy_(whole)
        return
    rows, name = rows_of(target)
    rows.load(name, decode(source))
