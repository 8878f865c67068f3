"""Finds the table rows that have changed since a folder's newest checkpoint, and plans what a save writes.

An *increment* is a checkpoint that stores only those rows; chain.py describes it. Each table logs which of
its rows change (tables/store/changes.py). Every save and load takes a *mark*, a position in that log, and the
next save asks for the changes since the mark.

A *matrix* is a table's weights, or one tensor of its optimizer's state. A *layout* describes a table's shape
and state tensors, and must be the same throughout a *chain*: a full checkpoint and the increments after it.
"""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainpipe.checkpoint import encoding, matrices, state
from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.attempts import Pipeline
from trainpipe.checkpoint.chain import MOST_INCREMENTS, Chain
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.errors import CheckpointError
from trainpipe.tables.store import tracking
from trainpipe.tables.store.changes import Mark
from trainpipe.tables.store.rows import WEIGHT, Rows, ShardChanges

_SMALL_CHAIN_BYTES = 1 << 24  # Increments that hold less than this never call for a full checkpoint.
_MOST_REMEMBERED = 8  # A pipeline has the marks of this many checkpoints, and of at most two in one folder.


class Newest(NamedTuple):
    """What a save needs to know of the checkpoint that it may build on."""

    id: str
    chain: list[list[str]]  # It has the name and id of each checkpoint of its chain, up to itself.
    layout: dict[str, str]
    increment_bytes: int  # The increments of its chain hold this many bytes of rows.


class Summary(NamedTuple):
    """What one rank tells the others about its tables, so that all of them make the same plan."""

    layout: dict[str, str]
    table_bytes: int
    changed_bytes: int | None  # This is None if the rank cannot tell what has changed.


class Plan(NamedTuple):
    """What a checkpoint is to hold of the tables, and the entries of its manifest that say so."""

    has_tables: bool
    has_changes: bool
    manifest: dict[str, Any]


class _Remembered(NamedTuple):
    """The marks of one checkpoint, by the key of each matrix."""

    folder: AnyPath
    marks: dict[str, Mark]


# For each pipeline, this has the marks of the checkpoints that it has saved or loaded, by their ids.
_remembered: weakref.WeakKeyDictionary[Pipeline, dict[str, _Remembered]] = weakref.WeakKeyDictionary()


class Changes:
    """What has happened to this rank's tables since the checkpoint with the id `since`.

    Making one marks the present moment. Every rank does that as a checkpoint is saved or loaded.
    """

    def __init__(self, pipeline: Pipeline, since: str | None) -> None:
        self._checkpoints = _remembered.setdefault(pipeline, {})
        self._since = since
        self._matrices = {json.dumps(each.path): each for each in state.table_matrices(pipeline.engine)}
        self._marks: dict[str, Mark] = {}
        self._changes: dict[str, list[ShardChanges]] = {}
        earlier = {}
        if since in self._checkpoints:
            earlier = self._checkpoints[since].marks
        # A table's weights and its optimizer's state belong to one `Rows` object, and so share a mark.
        by_rows: dict[Rows, tuple[Mark, dict[str, list[ShardChanges]] | None]] = {}
        for key, (_, rows, column, compare) in self._matrices.items():
            if rows not in by_rows:
                now = tracking.mark(rows, earlier.get(key), compare)
                by_rows[rows] = now, tracking.changes(rows, earlier.get(key), now)
            self._marks[key], by_column = by_rows[rows]
            if by_column is not None and key in earlier:
                self._changes[key] = by_column[column]

    def summary(self) -> Summary:
        layout = {}
        table_bytes = 0
        for key, (_, rows, column, _) in self._matrices.items():
            if rows.placement.own:  # This rank has a shard of the table.
                layout[key] = rows.layout()
            table_bytes += sum(_bytes_of(block.values[column]) for block in rows.read([column]))
        if self._since not in self._checkpoints or self._changes.keys() != self._matrices.keys():
            return Summary(layout, table_bytes, changed_bytes=None)
        changed = [each.block.values[WEIGHT] for changes in self._changes.values() for each in changes]
        return Summary(layout, table_bytes, sum(map(_bytes_of, changed)))

    def put_into(self, state_dict: dict[str, Any], plan: Plan) -> None:
        """Add the changes to the pipeline's state dict, and take the tables out of it, as the plan says."""
        if not plan.has_changes:
            return
        state_dict["changes"] = {}
        for key, matrix in self._matrices.items():
            shards = matrices.encode_changes(self._changes[key])
            state_dict["changes"][key] = {"path": matrix.path, "shards": shards}
            if not plan.has_tables:
                *parents, name = matrix.path
                entries = encoding.entry_at(state_dict, parents)
                entries[name] = {"shape": list(matrices.shape_of(entries[name]))}

    def remember(self, folder: AnyPath, checkpoint_id: str) -> None:
        """Keep the marks as those of this checkpoint. The earlier marks stay too, in case its save fails."""
        for other, each in list(self._checkpoints.items()):
            if each.folder == folder and other != self._since:
                del self._checkpoints[other]
        self._checkpoints[checkpoint_id] = _Remembered(folder, self._marks)
        for oldest in list(self._checkpoints)[:-_MOST_REMEMBERED]:
            del self._checkpoints[oldest]


