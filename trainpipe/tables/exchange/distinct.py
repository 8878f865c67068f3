"""Sends each row once: a window's distinct rows travel in place of its pooled vectors, if they are fewer.

A *window* is the batches of one optimizer step. A *fused* table is several shards that share one lookup and
one update.

    pooled     bags of ids -> owner      a vector a bag <- owner      a gradient a bag -> owner
    distinct   each id once -> owner     its row <- owner             its summed gradient -> owner

With distinct rows, the requesting rank pools them and sums their gradients, and the owning rank sees bags of
one id. Both are exact. The choice is made for each window and fused table, by the bytes.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.flat import concat, split
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.features import feature_of_each_id
from trainpipe.tables.exchange.layout import Address, Layout
from trainpipe.tables.exchange.outbox import Distinct, Outbox
from trainpipe.tables.extension import extension
from trainpipe.tables.kernels.base import concat_bags

_ID_BYTES = 8  # An id, a length or an id's weight takes this many bytes on the wire.
# Distinct rows cost the requesting rank an extra pass each way, so they must save this share of the bytes.
_LEAST_SAVING = 0.1
_ROW_BITS = 48  # A sort key has this many bits for the row, and above them the number of the fused table.


class Found(NamedTuple):
    """The distinct rows of some requests, for the fused tables where sending them takes fewer bytes."""

    requests: list[object]
    distinct: Handoff[list[Distinct]]


class Repeats:
    """Finds the distinct rows of a window. The loader thread does it ahead, as it can wait for the device."""

    def __init__(self, layout: Layout, rank: int, streams: Streams, wire_dtype: torch.dtype) -> None:
        self._layout = layout
        self._rank = rank
        self._streams = streams
        self._number_bytes = wire_dtype.itemsize
        # Repeats are kept on a float16 wire, because the sum of many gradients could leave its range.
        self.are_dropped = layout.exchanged and wire_dtype is not torch.float16

    def find_ahead(self, prepared: Iterable[Iterable[Any]]) -> Found:
        """Find the distinct rows of a later window. `prepared` has the candidates of each of its batches."""
        calls = [candidate.new_call() for of_batch in prepared for candidate in of_batch]
        return self._find(Outbox([call for call in calls if call is not None], self._rank))

    def drop(self, outbox: Outbox, ahead: Found | None, may_wait: bool) -> None:
        """Have the outbox ask for distinct rows where that pays.

        `ahead` is used if it was found for these calls. Otherwise the rows are found now, on a GPU only if
        `may_wait`.
        """
        if not (self.are_dropped and outbox.remote):
            return
        if ahead is not None and _are_of(ahead.requests, outbox.calls):
            outbox.ask_for_rows(ahead.distinct)
        elif may_wait or self._streams.on_host:
            outbox.ask_for_rows(self._find(outbox).distinct)

    def _find(self, outbox: Outbox) -> Found:
        # A mapped table admits an id by how often it has been seen, so it needs every occurrence.
        addresses = [address for address in outbox.remote if address not in self._layout.mapped]
        asked = [each for address in addresses for each in outbox.remote[address]]
        distinct = []
        if asked:
            ids = concat([each.bags.ids for each in asked])
            sizes = [outbox.id_counts[address] for address in addresses]
            limits = self._most_rows(outbox, addresses)
            if self._streams.on_host and extension is not None:
                rows, places = _number_by_hashing(ids, sizes, limits)
            else:
                rows, places = _number_by_sorting(ids, sizes, limits, self._streams)
            buckets = [(each.call, each.bucket) for each in asked]
            places_of = dict(zip(buckets, split(places, [each.id_count for each in asked]), strict=True))

            alike: dict[object, dict[Address, Tensor]] = defaultdict(dict)
            for address, own_rows in zip(addresses, rows, strict=True):
                if own_rows is not None:
                    has_weights = outbox.remote[address][0].bags.weights is not None
                    alike[self._layout.widths[address], has_weights][address] = own_rows
            distinct = [self._as_one_table(outbox, each, places_of) for each in alike.values()]
        return Found([call.request for call in outbox.calls], self._streams.hand_off(distinct))

    def _as_one_table(
        self, outbox: Outbox, rows: dict[Address, Tensor], places_of: dict[tuple[ModuleCall, int], Tensor]
    ) -> Distinct:
        """Join the distinct rows of several addresses into one small table.

        `places_of` has, for each call and bucket, each id's place among the rows of its own address.
        """
        asked = [each for each in outbox.asked if each.address in rows]
        places = concat([places_of[each.call, each.bucket] for each in asked])
        *firsts, total = accumulate(map(Tensor.numel, rows.values()), initial=0)
        if len(rows) > 1:
            first_of = dict(zip(rows, firsts, strict=True))
            shifts = self._streams.constant([first_of[each.address] for each in asked], torch.int64)
            bucket_of_id = feature_of_each_id([each.id_count for each in asked], self._streams)
            places = places + shifts.index_select(0, bucket_of_id)
        bags = concat_bags([each.bags for each in asked], ids=places)
        kernel = self._layout.kernel_for_rows_from(asked[0].address)
        return Distinct(rows, bags, kernel.prepare(bags, total))

    def _most_rows(self, outbox: Outbox, addresses: list[Address]) -> list[int]:
        """Return, for each address, the most distinct rows that take fewer bytes than its pooled vectors."""
        limits = []
        for address in addresses:
            # A row or a bag costs its id or its length, its vector, and its gradient with a flag.
            bytes_each = _ID_BYTES + (2 * self._layout.widths[address] + 1) * self._number_bytes
            of_ids = outbox.id_counts[address] * _ID_BYTES
            if outbox.remote[address][0].bags.weights is not None:
                of_ids *= 2
            pooled = outbox.bag_counts[address] * bytes_each + of_ids
            limits.append(int((1 - _LEAST_SAVING) * pooled) // bytes_each)
        return limits


def _are_of(requests: list[object], calls: Sequence[ModuleCall]) -> bool:
    return len(requests) == len(calls) and all(map(operator.is_, requests, (c.request for c in calls)))


def _number_by_hashing(
    ids: Tensor, sizes: list[int], limits: list[int]
) -> tuple[list[Tensor | None], Tensor]:
    """Return the distinct ids of each range of `ids`, and each id's place among those of its range.

    A range with more distinct ids than its limit gives None, and its places mean nothing.
    """
    ids = ids.contiguous()
    places = torch.empty_like(ids)
    distinct_ids = torch.empty_like(ids)
    rows: list[Tensor | None] = []
    start = 0
    for size, limit in zip(sizes, limits, strict=True):
        offset = start * ids.itemsize
        results = distinct_ids.data_ptr() + offset, places.data_ptr() + offset
        count = extension.number(ids.data_ptr() + offset, size, min(limit, size), *results)
        rows.append(None if count < 0 else distinct_ids[start : start + count])
        start += size
    return rows, places


def _number_by_sorting(
    ids: Tensor, sizes: list[int], limits: list[int], streams: Streams
) -> tuple[list[Tensor | None], Tensor]:
    """Do what `_number_by_hashing` does, with one sort and one answer from the device."""
    if not ids.numel():
        return [ids] * len(sizes), ids
    counts, starts = streams.constant([sizes, list(accumulate(sizes[:-1], initial=0))], torch.int64)
    table = feature_of_each_id(sizes, streams)
    keys, order = (ids + (table << _ROW_BITS)).sort()
    is_first = keys.diff(prepend=keys[:1] - 1) != 0
    # Sorting moves no id out of its table's range of positions.
    before = torch.nn.functional.pad(is_first.cumsum(0), (1, 0))
    places = torch.empty_like(order).scatter_(0, order, before[1:] - 1 - before[starts][table])
    distinct = streams.read(before[starts + counts] - before[starts])
    rows = keys[is_first.nonzero_static(size=sum(distinct))[:, 0]] & (1 << _ROW_BITS) - 1
    by_range = zip(rows.split_with_sizes(distinct), limits, strict=True)
    return [own if own.numel() <= limit else None for own, limit in by_range], places
