"""Lets a fit go on from a checkpoint, on the ranks that saved it or on another number of them."""

from __future__ import annotations

from typing import Any

from trainpipe import checkpoint
from trainpipe.checkpoint import encoding
from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.storage import AnyPath


def outline_of(path: AnyPath) -> dict[str, Any]:
    """Return a checkpoint's state dict, with each tensor still on disk."""
    return dict(encoding.decode(folders.read_manifest(path)["state"]))


def resume(pipeline: Any, folder: AnyPath, loader: Any) -> Any:
    """Load the folder's latest checkpoint, and return its `extra`.

    Normally each rank gets its own position in the data back. That cannot work if the number of ranks has
    changed. Then a loader with a method `take_over` gets the positions of all the old ranks, and divides what
    they had left of the epoch.
    """
    try:
        saved = outline_of(folders.find(folder))
    except (OSError, ValueError, KeyError, TypeError, checkpoint.CheckpointError):
        return checkpoint.load(pipeline, folder)  # This names the damage, on every rank.
    positions = [(of_rank["position"] or {}).get("loader") for of_rank in saved["ranks"].values()]
    begun = [position for position in positions if position is not None]
    # A rank that has had no batch yet saved no position, and would start its epoch from the top.
    positions_fit = saved["world_size"] == pipeline.world_size and len(begun) in (0, len(positions))
    if positions_fit or not hasattr(loader, "take_over"):
        return checkpoint.load(pipeline, folder)
    if begun:
        loader.take_over(begun)
    return checkpoint.load(pipeline, folder, position=False)