def _bytes_of(values: Any) -> int:
    return math.prod(values.shape) * values.dtype.itemsize


def forget(pipeline: Pipeline) -> None:
    """Drop the marks of all checkpoints, because a load has replaced what they referred to."""
    _remembered.pop(pipeline, None)


def newest_to_build_on(pipeline: Pipeline, folder: AnyPath, incremental: bool) -> Newest | None:
    """Return the folder's newest checkpoint, if this pipeline has its marks and its chain lacks no file.

    A save that is not `incremental` builds only on an increment. It may then store the changed rows beside
    the full tables, for inference servers that have been loading that chain's increments.
    """
    known = _remembered.get(pipeline)
    if not known or (path := folders.latest(folder)) is None:
        return None
    try:
        chain = Chain(path)
        if chain.newest.id not in known or not (incremental or len(chain.links) > 1):
            return None
        chain.verify_sizes()
    except CheckpointError:  # A full checkpoint then makes the folder usable again.
        return None
    manifest = chain.newest.manifest
    links = [[link.path.name, link.id] for link in chain.links]
    return Newest(chain.newest.id, links, manifest["layout"], manifest["increment_bytes"])


def plan(newest: Newest | None, summaries: Sequence[Summary], incremental: bool) -> Plan:
    """Choose between a full checkpoint and an increment, given every rank's summary."""
    layout: Mapping[str, str] = {key: value for each in summaries for key, value in each.layout.items()}
    manifest: dict[str, Any] = {"layout": layout, "needs": [], "increment_bytes": 0}
    by_rank = [each.changed_bytes for each in summaries]
    if newest is None or newest.layout != layout or None in by_rank:
        return Plan(has_tables=True, has_changes=False, manifest=manifest)

    changed_bytes = sum(filter(None, by_rank))
    table_bytes = sum(each.table_bytes for each in summaries)
    is_long = len(newest.chain) > MOST_INCREMENTS
    is_large = newest.increment_bytes > max(table_bytes, _SMALL_CHAIN_BYTES)
    with_previous = manifest | {"previous": newest.chain[-1]}
    if incremental and not (is_long or is_large):
        increment_bytes = newest.increment_bytes + changed_bytes
        of_increment = with_previous | {"needs": newest.chain, "increment_bytes": increment_bytes}
        return Plan(has_tables=False, has_changes=True, manifest=of_increment)
    # A full checkpoint stores the changes too, so that an inference server need not read all of the tables
    # again. That saves little if more than half of the bytes have changed.
    if 2 * changed_bytes > table_bytes:
        return Plan(has_tables=True, has_changes=False, manifest=manifest)
    return Plan(has_tables=True, has_changes=True, manifest=with_previous)
