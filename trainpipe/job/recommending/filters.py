"""Decides which items `recommend` may list, from `--allow`, `--block` and `--where`.

The filter runs before the ranking, so each user still gets k items if that many pass.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from batches import Source
from batches.columns import names
from batches.columns.labels import comparison_in, read_label
from batches.errors import shown
from batches.eventlog.events import numbers_of
from batches.files.joins import SideTable
from batches.files.source import as_source
from batches.files.text import TextFile
from batches.values.ids import id_text
from batches.values.text import HIVE_NULL, is_empty
from trainpipe.job.inputs.data import tables_to_join
from trainpipe.job.planning.settings import JobError
from trainpipe.job.recommending.stock import item_rows
from trainpipe.job.runs.folder import RunFolder


@dataclass
class ItemFilter:
    """The lists and conditions that an item must pass.

    `allow` and `block` are lists of ids, or files or frames of them. An item must meet all the conditions of
    `where`, such as "price<20". `warnings` collects what the method `passed` has noticed.
    """

    allow: Any = None
    block: Any = None
    where: str | Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)

    def passed(self, items: pa.Array, item: str, sides: Sequence[SideTable]) -> np.ndarray:
        """Return the indices of the `items` that pass.

        `item` names their column, and `sides` are the tables of --join, whose columns the conditions test.
        """
        passes = np.ones(len(items), bool)
        if self.allow is not None:
            passes &= self._among(self.allow, "allowed", items, item)
        if self.block is not None:
            passes &= ~self._among(self.block, "blocked", items, item)
        conditions = self.where
        if isinstance(conditions, str):
            conditions = [conditions]
        for condition in conditions:
            passes &= _meets(condition, items, item, sides)
        if not passes.any():
            raise JobError(f"none of the {len(items):,} items passes --allow, --block and --where")
        return np.flatnonzero(passes)

    def _among(self, data: Any, role: str, items: pa.Array, item: str) -> np.ndarray:
        """Return whether each item is in the list `data`, and warn of its ids that are no items."""
        ids = _ids_in(data, item, items)
        unknown = ids.filter(numbers_of(ids, items) < 0)
        if len(unknown):
            self.warnings.append(
                f"{len(unknown):,} of the {len(ids):,} {role} items are not in the run's catalogue, such as "
                f"{shown(unknown[0].as_py())}; ids are text, so 007 is not 7"
            )
        return numbers_of(items, ids.cast(items.type)) >= 0


def fresher_tables(run: str, joins: Sequence[str], reading: dict[str, Any]) -> list[SideTable]:
    """Open the tables that `recommend --join` names. Each has its key among the columns of the run's log."""
    if not joins:
        return []
    folder = RunFolder(run)
    folder.read_settings()  # This raises a clear error if the folder is no run.
    joined = {name for side in folder.side_tables() for name in side.columns}
    columns = [column.name for column in folder.read_schema().columns if column.name not in joined]
    return tables_to_join(joins, columns, reading)


def warn(texts: Sequence[str]) -> None:
    """Issue each text as a UserWarning from the line that called the caller."""
    for text in texts:
        warnings.warn(text, stacklevel=3)


def _ids_in(data: Any, item: str, items: pa.Array) -> pa.Array:
    """Return the distinct ids of a list, of a table's column `item`, or of a file of one column."""
    if isinstance(data, (list, tuple, set, np.ndarray)):
        data = {item: pa.array([str(each) for each in data], pa.string())}
    elif isinstance(data, (str, os.PathLike)) and os.path.isfile(data) and not os.path.getsize(data):
        return pa.array([], pa.string())
    source = as_source(data)
    if len(source.names) == 1:
        column = source.names[0]
    else:
        column = item
    id_arrays = [_first_line(source, items)]
    for chunk in source.chunks([column]):
        id_arrays.append(chunk.parse(column, lambda values: id_text(values, "integer", HIVE_NULL)))
    ids = pa.concat_arrays(id_arrays).unique()
    return ids.filter(~is_empty(ids))


def _first_line(source: Source, items: pa.Array) -> pa.Array:
    """Return the id on the first line of a file that is a bare list, if the reader took it for a header.

    It counts as an id only if it is one of the `items`.
    """
    part = source.parts[0]
    is_bare_list = isinstance(part, TextFile) and part.dialect.headed and len(part.names) == 1
    if not is_bare_list:
        return pa.array([], pa.string())
    ids = id_text(pa.array(part.names, pa.string()), "integer")
    return ids.filter(numbers_of(ids, items) >= 0)


def _meets(condition: str, items: pa.Array, item: str, sides: Sequence[SideTable]) -> np.ndarray:
    """Return whether each item meets a condition in the syntax of --label, such as `price<20`.

    An item with no value in the condition's column does not meet it.
    """
    columns = [item]
    for side in sides:
        if names.key(side.key) in map(names.key, columns):
            columns = [*columns, *side.columns]
    if len(columns) == 1:
        raise JobError(f"--where {condition} needs a table of the items' columns; name one with --join")
    target = comparison_in(condition, list(dict.fromkeys(columns)), "the items")
    chunks = item_rows(items, item, sides, [target.column]).chunks([target.column])
    return np.concatenate([read_label(chunk, target, optional=True) == 1 for chunk in chunks])
