"""Reloads the `--join` files of a `--follow` run, as new users and items are added to them.

Those files are the *side tables*, whose columns are added to each row of the data by a key.
"""

from __future__ import annotations

from collections.abc import Sequence

from batches import Schema
from batches.errors import DataError, shown
from batches.files.joins import SideTable
from batches.files.location import Location
from batches.loading.encode import Encoder
from trainpipe.job.following.arrivals import Settling, files_of, is_being_written
from trainpipe.job.inputs.data import file_and_key, tables_to_join
from trainpipe.job.planning.settings import Settings


class JoinedFiles:
    """Watches the files of `--join` on rank 0. `are_read` says that the run has just read them."""

    def __init__(self, settings: Settings, are_read: bool) -> None:
        self.patterns = [file_and_key(text)[0] for text in settings.join]
        self._settling = Settling(settings.settle)
        self._files_last_read: list[Location] = []
        if are_read:
            self._files_last_read = files_of(self.patterns)[0]

    def have_changed(self) -> bool:
        """Return whether the files have changed since they were last read, and are completely written."""
        files, problem = files_of(self.patterns)
        # The run has its own copies, and so can do without a file that has gone.
        if problem is not None or files == self._files_last_read:
            return False
        if len(self._settling.rested(files)) < len(files) or any(map(is_being_written, files)):
            return False
        self._files_last_read = files
        return True


def with_fresh_tables(sides: Sequence[SideTable], schema: Schema, settings: Settings) -> list[SideTable]:
    """Read the files of `--join` again, and return the run's side tables with those replaced.

    Raise a DataError if one of them lacks a column that the model reads.
    """
    joined = {name for side in sides for name in side.columns}
    in_the_log = [column.name for column in schema.columns if column.name not in joined]
    needed = {*Encoder(schema, labelled=True).columns, *(side.key for side in sides)}
    renewed = list(sides)
    for fresh in tables_to_join(settings.join, in_the_log, settings.reading):
        places = [place for place, side in enumerate(sides) if side.columns.keys() & fresh.columns.keys()]
        if not places:
            raise DataError(f"{fresh.source.name}: the run has no side table with any of its columns")
        if lacking := sorted(needed & sides[places[0]].columns.keys() - fresh.columns.keys()):
            raise DataError(f"{fresh.source.name}: no column {shown(lacking[0])}, which the model reads")
        renewed[places[0]] = fresh
    return renewed
