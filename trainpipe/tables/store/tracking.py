"""Finds what has changed in any kind of rows between two moments. Incremental checkpoints build on this.

`mark` names the present moment, and `changes` gives the blocks of rows that differ from an earlier one.
changes.py describes the log that they both use.
"""

from __future__ import annotations

import torch
from torch import Tensor

from trainpipe.tables.store.changes import ChangeLog, Mark
from trainpipe.tables.store.rows import WEIGHT, Ids, RowBlock, Rows, ShardChanges


class ChosenRows:
    """Some rows of a matrix, which are copied only as they are asked for. A slice of them gives a tensor."""

    def __init__(self, matrix: Tensor, places: Tensor) -> None:
        self._matrix = matrix
        self._places = places
        self.shape = (len(places), matrix.shape[1])
        self.dtype = matrix.dtype

    def __getitem__(self, rows: slice) -> Tensor:
        return self._matrix.index_select(0, self._places[rows].to(self._matrix.device))


def mark(rows: Rows, earlier: Mark | None, compare: bool) -> Mark:
    """Return a mark of this moment, after which every change to the rows is logged.

    With `compare`, changes are found by checksums. Checksums stay valid for any memory of the same layout, so
    rows that have no log of their own then reuse that of the `earlier` mark.
    """
    layout = rows.placement.own, rows.layout()
    if rows.log is None or (compare and not rows.log.compares):
        rows.log = ChangeLog(len(rows.placement.own))
        if compare and earlier is not None and earlier.log.compares and earlier.layout == layout:
            rows.log = earlier.log
    rows.flush()
    if rows.cache is not None:
        rows.cache.log = rows.log
    if compare or rows.is_lent or rows.log.compares:
        rows.log.compare(rows.columns_by_shard())
    return Mark(rows.log, rows.log.end_period(), layout, rows.windows)


def changes(rows: Rows, since: Mark | None, now: Mark) -> dict[str, list[ShardChanges]] | None:
    """Return each column's changes up to a mark that has just been made, or None if they are not known."""
    if since is None or since.layout != now.layout or not now.log.reaches_back_to(since):
        return None
    found: dict[str, list[ShardChanges]] = {name: [] for name in rows.columns}
    for number, block in enumerate(rows.read(list(rows.columns))):
        own = rows.placement.own[number]
        shard = f"{own.rows.start},{own.columns.start}"
        places = rows.changed_since(since, number, len(block.ids)).nonzero()[:, 0]
        ids = _ids_at(rows, block.ids, places)
        for name, values in block.values.items():
            changed = RowBlock(ids, {WEIGHT: ChosenRows(values, places)}, block.first_column)
            found[name].append(ShardChanges(shard, changed, rows.changed_metadata(name, since, places)))
    return found


def _ids_at(rows: Rows, ids: Ids, places: Tensor) -> Tensor:
    """Return the ids of a shard's rows at these places, in 32 bits if every id of the table fits in them."""
    dtype = torch.int32
    if rows.is_mapped or rows.shape[0] >= 2**31:
        dtype = torch.int64
    if isinstance(ids, range):
        return (places + ids.start).to(dtype)
    return ids[places].to(dtype)
