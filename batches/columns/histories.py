"""Guesses which column has the candidate item that goes with a history, if `--history` does not say.

A history is a list of the items that a user had before. The candidate is the item that a row is about, and
the two columns share an embedding table.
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
    named_in_history = [
        name for name, words in stems.items() if words and words <= _stems(history) and words != {"user"}
    ]
    named_like_items = [name for name, words in stems.items() if len(words) == 1 and words <= set(ITEM_WORDS)]
    for candidates in (
        [name for name in named_in_history if name in named_like_items],
        _named_as_ids(named_in_history),
        named_like_items,
    ):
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
    """Return the columns with "id" in their names, or all of them if none has it."""
    return [name for name in columns if "id" in names.words(name)] or columns
