"""Implements a hash index that numbers 64-bit ids from 0, and works on a NumPy array of them at a time.

Tables that store rows by id (lazy.py and mapped.py) find their rows with it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from trainpipe.tables.extension import probing

Array = np.ndarray[Any, Any]
# A cell of the hash table has the number of an id, or one of these two.
_EMPTY = -1
_REMOVED = -2
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # This is the multiplier of Fibonacci hashing.
_IDS_AT_A_TIME = 1 << 18  # A rebuild adds this many at once, which limits its temporary memory.


class Removal(NamedTuple):
    """The result of a removal: the entries `moved` were renumbered `to`, to fill the gaps of `removed`."""

    removed: Array
    moved: Array
    to: Array


class _Found(NamedTuple):
    """For each id, the cell that has it or the empty one at which its search ends, and that cell's number."""

    cells: Array
    numbers: Array


def padded_to(array: Array, length: int) -> Array:
    """Return the array, followed by enough zeros to have at least this length."""
    if length <= len(array):
        return array
    larger = np.zeros(max(length, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger


class KeyIndex:
    """A hash table with linear probing, at most a quarter full. A dict would take 100 bytes an id.

    `index[name]` has an int64 for each id, by its number: "ids", and the `columns` asked for.
    """

    def __init__(self, *columns: str) -> None:
        self._columns = {name: np.zeros(1, np.int64) for name in ("ids", *columns)}
        self._size = 0
        self._rebuild(0)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._size]

    def find(self, ids: Array) -> Array:
        """Return each id's number, or -1 for an id that is not here."""
        return self._probe(ids).numbers

    def add(self, ids: Array) -> Array:
        """Return each id's number. New ids get the next ones, and their columns are zero."""
        if 4 * (self._taken + len(ids)) > len(self._cells):
            self._rebuild(self._size + len(ids))
        if self._size + len(ids) > len(self._columns["ids"]):
            self._columns = {
                name: padded_to(each, self._size + len(ids)) for name, each in self._columns.items()
            }
        return self._probe(ids, adds=True).numbers

    def remove(self, numbers: Array) -> Removal:
        """Remove these entries, which must be distinct, and compact the index."""
        size = self._size - len(numbers)
        ids = self["ids"]
        stays = np.ones(len(numbers), bool)
        stays[numbers[numbers >= size] - size] = False
        removal = Removal(numbers, size + stays.nonzero()[0], numbers[numbers < size])
        self._cells[self._probe(ids[numbers]).cells] = _REMOVED
        self._cells[self._probe(ids[removal.moved]).cells] = removal.to
        for column in self._columns.values():
            column[removal.to] = column[removal.moved]
            column[size : self._size] = 0
        self._size = size
        return removal

    def _first_cells(self, ids: Array) -> Array:
        spread = (ids ^ ids >> 32).view(np.uint64) * _GOLDEN
        return (spread >> np.uint64(64 - self._bits)).view(np.int64)

    def _probe(self, ids: Array, adds: bool = False) -> _Found:
        """Search for the ids, in C if that is there. With `adds`, those that are missing are added."""
        before = self._size
        known = self._columns["ids"]
        if probing is not None and self._cells.itemsize == 4:
            ids = np.ascontiguousarray(ids, np.int64)
            cells = np.empty_like(ids)
            numbers = np.empty_like(ids)
            self._size = probing.probe(self._cells, self._bits, known, before, ids, cells, numbers, adds)
        else:
            cells = self._search(ids)
            if adds and (missing := self._cells[cells] == _EMPTY).any():
                new, first_places = np.unique(ids[missing], return_index=True)
                self._size += len(new)
                known[before : self._size] = new[first_places.argsort()]
                self._insert(before)
                cells[missing] = self._search(ids[missing])
            numbers = self._cells[cells].astype(np.int64)
        self._taken += self._size - before
        return _Found(cells, numbers)

    def _search(self, ids: Array) -> Array:
        """Return the cell at which the search for each id ends. All ids take each step together."""
        result = at = self._first_cells(ids)
        searching = np.arange(len(ids))
        while len(searching):
            numbers: Array = self._cells[at]
            is_another_id = (self._columns["ids"].take(numbers, mode="clip") != ids) & (numbers >= 0)
            goes_on = (is_another_id | (numbers == _REMOVED)).nonzero()[0]
            searching = searching[goes_on]
            ids = ids[goes_on]
            at = self._next_cells(at[goes_on])
            result[searching] = at
        return result

    def _next_cells(self, cells: Array) -> Array:
        return (cells + 1) & (len(self._cells) - 1)

    def _insert(self, start: int) -> None:
        """Give a cell to each id from the number `start` on."""
        numbers = np.arange(start, self._size)
        at = self._first_cells(self["ids"][start:])
        while len(numbers):
            free = (self._cells[at] == _EMPTY).nonzero()[0]
            self._cells[at[free]] = numbers[free]  # Of several ids that want one cell, one gets it.
            lost = (self._cells[at] != numbers).nonzero()[0]
            numbers = numbers[lost]
            at = self._next_cells(at[lost])

    def _rebuild(self, size: int) -> None:
        """Make the hash table anew, with room for `size` ids and for half as many more."""
        ids = self["ids"]
        self._bits = max(4, (6 * size).bit_length())
        self._cells = np.full(1 << self._bits, _EMPTY, np.int32 if self._bits < 33 else np.int64)
        self._size = 0
        self._taken = 0  # This many cells have an id, or once had one.
        for start in range(0, len(ids), _IDS_AT_A_TIME):
            self._probe(ids[start : start + _IDS_AT_A_TIME].copy(), adds=True)
