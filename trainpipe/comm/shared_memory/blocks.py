"""The blocks of shared memory in which one rank sends its tensors.

An all-to-all takes one block, whatever the number of ranks, and each receiver reads its own part in place.
The block is lent to a receiver until the last tensor that views it has been freed there. The receiver says so
in its next message, and a block that all have returned is used again. So a sender never waits for room, and a
steady run allocates nothing.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_BLOCK = 1 << 16
# A block that this many all-to-alls have had no use for is given back to the system.
IDLE_ALL_TO_ALLS = 192


class Staged(NamedTuple):
    """Tensors that have been copied into a block. The other ranks have yet to be told of it."""

    block: int  # This is 0 if there was nothing to copy.
    # This is a new block's file descriptor, for the other ranks to map. The caller closes it.
    descriptor: int | None
    retired: int  # Every other rank is to unmap this block, unless it is 0.


class Blocks:
    """The pool of this rank's own blocks, which are numbered from 1."""

    def __init__(self) -> None:
        self._memory: dict[int, mmap.mmap] = {}
        self._made = 0
        self._all_to_alls = 0
        self._borrowers: dict[int, int] = {}  # This counts the ranks that still have each lent block.
        # This has the count of all-to-alls at which each free block came back.
        self._free_since: dict[int, int] = {}

    def stage(self, pieces: Sequence[Tensor], count: int, dtype: torch.dtype, borrowers: int) -> Staged:
        """Copy tensors of `count` elements in all into a block, which is then lent to so many ranks."""
        self._all_to_alls += 1
        if not count:
            return Staged(block=0, descriptor=None, retired=self._retire_one())
        # Sizes are powers of two, so that blocks fit again. The pages that are never written cost nothing.
        size = max(SMALLEST_BLOCK, 1 << (count * dtype.itemsize - 1).bit_length())
        fitting = [block for block in self._free_since if len(self._memory[block]) == size]
        descriptor = None
        if fitting:
            block = fitting[-1]  # The one that came back last is the likeliest to be in the CPU's cache.
            del self._free_since[block]
        else:
            block, descriptor = self._allocate(size)
        self._borrowers[block] = borrowers
        destination = torch.frombuffer(self._memory[block], dtype=dtype, count=count)
        with torch.no_grad():
            torch.cat(list(map(Tensor.flatten, pieces)), out=destination)
        return Staged(block, descriptor, self._retire_one())

    def take_back(self, blocks: Sequence[int]) -> None:
        """Note that one rank has returned these blocks."""
        for block in blocks:
            self._borrowers[block] -= 1
            if not self._borrowers[block]:
                del self._borrowers[block]
                self._free_since[block] = self._all_to_alls

    def _allocate(self, size: int) -> tuple[int, int]:
        descriptor = os.memfd_create("trainpipe")
        os.ftruncate(descriptor, size)
        self._made += 1
        self._memory[self._made] = mmap.mmap(descriptor, size)
        return self._made, descriptor

    def _retire_one(self) -> int:
        """Free the block that has been idle longest, if that is too long, and return its number."""
        block = next(iter(self._free_since), 0)
        if not block or self._all_to_alls - self._free_since[block] <= IDLE_ALL_TO_ALLS:
            return 0
        del self._free_since[block]
        del self._memory[block]
        return block
