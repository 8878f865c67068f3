"""Getting at the tensors that a stored state dict names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from trainpipe.checkpoint.encoding import Stored, map_leaves
from trainpipe.checkpoint.tensor_file import OnDisk, TensorFile

TENSORS = "tensors.safetensors"  # in each rank's folder of a checkpoint


class Reader:
    """A tensor's key begins with the part of the rank that wrote it, and `file_of` has that part's file."""

    def __init__(self, file_of: Callable[[str], Path]) -> None:
        self._open = functools.cache(lambda part: TensorFile(file_of(Path(part).name)))

    def read(self, value: Any) -> Any:
        """Return the pytree with tensors in place of their names."""
        return map_leaves(Stored, self._whole, value)

    def open(self, value: Any) -> Any:
        """Do the same, but leave the matrices on disk, to be read a few rows at a time."""
        return map_leaves(
            Stored, lambda each: self._find(each) if len(each.shape) == 2 else self._whole(each), value
        )

    def _find(self, stored: Stored) -> Any:
        return self._open(stored.key.partition("/")[0]).find(*stored)

    def _whole(self, stored: Stored) -> Tensor:
        return self._find(stored).whole()


class _OfVersion1(Reader):
    """A block of this version can only be read whole, so the one that was read last is kept."""

    def __init__(self, path: Path) -> None:
        from trainpipe.checkpoint import version1  # torch's part of it is slow to import

        self._read = version1.Reader(path)
        self._read_once = functools.lru_cache(1)(self._read)

    def _whole(self, stored: Stored) -> Tensor:
        return self._read(stored)

    def _find(self, stored: Stored) -> Any:
        self._read.require(stored)
        return OnDisk(
            lambda rows: self._read_once(stored)[rows.start : rows.stop], stored.shape, stored.dtype
        )


def reader_of(checkpoint: Path, version: int) -> Reader:
    return _OfVersion1(checkpoint) if version == 1 else Reader(lambda part: checkpoint / part / TENSORS)
