"""Loads an earlier run's weights and optimizer state for `--init`.

The new data may have ids that the earlier run had not seen, so the tables may have more rows than the saved
ones. The functions here fill those rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainpipe import checkpoint
from trainpipe.checkpoint import matrices
from trainpipe.checkpoint.chain import open_state
from trainpipe.errors import describe
from trainpipe.job.planning.settings import JobError
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import mapped_weights, plain_name
from trainpipe.models.next_item import ITEMS
from trainpipe.pipeline import Pipeline
from trainpipe.tables.store.rows import WEIGHT, RowBlock, SavedRows


def warm_start(pipeline: Pipeline, earlier: RunFolder) -> None:
    """Load the earlier run's final weights, and the optimizer state of its last checkpoint.

    The learning rates stay those of the new run. Each rank loads the rows that it owns, so the two runs may
    have different numbers of ranks.
    """
    state = pipeline.state_dict()
    weights = mapped_weights(earlier.model)
    state["model"] = {
        name: _weights(plain_name(name), live, weights) for name, live in state["model"].items()
    }
    if (path := checkpoint.latest(earlier.checkpoints)) is not None:
        try:
            saved = {plain_name(name): entry for name, entry in open_state(path)["optimizer"].items()}
            for name, entry in state["optimizer"].items():
                for key, value in saved[plain_name(name)]["state"].items():
                    entry["state"][key] = _state(value, entry["state"].get(key))
        except (OSError, ValueError, KeyError) as error:
            raise JobError(f"{path}: cannot read the optimizer state: {describe(error)}") from None
    pipeline.load_state_dict(state, position=False)


def _weights(name: str, live: Any, saved: dict[str, Tensor]) -> Any:
    """Return the saved weights of this name, extended to the shape of the `live` ones.

    A new id starts from the row of unknown ids, which is the row that the earlier model gave it.
    """
    prefix = name.removesuffix("weight")
    if f"{prefix}ids" in saved:  # This is a mapped table, which admits its new ids itself.
        part = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
        return {"shape": live["shape"], "unused": "zeros", "part 0": part | {"weight": saved[name][1:]}}
    shape = matrices.shape_of(live)
    if shape == tuple(saved[name].shape):
        return saved[name]
    known = SavedRows.whole(saved[name])
    if not name.endswith(f".{ITEMS}.weight"):
        return _grown(known, shape, saved[name][:1])
    # The items have no row for unknown ids, so new ones keep today's first values.
    today = matrices.decode(live)
    fresh = [block.among(range(known.shape[0], shape[0])) for block in today.blocks]
    return SavedRows(shape, known.blocks + fresh, today.initializer)


def _state(saved: Any, live: Any) -> Any:
    """Return the saved optimizer state, extended with zeros to the shape of the `live` state.

    The dense layers' Adam has no live state before its first step, and takes the saved one as it is.
    """
    if not matrices.is_array(live) or matrices.shape_of(live) == matrices.shape_of(saved):
        return saved
    shape = matrices.shape_of(live)
    return _grown(matrices.decode(saved), shape, torch.zeros(1, shape[1]))


def _grown(known: SavedRows, shape: tuple[int, ...], row: Tensor) -> SavedRows:
    """Fill the rows up to this shape with copies of `row`, unless they have an initializer for that."""
    new = range(known.shape[0], shape[0])
    added = []
    if known.initializer is None:
        added = [RowBlock(new, {WEIGHT: row.expand(len(new), -1)})]
    return known._replace(shape=shape, blocks=known.blocks + added)
