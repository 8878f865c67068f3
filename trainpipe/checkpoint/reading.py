"""Reads the tensors of one checkpoint, given the `Stored` placeholders in its decoded state dict."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.encoding import Stored, map_leaves
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.checkpoint.tensor_file import OnDisk, TensorFile

TENSORS = "tensors.safetensors"  # Each rank's folder in a checkpoint has this file.


class Reader:
    """Reads stored tensors. A tensor's key begins with the part of the rank that wrote it.

    `file_of` gives a part's file. With `checksums_of`, which gives that file's checksums, every read is
    verified.
    """

    def __init__(
        self, file_of: Callable[[str], AnyPath], checksums_of: Callable[[str], Any] = lambda part: None
    ) -> None:
        self._open = functools.cache(lambda part: TensorFile(file_of(Path(part).name), checksums_of(part)))

    def read(self, value: Any) -> Any:
        """Return the nested value with each `Stored` placeholder replaced by its tensor."""
        return map_leaves(Stored, self.whole, value)

    def open(self, value: Any) -> Any:
        """Do the same as `read`, but leave the matrices on disk, to be read a few rows at a time."""
        return map_leaves(Stored, self._whole_unless_matrix, value)

    def _whole_unless_matrix(self, stored: Stored) -> Tensor | OnDisk:
        if len(stored.shape) == 2:
            return self.find(stored)
        return self.whole(stored)

    def find(self, stored: Stored) -> OnDisk:
        return self._open(stored.key.partition("/")[0]).find(stored.key, stored.shape, stored.dtype)

    def whole(self, stored: Stored) -> Tensor:
        return self.find(stored).whole()


class _OfVersion1(Reader):
    """The reader for format version 1. It caches the last block, as blocks cannot be read in part."""

    def __init__(self, path: AnyPath) -> None:
        from trainpipe.checkpoint import version1  # torch's part of it is slow to import.

        self._read = version1.Reader(path)
        self._read_once = functools.lru_cache(1)(self._read)

    def whole(self, stored: Stored) -> Tensor:
        return self._read(stored)

    def find(self, stored: Stored) -> OnDisk:
        self._read.require(stored)
        return OnDisk(
            lambda rows: self._read_once(stored)[rows.start : rows.stop], stored.shape, stored.dtype
        )


def reader_of(checkpoint: AnyPath, manifest: Mapping[str, Any], verifies: bool) -> Reader:
    """Return the reader for one checkpoint. If it `verifies`, it checks whatever it reads."""
    files = manifest["files"]
    if manifest["version"] == 1:
        if verifies:
            for name, checksums in files.items():
                folders.verify(checkpoint, name, checksums)
        return _OfVersion1(checkpoint)
    if verifies:
        return Reader(lambda part: checkpoint / part / TENSORS, lambda part: files[f"{part}/{TENSORS}"])
    return Reader(lambda part: checkpoint / part / TENSORS)
