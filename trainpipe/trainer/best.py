"""Keeps a fit's best weights in files. Each rank writes its own rows of the tables, and any can read them."""

from __future__ import annotations

import copy
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainpipe import checkpoint
from trainpipe.checkpoint import encoding, matrices, tensor_file, weights
from trainpipe.checkpoint.reading import Reader
from trainpipe.checkpoint.storage import AnyPath, writing_whole
from trainpipe.checkpoint.tensor_file import Streamed, TensorFile
from trainpipe.comm import ranks
from trainpipe.errors import CheckpointError, describe

_VERSION = 2  # Version 1 was one safetensors file of the whole model.


class BestWeights:
    """The best weights so far. They lie in `folder`, which all ranks see, or else in a temporary folder.

    Files are named by step: a resumed run needs the best as of its checkpoint, not one found after it.
    """

    def __init__(self, folder: AnyPath | None) -> None:
        self._temporary = None
        # With a temporary folder, what the modules' `get_extra_state` returns is kept here and not in a file.
        self._extra_state: dict[str, Any] = {}
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(prefix="trainpipe-best-")
            folder = Path(self._temporary.name)
        self._folder = folder

    def keep(self, model: nn.Module, step: int) -> None:
        """Store the model's weights as those of this step. Every rank must call it."""
        part = f"rank-{ranks.rank()}"
        tensors: dict[str, Tensor] = {}
        local_state = {name: matrices.stored(value) for name, value in weights.live_state(model).items()}
        # Without checkpoints, extra state may be anything, also what no file can hold.
        if self._temporary is not None:
            self._extra_state = {
                name: copy.deepcopy(local_state.pop(name))
                for name in list(local_state)
                if name.endswith(weights.EXTRA_STATE)
            }
        problem = None
        try:
            # The outline is the state dict's structure. `encode` moves its tensors into `tensors`.
            outline = json.dumps(encoding.encode(local_state, tensors, part))
            metadata = {"version": str(_VERSION), "ranks": str(ranks.world_size()), "model": outline}
            self._folder.mkdir(parents=True, exist_ok=True)
            with writing_whole(self._file(step, part)) as file:
                tensor_file.write_to(
                    file, {key: Streamed.of(each) for key, each in tensors.items()}, metadata
                )
        except (OSError, CheckpointError) as error:
            problem = f"cannot keep the best weights in {self._folder}: {describe(error)}"
        if problem := next(filter(None, ranks.gather(problem)), None):
            raise CheckpointError(problem)
        if self._temporary is not None:
            self.drop_others(step)

    def drop_others(self, step: int) -> None:
        """Remove the weights of all other steps."""
        if self._temporary is not None or ranks.rank() == 0:
            for file in self._folder.iterdir():
                # A kill in the middle of `keep` leaves a partial file, with a prefix before "best-".
                if "best-" in file.name and not file.name.startswith(f"best-{step}."):
                    file.unlink()

    def restore(self, model: nn.Module, step: int) -> None:
        """Load the weights of this step. A rank reads only its own rows, whichever rank wrote them."""
        if (of_version_1 := self._folder / f"best-{step}.safetensors").exists():
            from safetensors.torch import load

            checkpoint.scatter(model, load(of_version_1.read_bytes()))
            return
        writers = [ranks.rank()]
        if self._temporary is None:
            writers = list(range(int(self._metadata(step, 0)["ranks"])))
        outlines = (json.loads(self._metadata(step, rank)["model"]) for rank in writers)
        outline = encoding.decode(functools.reduce(encoding.merge, outlines))
        reader = Reader(functools.partial(self._file, step))
        state_dict = {
            name: reader.read_all(value)
            if name.endswith(weights.EXTRA_STATE)
            else reader.read_except_matrices(value)
            for name, value in outline.items()
        }
        checkpoint.scatter(model, state_dict | self._extra_state)

    def _metadata(self, step: int, rank: int) -> dict[str, str]:
        metadata = TensorFile(file := self._file(step, f"rank-{rank}")).metadata
        if int(metadata["version"]) > _VERSION:
            raise CheckpointError(f"{file} has version {metadata['version']}; this release reads {_VERSION}")
        return metadata

    def _file(self, step: int, part: str) -> AnyPath:
        return self._folder / f"best-{step}.{part}.safetensors"

    def close(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
