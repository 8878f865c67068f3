"""Loads an earlier run's weights and optimizer state for `--init`.

The new data may have ids that the earlier run had not seen, so the tables may have more rows than the saved
ones. The functions here fill those rows.

A table finds an id's row by a fixed vocabulary, by a hash, or by a map. A *mapped* table gains a row for each
new id, and is saved as rows together with their ids. `live` is always a value of the new run's model, and
`saved` the same value of the earlier run's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainpipe import checkpoint
from trainpipe.checkpoint import matrices
from trainpipe.checkpoint.chain import open_state
from trainpipe.checkpoint.state import collect
from trainpipe.comm import ranks
from trainpipe.errors import describe
from trainpipe.job.planning.settings import JobError
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training.network import memory_mapped_weights, plain_name
from trainpipe.models.next_item import ITEMS
from trainpipe.pipeline import Pipeline
from trainpipe.tables.store.rows import WEIGHT, RowBlock, SavedRows, as_tensor


def warm_start(pipeline: Pipeline, earlier: RunFolder) -> Any:
    """Load the earlier run's final weights, and the optimizer state of its last checkpoint.

    The learning rates stay those of the new run. Each rank loads the rows that it owns, so the two runs may
    have different numbers of ranks. If the earlier run used --follow, this returns the `extra` of the
    checkpoint that the weights come from, and else None.
    """
    # This is `pipeline.state_dict()` without its side effect. That hands the live tensors to the user, so
    # each later incremental checkpoint would have to search the tables for changes.
    state = collect(pipeline.engine)
    last = _last_checkpoint(earlier)
    extra = None
    vocabularies: dict[str, Tensor] = {}
    if earlier.read_settings()[0].follow:
        if last is None:
            raise JobError(f"{earlier.path}: the run has no checkpoint, and so no weights to go on from")
        # All its tables are mapped or hashed, so none has grown.
        state["model"] = {name: last["model"][plain_name(name)] for name in state["model"]}
        extra = last["extra"]
    else:
        weights = memory_mapped_weights(earlier.model)
        vocabularies = _vocabularies_to_map(state, weights, earlier)
        for name, live in state["model"].items():
            if name in vocabularies:
                state["model"][name] = _mapped_weights(live, weights[plain_name(name)], vocabularies[name])
            else:
                state["model"][name] = _extended_weights(plain_name(name), live, weights)

    if last is not None:
        saved = {plain_name(name): entry for name, entry in last["optimizer"].items()}
        for name, entry in state["optimizer"].items():
            if plain_name(name) not in saved:
                raise JobError(f"{earlier.checkpoints}: cannot read the optimizer state: it lacks {name}")
            for key, value in saved[plain_name(name)]["state"].items():
                live = entry["state"].get(key)
                if name in vocabularies and matrices.is_by_id(live):
                    entry["state"][key] = _mapped_state(value, live, vocabularies[name])
                else:
                    entry["state"][key] = _extended_state(value, live)
    pipeline.load_state_dict(state, position=False)
    return extra


def _last_checkpoint(earlier: RunFolder) -> dict[str, Any] | None:
    """Return the state in the run's last checkpoint. It is the same on all ranks, even if the run goes on."""
    if (path := ranks.gather(checkpoint.latest(earlier.checkpoints))[0]) is None:
        return None
    try:
        return open_state(path)
    except (OSError, ValueError, KeyError, checkpoint.CheckpointError) as error:
        raise JobError(f"{path}: cannot read the optimizer state: {describe(error)}") from None


def _vocabularies_to_map(
    state: dict[str, Any], weights: dict[str, Tensor], earlier: RunFolder
) -> dict[str, Tensor]:
    """Find the tables that had a vocabulary and are now mapped, as under --follow.

    Return, by the name of each one's weight, the ids of its rows from row 1 on. Row 0 was for unknown ids,
    which a mapped table reads as zeros.
    """
    schema = earlier.read_schema()
    columns = {feature.key: schema[feature.column] for feature in schema.features}
    vocabularies = {}
    for name, id_mode in state["ids"].items():
        if id_mode == "map" and name.removesuffix(WEIGHT) + "ids" not in weights:
            column = columns[name.split(".")[-2]]
            in_order_of_rows = column.vocabulary[column.rows_of_vocabulary().argsort()]
            vocabularies[name] = torch.from_numpy(in_order_of_rows.view(np.int64))
    return vocabularies


def _mapped_weights(live: dict[str, Any], saved: Tensor, ids: Tensor) -> dict[str, Any]:
    """Return a mapped table in which these ids have their saved rows, as if they had trained in one step."""
    counts = torch.tensor([1, 0, 0, 0])  # The table has seen one step, and no added, evicted or unknown id.
    rows = {"ids": ids, WEIGHT: saved[1:], "time": torch.ones_like(ids), "counts": counts}
    # Each rank's part gets all the rows, and takes those that it owns.
    return live | {name: part | rows for name, part in live.items() if name.startswith("part ")}


def _mapped_state(saved: Any, live: dict[str, Any], ids: Tensor) -> SavedRows:
    """Return one tensor of a table's optimizer state, with each row under its id and not its number."""
    blocks = []
    for block in matrices.decode(saved).blocks:
        for piece in block.pieces():
            known = piece.where(as_tensor(piece.ids) > 0)
            blocks.append(known._replace(ids=ids[as_tensor(known.ids) - 1]))
    return matrices.decode(live)._replace(blocks=blocks, metadata=())


def _extended_weights(name: str, live: Any, saved: dict[str, Tensor]) -> Any:
    """Return the saved weights of this name, extended to the shape of the `live` ones.

    A new id starts from the row of unknown ids, which is the row that the earlier model gave it.
    """
    prefix = name.removesuffix("weight")
    if f"{prefix}ids" in saved:  # This is a mapped table, which adds the rows of new ids itself.
        part = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
        return {"shape": live["shape"], "unused": "zeros", "part 0": part | {"weight": saved[name][1:]}}
    shape = matrices.shape_of(live)
    if shape == tuple(saved[name].shape):
        return saved[name]
    known = SavedRows.whole(saved[name])
    if not name.endswith(f".{ITEMS}.weight"):
        return _grown(known, shape, saved[name][:1])
    # The items have no row for unknown ids, so new ones keep the new model's initial values.
    initial = matrices.decode(live)
    fresh = [block.among(range(known.shape[0], shape[0])) for block in initial.blocks]
    return SavedRows(shape, known.blocks + fresh, initial.initializer)


def _extended_state(saved: Any, live: Any) -> Any:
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
