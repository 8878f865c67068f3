"""Records what a loader draws from the global random generators, so that a resumed run draws the same.

The loader shares those generators with the model. A checkpoint stores their states, but by then the loader
has already drawn for batches that have not run: the rest of the window, and the windows whose ids are on
their way. A resumed run reads these batches again. To give them the same values, it sets each generator to
the state that the first reading began with, and puts it back afterwards.

The records also tell the loader thread when it must not read ahead. `intercept.py` catches a draw from
torch's generator as it happens. Python's and NumPy's have no such hook, so their states are compared around
each batch.

A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainpipe.feed import generators
from trainpipe.feed.generators import States
from trainpipe.streams import Streams

# Of the batches that have run, this many keep their record. A resumed run replays them to check that the data
# goes on as it did, which it would not if the loader's order depended on draws that are no longer known.
_RECORDS_KEPT = 16


@dataclass(slots=True)
class BatchDraws:
    """What is known about the global generators around the reading of one batch.

    Attributes:
        index: The batch's number within its epoch.
        training_waits: Whether the training thread waited throughout, so that every draw was the loader's.
        before: The generators' states before the reading. torch's is there only if the loader may use it.
        replaced: The states that were set aside for a replay, to be put back when the reading ends.
        needed_its_turn: Whether the loader drew from torch's generator or issued a collective, for which it
            must wait until the training thread is waiting too.
        fingerprint: A checksum of the batch's tensors, if the batch was likely to get a record.
        drawn_from: The names of the generators that changed during the reading.
        ahead_from: The states of Python's and NumPy's generators afterwards, if the thread reads on.
    """

    index: int
    training_waits: bool
    before: States
    replaced: States = field(default_factory=dict)
    needed_its_turn: bool = False
    fingerprint: list[float] | None = None
    drawn_from: set[str] = field(default_factory=set)
    ahead_from: States | None = None


class LoaderDraws:
    """The draws of one epoch's loader.

    The thread that reads a batch calls `begin` and `end` around that. The training thread calls `taken` when
    it receives the batch, and `state_dict` for a checkpoint. `depth` is how far the loader may read ahead.
    """

    def __init__(self, streams: Streams, index: int, depth: int, saved: Mapping[str, Any] | None) -> None:
        self._streams = streams
        self._depth = depth
        saved = saved or {"records": [], "taken": index, "ahead_from": None, "loader": [], "training": []}
        # A record has a batch's index, its fingerprint, and the earlier state of each generator that it used.
        self._records: list[dict[str, Any]] = list(saved["records"])
        self._taken: int = saved["taken"]  # The training thread has received the batches before this index.
        # These are the states from which the loader went on to read ahead, after the last of those batches.
        self._ahead_from: States | None = saved["ahead_from"]
        # To replay a batch is to read it again, with the generators set to what they were the first time.
        self._to_replay = {record["index"]: record["states"] for record in self._records}
        self._taken_when_saved = self._taken
        self._last_reading_drew = bool(self._records)

        # The saved run may have drawn from Python's or NumPy's generator for a batch that was still in the
        # queue. Such a generator has moved since `ahead_from`, but so has one that the training code uses.
        # So the next batches are read with the generator set back. If one of them draws, the earlier state
        # was the right one, and otherwise the loaded state is put back.
        self._states = generators.get_python_and_numpy_states()
        ahead_from = self._ahead_from or {}
        self._tentative_states = {
            name: ahead_from[name] for name in generators.changed(ahead_from, self._states)
        }

        # These are the generators, of Python's and NumPy's, that the loader and the training code each use.
        self._used_by_loader = frozenset(saved["loader"])
        self._used_by_training = frozenset(saved["training"])
        # Batches up to this index are read only when the training thread asks for them.
        self._on_demand_until: float = self._taken
        if self._tentative_states or self._used_by_loader:
            self._on_demand_until += depth

    def is_on_demand(self, index: int) -> bool:
        """Return whether this batch must not be read before the training thread waits for it."""
        return index <= self._on_demand_until

    def begin(self, index: int, training_waits: bool) -> BatchDraws:
        """Note the generators' states before a batch is read. For a replay, set them to the recorded ones."""
        if not training_waits:
            return BatchDraws(index, training_waits, self._states)
        present = self._all_states()
        self._used_by_training |= generators.changed(self._states, present)
        if index < self._taken_when_saved:
            replayed = self._to_replay.pop(index, {})
        else:
            replayed = self._tentative_states
        if not replayed:
            return BatchDraws(index, training_waits, present)
        replaced = generators.get_states(self._streams)
        generators.set_states(self._streams, replayed)
        to_put_back = {name: replaced[name] for name in replayed}
        return BatchDraws(index, training_waits, before=present | replayed, replaced=to_put_back)

    def got_its_turn(self, batch: BatchDraws) -> None:
        """Note that the loader is about to draw from torch's generator, or to issue a collective."""
        batch.needed_its_turn = True
        if not batch.training_waits:
            batch.before = batch.before | {"torch": self._streams.random_state()}

    def is_likely_to_draw(self, batch: BatchDraws) -> bool:
        """Return whether the batch will probably get a record, and so is worth the cost of a fingerprint."""
        return batch.needed_its_turn or (batch.training_waits and self._last_reading_drew)

    def end(self, batch: BatchDraws) -> None:
        """Find out which generators the reading used, and decide whether the next batch may be read ahead."""
        if "torch" in batch.before:
            after = self._all_states()
        else:
            after = generators.get_python_and_numpy_states()
        batch.drawn_from = generators.changed(batch.before, after)
        self._last_reading_drew = bool(batch.drawn_from)
        if batch.replaced:
            self._end_replay(batch)
            after = self._all_states()
        after.pop("torch", None)
        self._states = after
        self._decide_on_reading_ahead(batch)
        if self._tentative_states or (self._depth and not self.is_on_demand(batch.index + 1)):
            batch.ahead_from = after | self._tentative_states

    def _end_replay(self, batch: BatchDraws) -> None:
        """Put back the states that `begin` replaced, except where the earlier state has proved right."""
        if batch.index >= self._taken_when_saved:
            for name in batch.drawn_from & self._tentative_states.keys():
                del self._tentative_states[name]
                del batch.replaced[name]
            if batch.index >= self._taken_when_saved + self._depth:
                self._tentative_states = {}
        generators.set_states(self._streams, batch.replaced)

    def _decide_on_reading_ahead(self, batch: BatchDraws) -> None:
        """After a draw or a collective, expect another, and read the next batch only on demand."""
        # Without the training thread waiting, a change to Python's or NumPy's generator may be its own.
        surely_drawn_from = batch.drawn_from if batch.training_waits else set()
        if batch.needed_its_turn or surely_drawn_from:
            self._on_demand_until = max(self._on_demand_until, batch.index + 1)
        # A later draw from Python's or NumPy's generator could not be held back. So after the first, the next
        # `depth` batches are read on demand. If the training code turns out to use the same generator, all
        # the rest of the epoch is.
        if first_used := surely_drawn_from - self._used_by_loader - {"torch"}:
            self._used_by_loader |= first_used
            self._on_demand_until = max(self._on_demand_until, batch.index + self._depth)
        if self._used_by_loader & self._used_by_training:
            self._on_demand_until = float("inf")

    def taken(self, batch: BatchDraws, next_to_run: int) -> None:
        """Record the draws for a batch that the training thread has just received."""
        if batch.index < self._taken_when_saved:
            return  # The checkpoint has brought this batch's record.
        self._taken = batch.index + 1
        self._ahead_from = batch.ahead_from
        if batch.drawn_from:
            states = {name: batch.before[name] for name in sorted(batch.drawn_from)}
            record = {"index": batch.index, "states": states, "fingerprint": batch.fingerprint}
            still_to_run = batch.index + 1 - next_to_run
            # This makes a new list, because a position that was handed out still refers to the old one.
            self._records = [*self._records, record][-(still_to_run + _RECORDS_KEPT) :]

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, for the batches that the training thread has received so far."""
        return {
            "records": self._records,
            "taken": self._taken,
            "ahead_from": self._ahead_from,
            "loader": sorted(self._used_by_loader),
            "training": sorted(self._used_by_training),
        }

    def _all_states(self) -> States:
        return generators.get_python_and_numpy_states() | {"torch": self._streams.random_state()}
