"""Reads the newest weights of a `trainpipe train --follow` run, for a server.

Such a run trains on files as they arrive and never finishes, so it has checkpoints and no model.safetensors.
The weights are returned in that file's layout, so the rest of the job treats them as a finished run's.

An incremental checkpoint has only the rows that changed. They are merged into new tensors, because other
threads may still be reading the old ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batches import Schema
from trainpipe import checkpoint
from trainpipe.checkpoint import matrices
from trainpipe.checkpoint.refreshing import read_unseen
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.folder import RunFolder
from trainpipe.tables.store.rows import WEIGHT, RowBlock, SavedRows, as_tensor


class Published(NamedTuple):
    """The weights of one checkpoint.

    A *mapped* table gains a row for each new id. It has two tensors here: its `ids`, and a `weight` with a
    row of zeros for unknown ids and then a row for each of the `ids`.
    """

    checkpoint_id: str
    weights: Mapping[str, Tensor]


def catch_up(before: Published | None, folder: RunFolder, schema: Schema, settings: Settings) -> Published:
    """Return the weights of the folder's newest checkpoint, or those from `before` if nothing is new."""
    untrained = JobError(f"{folder.path}: the run has not trained on a file yet, so it has no model")
    if checkpoint.latest(folder.checkpoints) is None:
        raise untrained
    unseen = read_unseen(folder.checkpoints, before and before.checkpoint_id)
    if unseen is None:
        assert before is not None
        return before
    if not unseen.step and settings.init is None:
        raise untrained

    old: Mapping[str, Tensor] = {}
    if before is not None:
        old = before.weights
    dtype = getattr(torch, settings.table_dtype)
    # If a column has several features, the reversal makes its first one win.
    first_keys = {feature.column: feature.key for feature in reversed(schema.features)}
    mapped = {key for column, key in first_keys.items() if schema[column].mapped}
    weights = {}
    for name, saved in unseen.weights.items():
        if isinstance(saved, Tensor):
            weights[name] = saved
        elif name.split(".")[-2] in mapped:  # The name ends in ".<table>.weight".
            weights |= _mapped_table(name, matrices.decode(saved), old, dtype)
        else:
            weights[name] = _plain_table(matrices.decode(saved), old.get(name), dtype)
    return Published(unseen.id, weights)


def _plain_table(saved: SavedRows, old: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return a table that is indexed by row number: the saved one, or `old` with the saved changes."""
    if saved.only_changes:
        assert old is not None
        table = old.clone()
    else:
        table = torch.empty(saved.shape, dtype=dtype)
    matrices.fill(table, saved)
    return table


def _mapped_table(
    name: str, saved: SavedRows, old: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return a mapped table's ids and weights, by their names."""
    ids_name = name.removesuffix(WEIGHT) + "ids"
    # The table is built from layers: a whole table, and then each incremental checkpoint. A layer has the ids
    # that lose their rows, and then the blocks of rows that it writes.
    layers: list[tuple[list[Tensor], Sequence[RowBlock]]] = [([], saved.blocks)]
    if saved.only_changes:
        layers = [([], [RowBlock(old[ids_name], {WEIGHT: old[name][1:]})])]
    for changes in saved.changes:
        layers.append(([each.metadata["removed"] for each in changes], [each.block for each in changes]))

    # From the newest layer to the oldest, a row counts unless a newer layer has written or removed its id.
    superseded_ids = torch.zeros(0, dtype=torch.int64)
    kept: list[tuple[RowBlock, Tensor]] = []
    for age, (removed, blocks) in enumerate(reversed(layers), 1):
        for block in blocks:
            is_kept = np.isin(as_tensor(block.ids).numpy(), superseded_ids.numpy(), invert=True)
            kept.append((block, torch.from_numpy(np.flatnonzero(is_kept))))
        if age < len(layers):
            superseded_ids = torch.cat(
                [superseded_ids, *removed, *(as_tensor(block.ids) for block in blocks)]
            )

    table = torch.empty(1 + sum(len(places) for _, places in kept), saved.shape[1], dtype=dtype)
    table[0] = 0
    start = 1
    for block, places in kept:
        torch.index_select(block.values[WEIGHT], 0, places, out=table[start : start + len(places)])
        start += len(places)
    ids = torch.cat([as_tensor(block.ids)[places] for block, places in kept])
    return {name: table, ids_name: ids}
