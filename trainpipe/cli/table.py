"""Lays out a table so that it fits the terminal without breaking a word. The schema is shown with it."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence

from rich.cells import cell_len

_GAP = "  "
_NARROWEST_TEXT = 16  # The last column is never wrapped to fewer characters than this.


def table_lines(
    rows: Sequence[Sequence[str]], width: int, right: Collection[str], optional: Sequence[str]
) -> list[str]:
    """Return the table's lines. The first row has the headings, and those in `right` align to the right.

    The last column wraps between words. Where that is not enough, the `optional` columns go, in that order.
    """
    headings = list(rows[0])
    sizes = {name: max(cell_len(row[at]) for row in rows) for at, name in enumerate(headings)}
    *shown, last = headings

    def room() -> int:
        """Return the width that is left for the last column."""
        return width - sum(sizes[name] + len(_GAP) for name in shown)

    dropped = []
    for name in optional:
        if room() < min(sizes[last], _NARROWEST_TEXT):
            shown.remove(name)
            dropped.append(name)
    lines = []
    for row in rows:
        cells = dict(zip(headings, row, strict=True))
        start = "".join(_aligned(cells[name], sizes[name], name in right) + _GAP for name in shown)
        first, *more = wrapped(cells[last], max(room(), _NARROWEST_TEXT)) or [""]
        lines += [(start + first).rstrip(), *(" " * cell_len(start) + text for text in more)]
    if dropped:
        lines += wrapped(f"(a wider terminal also shows: {', '.join(dropped)})", width)
    return lines


def wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _aligned(text: str, size: int, right: bool) -> str:
    padding = " " * (size - cell_len(text))
    if right:
        return padding + text
    return text + padding
