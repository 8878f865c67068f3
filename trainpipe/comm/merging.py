"""Lets several all-to-alls leave as one, which costs one trip between the ranks. `Peers.merging` uses it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WaitForTensors = Callable[[], list[list[Tensor]]]  # It waits, and returns the tensors that each rank sent.


class MergedAllToAll:
    """Several all-to-alls of one dtype that leave as one. Each caller gets its own part of the result."""

    def __init__(self, ranks: int) -> None:
        self._outgoing: list[list[Tensor]] = [[] for _ in range(ranks)]
        self._incoming: list[list[int]] = [[] for _ in range(ranks)]

    def add(self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]]) -> WaitForTensors:
        """Add an all-to-all that sends `outgoing[r]` to rank r, and gets tensors of the sizes `incoming[r]`.

        The function that this returns may be called only after `start`.
        """
        places = []
        for rank, (tensors, sizes) in enumerate(zip(outgoing, incoming, strict=True)):
            first = len(self._incoming[rank])
            places.append(slice(first, first + len(sizes)))
            self._outgoing[rank] += tensors
            self._incoming[rank] += sizes
        return lambda: [tensors[place] for tensors, place in zip(self._wait(), places, strict=True)]

    def start(self, all_to_all: Callable[..., WaitForTensors], what: str, dtype: torch.dtype) -> None:
        """Send all that was added, by `Peers.all_to_all`. `what` says in words what it is for."""
        self._wait = functools.cache(all_to_all(what, self._outgoing, self._incoming, dtype))
