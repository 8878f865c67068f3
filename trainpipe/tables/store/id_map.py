"""The seam between ids and rows, on the rank that owns them."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class IdMap(Protocol):
    """Says which row of a fused table each id has.

    A map that gives rows to new ids does so for a whole window, and keeps them only if the window steps.
    """

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        """A row for each id. Only a lookup for training may admit one."""

    def commit(self) -> None:
        """The window has stepped: keep its admissions."""

    def undo(self) -> None:
        """The window was skipped or dropped: forget its admissions."""


class IndexMap:
    """An id is the number of its row, so there is nothing to admit."""

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        return ids

    def commit(self) -> None:
        pass

    def undo(self) -> None:
        pass
