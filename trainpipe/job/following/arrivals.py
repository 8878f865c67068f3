"""Watches the folder of a `trainpipe train --follow` run, and says which file is complete and comes next.

Only rank 0 does so, because the ranks of several hosts may see a file appear at different times.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import NamedTuple

from batches.errors import DataError
from batches.files.location import Location, find_files

# Programs give a file such a name until it is complete.
_UNFINISHED = re.compile(
    r"(?i).*(?:\.(?:te?mp|part|partial|filepart|crdownload|download|inprogress|pending|lock)|~|_COPYING_)"
    r"|[.~].*|.*\.inprogress\..*"
)
# This matches bytes that are text, having no control character but white space, and end in no line break.
_TEXT_WITHOUT_AN_END = re.compile(rb"[^\x00-\x08\x0e-\x1f]*[^\x00-\x1f]")
_MID_LINE_PATIENCE = 6  # Text that stops in the middle of a line must rest this many times as long.
_TAIL_BYTES = 64
_FIRST_RETRY_SECONDS = 60.0


class Arrival(NamedTuple):
    """One version of a file. `name` is its path below the followed folder."""

    name: str
    location: Location

    @property
    def version(self) -> str:
        """A text that changes whenever the file does."""
        return f"{self.location.path} {self.location.stamp}"


class Settling:
    """Tells a file that is complete from one that is still being written.

    A file counts as complete once it has been seen unchanged for some seconds, and no process has it open for
    writing. Its time stamp cannot tell, because the clock of its file system may differ from ours.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # For each file's path and stamp, this has the time from which the file counts as complete.
        self._complete_at: dict[tuple[str, str], float] = {}

    def rested(self, files: Sequence[Location]) -> list[Location]:
        """Return those of the files that have stayed unchanged for long enough.

        It stops tracking any file that is not among `files`.
        """
        now = monotonic()
        complete_at = {}
        for file in files:
            key = (file.path, file.stamp)
            complete_at[key] = self._complete_at.get(key) or now + self._seconds * _patience_with(file)
        self._complete_at = complete_at
        return [file for file in files if complete_at[file.path, file.stamp] <= now]


def _patience_with(file: Location) -> int:
    """Return the factor by which to lengthen the wait for a file that ends in the middle of a line."""
    try:
        tail = file.read(max(file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
    except DataError:  # Whoever reads the file will name the problem.
        return 1
    if _TEXT_WITHOUT_AN_END.fullmatch(tail):
        return _MID_LINE_PATIENCE
    return 1


def is_being_written(file: Location) -> bool:
    """Return whether a process of this machine has the file open for writing, as far as the system tells."""
    if file.filesystem is not None or sys.platform != "linux":
        return False
    import fcntl

    try:
        with open(file.path, "rb") as opened:
            # Linux refuses a read lease on such a file. A writer that comes while we hold the lease causes a
            # signal, which must be one that does not end the process.
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:  # The file is another user's, or its file system has no leases.
        pass
    return False


class SetAside(NamedTuple):
    """A file that cannot be used, with the reason. It is skipped for `pause` seconds, `until` that time."""

    name: str
    reason: str
    pause: float
    until: float


class Arrivals:
    """Lists the files that match `patterns` as they become complete, but none that matches `ignored`.

    Attributes:
        present: The `Arrival.version` of every file, as of the last look at the folder.
        set_aside: The files that cannot be used, by their versions.
        problem: Why the last look found nothing, such as that the folder is empty or out of reach.
        expects_more: Whether some file has changed too recently to count as complete.
    """

    def __init__(self, patterns: Sequence[str], settle: float, ignored: Sequence[str] = ()) -> None:
        self._patterns = patterns
        self._ignored = ignored
        self._settling = Settling(settle)
        self._queue: deque[Arrival] = deque()
        self.present: list[str] = []
        self.set_aside: dict[str, SetAside] = {}
        self.problem: str | None = None
        self.expects_more = False

    def next(self, is_done: Callable[[str], bool]) -> Arrival | None:
        """Return the first complete file, in the order of the names, whose version is not done."""
        if not self._queue:
            self._queue.extend(self.complete(is_done))
        while self._queue:
            arrival = self._queue.popleft()
            # A long queue takes a while, and the file may have been touched since it joined.
            if arrival.location.is_unchanged() and not is_being_written(arrival.location):
                return arrival
        return None

    def complete(self, is_done: Callable[[str], bool]) -> list[Arrival]:
        """Look at the folder, and return all complete files whose versions are not done."""
        listed = self._look()
        self.present = [arrival.version for arrival in listed]
        if self.problem is None:
            still_there = self.set_aside.keys() & self.present
            self.set_aside = {key: entry for key, entry in self.set_aside.items() if key in still_there}

        new = [each for each in listed if not is_done(each.version) and not self._is_paused(each)]
        ignored_files, _ = files_of(self._ignored if new else ())
        ignored = _identities(ignored_files)
        new = [arrival for arrival in new if not _identities([arrival.location]) & ignored]
        rested = {file.path for file in self._settling.rested([arrival.location for arrival in new])}
        self.expects_more = any(arrival.location.path not in rested for arrival in new)
        return [each for each in new if each.location.path in rested and not is_being_written(each.location)]

    def _look(self) -> list[Arrival]:
        """List the folder's files, without the empty ones and those that are named as unfinished."""
        files, self.problem = files_of(self._patterns)
        found = {}
        for file in files:
            if file.size and not _UNFINISHED.fullmatch(os.path.basename(file.path)):
                found[file.path] = Arrival(_name_of(file), file)
        return list(found.values())

    def _is_paused(self, arrival: Arrival) -> bool:
        entry = self.set_aside.get(arrival.version)
        return entry is not None and monotonic() < entry.until

    def put_aside(self, arrival: Arrival, reason: str) -> bool:
        """Skip this version of the file for a while, which doubles each time.

        Return whether it is skipped for the first time, or for a new reason.
        """
        before = self.set_aside.get(arrival.version)
        pause = _FIRST_RETRY_SECONDS
        if before is not None:
            pause = 2 * before.pause
        self.set_aside[arrival.version] = SetAside(arrival.name, reason, pause, monotonic() + pause)
        return before is None or before.reason != reason


def files_of(patterns: Sequence[str]) -> tuple[list[Location], str | None]:
    """Return the patterns' files, and why a pattern has none, if one has none."""
    files = []
    problem = None
    for pattern in patterns:
        try:
            # Without `all_json`, one stray file of another format would make .json files count as metadata.
            files += find_files(pattern, all_json=True)
        except (DataError, OSError) as error:
            problem = str(error)
    return files, problem


def _identities(files: Collection[Location]) -> set[object]:
    """Return what identifies each of the files, under whatever name or link it is reached."""
    try:
        return {file.identity for file in files}
    except OSError:  # The file has gone since it was listed.
        return set()


def _name_of(file: Location) -> str:
    """Return the file's path below the folder that the user named, which stays the same if that is moved."""
    before_wildcards = re.split(r"[*?[]", file.root)[0]
    folder = file.root
    if before_wildcards != file.root or file.root == file.path:
        folder = os.path.dirname(before_wildcards)
    if folder in ("", "."):
        return file.path
    return file.path.removeprefix(folder).lstrip("/")
