"""Works ahead of the running batch: it announces later batches to the other ranks, and sends their ids.

A *segment* is the batches that share one lookup: a window, what is left of one whose lookup was thrown away,
or one batch to evaluate. Every rank has the same segments, whatever its loader does.

A *window* is the batches of one optimizer step. A *header* is the short status message that each rank sends
to all others. To *announce* a segment is to send its sizes in a header.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainpipe.comm.header import Activity, Announcement, Header
from trainpipe.comm.peers import Peers
from trainpipe.engine.lockstep import Agreement, Lockstep
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.preparation import LoadedBatch
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.tables.exchange.lookup import Lookup
from trainpipe.tables.exchange.outbox import Outbox
from trainpipe.tables.exchange.serving import PreparedCalls
from trainpipe.tables.model_tables import ModelTables


class Proposal(NamedTuple):
    """This rank's part of a segment, before the other ranks have announced theirs."""

    size: int  # This many batches were wanted.
    training: bool
    first_index: int  # This is the first batch's index in the epoch.
    batches: list[LoadedBatch]
    prepared: Sequence[PreparedCalls]  # There is one entry for each batch.
    outbox: Outbox
    announcement: Announcement


@dataclass(eq=False, slots=True)
class Segment:
    """The batches that share one lookup: this rank's proposal, and what the ranks agreed about it."""

    own: Proposal
    # Its `batches` is the number of calls, which is below `size` at the end of the data.
    agreed: Announcement
    fewest: int  # This is the smallest number of batches on any rank.
    lookup: Lookup
    done: int = 0  # This many calls have run.
    version: int | None = None  # Once started, the lookup is valid for this version of the weights.

    @property
    def batch(self) -> LoadedBatch | None:
        """This rank's batch for the next call, or None if it has run out."""
        if self.done < len(self.own.batches):
            return self.own.batches[self.done]
        return None

    @property
    def prepared(self) -> PreparedCalls:
        """The prepared table calls of this rank's next batch."""
        if self.batch is None:
            return {}
        return self.own.prepared[self.done]

    @property
    def at_last_call(self) -> bool:
        return self.done + 1 == self.agreed.batches


