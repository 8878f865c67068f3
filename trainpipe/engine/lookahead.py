"""Works ahead of the running batch: it announces later batches to the other ranks, and sends their ids.

A *window* is the batches of one optimizer step. A *lookup* sends ids to the ranks that own their rows, and
gets the vectors back. A *segment* is the batches that share one lookup: a window, what is left of one whose
lookup was thrown away, or one batch to evaluate. Every rank has the same segments, whatever its loader does.

A *header* is the short status message that each rank sends to all others. To *announce* a segment is to say
in a header how many batches and ids it has, which the others must know before they can receive the ids.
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
    prepared: Sequence[PreparedCalls]  # These are the table calls that each batch is expected to make.
    outbox: Outbox  # This has the ids of those calls, grouped by the rank that they go to.
    announcement: Announcement


@dataclass(eq=False, slots=True)
class Segment:
    """The batches that share one lookup: this rank's proposal, and what the ranks agreed about it."""

    proposal: Proposal
    # `agreed.batches` is the number of progress() calls. At the end of the data it is below `proposal.size`.
    agreed: Announcement
    fewest_batches: int  # This is the smallest number of batches on any rank.
    lookup: Lookup
    calls_done: int = 0  # This many progress() calls have run on it.
    version: int | None = None  # Once started, the lookup is valid for this version of the weights.

    @property
    def batch(self) -> LoadedBatch | None:
        """This rank's batch for the next call, or None if it has run out."""
        if self.calls_done < len(self.proposal.batches):
            return self.proposal.batches[self.calls_done]
        return None

    @property
    def prepared(self) -> PreparedCalls:
        """The prepared table calls of this rank's next batch."""
        if self.batch is None:
            return {}
        return self.proposal.prepared[self.calls_done]

    @property
    def at_last_call(self) -> bool:
        return self.calls_done + 1 == self.agreed.batches


