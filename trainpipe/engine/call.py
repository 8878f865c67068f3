"""The facts of one `progress()` or `flush()` call, and what an error in it does to the pipeline."""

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
    """How far a call has come."""

    TAKING = auto()  # the batch, and its lookup
    CHECKING = auto()  # that nothing has disturbed the open window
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
    adds_gradient: bool = False  # this rank has begun to change the window's gradient
    failure: Failure | None = None  # set once every rank knows of it, and raises at this very call
    loss: Losses | None = None
    output: Any = None
    ran: bool = False  # some rank had a batch

    @property
    def rows(self) -> int:
        return 0 if self.batch is None else self.batch.rows

    def fail_with(self, failure: Failure) -> NoReturn:
        """Raise another rank's failure, as every rank does at this very call."""
        self.failure = failure
        raise RankError(failure.text)

    def locate(self, error: BaseException, rank: int) -> BaseException:
        """The error to raise for one that the batch caused: it says which batch, and on which rank."""
        where = f"batch {self.index} on rank {rank}"
        if isinstance(error, BatchError):
            located: BaseException = BatchError(f"{where}: {error}").with_traceback(error.__traceback__)
            located.__suppress_context__ = True
        elif isinstance(error, StopIteration):  # it would pass for the end of the data
            located = RuntimeError(f"{where}: the model or the transform raised StopIteration")
            located.__cause__ = error
        else:
            located = error
            located.add_note(f"at {where}")
        return located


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
