"""A fit's best weights, on disk. Each rank writes the rows that it holds, and any rank can read them."""

from __future__ import annotations

import copy
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainpipe import checkpoint
from trainpipe.checkpoint import encoding, matrices, tensor_file, weights
from trainpipe.checkpoint.reading import Reader
from trainpipe.checkpoint.tensor_file import Streamed, TensorFile
from trainpipe.comm import ranks
from trainpipe.errors import CheckpointError, describe

_VERSION = 2  # version 1 was one safetensors file of the whole model


class BestWeights:
    """In `folder`, which all ranks see, or else in a temporary folder of each rank's own.

    Files are named by step: a resumed run needs the best as of its checkpoint, not one found after it.
    """

    def __init__(self, folder: Path | None) -> None:
        self._temporary = None
        self._extra: dict[str, Any] = {}  # the modules' extra state, if it stays in memory
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="trainpipe-best-")
            folder = Path(self._temporary.name)
        self._folder = folder

    def keep(self, model: nn.Module, step: int) -> None:
        part, tensors = f"rank-{ranks.rank()}", dict[str, Tensor]()
        own = {name: matrices.stored(value) for name, value in weights.live_state(model).items()}
        if self._temporary is not None:  # without checkpoints it may be anything, also what no file can hold
            self._extra = {
                name: copy.deepcopy(own.pop(name)) for name in list(own) if name.endswith(weights.EXTRA_STATE)
            }
        partial, problem = self._folder / f"best.{part}.partial", None
        try:
            outline = json.dumps(encoding.encode(own, tensors, part))
            metadata = {"version": str(_VERSION), "ranks": str(ranks.world_size()), "model": outline}
            self._folder.mkdir(parents=True, exist_ok=True)
            tensor_file.write(partial, {key: Streamed.of(each) for key, each in tensors.items()}, metadata)
            os.replace(partial, self._file(step, part))
        except (OSError, CheckpointError) as error:
            problem = f"cannot keep the best weights in {self._folder}: {describe(error)}"
        if problem := next(filter(None, ranks.gather(problem)), None):
            raise CheckpointError(problem)
        if self._temporary is not None:
            self.drop_others(step)

    def drop_others(self, step: int) -> None:
        if self._temporary is not None or ranks.rank() == 0:
            for file in set(self._folder.glob("best-*")) - set(self._folder.glob(f"best-{step}.*")):
                file.unlink()

    def restore(self, model: nn.Module, step: int) -> None:
        """A rank reads only its own rows, a few at a time, whichever rank wrote them."""
        if (of_version_1 := self._folder / f"best-{step}.safetensors").exists():
            from safetensors.torch import load_file

            checkpoint.scatter(model, load_file(of_version_1))
            return
        alone = self._temporary is not None
        writers = [ranks.rank()] if alone else range(int(self._metadata(step, 0)["ranks"]))
        outlines = (json.loads(self._metadata(step, rank)["model"]) for rank in writers)
        outline = encoding.decode(functools.reduce(encoding.merge, outlines))
        reader = Reader(functools.partial(self._file, step))
        whole = {
            name: reader.read(value) if name.endswith(weights.EXTRA_STATE) else reader.open(value)
            for name, value in outline.items()
        }
        checkpoint.scatter(model, whole | self._extra)

    def _metadata(self, step: int, rank: int) -> dict[str, str]:
        metadata = TensorFile(file := self._file(step, f"rank-{rank}")).metadata
        if int(metadata["version"]) > _VERSION:
            raise CheckpointError(f"{file} has version {metadata['version']}; this release reads {_VERSION}")
        return metadata

    def _file(self, step: int, part: str) -> Path:
        return self._folder / f"best-{step}.{part}.safetensors"

    def close(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
