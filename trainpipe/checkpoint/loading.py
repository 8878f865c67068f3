"""Implements `load`, which restores a checkpoint on any number of ranks, or fails and changes nothing."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint import increments, matrices, state
from trainpipe.checkpoint.attempts import Pipeline, together
from trainpipe.checkpoint.chain import Chain
from trainpipe.checkpoint.saving import wait
from trainpipe.checkpoint.storage import PathOrUrl, as_path
from trainpipe.checkpoint.weights import EXTRA_STATE


def load(
    pipeline: Pipeline,
    path: PathOrUrl,
    *,
    position: bool = True,
    weights_only: bool = False,
    tables: Collection[str] | None = None,
) -> Any:
    """Load a checkpoint, or the newest one in a folder, and return its `extra`.

    Everything is verified before anything is loaded, so after an error the pipeline is as it was.

    Args:
        position: If this is False, the place in the data and the random state are left out.
        weights_only: Leave out those, and the optimizers too.
        tables: Load only the tables of these names.
    """
    path = as_path(path)
    wait(pipeline)
    what = f"cannot load {path}"
    restore = state.Restore(pipeline.engine, position, weights_only, tables)
    checkpoint = together(pipeline, what, lambda: folders.find(path))[0]
    # `together` sends each step's result to all ranks, so the steps leave what is this rank's own in these.
    chains: list[Chain] = []  # A Chain reads a checkpoint and the earlier ones that it builds on.
    outline: dict[str, Any] = {}  # This is the state dict, with a placeholder for each tensor.
    loaded: dict[str, Any] = {}

    def verify() -> None:
        chains.append(Chain(checkpoint))
        chains[0].verify(pipeline.rank, pipeline.world_size)

    def read_outline() -> None:
        outline.update(chains[0].outline())
        # Some tables are stored as ids and their rows, in a part for each rank. Whether such a table fits
        # depends on a small tensor in each part, its header, so those are read now.
        for value in outline["model"].values():
            for part in matrices.parts_of(value):
                part["header"] = chains[0].read_all(part["header"])

    together(pipeline, what, verify)
    together(pipeline, what, read_outline)
    restore.check(outline)
    together(pipeline, what, lambda: loaded.update(_own_part(outline, restore, chains[0])))
    restore.apply(loaded)

    increments.forget(pipeline)
    newest = chains[0].newest
    if newest.manifest["layout"] is not None and tables is None and not weights_only:
        # The tables are now what the checkpoint has, so an incremental save may build on it.
        increments.Changes(pipeline, since=None).remember(checkpoint.parent.absolute(), newest.id)
    return loaded["extra"]


def _own_part(outline: dict[str, Any], restore: state.Restore, chain: Chain) -> dict[str, Any]:
    """Return the part of the state that this rank needs. Its 2-D tensors stay on disk."""
    rank_key = restore.rank_key(outline)
    model = {}
    for name in restore.live_state:
        if name.endswith(EXTRA_STATE):
            model[name] = chain.read_all(outline["model"][name])
        else:
            model[name] = chain.read_except_matrices(outline["model"][name])
    return outline | {
        "model": model,
        "optimizer": {
            name: chain.read_except_matrices(outline["optimizer"][name]) for name in restore.trained
        },
        "ranks": {rank_key: chain.read_all(outline["ranks"][rank_key])},
        "extra": chain.read_all(outline["extra"]),
    }
