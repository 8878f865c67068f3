"""Receives the vectors that the owning ranks send for a lookup, and collects their gradients to send back.

A reply holds a vector for each bag, or else the distinct rows, which are pooled here (distinct.py). An
*address* names one fused table of one rank, and a *bucket* is one call's bags for one address.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any

from torch import Tensor

from trainpipe.comm.flat import concat, split
from trainpipe.comm.peers import Pending
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.exchange.outbox import Asked, Outbox
from trainpipe.tables.fused.gradient import sum_by_row
from trainpipe.tables.kernels.base import BagGradients, Bags, Kernel, reached_bags, split_bags

Timer = Callable[[], AbstractContextManager[Any]]
# Each call has a list of pieces for each bucket.
CallGradients = Mapping[ModuleCall, list[list[BagGradients]]]
# A piece is given by its sender, its number among that rank's pieces, and its width.
_Piece = tuple[int, int, int]


class Replies:
    """The vectors that are travelling to this rank.

    The calls refer to this object, so it must not refer to them, which would make a reference cycle.
    """

    def __init__(self, arrived: Pending[list[list[Tensor]]], timer: Timer) -> None:
        self._arrived = arrived
        self._timer = timer
        self.was_waited_for = False

    def wait(self) -> list[list[Tensor]]:
        """Wait for the vectors. Every call waits, because the model may ask on another stream."""
        with nullcontext() if self.was_waited_for else self._timer():
            pieces = self._arrived()
        self.was_waited_for = True
        return pieces

    def matrices(self, pieces: Sequence[_Piece]) -> list[Tensor]:
        arrived = self.wait()
        return [arrived[rank][number].float().view(-1, width) for rank, number, width in pieces]


class _Rows:
    """The small table that the distinct rows of several replies form."""

    def __init__(self, replies: Replies, pieces: Sequence[_Piece], kernel: Kernel) -> None:
        self._arrived = functools.partial(replies.matrices, pieces)
        self._kernel = kernel
        self._table: Tensor | None = None

    def pool(self, bags: Bags, bags_of_buckets: list[int]) -> Sequence[Tensor]:
        """Pool the bags, and return the vectors split into buckets of these sizes."""
        if self._table is None:
            self._table = concat(self._arrived())
        return split(self._kernel.pool(self._table, bags), bags_of_buckets)


def expected_sizes(outbox: Outbox, layout: Layout, ranks: int) -> tuple[list[list[int]], dict[Any, _Piece]]:
    """Return the sizes of the pieces that each rank will reply with, and which piece answers what.

    A piece answers an address that is asked for distinct rows, or else a call and one of its buckets.
    """
    sizes: list[list[int]] = [[] for _ in range(ranks)]
    pieces: dict[Any, _Piece] = {}
    for address, asked in outbox.remote.items():
        width = layout.widths[address]
        of_rank = sizes[address.rank]
        if address in outbox.distinct_rows:
            pieces[address] = address.rank, len(of_rank), width
            of_rank.append(outbox.distinct_rows[address].numel() * width)
            continue
        for each in asked:
            pieces[each.call, each.bucket] = address.rank, len(of_rank), width
            of_rank.append(each.bag_count * width)
    return sizes, pieces


def deliver(replies: Replies, pieces: Mapping[Any, _Piece], outbox: Outbox, layout: Layout) -> None:
    """Tell each call how to get the vectors of its remote buckets, once they have arrived."""
    pooled_there = [each for each in outbox.asked if (each.call, each.bucket) in pieces]
    for call, asked in _by_call(pooled_there).items():
        own_pieces = [pieces[call, each.bucket] for each in asked]
        call.deliver([each.bucket for each in asked], functools.partial(replies.matrices, own_pieces))

    for distinct in outbox.distinct:
        kernel = layout.kernel_for_rows_from(next(iter(distinct.rows)))
        rows = _Rows(replies, [pieces[address] for address in distinct.rows], kernel)
        by_call = _by_call([each for each in outbox.asked if each.address in distinct.rows])
        bag_counts = [[each.bag_count for each in asked] for asked in by_call.values()]
        id_counts = [sum([each.id_count for each in asked]) for asked in by_call.values()]
        bags = split_bags(distinct.bags, list(map(sum, bag_counts)), id_counts)
        for (call, asked), own_bags, counts in zip(by_call.items(), bags, bag_counts, strict=True):
            call.deliver([each.bucket for each in asked], functools.partial(rows.pool, own_bags, counts))


def _by_call(asked: list[Asked]) -> dict[ModuleCall, list[Asked]]:
    return {call: list(own) for call, own in groupby(asked, attrgetter("call"))}


def gradients_of(asked: Sequence[Asked], gradients: CallGradients) -> list[BagGradients]:
    return [piece for each in asked for piece in gradients[each.call][each.bucket]]


def gradients_to_send(
    outbox: Outbox, gradients: CallGradients, layout: Layout
) -> dict[Address, BagGradients]:
    """Return a gradient for each vector that came from each address. The flags may be None."""
    by_address: dict[Address, BagGradients] = {}
    for distinct in outbox.distinct:
        pieces = gradients_of([each for each in outbox.asked if each.address in distinct.rows], gradients)
        counts = list(map(Tensor.numel, distinct.rows.values()))
        kernel = layout.kernel_for_rows_from(next(iter(distinct.rows)))
        values, reached = sum_by_row(kernel, distinct.bags, distinct.runs, pieces, sum(counts))
        flags: Sequence[Tensor | None]
        if reached is None:
            flags = [None] * len(counts)
        else:
            flags = split(reached, counts)
        by_address.update(zip(distinct.rows, map(BagGradients, split(values, counts), flags), strict=True))
    for address, asked in outbox.remote.items():
        if address not in by_address:
            pieces = gradients_of(asked, gradients)
            # Pieces that are columns of a wider matrix would each take a launch to be flattened.
            values = concat([piece.values for piece in pieces])
            by_address[address] = BagGradients(values, reached_bags(pieces))
    return by_address
