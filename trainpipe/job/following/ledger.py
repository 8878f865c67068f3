"""Remembers which rows of which files a `--follow` run has trained on, so that none trains twice.

A file is recognised by its rows, and not by its name or its bytes. So it may be renamed, copied, uploaded
again or compressed, and if rows are appended to it, only those train.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batches.errors import DataError
from batches.values.ids import mix
from trainpipe.job.following.arrivals import Arrival

MOST_GONE = 4096  # The ledger keeps all files that are in the folder, and this many of those that have gone.
_FEWEST_TO_RECOGNISE = 5  # Two files with fewer rows than this may be equal by chance.
_SAMPLED_ROWS = 3  # A record keeps this many row hashes, by which its file is recognised after an edit.
_MOST_DUPLICATES = 0.25  # If a larger share of a log's rows have an equal, a hash identifies no row.
_RECORD = np.dtype(
    [
        ("name", "<u8"),  # This is a hash of the file's name.
        ("version", "<u8"),  # This is a hash of `Arrival.version`, or 0 until all of the file has trained.
        ("rows", "<u8"),  # So many of the file's first rows have trained.
        ("digest", "<u8"),  # This sums the hashes of those rows.
        ("digest_but_one", "<u8"),  # This leaves the last of them out.
        ("sample", "<u8", _SAMPLED_ROWS),  # These are the smallest of their hashes.
    ]
)


class Content:
    """A file's rows as the ledger sees them, which is one hash for each."""

    def __init__(self, arrival: Arrival, hashes: np.ndarray) -> None:
        self.arrival = arrival
        self.hashes = hashes
        places = np.arange(len(hashes), dtype=np.uint64)
        # The entry at n is the digest of the first n rows, in their order.
        self.digests = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mix(mix(places) + hashes))])

    def __len__(self) -> int:
        return len(self.hashes)


class Trained(NamedTuple):
    """How much of a file has trained already.

    Attributes:
        rows: The number of its first rows that have trained.
        stopped_midway: Whether the run was stopped before it had trained on all the rows that the file had.
        last_row_was_partial: Whether the last of those rows was only half written when it trained.
    """

    rows: int = 0
    stopped_midway: bool = False
    last_row_was_partial: bool = False


class Ledger:
    """One record for each file that has trained, oldest first. Every rank keeps the same."""

    def __init__(self, stored: Tensor | None = None) -> None:
        self._records = np.zeros(0, _RECORD)
        if stored is not None:
            self._records = stored.numpy().view(_RECORD).copy()
        self._versions = set(self._records["version"].tolist())

    def as_tensor(self) -> Tensor:
        """Return the records for a checkpoint. The constructor takes them back."""
        return torch.from_numpy(self._records.view(np.int64).copy())

    def is_done(self, version: str) -> bool:
        """Return whether all of a file has trained, by its `Arrival.version` and so without reading it."""
        return _key(version) in self._versions

    def trained_part(self, content: Content) -> Trained:
        """Return how many of the file's first rows have trained, under this name or another.

        Raise a DataError if the file is one that has trained and has since been edited, because its new rows
        can no longer be told from the old.
        """
        records = self._records
        same_name = records["name"] == _key(content.arrival.name)
        is_long = records["rows"] >= _FEWEST_TO_RECOGNISE
        fits = records["rows"] <= len(content)
        rows = np.where(fits, records["rows"], 0).astype(np.int64)

        begins_alike = fits & (same_name | is_long) & (content.digests[rows] == records["digest"])
        alike_but_for_last_row = (
            fits & same_name & is_long & (content.digests[rows - 1] == records["digest_but_one"])
        )
        matches = begins_alike | alike_but_for_last_row
        if matches.any():
            # The matching record with the most rows wins, and of several with as many, an exact one.
            merit = 2 * rows + begins_alike + 1
            best = int(np.argmax(merit * matches))
            stopped_midway = bool(same_name[best] and not records["version"][best])
            return Trained(int(rows[best]), stopped_midway, last_row_was_partial=not begins_alike[best])

        # The file begins differently. If it still has most of a namesake's sampled rows, it has been edited.
        samples = records["sample"][same_name & is_long]
        if (np.isin(samples, content.hashes).sum(1) > _SAMPLED_ROWS / 2).any():
            raise DataError(
                f"{content.arrival.location}: it has been edited since it was trained on, so its new rows "
                "cannot be told from the old; put new rows at its end, or into a file of their own"
            )
        return Trained()

    def record(self, content: Content, rows: int) -> None:
        """Record that the file's first `rows` have trained, in place of any record of fewer of its rows."""
        entry = np.zeros(1, _RECORD)
        entry["name"] = _key(content.arrival.name)
        if rows == len(content):
            entry["version"] = _key(content.arrival.version)
        entry["rows"] = rows
        entry["digest"] = content.digests[rows]
        entry["digest_but_one"] = content.digests[max(rows - 1, 0)]
        smallest = np.unique(content.hashes[:rows])[:_SAMPLED_ROWS]
        entry["sample"][0, : len(smallest)] = smallest

        records = self._records
        before = np.minimum(records["rows"], rows).astype(np.int64)
        replaced = (records["name"] == entry["name"]) & (content.digests[before] == records["digest"])
        self._keep(np.concatenate([records[~replaced], entry]))

    def outdated(self, present: Iterable[str]) -> list[int]:
        """Return the indices of the records to forget, given the versions of the files in the folder."""
        if len(self._records) <= MOST_GONE:
            return []
        keys = np.array([_key(version) for version in present], np.uint64)
        gone = np.flatnonzero(~np.isin(self._records["version"], keys))
        return gone[:-MOST_GONE].tolist()

    def forget(self, places: list[int]) -> None:
        """Remove the records that `outdated` has named."""
        self._keep(np.delete(self._records, places))

    def _keep(self, records: np.ndarray) -> None:
        self._records = records
        self._versions = set(records["version"].tolist())


class InitRunRows:
    """The rows that the earlier run, which `--init` names, has trained on. Its files may be in the folder."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes, counts = np.unique(hashes, return_counts=True)
        # In a log of few columns many rows are equal although they are different events, so a row that is
        # known proves nothing there.
        if counts[counts > 1].sum() > _MOST_DUPLICATES * len(hashes):
            self._hashes = self._hashes[:0]

    def among(self, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the file's rows that the earlier run has trained on.

        The mask is all False unless more than half of the rows are recognised.
        """
        none = np.zeros(len(hashes), bool)
        if not len(self._hashes) or len(hashes) < _FEWEST_TO_RECOGNISE:
            return none
        places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        known = self._hashes[places] == hashes
        if known.mean() > 0.5:
            return known
        return none


def _key(text: str) -> int:
    """Return a 64-bit hash of the text, which is the same in every process."""
    digest = hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
    return int.from_bytes(digest, "little")
