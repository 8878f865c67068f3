"""Logs which of a rank's rows have changed since some moment, for incremental checkpoints.

Time is divided into periods, and each checkpoint ends one. A ChangeLog has, for every stored row, the period
in which it last changed. So it can serve any number of checkpoint folders, and a save that fails loses
nothing. The log learns of a change in one of three ways:

    a write through `Rows.write`, or a cache's write-back     is noted as it happens
    a training step                                           sets a flag for the row, on the device
    a write to memory that users hold as an ordinary tensor   is found by the row's checksum, as a period ends

Nothing is logged before the first checkpoint is saved or loaded.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.store.checksums import row_checksums
from trainpipe.tables.store.memory import blocks

if TYPE_CHECKING:  # It imports NumPy, which most tables do without.
    from trainpipe.tables.store.key_index import Removal

_FEWEST_REMOVED_IDS = 1 << 16  # The log remembers this many, however small the table is.


class Mark(NamedTuple):
    """A moment in the history of some rows, which is the end of a period of their log."""

    log: ChangeLog
    period: int
    layout: Any  # The rows cannot be compared with this moment once their layout differs from this one.
    windows: int  # A table with ids="map" had trained for this many optimizer steps.


class ChangeLog:
    """The period in which each row last changed, and the ids that were removed, for one rank's shards.

    A row is known by the number of its shard on this rank, and by its place in that shard's memory.
    """

    def __init__(self, shards: int) -> None:
        self.period = 1
        self._complete_after = 0  # The removals of the periods up to this one may have been forgotten.
        self._periods = [torch.zeros(0, dtype=torch.int32, device="cpu") for _ in range(shards)]
        self._flags: dict[int, Tensor] = {}
        self._checksums: list[Tensor] | None = None
        self._removed: defaultdict[str, deque[tuple[int, Tensor]]] = defaultdict(deque)
        self._removed_counts: defaultdict[str, int] = defaultdict(int)

    @property
    def compares(self) -> bool:
        """Say whether the log has checksums, with which it finds every change by itself."""
        return self._checksums is not None

    def note(self, shard: int, places: Tensor, rows: int) -> None:
        """Record that the rows at these places have changed, in a shard that stores that many `rows`."""
        if len(places):
            self._periods[shard] = _padded_to(self._periods[shard], rows)
            self._periods[shard].index_fill_(0, places, self.period)

    def watch(self, shard: int, flags: Tensor) -> None:
        """Take these flags, one for each row of the shard, as the ones that training steps set."""
        if self._flags.get(shard) is not flags:
            self._take_flags(shard)
            self._flags[shard] = flags

    def _take_flags(self, shard: int) -> None:
        if (flags := self._flags.get(shard)) is not None:
            self.note(shard, flags.nonzero()[:, 0].cpu(), len(flags))
            flags.zero_()

    def compare(self, shards: Sequence[Sequence[Tensor]]) -> None:
        """Note the rows that differ from the last call. Each shard is given as a list of its columns."""
        is_first = self._checksums is None
        known = self._checksums or [torch.zeros(0, dtype=torch.int64, device="cpu") for _ in shards]
        for shard, columns in enumerate(shards):
            count = len(columns[0])
            known[shard] = _padded_to(known[shard], count)
            for rows in blocks(count, sum(column[:1].nbytes for column in columns)):
                now = row_checksums([column[rows] for column in columns])
                if not is_first:
                    self.note(shard, (now != known[shard][rows]).nonzero()[:, 0] + rows.start, count)
                known[shard][rows] = now
        self._checksums = known

    def renumber(self, removal: Removal, rows: int) -> None:
        """Update the log of a table with one shard, after it has moved rows into the gaps of removed ones."""
        for by_shard in (self._periods, self._checksums):
            if by_shard and len(by_shard[0]):  # Otherwise all rows have zeros, and there is nothing to move.
                by_shard[0] = _padded_to(by_shard[0], rows)
                numbers = by_shard[0].numpy()
                numbers[removal.to] = numbers[removal.moved]

    def note_removed(self, kind: str, ids: Tensor, stored: int) -> None:
        """Record that these ids have left a set of some `kind`, in a table that has that many ids `stored`.

        The log keeps no more removed ids than there are stored ones, as a full checkpoint would then be about
        as small as an increment.
        """
        if not len(ids):
            return
        removed = self._removed[kind]
        removed.append((self.period, ids))
        self._removed_counts[kind] += len(ids)
        while self._removed_counts[kind] > max(stored, _FEWEST_REMOVED_IDS):
            period, forgotten = removed.popleft()
            self._removed_counts[kind] -= len(forgotten)
            self._complete_after = max(self._complete_after, period)

    def end_period(self) -> int:
        """Begin a new period, and return the number of the one that has ended."""
        for shard in self._flags:
            self._take_flags(shard)
        self.period += 1
        return self.period - 1

    def reaches_back_to(self, mark: Mark) -> bool:
        """Say whether this log has everything that has happened since the mark."""
        return mark.log is self and mark.period >= self._complete_after

    def changed_since(self, mark: Mark, shard: int, rows: int) -> Tensor:
        """Return a flag for each of the shard's `rows`, which says whether it has changed."""
        return _padded_to(self._periods[shard], rows)[:rows] > mark.period

    def removed_since(self, mark: Mark, kind: str) -> Tensor:
        """Return the distinct ids that have left the set of this kind. Some of them may have come back."""
        found = [ids for period, ids in self._removed[kind] if period > mark.period]
        return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *found]).unique()


def _padded_to(numbers: Tensor, length: int) -> Tensor:
    """Return the vector, followed by enough zeros to have at least this length."""
    if length <= len(numbers):
        return numbers
    with torch.inference_mode(False):  # An evaluation may be what needs the room, but training writes to it.
        larger = numbers.new_zeros(max(length, len(numbers) + len(numbers) // 4))
    larger[: len(numbers)] = numbers
    return larger
