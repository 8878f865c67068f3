"""Writes and reads a safetensors file a few rows at a time.

The safetensors library itself wants every tensor whole and in host memory, and maps the file to read it.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from trainpipe.checkpoint import storage
from trainpipe.checkpoint.checksums import CheckedFile
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.tables.store.memory import blocks
from trainpipe.tables.store.tracking import ChosenRows

_LENGTH = struct.Struct("<Q")  # A file begins with the length of its JSON header.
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
    def of(cls, tensor: Tensor | ChosenRows) -> Streamed:
        return cls(tuple(tensor.shape), tensor.dtype, _blocks_of(tensor))

    def whole(self) -> Tensor:
        """Return a copy of the tensor on the host. This uses up the blocks."""
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        rows = torch.atleast_1d(result)
        start = 0
        for block in self.blocks:
            rows[start : start + len(block)] = block
            start += len(block)
        return result


def _blocks_of(tensor: Tensor | ChosenRows) -> Iterator[Tensor]:
    if isinstance(tensor, Tensor):
        tensor = torch.atleast_1d(tensor.detach().to_dense())
    row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    for rows in blocks(tensor.shape[0], row_bytes):
        yield tensor[rows]


def _memory_of(tensor: Tensor) -> Any:
    """Return a contiguous CPU tensor's bytes as a writable buffer, without a copy and without NumPy."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def in_file_order(tensors: Mapping[str, Streamed]) -> dict[str, Streamed]:
    """Sort the tensors with the widest dtypes first, so that each is aligned in a memory-mapped file."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def write(
    path: AnyPath, tensors: Mapping[str, Streamed], metadata: Mapping[str, str] | None = None
) -> list[int]:
    """Write the file, and return its checksums as checksums.py describes them."""
    with storage.writing(path) as file:
        return write_to(file, tensors, metadata)


def write_to(
    file: BinaryIO, tensors: Mapping[str, Streamed], metadata: Mapping[str, str] | None
) -> list[int]:
    """Do what `write` does, to a file that is open."""
    tensors = in_file_order(tensors)
    header = _header(tensors, metadata)
    checksums = []
    end = 0
    pieces: list[Iterable[Any]] = [[_LENGTH.pack(len(header))], [header]]
    pieces += [_bytes_of(each) for each in tensors.values() if math.prod(each.shape)]
    for piece in pieces:
        crc = 0
        for data in piece:
            file.write(data)
            crc = zlib.crc32(data, crc)
            end += len(data)
        checksums += [end, crc]
    return checksums


def _header(tensors: Mapping[str, Streamed], metadata: Mapping[str, str] | None) -> bytes:
    header: dict[str, Any] = {}
    start = 0
    for key, (shape, dtype, _) in tensors.items():
        end = start + math.prod(shape) * dtype.itemsize
        if dtype not in _NAMES:  # The format has no name for this dtype, so it is stored as its bytes.
            shape = (*shape, dtype.itemsize)
        header[key] = {"dtype": _NAMES.get(dtype, "U8"), "shape": shape, "data_offsets": [start, end]}
        start = end
    if metadata:
        header["__metadata__"] = dict(metadata)
    text = json.dumps(header).encode()
    # The padding lets the tensors begin at a multiple of 8 bytes.
    return text + b" " * (-len(text) % 8)


def _bytes_of(tensor: Streamed) -> Iterator[Any]:
    """Yield the memory of each block, which stays valid until the next one is asked for."""
    for block in tensor.blocks:
        on_host = block.cpu().resolve_conj().contiguous()
        yield _memory_of(on_host)


class TensorFile:
    """A safetensors file whose header has been read. With `checksums`, all that is read is verified."""

    def __init__(self, path: AnyPath, checksums: Sequence[int] | None = None) -> None:
        self._path = path
        self._size = storage.size_of(path)
        self._read_into: Callable[[int, Any], None] = functools.partial(storage.read_into, path)
        if checksums is not None:
            self._read_into = CheckedFile(path, checksums).read_into
        (length,) = _LENGTH.unpack(self._read_bytes(0, _LENGTH.size))
        # A damaged length must not make this allocate more than the file holds.
        self._header = json.loads(self._read_bytes(_LENGTH.size, min(length, self._size)))
        self._first_byte = _LENGTH.size + length
        self.metadata: dict[str, str] = self._header.get("__metadata__", {})

    def _read_bytes(self, start: int, count: int) -> bytearray:
        buffer = bytearray(count)
        self._read_into(start, buffer)
        return buffer

    def find(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> OnDisk:
        """Return the tensor of this key without reading it. Raise if it has another size than expected."""
        start, end = (self._first_byte + offset for offset in self._header[key]["data_offsets"])
        if end - start != math.prod(shape) * dtype.itemsize or end > self._size:
            raise ValueError(f"{self._path.name} does not hold a {key} of shape {list(shape)}")
        return OnDisk(functools.partial(self._read_rows, start, shape, dtype), shape, dtype)

    def _read_rows(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype, rows: range) -> Tensor:
        tensor = torch.empty(len(rows), *shape[1:], dtype=dtype, device="cpu")
        if tensor.nbytes:
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            self._read_into(offset + rows.start * row_bytes, _memory_of(tensor))
        return tensor


class OnDisk:
    """A tensor that has not been read. Indexing it by a slice reads those rows, with `read`."""

    def __init__(self, read: Callable[[range], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._read = read
        self._rows = range(math.prod(shape[:1]))  # A scalar counts as one row.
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
        """Read all of the tensor into memory."""
        return self._read(self._rows).view(self.shape)
