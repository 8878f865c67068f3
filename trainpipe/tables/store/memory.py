"""Helpers for the memory of tables: adjacent tensors, huge pages, scratch files and work in small blocks."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

BLOCK_BYTES = 1 << 23  # `blocks` yields ranges of about this size.
_MADV_HUGEPAGE = 14  # This asks Linux for huge pages where the memory has yet to be touched.
_MADV_COLLAPSE = 25  # This asks for them where it is in use.
_scratch_files: weakref.WeakValueDictionary[int, ScratchFile] = weakref.WeakValueDictionary()


def end_to_end(tensors: Iterable[Tensor]) -> bool:
    """Say whether these tensors are consecutive pieces of one allocation."""
    storage = end = None
    for tensor in tensors:
        here = tensor.untyped_storage().data_ptr(), tensor.data_ptr()
        if not tensor.is_contiguous() or (storage is not None and here != (storage, end)):
            return False
        storage = here[0]
        end = here[1] + tensor.nbytes
    return True


def span(tensors: list[Tensor]) -> Tensor:
    """Return one matrix that views all of these, which must lie end to end."""
    width = tensors[0].shape[1]
    return tensors[0].as_strided((sum(map(len, tensors)), width), (width, 1))


def on_huge_pages(tensor: Tensor, in_use: bool = False) -> Tensor:
    """Ask the system to put the tensor on huge pages, and return it.

    Rows are read at random, so with small pages nearly every one misses the TLB.
    """
    if tensor.is_cpu and sys.platform == "linux" and tensor.nbytes > 1 << 22:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skip)
        size = ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, _MADV_COLLAPSE if in_use else _MADV_HUGEPAGE)
    return tensor


def blocks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Yield ranges of rows that are small enough to copy without using much memory.

    The pages of all scratch files are unmapped between blocks, so rows in files do not pile up in memory.
    """
    step = max(1, BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, rows, step):
        for reference in _scratch_files.valuerefs() if start else ():
            if (file := reference()) is not None:
                file.unmap_pages()
        yield slice(start, min(start + step, rows))


def mapped_file(tensor: Tensor) -> str | None:
    """Return the file that writing to this tensor would change, where the system can tell."""
    maps = Path("/proc/self/maps")
    if not tensor.is_cpu or tensor.untyped_storage().resizable() or not maps.exists():
        return None
    for line in maps.read_text(errors="replace").splitlines():
        addresses, permissions, _, _, _, *path = line.split(maxsplit=5)
        if tensor.data_ptr() in range(*(int(each, 16) for each in addresses.split("-"))):
            if permissions.endswith("s") and path and os.path.isfile(path[0]):
                return path[0]
            return None
    return None


def is_in_memory(folder: str) -> bool:
    """Say whether the folder's files take memory instead of a disk, where the system can tell."""
    device = os.stat(folder).st_dev
    mounts = Path("/proc/self/mountinfo")
    for line in mounts.read_text(errors="replace").splitlines() if mounts.exists() else ():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))
    return False


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class ScratchFile:
    """Memory that is a file in `folder`.

    The file has no name, so it goes with its process, even a killed one.
    """

    def __init__(self, folder: str | os.PathLike[str], read_in_order: bool = False) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder = folder
        self._bytes = 0
        self._read_in_order = read_in_order
        self._descriptor, path = tempfile.mkstemp(prefix="trainpipe-", dir=folder)
        os.unlink(path)
        weakref.finalize(self, os.close, self._descriptor)
        self._map: mmap.mmap | None = None
        _scratch_files[self._descriptor] = self

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Grow the file to this shape, and return it as a tensor. Its bytes stay, and the rest is zeros."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device="cpu")
        if size > self._bytes:
            self._reserve(size)
        self._map = mmap.mmap(self._descriptor, size)
        if not self._read_in_order:  # Otherwise reading one row would read its neighbours' pages too.
            self._map.madvise(mmap.MADV_RANDOM)
        return torch.frombuffer(self._map, dtype=dtype).view(*shape)

    def _reserve(self, size: int) -> None:
        """Take the disk space now. A write to a mapped page that has none would kill the process."""
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._descriptor, self._bytes, size - self._bytes)
            else:
                os.ftruncate(self._descriptor, size)
        except OSError as error:
            needed = size - self._bytes
            free = shutil.disk_usage(self._folder).free
            raise OSError(
                error.errno,
                f"{error.strerror}: the tables need {needed} more bytes in {self._folder}, which has {free} "
                "free; make room, or give the Cache another folder",
            ) from None
        self._bytes = size

    def unmap_pages(self) -> None:
        """Unmap the pages that have been touched, so that the system can reclaim their memory."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
