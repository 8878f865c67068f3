"""Translates a batch's ids into those that travel: checked, hashed, and shifted into their route's range.

A *slice* is one feature read through one range of a table's columns, and a *route* is the slices that travel
as one tensor (routes.py).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from trainpipe.errors import BatchError
from trainpipe.streams import Streams
from trainpipe.tables.exchange.features import Features, feature_of_each_id
from trainpipe.tables.exchange.routes import Slice
from trainpipe.tables.random import hashed


class IdTranslator:
    """Translates the ids of all slices of a module at once, so more tables take no more kernel launches."""

    def __init__(self, slices: Sequence[Slice], shifts: list[int], check: bool, streams: Streams) -> None:
        self._slices = slices
        self._streams = streams
        tables = [each.table.config for each in slices]
        kinds = [table.ids for table in tables]
        self._checks = check and "index" in kinds
        self._any_raw = set(kinds) != {"index"}
        self._any_hashed = "hash" in kinds
        self._fewest_rows = min(table.rows for table in tables)
        rows = [table.rows for table in tables]
        is_index = [kind == "index" for kind in kinds]
        self._by_slice = torch.tensor([shifts, rows, is_index, [kind == "hash" for kind in kinds]])

    def translate(self, features: Features) -> Tensor:
        """Return the translated ids as a new tensor. Raise BatchError for an id outside its table."""
        ids = features.ids
        if not len(ids):
            return ids.clone()
        shifts, rows, is_index, is_hashed = self._streams.put(self._by_slice)
        slice_of_id = None
        # With equal counts, a slice's values reach its ids by broadcasting.
        if len(set(features.counts)) == 1:
            ids = ids.view(len(self._slices), -1)
        else:
            slice_of_id = feature_of_each_id(features.counts, self._streams)

        def of_each_id(by_slice: Tensor) -> Tensor:
            if slice_of_id is None:
                return by_slice[:, None]
            return by_slice.index_select(0, slice_of_id)

        if self._checks:
            # A raw id may be any number, so it is not checked.
            if self._any_raw:
                indices = ids * of_each_id(is_index)
            else:
                indices = ids
            if not self._all_in_the_smallest_table(indices):
                self._refuse_any((indices < 0) | (indices >= of_each_id(rows)), features)
        if self._any_hashed:
            ids = hashed(ids, of_each_id(rows)).where(of_each_id(is_hashed) > 0, ids)
        return (ids + of_each_id(shifts)).view(-1)

    def _all_in_the_smallest_table(self, indices: Tensor) -> bool:
        """Check the range quickly, on a CPU only. On a GPU this would cost another wait for the device."""
        if not self._streams.on_host:
            return False
        lowest, highest = map(int, indices.aminmax())
        return lowest >= 0 and highest < self._fewest_rows

    def _refuse_any(self, is_bad: Tensor, features: Features) -> None:
        any_bad, first = is_bad.view(-1).max(0, keepdim=True)
        has_bad_id, place, bad = self._streams.read(torch.cat([any_bad.long(), first, features.ids[first]]))
        if not has_bad_id:
            return
        for each, count in zip(self._slices, features.counts, strict=True):
            if (place := place - count) < 0:
                table = each.table.config
                advice = "hash the ids or enlarge the table"
                if bad < 0:
                    advice = "ids cannot be negative"
                raise BatchError(
                    f'feature "{each.feature}" has id {bad}, '
                    f'but table "{table.name}" has {table.rows} rows; {advice}'
                )
