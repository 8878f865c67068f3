"""Which column holds the candidate that a history is about."""

from __future__ import annotations

from collections.abc import Sequence

from batches.columns import names
from batches.errors import DataError, listed, shown

ITEM_WORDS = ("item", "movie", "product", "article", "video", "song", "track", "news", "ad", "sku", "goods")


def item_of(history: str, columns: Sequence[str]) -> str:
    """By the names: `hist_brand_ids` is about `brand_id`, and `history` about `item_id` or its like."""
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
    return {word.removesuffix("s") if word not in ITEM_WORDS else word for word in names.words(name)} - {"id"}


def _named_as_ids(columns: list[str]) -> list[str]:
    return [name for name in columns if "id" in names.words(name)] or columns
