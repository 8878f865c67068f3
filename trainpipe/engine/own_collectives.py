"""Detects a model that issues collectives itself.

A rank that has run out of batches would never join them, so the pipeline raises an error instead of hanging.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trainpipe.comm.peers import Peers
from trainpipe.comm.ranks import users_collectives
from trainpipe.dense.step import DenseStep

_UNWATCHED = nullcontext()


class OwnCollectives:
    """Tracks whether every forward so far issued a collective among all ranks, separately for each mode.

    It must be every forward, because the count is process-wide and another thread may add to it at times.
    """

    def __init__(self, step: DenseStep[Any], peers: Peers, ranks_may_run_out: bool) -> None:
        self._step = step
        self._size = peers.size
        # None means that no forward has run yet. False ends the watching, or says that there is no need.
        at_first: bool | None = False
        if peers.others and ranks_may_run_out:
            at_first = None
        # The key is whether the model is in training mode.
        self._every_forward_had_one: dict[bool, bool | None] = {True: at_first, False: at_first}

    def watching(self, training: bool) -> AbstractContextManager[None]:
        """Return the context that counts the collectives of one forward."""
        if self._every_forward_had_one[training] is False:
            return _UNWATCHED
        return self._count(training)

    @contextmanager
    def _count(self, training: bool) -> Iterator[None]:
        before = self._issued()
        yield
        self._every_forward_had_one[training] = self._issued() != before

    def _issued(self) -> int:
        """Count the collectives so far that a rank without a batch would have missed."""
        return users_collectives(self._size) - self._step.always_joined_collectives

    def refuse_if_any(self, training: bool) -> None:
        """Raise if the model issues collectives. Call this when some rank has no batch."""
        if self._every_forward_had_one[training]:
            raise NotImplementedError(
                "a rank has run out of batches, and would never join the collective in the model's own "
                'forward; pass uneven="stop", or give all ranks the same number'
            )
