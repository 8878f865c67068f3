"""Records the state of one `progress()` or `flush()` call, and decides how to recover from an error in it.

loop.py fills the record in, and carries the recovery out. A *window* is the batches of one optimizer step.
A *lookup* fetches the embedding vectors of a window's ids from the ranks that own them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

from trainpipe.comm.loss_weights import Losses
from trainpipe.engine.lockstep import Failure
from trainpipe.engine.window import Window
from trainpipe.errors import BatchError, RankError
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.preparation import LoadedBatch
from trainpipe.tables.exchange.lookup import Lookup


class Point(Enum):
    """The stage that a call has reached."""

    TAKING = auto()  # The call is getting its batch and that batch's lookup.
    CHECKING = auto()  # The call is checking that nothing has disturbed the open window.
    FORWARD = auto()
    BACKWARD = auto()  # This rank has told the others that its forward is done.
    UPDATING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Call:
    """The state of one call, which the engine fills in as it goes. `recovery` decides from this alone."""

    training: bool
    point: Point = Point.TAKING
    epoch: Epoch | None = None  # This is the pass over the data that the batch comes from.
    index: int = 0  # This is the batch's index in its epoch.
    window: Window | None = None  # An evaluation has no window.
    batch: LoadedBatch | None = None  # A rank that has run out before the others has no batch.
    # These lookups were not made ahead, but in the middle of the forward, because some rank asked for them.
    unprepared: list[Lookup] = field(default_factory=list)
    adds_gradient: bool = False  # This rank has begun to change the window's gradient.
    failure: Failure | None = None  # It is set once every rank knows of the failure and raises in this call.
    loss: Losses | None = None
    output: Any = None
    ran: bool = False  # At least one rank had a batch.

    @property
    def rows(self) -> int:
        if self.batch is None:
            return 0
        return self.batch.rows

    def fail_with(self, failure: Failure) -> NoReturn:
        """Record another rank's failure and raise it. Every rank raises it in the same call."""
        self.failure = failure
        raise RankError(failure.text)

    def locate(self, error: BaseException, rank: int) -> BaseException:
        """Return the error to raise for one that the batch caused, with the batch and the rank named."""
        where = f"batch {self.index} on rank {rank}"
        if isinstance(error, BatchError):
            located: BaseException = BatchError(f"{where}: {error}").with_traceback(error.__traceback__)
            located.__suppress_context__ = True
        elif isinstance(error, StopIteration):  # The caller would take it for the end of the data.
            located = RuntimeError(f"{where}: the model or the transform raised StopIteration")
            located.__cause__ = error
        else:
            located = error
            located.add_note(f"at {where}")
        return located


class Recovery(NamedTuple):
    """What the engine must do after an error: stop for good, or drop the batch, the window or both."""

    stop: bool = False
    drop_batch: bool = False
    drop_window: bool = False


def recovery(call: Call, alone: bool) -> Recovery:
    """Decide how to recover from an error in this call.

    The first case that applies counts. docs/guarantees.md lists the same cases by their cause.
    """
    failure = call.failure
    # Some weights have stepped and others have not.
    if call.point is Point.UPDATING:
        return Recovery(stop=True)
    # The other ranks have gone on, or wait at some other point.
    if failure is None and not alone:
        return Recovery(stop=True)
    # Between calls, user code has done something to the window's gradient.
    if call.point is Point.CHECKING:
        return Recovery(drop_window=True)
    # Nothing has run yet, or everything has.
    if call.point in (Point.TAKING, Point.DONE):
        return Recovery()
    # Some rank has added part of a batch to the window's gradient, and it cannot be taken out again.
    if call.adds_gradient or (failure is not None and failure.gradient_added):
        return Recovery(drop_batch=True, drop_window=True)
    # No gradient is spoiled. A rank that only heard of the failure runs its batch again.
    return Recovery(drop_batch=failure is None or failure.here)
