"""Reads a keyed jagged tensor into plain tensors on the device, and checks it, before its ids are routed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches.containers.jagged import is_keyed
from trainpipe.comm.flat import concat
from trainpipe.errors import BatchError
from trainpipe.streams import Streams

_INTEGERS = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
)


class Features(NamedTuple):
    """Some features of a batch as plain tensors, in the order that they were asked for."""

    ids: Tensor
    lengths: Tensor  # Its shape is [features, rows].
    counts: list[int]  # This has the number of ids of each feature.
    weights: Tensor | None
    single: bool  # Every bag has exactly one id.
    # This is set if each id is a bag of its own but padding ids are left out. It has 1 or 0 for each bag, and
    # the number of bags of each feature.
    present: tuple[Tensor, list[int]] | None = None


def select(jagged: Any, names: Sequence[str], weighted: bool, streams: Streams) -> Features:
    """Return the named features. A name may repeat, and keys may have any order and ids any integer type."""
    if not is_keyed(jagged):
        raise BatchError(f"a table module takes a Jagged or a KeyedJaggedTensor, not {type(jagged).__name__}")
    keys = jagged.keys()
    if keys == names:
        order = None
    else:
        order = _positions(keys, names)
    ids = _integers(jagged.values(), "ids", keys, streams)
    lengths = _integers(jagged.lengths(), "lengths", keys, streams)
    if weighted:
        weights = _weights(jagged, len(ids), keys, streams)
    else:
        weights = None
    if jagged.inverse_indices_or_none() is not None or _varies(jagged):
        ids, lengths, weights = _expand(jagged, ids, lengths, weights, streams)
    if len(lengths) % len(keys):
        raise BatchError(f"{len(lengths)} lengths do not divide among the {len(keys)} features {keys}")
    lengths = lengths.view(len(keys), len(lengths) // len(keys))
    shortest = 0
    longest = 0
    counts = [0] * len(keys)
    if lengths.numel():
        shortest, longest, *counts = streams.read(torch.cat([torch.stack(lengths.aminmax()), lengths.sum(1)]))
    if shortest < 0:
        culprit = keys[streams.read(lengths.amin(1)).index(shortest)]
        raise BatchError(f'feature "{culprit}" has a bag of length {shortest}')
    single = shortest == longest == 1
    if sum(counts) != len(ids):
        raise BatchError(
            f"the lengths of the features {keys} add up to {sum(counts)}, but there are {len(ids)} ids"
        )
    if order is None:
        return Features(ids, lengths, counts, weights, single)

    rows = streams.constant(order, torch.int64)

    def reorder(values: Tensor) -> Tensor:
        if single:
            return values.view(lengths.shape).index_select(0, rows).view(-1)
        pieces = values.split_with_sizes(counts)
        return concat([pieces[index] for index in order])

    if weights is not None:
        weights = reorder(weights)
    in_order = [counts[index] for index in order]
    return Features(reorder(ids), lengths.index_select(0, rows), in_order, weights, single)


def of_tensors(tensors: Sequence[Tensor], padding: Sequence[int | None], streams: Streams) -> Features:
    """Return each flat tensor as a feature with one id a bag. A `padding` id makes an empty bag."""
    ids = concat([_on_the_device(each, streams) for each in tensors]).long()
    sizes = list(map(Tensor.numel, tensors))
    if all(index is None for index in padding):
        alike = len(set(sizes)) == 1
        # Features of different sizes have no rows in common, so their lengths have no columns.
        lengths = ids.new_ones(()).expand(len(sizes), sizes[0] * alike)
        return Features(ids, lengths, sizes, weights=None, single=alike)
    by_feature = [sizes, [index is None for index in padding], [index or 0 for index in padding]]
    size, keeps_all, left_out = streams.constant(by_feature, torch.int64)
    feature = feature_of_each_id(sizes, streams)
    present = (ids != left_out[feature]) | (keeps_all[feature] > 0)
    so_far = torch.nn.functional.pad(present.cumsum(0), (1, 0))[size.cumsum(0)]
    counts = streams.read(so_far.diff(prepend=so_far.new_zeros(1)))
    kept = ids[present.nonzero_static(size=sum(counts))[:, 0]]
    no_lengths = ids.new_ones(len(sizes), 0)
    return Features(kept, no_lengths, counts, weights=None, single=False, present=(present.long(), sizes))


def feature_of_each_id(counts: list[int], streams: Streams) -> Tensor:
    """Return the number of each id's feature, given how many ids each feature has."""
    total = sum(counts)
    if streams.on_host:
        return torch.repeat_interleave(torch.tensor(counts), output_size=total)
    # On CUDA, repeat_interleave would write all of a feature's ids with a single warp.
    ends = streams.constant(list(accumulate(counts)), torch.int64)
    return torch.bucketize(torch.arange(total, device=streams.device), ends, right=True)


