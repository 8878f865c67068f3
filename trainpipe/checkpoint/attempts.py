"""Doing the parts of a load that can still fail, so that a failure on any rank changes nothing on any."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from trainpipe.errors import CheckpointError, describe


def attempt(
    action: Callable[[], None], undo: Callable[[], None], gather: Callable[[Any], Sequence[Any]]
) -> None:
    """Run `action` on every rank. If it raises on any, `undo` it on all and raise there."""
    cause = None
    try:
        action()
    except Exception as error:
        cause = error
    complaints = gather(None if cause is None else describe(cause))
    for rank, complaint in enumerate(complaints):
        if complaint is not None:
            undo()
            where = f" (on rank {rank})" if len(complaints) > 1 else ""
            raise CheckpointError(f"{complaint}{where}. Nothing was loaded") from cause
