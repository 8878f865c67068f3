"""Selects rows from a range of a file, so that training on that range reads little else of the file.

A `--follow` run trains on a large file in such ranges, or *slices*, with a checkpoint after each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from batches import Source
from batches.files.chunk import Chunk
from batches.files.part import Wanted
from trainpipe.job.inputs.data import Selection


def selection_of(source: Source, is_chosen: np.ndarray, stretch: range) -> Selection:
    """Select the rows in the range `stretch` for which `is_chosen`, a mask over the whole file, is set."""

    def chosen(rows: np.ndarray) -> np.ndarray:
        # The file may have grown since the mask was made.
        return (stretch.start <= rows) & (rows < stretch.stop) & is_chosen.take(rows, mode="clip")

    if len(stretch) == len(is_chosen):
        return Selection(source, chosen)
    return Selection(_Stretch(source, stretch), chosen)


class _Stretch(Source):
    """A source that passes over the chunks which have no row in a range. Rows keep their numbers."""

    def __init__(self, file: Source, stretch: range) -> None:
        vars(self).update(vars(file))
        self._file = file
        self._stretch = stretch

    def chunks(self, columns: Sequence[str], wanted: Wanted | None = None) -> Iterator[Chunk]:
        def overlaps(rows: range) -> bool:
            inside = rows.start < self._stretch.stop and self._stretch.start < rows.stop
            return inside and (wanted is None or wanted(rows))

        return self._file.chunks(columns, overlaps)
