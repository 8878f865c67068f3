"""Keeping the ranks in step: one small header, which every rank sends to every other, at fixed points.

Each turn has one. It leaves after the forward, and travels during the backward. It reports errors, says
which parameters may get a gradient, and announces the batches of a later window. A rank whose model needs
an unprepared lookup sends one early; the others meet it with theirs, serve the lookup, and send theirs again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, NoReturn

from trainpipe.comm.peers import Peers, Pending
from trainpipe.comm.watchdog import out_of_step
from trainpipe.errors import RankError, describe
from trainpipe.feed.source import Group
from trainpipe.options import Options
from trainpipe.tables.engine import Tables
from trainpipe.tables.exchange.lookup import Call, Lookup

_WORD = 52  # bits that a float64 carries exactly
# A rank that has failed waits this long for the others, which may be stuck in the model's own collectives.
_GRACE_SECONDS = 10.0


class Point(IntEnum):
    STARTING_AN_ITERATOR = 0
    RUNNING_A_BATCH = 1
    FLUSHING = 2
    LOOKUP = 3
    ERROR = 4


class Header(NamedTuple):
    point: float
    training: float
    weight: float = 0.0  # of this turn's batch
    touched: float = 0.0  # a backward follows
    # Of the announced group:
    batches: float = 0
    group_weight: float = 0.0
    failing: float = -1


_Replies = tuple[list[Header], list[int], list[list[int]]]  # each rank's header, mask and lookup sizes


class _Posted(NamedTuple):
    wait: Pending[_Replies]
    send_again: Callable[[], Pending[_Replies]]
    group: Group | None


class Lockstep:
    def __init__(self, peers: Peers, tables: Tables, options: Options, mask_bits: int) -> None:
        self._peers, self._tables, self._options = peers, tables, options
        self._words = -(-max(peers.gather(mask_bits)) // _WORD)
        self._no_sizes = tables.lookup([]).sizes()
        self.posted: _Posted | None = None
        self.inline: list[Lookup] = []  # where any rank's unprepared lookups are to be added
        self.agreed_error: BaseException | None = None  # every rank is raising at this very point
        self.failed_here = False  # it is this rank's own error
        self.touched = False  # some rank has that turn's gradient mixed into its window

    def look_up(self, call: Call, training: bool) -> None:
        lookup = self._tables.lookup([call])
        if not self._tables.layout.exchanged:
            self._serve(lookup, [], [])
        elif self.posted is not None:
            raise NotImplementedError("the model looks up ids during backward that its forward did not")
        else:
            headers, _, sizes = self._send(Header(Point.LOOKUP, training), 0, lookup)()
            self._serve(lookup, headers, sizes)

    def post(self, header: Header, mask: int = 0, group: Group | None = None) -> None:
        """Send this rank's header, which may announce a group."""
        if group is not None:
            header = Header(
                *header[:4], group.turns, group.weight, -1 if group.failing is None else group.failing
            )
        send = functools.partial(self._send, header, mask, None if group is None else group.lookup)
        self.posted = _Posted(send(), send, group)

    def collect(self) -> tuple[float, list[int]]:
        """The weight of all ranks' batches, and each rank's mask. The group is given the agreed figures."""
        assert self.posted is not None
        (wait, send_again, group), self.posted = self.posted, None
        headers, masks, sizes = wait()
        while any(other.point == Point.LOOKUP for other in headers):
            self._serve(self._tables.lookup([]), headers, sizes)
            headers, masks, sizes = send_again()()
        if group is not None:
            group.lookup.incoming = sizes
            group.turns = int((min if self._options.uneven == "stop" else max)(h.batches for h in headers))
            group.weight = sum(other.group_weight for other in headers)
            group.failing = min((int(h.failing) for h in headers if h.failing >= 0), default=None)
        return sum(other.weight for other in headers), masks

    def meet(self, header: Header, mask: int = 0, group: Group | None = None) -> list[int]:
        if not self._peers.others:
            return [mask]
        self.post(header, mask, group)
        return self.collect()[1]

    def pause(self, training: bool) -> None:
        self.meet(Header(Point.RUNNING_A_BATCH, training))

    def fail(self, error: BaseException, text: str, touched: bool) -> NoReturn:
        """Raise `error` here, and a RankError with `text` on the other ranks."""
        self.touched, self.failed_here = touched, True
        if self._peers.others:
            try:
                self._send(Header(Point.ERROR, False, touched=touched), 0, None, (error, text))()
            except RankError as verdict:
                if verdict is not error and self._peers.watch.failure not in (None, text):
                    raise verdict from error  # another rank failed first; this error only followed
                if verdict is error:
                    raise
            raise error
        self.agree_on(error)

    def _serve(self, lookup: Lookup, headers: list[Header], sizes: list[list[int]]) -> None:
        lookup.incoming = [
            row if header.point == Point.LOOKUP else self._no_sizes[0]
            for header, row in zip(headers, sizes, strict=True)
        ]
        lookup.receive()
        lookup.start()
        lookup.finish()
        self.inline.append(lookup)

    def _send(
        self,
        header: Header,
        mask: int,
        lookup: Lookup | None,
        failure: tuple[BaseException, str] | None = None,
    ) -> Pending[_Replies]:
        start = [*header, *(mask >> _WORD * n & (1 << _WORD) - 1 for n in range(self._words))]
        outgoing = [[*start, *row] for row in (self._no_sizes if lookup is None else lookup.sizes())]
        wait = self._peers.tell(outgoing, failure and (_GRACE_SECONDS, failure[1]))
        return lambda: self._read(wait(), failure)

    def _read(self, rows: list[list[float]], failure: tuple[BaseException, str] | None) -> _Replies:
        first, last = len(Header._fields), len(Header._fields) + self._words  # of the mask's words
        headers = [Header(*row[:first]) for row in rows]
        if any(other.point == Point.ERROR for other in headers):
            texts = self._peers.gather(failure and failure[1])
            self.touched, self.failed_here = any(other.touched for other in headers), failure is not None
            self.agree_on(failure[0] if failure else RankError("; ".join(filter(None, texts))))
        self._check_agreement(headers)
        masks = [sum(int(w) << _WORD * n for n, w in enumerate(row[first:last])) for row in rows]
        return headers, masks, [list(map(int, row[last:])) for row in rows]

    def _check_agreement(self, headers: list[Header]) -> None:
        doing = [(Point.RUNNING_A_BATCH if h.point == Point.LOOKUP else h.point, h.training) for h in headers]
        if len(set(doing)) > 1:
            texts = {
                doing.index(state): f"{Point(int(state[0])).name.lower().replace('_', ' ')} in "
                f"{'training' if state[1] else 'eval'} mode"
                for state in doing
            }
            raise RankError(self._peers.watch.fail(out_of_step(texts)))

    def agree_on(self, error: BaseException) -> NoReturn:
        """Raise what every rank raises at this point, so that they are still in step afterwards."""
        self.agreed_error = error
        raise error


def failure_text(rank: int, batch: int | None, error: BaseException) -> str:
    return f"rank {rank} failed{'' if batch is None else f' at batch {batch}'}: {describe(error)}"
