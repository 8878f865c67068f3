"""The header: a few numbers that every rank sends to every other, from host memory, at fixed points.

It says what the rank is doing and whether it has failed, and announces the sizes of what it will send later.
This module is the format and the channel. engine/lockstep.py decides when headers are sent.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from trainpipe.comm.loss_weights import NamedWeights
from trainpipe.comm.peers import Peers, Pending
from trainpipe.comm.watchdog import Deadline, out_of_step
from trainpipe.errors import RankError

_WORD = 52  # A float64 carries this many bits exactly.
_NUMBERS = 8  # A row has this many numbers before the mask's words and the sizes.


class Activity(IntEnum):
    """What a rank is doing as it sends a header."""

    STARTING_AN_ITERATOR = 0
    RUNNING_A_BATCH = 1
    FLUSHING = 2
    LOOKING_UP = 3  # Its forward needs a lookup that was not prepared.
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
    failing: int | None = None


class Header(NamedTuple):
    """The message that one rank sends to all the others."""

    activity: Activity
    training: bool
    weight: float = 0.0  # This is the loss weight of the batch that it is running.
    adds_gradient: bool = False  # That batch changes the window's gradient, or has done so.
    announced: Announcement = Announcement()
    mask: int = 0  # These are the flags for the update, if one follows.
    # In a received header, this says that the weights are sums of named ones, for which a header has no room.
    named: bool = False


class Received(NamedTuple):
    """Every rank's header, and the sizes that it announced to this rank."""

    headers: list[Header]
    sizes: list[list[int]]


class HeaderChannel:
    """Sends headers as rows of float64. All ranks' rows have one length, so no size has to travel first."""

    def __init__(self, peers: Peers, mask_bits: int, sizes: int) -> None:
        self._peers = peers
        self._words = -(-max(peers.gather(mask_bits)) // _WORD)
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
        batches, weight, failing = header.announced
        words = [(header.mask >> (_WORD * n)) % (1 << _WORD) for n in range(self._words)]
        named = isinstance(header.weight, NamedWeights) or isinstance(weight, NamedWeights)
        return [*header[:4], batches, weight, -1 if failing is None else failing, named, *words]

    def require_same_activity(self, headers: Sequence[Header]) -> None:
        """Stop every rank, unless all are doing the same thing in the same mode."""
        doing = [(_COUNTS_AS[header.activity], header.training) for header in headers]
        if len(set(doing)) > 1:
            in_words = {rank: _in_words(*each) for rank, each in enumerate(doing)}
            raise RankError(self._peers.watchdog.fail(out_of_step(in_words)))


def _decode(row: list[float]) -> Header:
    activity, training, weight, adds_gradient, batches, announced_weight, failing, named = row[:_NUMBERS]
    announced = Announcement(int(batches), announced_weight, None if failing < 0 else int(failing))
    mask = 0
    for word in reversed(row[_NUMBERS:]):
        mask = mask << _WORD | int(word)
    return Header(
        _ACTIVITIES[int(activity)], bool(training), weight, bool(adds_gradient), announced, mask, bool(named)
    )


def _in_words(activity: Activity, training: bool) -> str:
    return f"{activity.name.lower().replace('_', ' ')} in {'training' if training else 'eval'} mode"
