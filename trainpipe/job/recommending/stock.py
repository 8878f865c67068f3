"""Adds the items that are in a side table, but have no event in the log, to a run's catalogue.

A side table is a file of `--join`, such as a shop's list of products. The catalogue is the items that can be
recommended. A two-tower model can rank such cold-start items by their features alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batches import Events, Schema, Source
from batches.columns import names
from batches.eventlog.attributes import Attributes, side_of
from batches.eventlog.events import appended, numbers_of
from batches.files.joins import SideTable, completed
from batches.values.ids import id_text
from batches.values.text import HIVE_NULL


def stocked_items(sides: Sequence[SideTable], item: str) -> pa.Array:
    """Return the ids of the side tables whose key is the column `item`, in rising order."""
    ids = [pa.array([], pa.string())]
    for side in sides:
        if names.key(side.key) == names.key(item):
            ids.append(id_text(side.values[side.key].take(side.rows), "integer", HIVE_NULL))
    return pa.concat_arrays(ids).unique().sort()


def item_rows(ids: pa.Array, item: str, sides: Sequence[SideTable], needed: Sequence[str]) -> Source:
    """Return a row for each id, with the `needed` columns. One that no side table can give is empty."""
    reachable: list[SideTable] = []
    known = {names.key(item)}
    for side in sides:
        if names.key(side.key) in known:
            reachable.append(side)
            known.update(map(names.key, side.columns))
    empty = {name: pa.nulls(len(ids), pa.string()) for name in needed if names.key(name) not in known}
    return completed(Source(pa.table({item: ids, **empty})), reachable, needed)


def with_unseen_items(events: Events, schema: Schema, sides: Sequence[SideTable]) -> Events:
    """Return the events with a catalogue that also has the side tables' items, if items have columns."""
    item = str(schema.column_of_kind("item"))
    ids = stocked_items(sides, item)
    new = ids.filter(numbers_of(ids, events.items) < 0)
    if events.item_columns is None or not len(new):
        return events
    needed = [column.name for column in side_of(schema, "item").columns]
    columns = Attributes.read(item_rows(new, item, sides, needed), schema, "item", np.arange(len(new)))
    assert columns is not None
    items, places = appended(events.items, new)
    return replace(events, items=items, item_columns=events.item_columns.updated(columns, places, len(items)))
