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
    """Reads stored tensors. A tensor's key begins with its *part*, the folder of the rank that wrote it.

    `file_of` gives a part's file. With `checksums_of`, which gives that file's checksums, every read is
    verified.
    """

    def __init__(
        self, file_of: Callable[[str], AnyPath], checksums_of: Callable[[str], Any] = lambda part: None
    ) -> None:
        self._file_of_part = functools.cache(
            lambda part: TensorFile(file_of(Path(part).name), checksums_of(part))
        )

    def read_all(self, value: Any) -> Any:
        """Return the nested value with each `Stored` placeholder replaced by its tensor."""
        return map_leaves(Stored, self.read_tensor, value)

    def read_except_matrices(self, value: Any) -> Any:
        """Do the same as `read_all`, but leave the 2-D tensors on disk, to be read a few rows at a time."""
        return map_leaves(Stored, self._read_unless_matrix, value)

    def _read_unless_matrix(self, stored: Stored) -> Tensor | OnDisk:
        if len(stored.shape) == 2:
            return self.locate(stored)
        return self.read_tensor(stored)

    def locate(self, stored: Stored) -> OnDisk:
        """Return a handle by which the tensor's rows can be read later. It reads none of them now."""
        part = stored.key.partition("/")[0]
        return self._file_of_part(part).find(stored.key, stored.shape, stored.dtype)

    def read_tensor(self, stored: Stored) -> Tensor:
        """Read one tensor into memory."""
        return self.locate(stored).whole()


class _OfVersion1(Reader):
    """The reader for format version 1. Its tensors cannot be read in part, so it keeps the last one read."""

    def __init__(self, path: AnyPath) -> None:
        from trainpipe.checkpoint import version1  # torch's part of it is slow to import.

        self._read = version1.Reader(path)
        self._read_cached = functools.lru_cache(1)(self._read)

    def read_tensor(self, stored: Stored) -> Tensor:
        return self._read(stored)

    def locate(self, stored: Stored) -> OnDisk:
        self._read.require(stored)
        return OnDisk(
            lambda rows: self._read_cached(stored)[rows.start : rows.stop], stored.shape, stored.dtype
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
