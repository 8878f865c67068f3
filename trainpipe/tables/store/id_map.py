"""Defines `IdMap`, the interface that turns ids into row numbers on the rank that owns them.

lazy.py and mapped.py extend it for tables that add rows as ids arrive. To *admit* an id is to give it a row,
and a *sighting* is one occurrence of it in training. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

from torch import Tensor

NO_ROW = -1


class IdMap:
    """Says which row of a fused table each id has. In this base class, an id is the number of its row.

    A map that gives rows to new ids does so for an entire window, and keeps them only if the window steps.
    """

    def may_lack_rows(self, training: bool) -> bool:
        """Say whether `rows_of` may answer NO_ROW."""
        return False

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        """Return the row of each id, or NO_ROW for one that reads as zeros."""
        return ids

    def known_rows(self, ids: Tensor) -> Tensor:
        """Return the rows of those ids that have one already. This changes nothing."""
        return ids

    def saw(self, ids: Tensor) -> None:
        """Count a sighting for each of these ids, which the window's backward has reached."""

    def commit(self) -> None:
        """Keep the admissions of the window, which has stepped."""

    def undo(self) -> None:
        """Forget the admissions of the window, which was skipped or dropped."""
