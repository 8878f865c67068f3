"""Tables that hold only the rows that have been used, and find them by id."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainpipe.tables import random
from trainpipe.tables.store.cache import Place, TableCache
from trainpipe.tables.store.cache_memory import CacheMemory
from trainpipe.tables.store.growing import GrowingStore
from trainpipe.tables.store.id_map import IdMap
from trainpipe.tables.store.key_index import Array, KeyIndex
from trainpipe.tables.store.memory import blocks
from trainpipe.tables.store.row_store import Column

CPU = torch.device("cpu")


class KeyedRows(IdMap):
    """Rows of a table of `most` that come into being when they are first looked up.

    A row's first value follows from `seed` and its id, so nobody can tell when that was, and there is nothing
    to undo. The ids are on the host.
    """

    def __init__(self, most: int, weight: Column, bounds: random.Bounds, seed: int) -> None:
        self.most, self.bounds, self.seed = most, bounds, seed
        self.home = GrowingStore(weight, {}, most, CPU)
        self.cache: TableCache | None = None
        self._housing: tuple[torch.device, Place | None, Any] = CPU, None, None
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return vars(self) | {"cache": None, "_housing": (self.home.device, None, None)}

    def flush(self) -> None:
        """Make `home` current."""
        if self.cache is not None:
            self.cache.flush()

    def __len__(self) -> int:
        """The rows that count: they come first."""
        return len(self.index)

    def clear(self) -> None:
        self.index = KeyIndex()
        self.in_window = False  # an open window's gradient refers to its rows by number
        if self.cache is not None:
            self.cache.clear()
        self.home.clear()

    def house(
        self,
        device: torch.device,
        state: Mapping[str, Column],
        place: Place | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        """Move the rows to the device, or behind a cache at a `place` on it.

        State that they have, they keep.
        """
        self.flush()
        self._housing = device, place, folder
        old, where = self.home, (device, None) if place is None else (CPU, folder)
        self.home = GrowingStore(old.columns["weight"], state, self.most, *where)
        for block in blocks(len(self.index), old.slots.weight[:1].nbytes):
            self.home.append(torch.from_numpy(self.index["ids"][block]), old.slots.weight[block])
            for name, column in state.items():
                if name in old.columns and old.columns[name].width == column.width:
                    self.home.slots.state[name][block] = old.slots.state[name][block]
        self.cache = None if place is None else TableCache(self.home, 0, place, self.home.files)

    def keep_state(self, state: Mapping[str, Column]) -> None:
        """Have columns for this state, where the rows are now."""
        if self.state_columns != state:
            device, place, folder = self._housing
            if place is not None:  # its slots are for other columns
                memory = CacheMemory(self.home.columns["weight"], state, [place.share.rows], device)
                place = Place(place.share, memory, 0)
            self.house(device, state, place, folder)

    @property
    def state_columns(self) -> dict[str, Column]:
        return {name: self.home.columns[name] for name in self.home.slots.state}

    def first_values(self, ids: Tensor) -> Tensor:
        return random.initial_rows(self.seed, ids, range(self.home.columns["weight"].width), self.bounds)

    def rows_of(self, ids: Tensor, training: bool) -> Tensor:
        self.in_window |= training
        return torch.from_numpy(self._give_rows(ids.numpy()))

    def commit(self) -> None:
        self.in_window = False

    def undo(self) -> None:
        self.in_window = False

    def known_rows(self, ids: Tensor) -> Tensor:
        rows = self._rows_that_count(ids.numpy())
        return torch.from_numpy(rows[rows >= 0])

    def _rows_that_count(self, ids: Array) -> Array:
        return self.index.find(ids)

    def _give_rows(self, ids: Array) -> Array:
        before = len(self.index)
        rows = self.index.add(ids)
        if len(self.index) > before:
            new = torch.from_numpy(self.index["ids"][before:])
            try:
                self.home.append(new, self.first_values(new))
            except BaseException:  # as when the disk is full
                self.index.remove(np.arange(before, len(self.index)))
                raise
        return rows

    def read(self, ids: Tensor) -> Tensor:
        """Their rows, in float32 on the host. It changes nothing."""
        self.flush()
        rows, weight = torch.from_numpy(self._rows_that_count(ids.numpy())), self.home.slots.weight
        result = self._without_a_row(ids).to(weight.dtype).float()
        result[rows >= 0] = weight[rows[rows >= 0].to(weight.device)].cpu().float()
        return result

    def _without_a_row(self, ids: Tensor) -> Tensor:
        return self.first_values(ids)

    def column(self, name: str) -> Tensor:
        """The weights, or a tensor of the state, for the ids in `books`. It is a view."""
        self.flush()
        slots = self.home.slots
        return (slots.weight if name == "weight" else slots.state[name])[: len(self)]

    def write(self, name: str, ids: Tensor, values: Tensor, first_column: int = 0) -> None:
        """Into that column, for distinct ids. Those with no row get one; in a map, only with weights."""
        if name != "weight" and self.admits:
            known = torch.from_numpy(self.index.find(ids.numpy()) >= 0)
            ids, values = ids[known], values[known]
        rows = torch.from_numpy(self._give_rows(ids.numpy())).to(self.home.device)
        self._keep_all()
        target = self.column(name).narrow(1, first_column, values.shape[1])
        target.index_copy_(0, rows, values.to(target.device, target.dtype))

    def _keep_all(self) -> None:
        """Make every row count."""

    def books(self) -> dict[str, Tensor]:
        """All but the rows themselves."""
        return {"ids": torch.from_numpy(self.index["ids"][: len(self)])}

    def add_books(self, books: Mapping[str, Tensor], own: Any, first: bool) -> None:
        """After `write`: take from one rank's saved `books` the ids that are `own(ids)`.

        Counts that belong to no id go to the `first` of the ranks that hold the table.
        """
