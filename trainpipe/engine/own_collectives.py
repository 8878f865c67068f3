"""Noticing a model that issues collectives itself, in which a rank without a batch would be missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trainpipe.comm.peers import Peers
from trainpipe.comm.ranks import users_collectives
from trainpipe.dense.step import DenseStep

_UNWATCHED = nullcontext()


class OwnCollectives:
    """For training and for evaluation: whether every forward so far had a collective among all the ranks.

    Every one, because the count is the whole process's, and another thread may add to it now and then.
    """

    def __init__(self, step: DenseStep[Any], peers: Peers, ranks_may_run_out: bool) -> None:
        self._step = step
        self._size = peers.size
        unknown = None if peers.others and ranks_may_run_out else False
        self._always: dict[bool, bool | None] = {True: unknown, False: unknown}

    def watching(self, training: bool) -> AbstractContextManager[None]:
        """Around a forward."""
        return _UNWATCHED if self._always[training] is False else self._count(training)

    @contextmanager
    def _count(self, training: bool) -> Iterator[None]:
        before = self._issued()
        yield
        self._always[training] = self._issued() != before

    def _issued(self) -> int:
        return users_collectives(self._size) - self._step.joined_collectives

    def refuse_if_any(self, training: bool) -> None:
        """Some rank has no batch for this call."""
        if self._always[training]:
            raise NotImplementedError(
                "a rank has run out of batches, and would never join the collective in the model's own "
                'forward; pass uneven="stop", or give all ranks the same number'
            )
