"""Tensors on disk, through torch.distributed.checkpoint."""

from __future__ import annotations

import functools
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from trainpipe.checkpoint.encoding import Stored

# All that DCP's index is made of. Any other name in the pickle could run code.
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
    """Refuses every name that an index has no use for."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its index asks for {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Tensors themselves are read with `weights_only`, and nothing else is stored."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self._index = _Unpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


class _Writer(dcp.FileSystemWriter):
    """Writes a checkpoint that can be moved and passed on."""

    def storage_meta(self) -> None:
        """The index would otherwise hold the path of the folder that it was written to."""


def _alone(action: Any, tensors: dict[str, Tensor], **where: Any) -> None:
    """Run dcp.save or dcp.load with no collective, which any thread may do, and let the real error out."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        action(tensors, no_dist=True, **where)
    except CheckpointException as failure:
        raise _root_cause(next(iter(failure.failures.values()))[0]) from None


def _root_cause(error: BaseException) -> BaseException:
    """On a full disk torch.save says "unexpected pos 704 vs 598", while it handles the real error."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return cause or error


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    # Copying ahead would pin every shard, and use the thread's current GPU, which may not be this rank's.
    _alone(dcp.save, tensors, storage_writer=_Writer(path, per_thread_copy_ahead=0))


class Reader:
    """Reads the tensors of a checkpoint. A key begins with the folder of the rank that wrote it."""

    def __init__(self, path: Path) -> None:
        self._open = functools.cache(lambda part: _Reader(path / Path(part).name))

    def __call__(self, stored: Stored) -> Tensor:
        tensors = {stored.key: torch.empty(stored.shape, dtype=stored.dtype)}
        _alone(dcp.load, tensors, storage_reader=self._open(stored.key.partition("/")[0]))
        return tensors[stored.key]
