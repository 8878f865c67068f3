"""The `Cache` option, which limits the tables' device memory, and the division of that budget among them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainpipe.tables.store.row_store import Column


@dataclass(frozen=True)
class Cache:
    """A limit on device memory: a rank's tables, with their optimizer state, take at most `bytes`.

    The tables that do not fit are stored in host memory, or in files under `folder`, and only their rows
    in use are on the device. The files are scratch space, and vanish with the process.
    """

    bytes: int
    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not self.bytes >= 1:
            raise ValueError(f"a cache needs a positive number of bytes, not {self.bytes}")
        object.__setattr__(self, "bytes", int(self.bytes))


class Share(NamedTuple):
    """One table's part of a Cache. `wanted` has the bytes of every table that shares it."""

    table: str
    rows: int
    row_bytes: int
    budget: int
    wanted: Sequence[int]
    fixed: int  # The tables that cannot be cached take this many bytes.

    def overflow_message(self, rows: int) -> str:
        """Return the message for a window that needs this many rows of the table, which do not fit."""
        needed = self.fixed + sum(min(size, rows * self.row_bytes) for size in self.wanted)
        return (
            f'a window uses {rows} rows of table "{self.table}" on this rank, but a cache of '
            f"{self.budget} bytes holds {self.rows} of them; it needs {needed} bytes, or use fewer ids a "
            "window"
        )


def row_bytes(weight: Column, state: Mapping[str, Column]) -> int:
    """Return the size of a row in a cache. A half-precision row also has its id there, for rounding."""
    key_bytes = 0
    if weight.dtype.itemsize == 2:
        key_bytes = 8
    return key_bytes + sum(column.width * column.dtype.itemsize for column in (weight, *state.values()))


def bytes_each(budget: int, wanted: Sequence[int]) -> int:
    """Return the most bytes that any table gets of the budget.

    A table that needs fewer stays on the device uncached, and leaves the rest of its share to the others.
    """
    for count, size in enumerate(sorted(wanted)):
        if size > (even_share := budget // (len(wanted) - count)):
            return max(even_share, 0)
        budget -= size
    return max(wanted, default=0)
