"""Defines the requests that a model's forward may make of the other ranks, such as an extra lookup.

The tables and the code that runs the model (dense/) make them here, and lockstep.py carries them out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainpipe.engine.binding import Binding
from trainpipe.engine.call import Call, Point
from trainpipe.engine.lockstep import Failure
from trainpipe.tables.direct.reads import Wish
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.lookup import Lookup


class Requests:
    """Makes the requests of one `progress()` call. Each raises another rank's failure if it hears of one."""

    def __init__(self, call: Call, binding: Binding) -> None:
        self._call = call
        self._binding = binding

    def look_up(self, module_call: ModuleCall) -> None:
        """Get the vectors for a call of a table module whose ids were not sent ahead of the forward."""
        if self._binding.tables.exchanged:
            self._refuse_in_backward("looks up ids")
        self._keep_or_raise(self._binding.lockstep.look_up(module_call, *self._training_and_gradient_added()))

    def read(self, wish: Wish) -> None:
        """Read what `wish` asks for: a whole sharded table, or sums over such tables."""
        self._refuse_in_backward("reads a sharded table")
        self._keep_or_raise(self._binding.lockstep.read(wish, *self._training_and_gradient_added()))

    def meet(self, point: int, complaint: str) -> None:
        """Wait until every rank is at the place in the forward that has the number `point`.

        If one is elsewhere, all raise an error with the text `complaint`.
        """
        self._refuse_in_backward("writes to a sharded table")
        self._keep_or_raise(
            self._binding.lockstep.wait_for_all(point, complaint, *self._training_and_gradient_added())
        )

    @contextmanager
    def discarding_table_gradients(self) -> Iterator[None]:
        """Return the context for a backward that is to leave the tables as they are."""
        markers = self._binding.tables.markers
        markers.discards = True
        try:
            yield
        finally:
            markers.discards = False

    def _training_and_gradient_added(self) -> tuple[bool, bool]:
        return self._call.training, self._binding.guard.backward_ran

    def _refuse_in_backward(self, action: str) -> None:
        """Raise if the backward is running, since the other ranks no longer answer requests by then."""
        if self._call.point is Point.BACKWARD:
            raise NotImplementedError(f"the model {action} during backward, as its forward did not")

    def _keep_or_raise(self, result: Sequence[Lookup] | Failure) -> None:
        """Keep the lookups that any rank's request has caused, so that they get gradients at the update."""
        if isinstance(result, Failure):
            self._call.fail_with(result)
        self._call.unprepared += result
