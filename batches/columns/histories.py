"""Guesses which column has the candidate item that goes with a history, if `--history` does not say.

A history is a list of the items that a user had before. It shares the table of the candidate's column.
"""

from __future__ import annotations

from collections.abc import Sequence

from batches.columns import names
from batches.errors import DataError, listed, shown

ITEM_WORDS = ("item", "movie", "product", "article", "video", "song", "track", "news", "ad", "sku", "goods")


def item_of(history: str, columns: Sequence[str]) -> str:
    """Return the column whose ids the history holds, judging by the names.

    `hist_brand_ids` goes with `brand_id`, and `history` with `item_id` or the like.
    """
    stems = {name: _stems(name) for name in columns if name != history}
    echoed = [name for name, own in stems.items() if own and own <= _stems(history) and own != {"user"}]
    usual = [name for name, own in stems.items() if len(own) == 1 and own <= set(ITEM_WORDS)]
    for candidates in ([name for name in echoed if name in usual], _named_as_ids(echoed), usual):
        if len(candidates) == 1:
            return candidates[0]
    raise DataError(
        f"cannot tell which column's ids the history {shown(history)} holds; write {history}:COLUMN, "
        f"with one of {listed(list(stems))}"
    )


def _stems(name: str) -> set[str]:
    """Return the words of a name in the singular, without "id"."""
    stems = set()
    for word in names.words(name):
        if word not in ITEM_WORDS:
            word = word.removesuffix("s")
        stems.add(word)
    return stems - {"id"}


def _named_as_ids(columns: list[str]) -> list[str]:
    return [name for name in columns if "id" in names.words(name)] or columns