def _positions(keys: list[str], names: Sequence[str]) -> list[int]:
    position = {key: index for index, key in enumerate(keys)}
    if missing := [name for name in names if name not in position]:
        raise BatchError(f'feature "{missing[0]}" is missing; the batch has {keys}')
    if len(position) < len(keys):
        doubled = next(key for key in keys if keys.count(key) > 1)
        raise BatchError(f'feature "{doubled}" stands twice in {keys}')
    return [position[name] for name in names]


def _integers(tensor: Tensor, what: str, keys: list[str], streams: Streams) -> Tensor:
    if tensor.dim() != 1:
        raise BatchError(f"the {what} of the features {keys} have shape {list(tensor.shape)}; flatten them")
    if tensor.dtype not in _INTEGERS and len(tensor):
        raise BatchError(
            f"the {what} of the features {keys} are {tensor.dtype}, such as {tensor[0]}; use integers"
        )
    return _on_the_device(tensor, streams).long().contiguous()  # Unsigned ids above 2^63 keep their bits.


def _on_the_device(tensor: Tensor, streams: Streams) -> Tensor:
    """Move a tensor to the device. A batch's are there already, but one that the model made may not be."""
    if tensor.device == streams.device:
        return tensor
    return tensor.to(streams.device)


def _weights(jagged: Any, count: int, keys: list[str], streams: Streams) -> Tensor:
    weights = jagged.weights_or_none()
    if weights is None or weights.shape != (count,):
        if weights is None:
            found = "none"
        else:
            found = f"shape {list(weights.shape)}"
        raise BatchError(
            f"weighted tables need one weight for each of the {count} ids of {keys}, not {found}"
        )
    return _on_the_device(weights, streams).float().contiguous()


def _varies(jagged: Any) -> bool:
    return hasattr(jagged, "variable_stride_per_key") and jagged.variable_stride_per_key()


def _expand(
    jagged: Any, ids: Tensor, lengths: Tensor, weights: Tensor | None, streams: Streams
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Expand a variable-batch tensor, which has each distinct bag once, to one bag for each row."""
    strides = jagged.stride_per_key()
    if (inverse := jagged.inverse_indices_or_none()) is None:
        if len(set(strides)) > 1:
            raise BatchError(f"the variable-batch features {jagged.keys()} need inverse_indices")
        return ids, lengths, weights
    order, sizes = streams.constant([_positions(inverse[0], jagged.keys()), strides], torch.int64)
    rows = _on_the_device(inverse[1], streams)[order]
    sizes = sizes[:, None]
    faults = ((rows < 0) | (rows >= sizes)).any() | (lengths.sum() != len(ids)) | (lengths < 0).any()
    if streams.read(faults):
        raise BatchError(
            f"the inverse_indices or lengths of the features {jagged.keys()} do not fit their bags"
        )
    bags = (rows + sizes.cumsum(0) - sizes).view(-1)  # This has the number of the bag for each key and row.
    expanded = lengths[bags]
    # Each id of the result lies as far from its original as the ends of their two bags lie apart.
    total = streams.read(expanded.sum())
    shift = (lengths.cumsum(0)[bags] - expanded.cumsum(0)).repeat_interleave(expanded, output_size=total)
    index = torch.arange(total, device=ids.device) + shift
    return ids[index], expanded, None if weights is None else weights[index]
