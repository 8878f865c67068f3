"""A safetensors file, written and read a few rows at a time.

The library itself wants every tensor whole and in host memory, and maps the file to read it.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.store.memory import blocks

_LENGTH = struct.Struct("<Q")  # of the JSON header that follows it
_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
}


class Streamed(NamedTuple):
    """A tensor that comes in blocks of rows, from top to bottom. A block may overwrite the one before."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Iterable[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Streamed:
        return cls(tuple(tensor.shape), tensor.dtype, _blocks_of(tensor.detach()))

    def whole(self) -> Tensor:
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        rows, start = torch.atleast_1d(result), 0
        for block in self.blocks:
            rows[start : start + len(block)] = block
            start += len(block)
        return result


def _blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    tensor = torch.atleast_1d(tensor.to_dense())
    return (tensor[rows] for rows in blocks(len(tensor), tensor[:1].nbytes))


def _memory_of(tensor: Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def in_file_order(tensors: Mapping[str, Streamed]) -> dict[str, Streamed]:
    """The widest dtypes first, so that every tensor is aligned for whoever maps the file."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def write(path: Path, tensors: Mapping[str, Streamed], metadata: Mapping[str, str] | None = None) -> None:
    tensors, header, end = in_file_order(tensors), dict[str, Any](), 0
    for key, (shape, dtype, _) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        stored = (_NAMES[dtype], shape) if dtype in _NAMES else ("U8", (*shape, dtype.itemsize))
        header[key] = {"dtype": stored[0], "shape": stored[1], "data_offsets": [start, end]}
    text = json.dumps(header | ({"__metadata__": dict(metadata)} if metadata else {})).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for each in tensors.values():
            for block in each.blocks:
                on_host = block.cpu().resolve_conj().contiguous()
                file.write(_memory_of(on_host))
        file.flush()
        os.fsync(file.fileno())


class TensorFile:
    """Where the tensors of a file are."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            self._header = json.loads(file.read(min(length, path.stat().st_size)))
        self._path, self._first_byte = path, _LENGTH.size + length
        self.metadata: dict[str, str] = self._header.get("__metadata__", {})

    def find(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> OnDisk:
        start, end = (self._first_byte + offset for offset in self._header[key]["data_offsets"])
        if end - start != math.prod(shape) * dtype.itemsize or end > self._path.stat().st_size:
            raise ValueError(f"{self._path.name} does not hold a {key} of shape {list(shape)}")
        return OnDisk(functools.partial(self._read_rows, start, shape, dtype), shape, dtype)

    def _read_rows(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype, rows: range) -> Tensor:
        tensor = torch.empty(len(rows), *shape[1:], dtype=dtype, device="cpu")
        with self._path.open("rb") as file:
            file.seek(offset + rows.start * math.prod(shape[1:]) * dtype.itemsize)
            if tensor.nbytes and file.readinto(_memory_of(tensor)) != tensor.nbytes:
                raise OSError(f"{self._path} has become shorter")
        return tensor


class OnDisk:
    """A tensor that has not been read. Indexing it by a slice reads those rows, with `read`."""

    def __init__(self, read: Callable[[range], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._read = read
        self._rows = range(shape[0] if shape else 1)
        self.shape = shape
        self.dtype = dtype

    def __getitem__(self, rows: slice) -> Tensor:
        return self._read(self._rows[rows])

    def without_reading(self, rows: slice) -> OnDisk:
        """Return these rows, still on disk."""
        part = copy.copy(self)
        part._rows = self._rows[rows]
        part.shape = (len(part._rows), *self.shape[1:])
        return part

    def whole(self) -> Tensor:
        return self._read(self._rows).view(self.shape)
