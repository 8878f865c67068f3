"""Keeps the ranks in step: at fixed points, each sends a *header*, a short status message, to all others.

To *serve* another rank is to join the collectives of a lookup or a read that it needs. A lookup is
*unprepared* if its ids were not sent ahead of the forward.

Each `progress()` call sends one header. It leaves after the forward and travels during the backward. A rank
whose model needs an unprepared lookup sends an extra one early. The others meet it with their own, serve that
lookup, and send theirs again:

    rank 0   forward ... LOOKING_UP  -> lookup -> ... RUNNING_A_BATCH   backward
    rank 1   forward  RUNNING_A_BATCH   backward -> lookup -> RUNNING_A_BATCH

A read of a whole table is served in the same way. A rank that has to wait for all others in the middle of
its forward, as before a write to a sharded table, serves them until they have come.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainpipe.comm.header import Activity, Announcement, Header, HeaderChannel, Received
from trainpipe.comm.peers import Peers, Pending
from trainpipe.comm.watchdog import Deadline
from trainpipe.errors import RankError, describe
from trainpipe.options import Options
from trainpipe.tables.direct.reads import Wish
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.lookup import Lookup
from trainpipe.tables.exchange.outbox import Outbox
from trainpipe.tables.model_tables import ModelTables

# A rank that has failed waits this long for the others, which may be stuck in the model's own collectives.
_GRACE_SECONDS = 10.0


class Failure(NamedTuple):
    """An error that has been reported to every rank."""

    text: str
    here: bool  # This rank is one of those that failed.
    gradient_added: bool = False  # At least one rank has begun its backward.


class Agreement(NamedTuple):
    """The combination of all ranks' headers. Only `incoming` and `failure.here` differ between ranks.

    A header may also *announce* later batches: it says how many there are, and how many ids they will send.
    """

    weight: float = 0.0  # This is the total loss weight of all ranks' batches.
    masks: Sequence[int] = ()  # These are each rank's flags for the optimizer step; see update.py.
    announced: Announcement = Announcement()  # This covers the later batches of all ranks together.
    incoming: Sequence[Sequence[int]] = ()  # Each rank will send this one so many bags and ids.
    lookups: Sequence[Lookup] = ()  # These unprepared lookups were served during the wait.
    fewest_batches: int = 0  # This is the smallest number of batches that any rank announced.
    failure: Failure | None = None  # If this is set, the other fields mean nothing.


class Sent(NamedTuple):
    """A header that this rank has sent, with the means to wait for those of the other ranks."""

    header: Header
    sizes: list[list[int]] | None  # These count the announced bags and ids for each rank.
    wait: Pending[Received] | None  # A rank that is alone has nothing to wait for.


class Lockstep:
    """Exchanges headers and combines them into an `Agreement`. It keeps no state between calls."""

    def __init__(self, peers: Peers, tables: ModelTables, options: Options, mask_bits: int) -> None:
        self._peers = peers
        self._tables = tables
        self._channel = HeaderChannel(peers, mask_bits, tables.sizes_a_rank)
        if options.uneven == "stop":
            self._batches_for_all = min
        else:
            self._batches_for_all = max

    def send(self, header: Header, outbox: Outbox | None = None) -> Sent:
        """Start sending the header. `outbox` has the ids of the batches that it announces."""
        if not self._peers.others:
            return Sent(header, sizes=None, wait=None)
        if outbox is None:
            sizes = None
        else:
            sizes = self._tables.sizes(outbox)
        return Sent(header, sizes, self._channel.send(header, sizes))

    def agree(self, sent: Sent, complaint: str | None = None) -> Agreement:
        """Wait for every rank's header, serving those that are still in the middle of their forward.

        `complaint` is the error text to use if the ranks turn out to be at different meeting points.
        """
        header, sizes, wait = sent
        if wait is None:
            return Agreement(
                weight=header.weight,
                masks=[header.mask],
                announced=header.announced,
                fewest_batches=header.announced.batches,
            )
        lookups: list[Lookup] = []
        while True:
            received = wait()
            if (failure := self._failure_among(received.headers)) is not None:
                return Agreement(failure=failure)
            activities = {other.activity for other in received.headers}
            if activities.isdisjoint((Activity.LOOKING_UP, Activity.READING)):
                if Activity.MEETING in activities:
                    return Agreement(
                        lookups=lookups, failure=self._failure_unless_all_met(received.headers, complaint)
                    )
                return self._combine(self._with_named_weights(received, header), lookups)
            lookups += self._serve(received, header.training)
            wait = self._channel.send(header, sizes)

    def meet(self, header: Header, outbox: Outbox | None = None) -> Agreement:
        """Exchange headers at a point where no batch runs.

        A rank that reports a failed batch here is out of step, so the whole job fails.
        """
        agreement = self.agree(self.send(header, outbox))
        if agreement.failure is not None:
            raise RankError(self._peers.watchdog.fail(agreement.failure.text))
        return agreement

    def look_up(self, call: ModuleCall, training: bool, gradient_added: bool) -> list[Lookup] | Failure:
        """Look up the vectors of a table module's call that was not prepared, and wait for them."""
        if not self._tables.exchanged:
            return [self._look_up([call], Received(headers=[], sizes=[]), training)]
        sizes = self._tables.sizes(self._tables.outbox([call]))
        header = Header(Activity.LOOKING_UP, training, adds_gradient=gradient_added)
        received = self._channel.send(header, sizes)()
        return self._failure_among(received.headers) or self._serve(received, training, calls=[call])

    def read(self, wish: Wish, training: bool, gradient_added: bool) -> list[Lookup] | Failure:
        """Read what the forward asks for in `wish`: a whole sharded table, or sums over such tables.

        The result has any lookup that another rank needed meanwhile.
        """
        header = Header(Activity.READING, training, adds_gradient=gradient_added)
        received = self._channel.send(header)()
        return self._failure_among(received.headers) or self._serve(received, training, wish=wish)

    def wait_for_all(
        self, point: int, complaint: str, training: bool, gradient_added: bool
    ) -> Sequence[Lookup] | Failure:
        """Serve the other ranks until all are at this point of their forward. If one is not, all fail."""
        header = Header(Activity.MEETING, training, adds_gradient=gradient_added, mask=point)
        agreement = self.agree(self.send(header), complaint)
        return agreement.failure or agreement.lookups

    def _failure_unless_all_met(self, headers: Sequence[Header], complaint: str | None) -> Failure | None:
        """Return a failure unless every rank is at the same meeting point, whose number is its mask."""
        if len({(other.activity, other.mask) for other in headers}) == 1:
            return None
        text = next(filter(None, self._peers.gather(complaint)))
        return Failure(text, here=True, gradient_added=any(other.adds_gradient for other in headers))

    def _serve(
        self, received: Received, training: bool, calls: Sequence[ModuleCall] = (), wish: Wish | None = None
    ) -> list[Lookup]:
        """Do this rank's part of what the ranks have asked for in these headers."""
        activities = [other.activity for other in received.headers]
        if Activity.READING in activities:
            self._tables.direct.reads.serve(wish, training)
        if Activity.LOOKING_UP in activities:
            return [self._look_up(calls, received, training)]
        return []

    def report(self, error: BaseException, text: str, gradient_added: bool) -> Failure | None:
        """Send this rank's failure in place of its header. Return None if the others cannot be reached."""
        if not self._peers.others:
            return Failure(text, here=True, gradient_added=gradient_added)
        try:
            header = Header(Activity.FAILING, training=False, adds_gradient=gradient_added)
            received = self._channel.send(header, deadline=Deadline(_GRACE_SECONDS, text))()
            return self._failure_among(received.headers, text)
        except RankError as verdict:
            if self._peers.watchdog.failure not in (None, text):
                raise verdict from error  # Another rank failed first, and this error followed from that.
            return None

    def _failure_among(self, headers: Sequence[Header], own_failure: str | None = None) -> Failure | None:
        """Return the failure that any of these headers reports. Raise if the ranks are out of step."""
        if Activity.FAILING in [other.activity for other in headers]:
            text = "; ".join(filter(None, self._peers.gather(own_failure)))
            return Failure(
                text,
                here=own_failure is not None,
                gradient_added=any(other.adds_gradient for other in headers),
            )
        self._channel.require_same_activity(headers)
        return None

    def _with_named_weights(self, received: Received, own_header: Header) -> Received:
        """Fetch the named loss weights, if any. They travel separately, to keep the header small."""
        if not any([other.has_named_weights for other in received.headers]):
            return received
        return received._replace(headers=self._peers.gather(own_header))

    def _combine(self, received: Received, lookups: list[Lookup]) -> Agreement:
        batches, weights, failing = zip(*[other.announced for other in received.headers], strict=True)
        first_failing = min([each for each in failing if each is not None], default=None)
        together = Announcement(self._batches_for_all(batches), sum(weights), first_failing)
        weight = sum([other.weight for other in received.headers])
        masks = [other.mask for other in received.headers]
        return Agreement(
            weight=weight,
            masks=masks,
            announced=together,
            incoming=received.sizes,
            lookups=lookups,
            fewest_batches=min(batches),
        )

    def _look_up(self, calls: Sequence[ModuleCall], received: Received, training: bool) -> Lookup:
        # The sizes of a rank that is not looking up are those of batches that it announces for later.
        pairs = zip(received.headers, received.sizes, strict=True)
        incoming = [row if header.activity is Activity.LOOKING_UP else [] for header, row in pairs]
        lookup = self._tables.lookup(self._tables.outbox(calls), incoming, training)
        lookup.start_vectors()
        lookup.wait_vectors()
        return lookup


def failure_text(rank: int, batch: int | None, error: BaseException) -> str:
    if batch is None:
        where = ""
    else:
        where = f" at batch {batch}"
    return f"rank {rank} failed{where}: {describe(error)}"
