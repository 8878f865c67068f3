"""The facts of one `progress()` or `flush()` call, and what an error in it does to the pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor

from trainpipe.engine.lockstep import Failure
from trainpipe.engine.window import Window
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.prefetch import LoadedBatch
from trainpipe.tables.exchange.lookup import Lookup


class Point(Enum):
    """How far a call has come."""

    TAKING = auto()  # the batch, and its lookup
    FORWARD = auto()
    BACKWARD = auto()  # the header has left
    UPDATING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Call:
    """The engine fills it in as the call goes on. `recovery` reads nothing else."""

    training: bool
    point: Point = Point.TAKING
    epoch: Epoch | None = None
    index: int = 0  # of the batch in its epoch
    window: Window | None = None  # None when evaluating
    batch: LoadedBatch | None = None  # None on a rank that has run out before the others
    unprepared: list[Lookup] = field(default_factory=list)  # lookups made on the spot, for any rank
    adds_gradient: bool = False  # this rank's backward does
    failure: Failure | None = None  # set once every rank knows of it, and raises at this very call
    loss: Tensor | None = None
    output: Any = None
    ran: bool = False  # some rank had a batch


class Recovery(NamedTuple):
    """What becomes of the pipeline, of the call's batch and of the open window."""

    stop: bool = False
    drop_batch: bool = False
    drop_window: bool = False


def recovery(call: Call, alone: bool) -> Recovery:
    """The table of cases; the first that applies counts. docs/guarantees.md gives it by cause."""
    failure = call.failure
    # Some weights have stepped and others have not.
    if call.point is Point.UPDATING:
        return Recovery(stop=True)
    # The other ranks have gone on, or wait at some other point.
    if failure is None and not alone:
        return Recovery(stop=True)
    # Nothing has run yet, or everything has.
    if call.point in (Point.TAKING, Point.DONE):
        return Recovery()
    # Some rank has added part of a batch to the window's gradient, and it cannot be taken out again.
    if call.adds_gradient or (failure is not None and failure.gradient_added):
        return Recovery(drop_batch=True, drop_window=True)
    # No gradient is spoiled. A rank that only heard of the failure runs its batch again.
    return Recovery(drop_batch=failure is None or failure.here)
