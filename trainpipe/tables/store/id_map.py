"""The seam between ids and rows, on the rank that owns them."""

from __future__ import annotations

from torch import Tensor

NO_ROW = -1


class IdMap:
    """Says which row of a fused table each id has. As it stands, an id is the number of its row.

    A map that gives rows to new ids does so for a whole window, and keeps them only if the window steps.
    """

    admits = False  # whether it has use for `saw`

    def may_lack_rows(self, training: bool) -> bool:
        """Whether `rows_of` may answer NO_ROW."""
        return False

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        """A row for each id, or NO_ROW for one that reads as zeros."""
        return ids

    def known_rows(self, ids: Tensor) -> Tensor:
        """The rows that any of these ids have already. It changes nothing."""
        return ids

    def saw(self, ids: Tensor) -> None:
        """The window's backward has reached these ids, once for each time that they stand here."""

    def commit(self) -> None:
        """The window has stepped: keep its admissions."""

    def undo(self) -> None:
        """The window was skipped or dropped: forget its admissions."""
