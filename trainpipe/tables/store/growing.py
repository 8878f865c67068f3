"""Stores the rows of a table in memory that grows as rows are added.

It is for lazy tables (lazy.py), which store only the rows that have been used, and for mapped tables
(mapped.py), which give each raw id a row of its own.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainpipe.streams import streams_for
from trainpipe.tables.store.key_index import Removal
from trainpipe.tables.store.memory import ScratchFile, on_huge_pages
from trainpipe.tables.store.moving import move_rows
from trainpipe.tables.store.row_store import Column, RowStore, Slots

FILE_STEP_BYTES = 1 << 24
# A huge page is taken whole, and stalls the step that first writes to it. Only rows beyond these get them.
_SMALL_BYTES = 1 << 24
_GROWTH_ON_THE_HOST = 4
_SPARE_ROWS = 1 << 20  # These are for the new ids of a window, which come before any row is evicted.


class GrowingStore(RowStore):
    """Stores rows without gaps, on `device` or in files under `folder`. It expects about `most` of them."""

    def __init__(
        self,
        weight: Column,
        state: Mapping[str, Column],
        most: int,
        device: torch.device,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        self.columns = {"weight": weight, **state}
        self.device = device
        self.folder = folder
        self._most = most
        if weight.dtype != torch.float32:  # The rounding of a half-precision row depends on its id.
            self.columns["keys"] = Column(1, torch.int64)
        if folder is None:
            self.files = []
        else:
            self.files = [ScratchFile(folder) for _ in self.columns]
        self._room = [torch.empty(0, c.width, dtype=c.dtype, device=device) for c in self.columns.values()]
        self._show(0)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has the rows but neither the spare room nor the files."""
        rows = [tensor[: self.slots.ends[0]].clone() for tensor in self._room]
        return vars(self) | {"_room": rows, "files": [], "folder": None, "slots": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._show(len(self._room[0]))

    def _show(self, size: int) -> None:
        """Make `slots` a view of the first `size` rows of the room."""
        named = {name: tensor[:size] for name, tensor in zip(self.columns, self._room, strict=True)}
        weight = named.pop("weight")
        keys = None
        if "keys" in named:
            keys = named.pop("keys")[:, 0]
        self.slots = Slots(weight, named, [size], keys)

    def append(self, ids: Tensor, weight: Tensor) -> None:
        """Add rows with these ids and weights, and with a fresh optimizer state."""
        start = self.slots.ends[0]
        end = start + ids.numel()
        self.reserve(end)
        if self.device.type != "cpu":
            ids, weight = streams_for(self.device).put((ids, weight))
        self._room[0][start:end] = weight
        for (name, column), tensor in list(zip(self.columns.items(), self._room, strict=True))[1:]:
            if name == "keys":
                tensor[start:end] = ids[:, None]
            else:
                tensor[start:end] = column.first_value
        self._show(end)

    def remove(self, removal: Removal) -> None:
        move_rows(self._room, removal.moved, self._room, removal.to)
        self._show(self.slots.ends[0] - len(removal.removed))

    def reserve(self, rows: int) -> None:
        """Make room for that many rows in all. If this raises, the rows are as they were."""
        if rows > min(map(len, self._room)):
            self._grow(rows)
            self._show(self.slots.ends[0])

    @torch.inference_mode(False)  # An evaluation may be what needs the room, but training will write to it.
    def _grow(self, needed: int) -> None:
        row_bytes = sum(column.width * column.dtype.itemsize for column in self.columns.values())
        rows = needed + needed // 4
        if self.files:  # A file grows in large steps, because all its pages then have to be mapped again.
            rows = max(rows, min(self._most, needed + FILE_STEP_BYTES // row_bytes))
            pairs = zip(self.files, self.columns.values(), strict=True)
            self._room = [file.tensor((rows, column.width), column.dtype) for file, column in pairs]
            return
        if self.device.type == "cpu":  # A page costs no memory until it is written, so the rows seldom move.
            rows = max(rows, min(_GROWTH_ON_THE_HOST * needed, self._most + _SPARE_ROWS))
        size = self.slots.ends[0]
        for number in range(len(self._room)):  # Only one column at a time is there twice.
            larger = self._room[number].new_empty(rows, self._room[number].shape[1])
            on_huge_pages(larger[_SMALL_BYTES // larger[0].nbytes : self._most])
            larger[:size] = self._room[number][:size]
            self._room[number] = larger
            self._show(size)
