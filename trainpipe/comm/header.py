"""The header: a few numbers that every rank sends to every other, from host memory, at fixed points.

It says what the rank is doing and whether it has failed, and announces the sizes of what it will send later.
This module is the format and the channel. engine/lockstep.py decides when headers are sent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from trainpipe.comm.loss_weights import NamedWeights
from trainpipe.comm.peers import Peers, Pending
from trainpipe.comm.watchdog import Deadline, out_of_step
from trainpipe.errors import RankError

_BITS_PER_WORD = 52  # A float64 carries this many bits exactly, so the mask is cut into such words.
_FIXED_FIELDS = 8  # A row has this many numbers before the mask's words and the sizes.


class Activity(IntEnum):
    """What a rank is doing as it sends a header."""

    STARTING_AN_ITERATOR = 0
    RUNNING_A_BATCH = 1
    FLUSHING = 2
    LOOKING_UP = 3  # Its forward needs an embedding lookup whose ids were not sent ahead.
    FAILING = 4
    ADOPTING_A_CHANGED_MODEL = 5
    READING = 6  # Its forward needs a whole table, or a sum over one.
    MEETING = 7  # Its forward is at a point that every rank must reach. The mask is the point's number.


_ACTIVITIES = list(Activity)
# A rank in the middle of a batch's forward is in step with one that has finished it.
_IN_A_FORWARD = (Activity.LOOKING_UP, Activity.READING, Activity.MEETING)
_COUNTS_AS = {each: each for each in Activity} | dict.fromkeys(_IN_A_FORWARD, Activity.RUNNING_A_BATCH)


class Announcement(NamedTuple):
    """A notice of later batches: their number, their total weight, and which of them failed to load."""

    batches: int = 0
    weight: float = 0.0
    failed_batch: int | None = None  # This is an index among them.


class Header(NamedTuple):
    """The message that one rank sends to all the others."""

    activity: Activity
    training: bool
    weight: float = 0.0  # This is the loss weight of the batch that it is running.
    adds_gradient: bool = False  # That batch changes the accumulated gradient, or has done so.
    announced: Announcement = Announcement()
    # If an optimizer step follows, these bits say whether a learning rate has changed, whether the rank asks
    # for a stop, and which dense parameters may have a gradient. engine/update.py reads them.
    mask: int = 0
    # A model with several named losses may have a weight for each, for which a header has no room. In a
    # received header, this says that the weights above are only the sums of such.
    has_named_weights: bool = False


class Received(NamedTuple):
    """Every rank's header, and how many bags and ids it has announced that it will send to this rank."""

    headers: list[Header]
    sizes: list[list[int]]


class HeaderChannel:
    """Sends headers as rows of float64. All ranks' rows have one length, so no size has to travel first.

    A row has the header's fields, a mask of up to `mask_bits` bits, and `sizes` counts of bags and ids.
    """

    def __init__(self, peers: Peers, mask_bits: int, sizes: int) -> None:
        self._peers = peers
        self._words = math.ceil(max(peers.gather(mask_bits)) / _BITS_PER_WORD)
        self._no_sizes = [[0] * sizes] * peers.size

    def send(
        self, header: Header, sizes: Sequence[Sequence[int]] | None = None, deadline: Deadline | None = None
    ) -> Pending[Received]:
        """Start sending the header to every rank. `sizes` has a row for each rank."""
        numbers = self._encode(header)
        wait = self._peers.tell(
            "between batches", [[*numbers, *row] for row in sizes or self._no_sizes], deadline
        )

        def result() -> Received:
            rows = wait()
            end = len(numbers)
            return Received([_decode(row[:end]) for row in rows], [list(map(int, row[end:])) for row in rows])

        return result

    def _encode(self, header: Header) -> list[float]:
        batches, weight, failed_batch = header.announced
        words = [(header.mask >> (_BITS_PER_WORD * n)) % (1 << _BITS_PER_WORD) for n in range(self._words)]
        named = isinstance(header.weight, NamedWeights) or isinstance(weight, NamedWeights)
        if failed_batch is None:
            failed_batch = -1
        status = (header.activity, header.training, header.weight, header.adds_gradient)
        return [*status, batches, weight, failed_batch, named, *words]

    def require_same_activity(self, headers: Sequence[Header]) -> None:
        """Stop every rank, unless all are doing the same thing in the same mode."""
        doing = [(_COUNTS_AS[header.activity], header.training) for header in headers]
        if len(set(doing)) > 1:
            in_words = {rank: _in_words(*each) for rank, each in enumerate(doing)}
            raise RankError(self._peers.watchdog.fail(out_of_step(in_words)))


def _decode(row: list[float]) -> Header:
    fields = row[:_FIXED_FIELDS]
    activity, training, weight, adds_gradient, batches, announced_weight, failed_batch, named = fields
    announced = Announcement(int(batches), announced_weight, None if failed_batch < 0 else int(failed_batch))
    mask = 0
    for word in reversed(row[_FIXED_FIELDS:]):
        mask = mask << _BITS_PER_WORD | int(word)
    return Header(
        _ACTIVITIES[int(activity)], bool(training), weight, bool(adds_gradient), announced, mask, bool(named)
    )


def _in_words(activity: Activity, training: bool) -> str:
    return f"{activity.name.lower().replace('_', ' ')} in {'training' if training else 'eval'} mode"
