"""How tables lie in memory."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterable

from torch import Tensor

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # Linux: for pages yet to be touched, and for those in use


def end_to_end(tensors: Iterable[Tensor]) -> bool:
    """Whether these are consecutive pieces of one allocation."""
    storage = end = None
    for tensor in tensors:
        here = tensor.untyped_storage().data_ptr(), tensor.data_ptr()
        if not tensor.is_contiguous() or (storage is not None and here != (storage, end)):
            return False
        storage, end = here[0], here[1] + tensor.nbytes
    return True


def span(tensors: list[Tensor]) -> Tensor:
    """Tensors that lie end to end, as one."""
    width = tensors[0].shape[1]
    return tensors[0].as_strided((sum(map(len, tensors)), width), (width, 1))


def on_huge_pages(tensor: Tensor, in_use: bool = False) -> Tensor:
    """Rows are read at random, so with small pages nearly every one misses the TLB. This is only advice."""
    if tensor.is_cpu and sys.platform == "linux" and tensor.nbytes > 1 << 22:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip)
        ctypes.CDLL(None).madvise(start, size, _MADV_COLLAPSE if in_use else _MADV_HUGEPAGE)
    return tensor