class Lookahead:
    """Keeps each epoch's queue of segments. The batches stay with the epoch until they have run."""

    def __init__(
        self,
        tables: ModelTables,
        lockstep: Lockstep,
        peers: Peers,
        stats: Stats,
        options: Options,
        leads: bool,
    ) -> None:
        self._tables = tables
        self._lockstep = lockstep
        self._peers = peers
        self._stats = stats
        self._options = options
        self._leads = leads
        # Alone and without a cache there is no reason to wait for the next window's batches.
        self._looks_ahead = bool(options.staleness or ((peers.others or tables.cached) and options.prefetch))
        self._segments: weakref.WeakKeyDictionary[Epoch, deque[Segment]] = weakref.WeakKeyDictionary()
        self._windows = 0

    @property
    def version(self) -> int:
        """A number that identifies the current weights, to check that a lookup made ahead is still valid.

        Each window adds one. A load adds two, because a lookup that was started before the update is marked
        as valid for the next version, and must not survive the load.
        """
        return self._windows + 2 * self._tables.loads()

    def window_ended(self) -> None:
        self._windows += 1

    def segments(self, epoch: Epoch) -> deque[Segment]:
        if (segments := self._segments.get(epoch)) is None:
            segments = self._segments[epoch] = deque()
        return segments

    def current(self, epoch: Epoch, size: int, training: bool) -> Segment:
        """Return the segment for the next `size` calls.

        A lookup that was made ahead is discarded if the weights or the mode have changed since.
        """
        segments = self.segments(epoch)
        if segments:
            front = segments[0]
            fits = (front.own.size - front.done, front.own.training) == (size, training)
            if fits and front.version in (None, self.version):
                return front
            segments.clear()
        return self._announce(epoch, size, training)

    def look_up(self, epoch: Epoch, segment: Segment) -> None:
        """Start looking up the segment's vectors, and send the next segment's ids, most urgent first."""
        if not (self._tables.all or self._looks_ahead):
            return
        self._send_ids(segment)  # This does nothing if they were sent a window ago.
        following = self._following(epoch)
        self._start_vectors(segment, self.version)
        if following is not None and following.agreed.batches:
            self._send_ids(following)
            if self._options.staleness and segment.own.training:
                self._start_vectors(following, self.version + 1)

    def before_update(self, epoch: Epoch) -> None:
        """Start the next window's work that can overlap with this window's backward and update."""
        # A stale lookup starts as the window before it opens, so its ids must leave now.
        if self._options.staleness:
            for later in self.segments(epoch):
                self._send_ids(later)
        elif self._tables.cached and (segments := self.segments(epoch)) and segments[0].agreed.batches:
            with self._stats.timed("lookup", segments[0].own.first_index):
                segments[0].lookup.prefetch()

    def _send_ids(self, segment: Segment) -> None:
        if self._tables.exchanged and segment.agreed.batches:
            index = segment.own.first_index
            with self._stats.timed("exchange", index):
                segment.lookup.send_ids(functools.partial(self._stats.add, "exchange", index, hidden=True))

    def _start_vectors(self, segment: Segment, version: int) -> None:
        if segment.version is None:
            segment.version = version
            if self._tables.all:
                index = segment.own.first_index
                with self._stats.timed("lookup", index):
                    segment.lookup.start_vectors(functools.partial(self._stats.timed, "exchange", index))
            if self._tables.cached:
                self._stats.count_cache(*self._tables.take_cache_counts())

    def _following(self, epoch: Epoch) -> Segment | None:
        """Return the segment after the current one. At an epoch's start this takes an extra header."""
        if not self._looks_ahead:
            return None
        segments = self.segments(epoch)
        if len(segments) == 1:
            training = segments[0].own.training
            self._announce(epoch, self._full_size(training), training)
        return segments[1]

    def propose(self, epoch: Epoch, current: Segment) -> Proposal | None:
        """Return what this call's header should announce.

        A segment's last call announces the segment after next. Other calls announce nothing.
        """
        if not (self._peers.others and current.at_last_call and self._looks_ahead):
            return None
        if current.agreed.failing is not None or not self.segments(epoch)[-1].agreed.batches:
            return None
        return self._take(epoch, self._full_size(current.own.training), current.own.training)

    def accept(self, epoch: Epoch, own: Proposal, agreement: Agreement) -> Segment:
        lookup = self._tables.lookup(own.outbox, agreement.incoming, own.training)
        segment = Segment(own, agreement.announced, agreement.fewest, lookup)
        self.segments(epoch).append(segment)
        return segment

    def advance(self, epoch: Epoch) -> None:
        """Record that one call of the current segment has run."""
        segments = self.segments(epoch)
        front = segments[0]
        front.lookup.wait_vectors()
        front.done += 1
        if front.done == front.own.size:
            segments.popleft()
        # The data has ended, though under uneven="stop" some ranks have batches left.
        elif front.done == front.agreed.batches:
            segments.clear()

    def forget(self, epoch: Epoch) -> None:
        """Discard the epoch's segments and their lookups. The batches stay with the epoch."""
        self._segments.pop(epoch, None)

    def forget_all(self) -> None:
        self._segments.clear()

    def _full_size(self, training: bool) -> int:
        """Return the length of a full segment.

        An evaluation looks up batch by batch, because its caller may change weights between any two.
        """
        if training:
            return self._options.window
        return 1

    def _announce(self, epoch: Epoch, size: int, training: bool) -> Segment:
        own = self._take(epoch, size, training)
        header = Header(Activity.STARTING_AN_ITERATOR, training, announced=own.announcement)
        return self.accept(epoch, own, self._lockstep.meet(header, own.outbox))

    def _take(self, epoch: Epoch, size: int, training: bool) -> Proposal:
        skip = sum([len(each.own.batches[each.done :]) for each in self.segments(epoch)])
        with self._stats.timed("data", epoch.next_index):
            batches = epoch.peek(skip, size, training, self._while_waiting)
        prepared = [{candidate: candidate.new_call() for candidate in batch.prepared} for batch in batches]
        calls = [call for of_batch in prepared for call in of_batch.values() if call is not None]
        for call in filter(None, prepared[-1].values() if prepared else ()):
            call.is_in_last_batch = True
        outbox = self._tables.outbox(calls, batches[-1].of_window if batches else None, may_wait=False)
        if self._leads:
            weight = sum([batch.weight for batch in batches])
        else:
            weight = 0.0
        failing = None
        if batches and batches[-1].failure(training):
            failing = len(batches) - 1
        announcement = Announcement(len(batches), weight, failing)
        return Proposal(size, training, epoch.next_index + skip, batches, prepared, outbox, announcement)

    def _while_waiting(self, seconds: float) -> None:
        self._peers.check()
        if seconds > self._options.timeout:
            raise TimeoutError(f"the loader gave no batch within the timeout of {self._options.timeout:g} s")
