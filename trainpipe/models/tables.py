"""Declares the embedding tables of the ready-made models.

All of those models get their tables from here, so a job can choose the dtype, the device and the admission of
ids once, with `declaring`, and no model needs arguments for them.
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
    min_count: int = 1  # A table that maps its ids gives an id a row once it has been seen this often.
    device: str | None = None
    ttl: int | None = None  # A table that maps its ids drops one that has not trained for so many steps.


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
    """Describe one table, with the options that `declaring` has set. A `mapped` one takes raw ids."""
    common = _declared.get()
    mapping: dict[str, Any] = {}
    if mapped:
        mapping = {"ids": "map", "min_count": common.min_count, "ttl": common.ttl}
    return Table(name, rows, dim, features, pooling, _INIT_RANGE, dtype=common.dtype, **mapping)


def tables_of(schema: Schema, dim: int, prefix: str = "") -> list[Table]:
    """Describe a table for each feature of the schema, except that a history reads its item's table.

    `prefix` goes before the name of every table and feature.
    """
    histories = schema.histories
    found = []
    # A column's first table is that of its ids.
    mapped = {f.column: f.key for f in reversed(schema.features) if schema[f.column].mapped}.values()
    for feature in schema.features:
        if feature.key not in histories:
            readers = [feature.key, *(key for key, item in histories.items() if item == feature.key)]
            # Weighted tables only sum; the loader's weights then make the mean of a plain list.
            pooling = "sum"
            if feature.multi and not schema.weighted_ids:
                pooling = "mean"
            keys = [prefix + key for key in readers]
            found.append(table(prefix + feature.key, feature.rows, dim, keys, pooling, feature.key in mapped))
    return found