class Lookahead:
    """Keeps each epoch's queue of segments. The batches stay with the epoch until they have run."""

    def __init__(
        self,
        tables: ModelTables,
        lockstep: Lockstep,
        peers: Peers,
        stats: Stats,
        options: Options,
        owns_batches: bool,
    ) -> None:
        self._tables = tables
        self._lockstep = lockstep
        self._peers = peers
        self._stats = stats
        self._options = options
        self._owns_batches = owns_batches
        # A single process with no cached table has no reason to wait for the next window's batches.
        self._looks_ahead = bool(options.staleness or ((peers.others or tables.cached) and options.prefetch))
        self._segments: weakref.WeakKeyDictionary[Epoch, deque[Segment]] = weakref.WeakKeyDictionary()
        self._windows_ended = 0

    @property
    def version(self) -> int:
        """A number that identifies the current weights, to check that a lookup made ahead is still valid.

        Each window adds one. A load adds two, because a lookup that was started before the update is marked
        as valid for the next version, and must not survive the load.
        """
        return self._windows_ended + 2 * self._tables.loads()

    def window_ended(self) -> None:
        self._windows_ended += 1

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
            oldest = segments[0]
            fits = (oldest.proposal.size - oldest.calls_done, oldest.proposal.training) == (size, training)
            if fits and oldest.version in (None, self.version):
                return oldest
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
            if self._options.staleness and segment.proposal.training:
                self._start_vectors(following, self.version + 1)

    def before_update(self, epoch: Epoch) -> None:
        """Start the next window's work that can overlap with this window's backward and update."""
        # With staleness=1, a lookup starts as the window before its own opens, so its ids must leave now.
        if self._options.staleness:
            for later in self.segments(epoch):
                self._send_ids(later)
        elif self._tables.cached and (segments := self.segments(epoch)) and segments[0].agreed.batches:
            with self._stats.timed("lookup", segments[0].proposal.first_index):
                segments[0].lookup.prefetch()

    def _send_ids(self, segment: Segment) -> None:
        if self._tables.exchanged and segment.agreed.batches:
            index = segment.proposal.first_index
            with self._stats.timed("exchange", index):
                segment.lookup.send_ids(functools.partial(self._stats.add, "exchange", index, hidden=True))

    def _start_vectors(self, segment: Segment, version: int) -> None:
        if segment.version is None:
            segment.version = version
            if self._tables.all:
                index = segment.proposal.first_index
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
            training = segments[0].proposal.training
            self._announce(epoch, self._full_size(training), training)
        return segments[1]

    def propose(self, epoch: Epoch, current: Segment) -> Proposal | None:
        """Return what this call's header should announce.

        A segment's last call announces the segment after next. Other calls announce nothing.
        """
        if not (self._peers.others and current.at_last_call and self._looks_ahead):
            return None
        if current.agreed.failed_batch is not None or not self.segments(epoch)[-1].agreed.batches:
            return None
        return self._make_proposal(
            epoch, self._full_size(current.proposal.training), current.proposal.training
        )

    def accept(self, epoch: Epoch, proposal: Proposal, agreement: Agreement) -> Segment:
        """Queue the segment that the ranks have agreed on, with a lookup that has not started yet."""
        lookup = self._tables.lookup(proposal.outbox, agreement.incoming, proposal.training)
        segment = Segment(proposal, agreement.announced, agreement.fewest_batches, lookup)
        self.segments(epoch).append(segment)
        return segment

    def advance(self, epoch: Epoch) -> None:
        """Record that one call of the current segment has run."""
        segments = self.segments(epoch)
        oldest = segments[0]
        oldest.lookup.wait_vectors()
        oldest.calls_done += 1
        if oldest.calls_done == oldest.proposal.size:
            segments.popleft()
        # The data has ended, though under uneven="stop" some ranks have batches left.
        elif oldest.calls_done == oldest.agreed.batches:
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
        """Announce a new segment in a header of its own, and wait for the other ranks' announcements."""
        proposal = self._make_proposal(epoch, size, training)
        header = Header(Activity.STARTING_AN_ITERATOR, training, announced=proposal.announcement)
        return self.accept(epoch, proposal, self._lockstep.meet(header, proposal.outbox))

    def _make_proposal(self, epoch: Epoch, size: int, training: bool) -> Proposal:
        """Get up to `size` batches that are in no segment yet, and collect their ids."""
        already_taken = sum([len(each.proposal.batches[each.calls_done :]) for each in self.segments(epoch)])
        with self._stats.timed("data", epoch.next_index):
            batches = epoch.peek(already_taken, size, training, self._while_waiting)
        # The loader thread has found each batch's candidates: the inputs that a table module may get from it.
        prepared = [{candidate: candidate.new_call() for candidate in batch.prepared} for batch in batches]
        calls = [call for of_batch in prepared for call in of_batch.values() if call is not None]
        for call in filter(None, prepared[-1].values() if prepared else ()):
            call.is_in_last_batch = True
        distinct_ids = None
        if batches:
            distinct_ids = batches[-1].prepared_window
        outbox = self._tables.outbox(calls, distinct_ids, may_wait=False)
        if self._owns_batches:
            weight = sum([batch.weight for batch in batches])
        else:
            weight = 0.0
        failed_batch = None
        if batches and batches[-1].failure(training):
            failed_batch = len(batches) - 1
        announcement = Announcement(len(batches), weight, failed_batch)
        return Proposal(
            size=size,
            training=training,
            first_index=epoch.next_index + already_taken,
            batches=batches,
            prepared=prepared,
            outbox=outbox,
            announcement=announcement,
        )

    def _while_waiting(self, seconds: float) -> None:
        """Give up the wait for the loader if another rank has failed, or if the timeout has passed."""
        self._peers.check()
        if seconds > self._options.timeout:
            raise TimeoutError(f"the loader gave no batch within the timeout of {self._options.timeout:g} s")
