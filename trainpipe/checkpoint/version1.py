"""Reads the tensors of a checkpoint of format version 1, which torch.distributed.checkpoint wrote."""

from __future__ import annotations

import functools
import pickle
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from trainpipe.checkpoint.encoding import Stored
from trainpipe.checkpoint.storage import AnyPath

# Each rank's folder has an index, the pickle `.metadata`. It needs only these names; others could run code.
_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that refuses every class that the checkpoint's index does not need."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader, with an index that was unpickled safely. It reads the tensors with `weights_only`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self._index = _Unpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


def _load(tensors: dict[str, Tensor], reader: _Reader) -> None:
    """Fill the tensors without any collective. A failure raises its cause, and not torch's wrapper of it."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.load(tensors, no_dist=True, storage_reader=reader)
    except CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None


class Reader:
    """Reads the tensors of a checkpoint. A key begins with the folder of the rank that wrote it."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._open = functools.cache(self._open_part)
        self._copies: list[tempfile.TemporaryDirectory[str]] = []

    def _open_part(self, part: str) -> _Reader:
        """Open one rank's part. A part behind a URL is downloaded, as torch's reader needs a local folder."""
        folder = self._path / Path(part).name
        if isinstance(folder, Path):
            return _Reader(folder)
        self._copies.append(tempfile.TemporaryDirectory(prefix="trainpipe-"))
        copy = Path(self._copies[-1].name)
        for file in folder.iterdir():
            with file.located() as (filesystem, name):
                filesystem.get_file(name, str(copy / file.name))
        return _Reader(copy)

    def require(self, stored: Stored) -> None:
        """Raise if the index is damaged, or lacks this tensor."""
        if stored.key not in self._open(stored.key.partition("/")[0]).read_metadata().state_dict_metadata:
            raise ValueError(f"its index lacks {stored.key}")

    def __call__(self, stored: Stored) -> Tensor:
        tensors = {stored.key: torch.empty(stored.shape, dtype=stored.dtype)}
        _load(tensors, self._open(stored.key.partition("/")[0]))
        return tensors[stored.key]
