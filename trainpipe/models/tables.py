"""Declares the embedding tables of the ready-made models.

All of those models get their tables from here. So the command line can set options such as the dtype and the
device once, with `declaring`, and no model needs arguments for them.

A *mapped* table takes any 64-bit number as an id, and assigns its rows to the ids as they occur.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainpipe.tables.modules import Table

if TYPE_CHECKING:
    from batches import Schema

# torchrec's default range is rows ** -0.5, under which a small table's vectors start far larger than the
# rest.
_INIT_RANGE = 0.05


class Declared(NamedTuple):
    """The options that all the tables of a model have in common."""

    dtype: torch.dtype = torch.float32
    min_count: int = 1  # A mapped table gives an id a row once it has been seen this often.
    device: str | None = None
    ttl: int | None = None  # A mapped table drops an id that has not trained for so many steps.


_declared = ContextVar("declared", default=Declared())  # noqa: B039  (A tuple is immutable.)


@contextmanager
def declaring(common: Declared) -> Iterator[None]:
    """Apply these options to the tables of every model that is built inside the block."""
    token = _declared.set(common)
    try:
        yield
    finally:
        _declared.reset(token)


def table_device() -> str | None:
    """Return the device on which new tables are to be created, or None for the default."""
    return _declared.get().device


def table(
    name: str, rows: int, dim: int, features: Sequence[str] = (), pooling: str = "sum", mapped: bool = False
) -> Table:
    """Describe one table, with the options that `declaring` has set."""
    common = _declared.get()
    mapping: dict[str, Any] = {}
    if mapped:
        mapping = {"ids": "map", "min_count": common.min_count, "ttl": common.ttl}
    return Table(name, rows, dim, features, pooling, _INIT_RANGE, dtype=common.dtype, **mapping)


def tables_of(schema: Schema, dim: int, prefix: str = "") -> list[Table]:
    """Describe a table for each feature of the schema, except for the histories.

    A history lists past items, and reads the table of the item's own column. `prefix` goes before the name of
    every table and feature.
    """
    histories = schema.histories
    tables = []
    # Only a column's first feature, that of its ids, is mapped. In reverse, it overwrites the later ones.
    first_keys = {feature.column: feature.key for feature in reversed(schema.features)}
    mapped_keys = {key for column, key in first_keys.items() if schema[column].mapped}
    for feature in schema.features:
        if feature.key not in histories:
            feature_keys = [feature.key, *(key for key, item in histories.items() if item == feature.key)]
            # Weighted tables only sum; the loader's weights then make the mean of a plain list.
            pooling = "sum"
            if feature.multi and not schema.weighted_ids:
                pooling = "mean"
            keys = [prefix + key for key in feature_keys]
            tables.append(
                table(
                    prefix + feature.key, feature.rows, dim, keys, pooling, mapped=feature.key in mapped_keys
                )
            )
    return tables
