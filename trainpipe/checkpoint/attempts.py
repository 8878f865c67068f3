"""Runs the steps of a save or a load on all ranks, so that a failure on any rank raises on all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from trainpipe.engine.loop import Engine
from trainpipe.errors import CheckpointError, describe

T = TypeVar("T")
Gather = Callable[[Any], Sequence[Any]]  # It takes this rank's value, and gives every rank's.


class Pipeline(Protocol):
    """The interface that `save` and `load` need of a pipeline."""

    engine: Engine
    rank: int
    world_size: int


def together(pipeline: Pipeline, what: str, action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank, and return each rank's result.

    If it fails on any, all raise the lowest such rank's error. `what` begins the message of an error that is
    not a CheckpointError already.
    """
    result = complaint = None
    cause: Exception | None = None
    try:
        result = action()
    except CheckpointError as error:
        cause = error
        complaint = str(error)
    except Exception as error:
        cause = error
        complaint = f"{what}: {describe(error)}"
    reports = pipeline.engine.peers.gather((result, complaint))
    if (first := _first_complaint([complaint for _, complaint in reports])) is not None:
        raise CheckpointError(first) from cause
    return [result for result, _ in reports]  # type: ignore[misc]


def attempt(action: Callable[[], None], undo: Callable[[], None], gather: Gather) -> None:
    """Run a step of a load on every rank. If it raises on any, `undo` it on all and raise there."""
    cause = complaint = None
    try:
        action()
    except Exception as error:
        cause = error
        complaint = describe(error)
    if (first := _first_complaint(gather(complaint))) is not None:
        undo()
        raise CheckpointError(f"{first}. Nothing was loaded") from cause


def _first_complaint(complaints: Sequence[str | None]) -> str | None:
    """Return the error message of the lowest rank that has one, naming it if there are several ranks."""
    if len(complaints) == 1:
        return complaints[0]
    for rank, complaint in enumerate(complaints):
        if complaint is not None:
            return f"{complaint} (on rank {rank})"
    return None
