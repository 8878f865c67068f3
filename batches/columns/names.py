"""Column names, matched as people mean them: `User ID` is `user_id`."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from batches.errors import DataError, listed, shown


def key(name: str) -> str:
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold())


def words(name: str) -> list[str]:
    """`userAge_2` is user, age, 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def split_type(name: str) -> tuple[str, str]:
    """RecBole writes a column's type after its name: `user_id:token`. Any other name has the type ""."""
    typed = re.fullmatch(r"(?i)(.+):(token|float|token[_ ]seq|float[_ ]seq)", name)
    return (typed[1], typed[2].lower().replace(" ", "_")) if typed else (name, "")


def match(wanted: Sequence[str], names: Sequence[str], where: str) -> list[str]:
    """For each wanted name, the one of `names` that it means."""
    by_key: dict[str, list[str]] = {}
    for name in names:
        by_key.setdefault(key(name), []).append(name)
    wanted = [name if key(name) in by_key else split_type(name)[0] for name in wanted]
    if missing := [name for name in wanted if key(name) not in by_key]:
        raise DataError(f"{where}: no column {listed(missing)}; the columns are {listed(list(names))}")
    found = []
    for name in wanted:
        candidates = by_key[key(name)]
        if name not in candidates and len(candidates) > 1:
            raise DataError(f"{where}: {shown(name)} could be any of {listed(candidates)}; spell it exactly")
        found.append(name if name in candidates else candidates[0])
    return found
