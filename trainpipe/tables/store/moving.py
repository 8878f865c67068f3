"""Copies rows between tensors by index, in C where possible.

A cached table moves rows with it between the device's cache and its *store*, which has all of its rows. It
also moves rows within one store.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from trainpipe.streams import streams_for
from trainpipe.tables.extension import extension
from trainpipe.tables.store.key_index import Array


def move_rows(sources: Sequence[Tensor], rows: Array, targets: Sequence[Tensor], places: Array) -> None:
    """Do `target[places] = source[rows]` for each pair of a source and a target, on one device.

    If a source is also its target, `rows` and `places` must not overlap.
    """
    taken, given = (torch.from_numpy(each).long().contiguous() for each in (rows, places))
    assert len(rows) == len(places)
    if not len(rows):
        return
    if not sources[0].is_cpu:
        taken, given = streams_for(sources[0].device).put((taken, given))
    for source, target in zip(sources, targets, strict=True):
        assert (source.dtype, source.shape[1:]) == (target.dtype, target.shape[1:])
        if extension is not None and _is_plain(source) and _is_plain(target):
            read = source.data_ptr(), source.shape[0], taken.data_ptr()
            written = target.data_ptr(), target.shape[0], given.data_ptr()
            extension.move(*read, *written, len(rows), source.shape[1:].numel() * source.itemsize)
        else:
            target.index_copy_(0, given, source.index_select(0, taken))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous()
