"""The device memory of several tables' caches, and the rows that travel between it and their stores.

A *store* has all rows of a cached table, off the device. A *slot* is the place of a row in the device memory
that the kernels work on. A *window* is the batches of one optimizer step.

On a GPU the host does not wait for the work that it has launched last:

    to the cache    the host gathers rows into pinned memory -> copy stream -> scattered into their slots
    to the store    gathered from their slots -> download stream -> the host scatters them, a window later
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainpipe.streams import streams_for
from trainpipe.tables.store.key_index import Array
from trainpipe.tables.store.memory import on_huge_pages
from trainpipe.tables.store.moving import move_rows
from trainpipe.tables.store.row_store import Column, RowStore, Slots


class Move(NamedTuple):
    """Some rows of a store, and the cache's slot for each. The store begins at its table's `first_row`."""

    store: RowStore
    first_row: int
    rows: Array
    slots: Array

    def read_into(self, targets: Sequence[Tensor], places: Array) -> None:
        """Copy the rows from the store to these places of the targets."""
        stored = self.store.slots.tensors()
        move_rows(stored, self.rows, targets[: len(stored)], places)
        if len(targets) > len(stored):  # The store has no keys, because a row's key is its number.
            keys = torch.from_numpy(self.rows + self.first_row)
            move_rows([keys], np.arange(len(keys)), targets[-1:], places)

    def write_from(self, sources: Sequence[Tensor], places: Array) -> None:
        """Copy the rows from these places of the sources to the store."""
        stored = self.store.slots.tensors()
        move_rows(sources[: len(stored)], places, stored, self.rows)


class CacheMemory:
    """The slots of several caches, each of so many `rows`. They lie end to end, so the tables can be fused.

    Moves are collected in `leaving` and `coming`, and made together, with the same launches as for one table.
    """

    def __init__(
        self, weight: Column, state: Mapping[str, Column], rows: Sequence[int], device: torch.device
    ) -> None:
        def allocate(column: Column) -> Tensor:
            return on_huge_pages(torch.empty(sum(rows), column.width, dtype=column.dtype, device=device))

        keys = None
        if weight.dtype != torch.float32:  # The rounding of a half-precision row depends on its id.
            keys = allocate(Column(1, torch.int64))[:, 0]
        state_slots = {name: allocate(column) for name, column in state.items()}
        self.slots = Slots(allocate(weight), state_slots, list(accumulate(rows)), keys)
        self.leaving: list[Move] = []
        self.coming: list[Move] = []
        self._streams = streams_for(device)
        self._downloading: tuple[list[Move], Callable[[], list[Tensor]]] | None = None

    def transfer(self) -> None:
        """Make the moves that have been collected. Leaving rows go first, as others may need their slots."""
        leaving = self.leaving
        coming = self.coming
        self.leaving = []
        self.coming = []
        if self._streams.on_host:
            tensors = self.slots.tensors()
            for move in leaving:
                move.write_from(tensors, move.slots)
            for move in coming:
                move.read_into(tensors, move.slots)
        elif leaving or coming:
            self.settle()  # A row that left last time may be coming back.
            self._download(leaving)
            self._upload(coming)

    def settle(self) -> None:
        """Wait until the rows that have left are in their stores, before anyone reads or moves them there."""
        if self._downloading is not None:
            moves, arrived = self._downloading
            tensors = arrived()
            for move, places in _one_after_another(moves):
                move.write_from(tensors, places)
            self._downloading = None

    def _download(self, moves: list[Move]) -> None:
        if moves:
            slots = self._streams.put(_slots_of(moves))
            rows = [tensor.index_select(0, slots) for tensor in self.slots.tensors()]
            self._downloading = moves, self._streams.beside("download", self._streams.download, rows).value

    def _upload(self, moves: list[Move]) -> None:
        if not moves:
            return
        slots = _slots_of(moves).pin_memory()
        tensors = self.slots.tensors()
        staged = [
            torch.empty(len(slots), *each.shape[1:], dtype=each.dtype, device="cpu", pin_memory=True)
            for each in tensors
        ]
        for move, places in _one_after_another(moves):
            move.read_into(staged, places)
        slots, staged = self._streams.upload((slots, staged), is_snapshot=True).take()
        for tensor, rows in zip(tensors, staged, strict=True):
            tensor.index_copy_(0, slots, rows)


def _slots_of(moves: list[Move]) -> Tensor:
    return torch.from_numpy(np.concatenate([move.slots for move in moves]))


def _one_after_another(moves: list[Move]) -> Iterator[tuple[Move, Array]]:
    """Yield each move with the places of its rows, in a buffer that has the rows of all moves."""
    start = 0
    for move in moves:
        end = start + len(move.rows)
        yield move, np.arange(start, end)
        start = end
