"""Encodes a state dict as JSON and a flat dict of tensors, so that a checkpoint needs no pickle.

A value of a type that JSON lacks, such as a tuple, is written as `{"$": tag, "value": ...}`.
"""

from __future__ import annotations

import base64
import functools
import operator
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.errors import CheckpointError
from trainpipe.tables.store.tracking import ChosenRows
from trainpipe.tables.weight import Weight

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "deque": deque, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": Counter, "ordered": OrderedDict}


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # If several incremental checkpoints are read together, this is the index of the one that has the tensor.
    link: int = 0


def encode(value: Any, tensors: dict[str, Any], path: str = "") -> Any:
    """Return the value in a form that JSON can store. Its tensors go into `tensors`, under their paths."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, Weight):
        raise CheckpointError(f"{path} is a view of a table that is sharded, mapped or cached; leave it out")
    if isinstance(value, Tensor | ChosenRows):  # ChosenRows are some rows of a table, copied only later.
        tensors[path] = value
        return _tagged("tensor", [path, list(value.shape), _name(value.dtype)])
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        # A slash in a key is doubled, so that two different places never get the same path.
        return {key: encode(item, tensors, f"{path}/{key.replace('/', '//')}") for key, item in value.items()}
    if isinstance(value, dict):
        tag = next((tag for tag, known in _MAPPINGS.items() if kind is known), "dict")
        return _tagged(tag, encode([list(pair) for pair in value.items()], tensors, path))
    if isinstance(value, (list, tuple, set, deque)):
        items = [encode(item, tensors, f"{path}/{n}") for n, item in enumerate(value)]
        tag = next((tag for tag, known in _SEQUENCES.items() if kind is known), "tuple")
        if kind is deque and value.maxlen is not None:  # type: ignore[union-attr]
            return _tagged("bounded deque", [items, value.maxlen])  # type: ignore[union-attr]
        if isinstance(value, list):
            return items
        return _tagged(tag, items)
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if kind is torch.dtype:
        return _tagged("dtype", _name(value))
    if (numpy := sys.modules.get("numpy")) and isinstance(value, (numpy.ndarray, numpy.generic)):
        plain = encode(value.tolist(), tensors, path)
        if isinstance(value, numpy.ndarray):
            return _tagged("array", [plain, value.dtype.str])
        return plain
    raise CheckpointError(f"{path} is a {kind.__name__}, which only a pickle could store; use plain values")


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {"$": tag, "value": value}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def decode(value: Any, tensor: Callable[[Stored], Any] = lambda stored: stored) -> Any:
    """Undo `encode`. Each tensor is replaced by what the function `tensor` gives for its description."""
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, tensor) for key, item in value.items()}
    tag = value["$"]
    content = decode(value["value"], tensor)
    if tag == "tensor":
        return tensor(Stored(key=content[0], shape=tuple(content[1]), dtype=_dtype(content[2])))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag == "bounded deque":
        return deque(*content)
    if tag == "array":
        import numpy

        return numpy.array(content[0], dtype=content[1])
    builders: dict[str, Any] = {**_SEQUENCES, "bytes": base64.b64decode, "dtype": _dtype}
    return builders[tag](content)


def map_leaves(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply the function to each value of this kind, in all the containers that `decode` gives."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return type(value)({key: map_leaves(kind, function, item) for key, item in value.items()})
    if not isinstance(value, list | tuple | set | deque):
        return value
    items = [map_leaves(kind, function, item) for item in value]
    if isinstance(value, deque):
        return deque(items, value.maxlen)
    return type(value)(items)


def entry_at(state: dict[str, Any], path: Sequence[str]) -> Any:
    """Return the value that these keys lead to, in nested dicts."""
    return functools.reduce(operator.getitem, path, state)


def merge(first: Any, second: Any) -> Any:
    """Join the encoded states of two ranks. Where both have a value, that of the first counts.

    The exception is a table that one rank owns entirely. That rank has it as a tensor and the others have
    only its shape, so the tensor counts.
    """
    if not (isinstance(first, dict) and isinstance(second, dict)) or "$" in first:
        return first
    if "$" in second:
        if first.keys() == {"shape"}:
            return second
        return first
    merged = dict(first)
    for key, value in second.items():
        if key in first:
            value = merge(first[key], value)
        merged[key] = value
    return merged
