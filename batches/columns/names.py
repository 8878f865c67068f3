"""Matches the column names that a user types with those of a file, so that `User ID` finds `user_id`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from batches.errors import DataError, listed, shown


def key(name: str) -> str:
    """Return the form in which names are compared, which has no letter case, spaces, `_` or `-`."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers. `userAge_2` gives user, age and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def split_type(name: str) -> tuple[str, str]:
    """Split a header such as `user_id:token` into the name and the type. Any other has the type "".

    The data sets of the RecBole library have such headers.
    """
    typed = re.fullmatch(r"(?i)(.+):(token|float|token[_ ]seq|float[_ ]seq)", name)
    if typed:
        return (typed[1], typed[2].lower().replace(" ", "_"))
    return (name, "")


def match(wanted: Sequence[str], names: Sequence[str], source_name: str) -> list[str]:
    """Return, for each wanted name, the one of `names` that it means. `source_name` is for errors."""
    by_key: dict[str, list[str]] = {}
    for name in names:
        by_key.setdefault(key(name), []).append(name)
    wanted = list(wanted)
    for index, name in enumerate(wanted):
        if key(name) not in by_key:
            wanted[index] = split_type(name)[0]
    if missing := [name for name in wanted if key(name) not in by_key]:
        raise DataError(f"{source_name}: no column {listed(missing)}; the columns are {listed(list(names))}")
    matched = []
    for name in wanted:
        candidates = by_key[key(name)]
        if name in candidates:
            matched.append(name)
        elif len(candidates) == 1:
            matched.append(candidates[0])
        else:
            raise DataError(
                f"{source_name}: {shown(name)} could be any of {listed(candidates)}; spell it exactly"
            )
    return matched
