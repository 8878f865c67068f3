"""Implements `refresh`, which loads a folder's newest weights into a plain model, as for an inference server.

A refresh has two halves. The first reads and verifies all that is new, may fail, and changes nothing. The
second only copies from memory. So a server has to hold its requests back for the second half alone.

A *plain* model is one that is not sharded over ranks. A `Chain` reads a checkpoint together with the earlier
ones that it builds on, which are its *links*.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint import weights
from trainpipe.checkpoint.attempts import attempt
from trainpipe.checkpoint.chain import Chain
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl, as_path
from trainpipe.errors import CheckpointError, describe
from trainpipe.tables.table import table_of
from trainpipe.tables.weight import Weight

Rename = Callable[[str], str | None]
_ATTEMPTS = 3  # The trainer may remove a checkpoint while it is being read.


class Unseen(NamedTuple):
    """The weights of a checkpoint that a reader has not loaded yet, verified and in memory.

    Attributes:
        id: The checkpoint's id, which is the next read's `since`.
        path: The checkpoint's path.
        step: The number of optimizer steps after which it was saved.
        extra: What was given to `save` as its `extra`.
        weights: The model's state, in the forms that `matrices.decode` and `matrices.fill` take.
        only_changes: Whether the tables have only their changes since the checkpoint that the reader has.
        id_meanings: Each table's `ids` option, such as "index" or "map", by the name of its weight.
    """

    id: str
    path: AnyPath
    step: int
    extra: Any
    weights: dict[str, Any]
    only_changes: bool
    id_meanings: dict[str, str]


def read_unseen(folder: PathOrUrl, since: str | None, rename: Rename = str) -> Unseen | None:
    """Read what a folder's newest checkpoint has beyond the one with the id `since`. It needs no model.

    It returns None if that is the newest. `rename` is described at `prepare_refresh`.
    """
    folder = as_path(folder)
    try:
        return _read_newest(folder, since, rename)
    except OSError as error:
        raise CheckpointError(f"cannot refresh from {folder}: {describe(error)}") from error


def _read_newest(folder: AnyPath, since: str | None, rename: Rename) -> Unseen | None:
    path = folders.find(folder)
    attempts = 0
    while True:
        chain = None
        try:
            chain = Chain(path, since, verifies=True)
            return _read(chain, rename)
        except CheckpointError:
            attempts += 1
            newest = folders.find(folder)
            if newest != path and attempts < _ATTEMPTS:
                path = newest
            elif chain is not None and chain.spans_a_compaction:
                since = None  # The broken link may lie before the last full checkpoint, so start there.
            else:
                raise


def _read(chain: Chain, rename: Rename) -> Unseen | None:
    if not chain.links:
        return None
    outline = chain.outline()
    return Unseen(
        id=chain.newest.id,
        path=chain.path,
        step=outline["counters"]["steps"],
        extra=chain.read_all(outline["extra"]),
        weights=chain.read_all(_renamed(outline["model"], rename)),
        only_changes=chain.only_changes,
        id_meanings=_renamed(outline.get("ids", {}), rename),
    )


def _renamed(saved: Mapping[str, Any], rename: Rename) -> dict[str, Any]:
    return {new: value for name, value in saved.items() if (new := rename(name)) is not None}


class _LastRefresh(NamedTuple):
    """The checkpoint whose weights a model has, and what its parameters were like just after that refresh."""

    checkpoint_id: str
    versions: list[tuple[int, int]]


_last_refreshes: weakref.WeakKeyDictionary[nn.Module, _LastRefresh] = weakref.WeakKeyDictionary()


def _versions(model: nn.Module) -> list[tuple[int, int]]:
    """Return numbers that change when a parameter is replaced, trained or loaded, or written to in place."""
    versions = [(id(each), each._version) for each in model.parameters() if not each.is_inference()]
    tables = filter(None, map(table_of, model.modules()))
    return versions + [(id(table), table.loads) for table in tables]


def _checkpoint_of(model: nn.Module) -> str | None:
    """Return the id of the checkpoint that the model was refreshed to, unless it has been changed since."""
    last = _last_refreshes.get(model)
    if last is None or last.versions != _versions(model):
        return None
    return last.checkpoint_id


class Refresh:
    """All that a model lacks of a checkpoint, verified and in memory. `prepare_refresh` makes one.

    Attributes:
        path: The checkpoint's path.
        step: The number of optimizer steps after which it was saved.
        extra: What was given to `save` as its `extra`.
    """

    def __init__(self, model: nn.Module, unseen: Unseen, since: str | None) -> None:
        self.path = unseen.path
        self.step = unseen.step
        self.extra = unseen.extra
        self._model = model
        self._id = unseen.id
        self._saved = unseen.weights
        self._builds_on = None
        if unseen.only_changes:
            self._builds_on = since

        live = weights.live_state(model)
        problems = weights.problems(live, self._saved) + _id_problems(model, unseen.id_meanings)
        problems = weights.all_problems([(problems, list(live))], self._saved)
        weights.refuse(problems, f"{self.path} is another model's")
        attempt(lambda: weights.reserve(live, self._saved), undo=lambda: None, gather=_gather_alone)

    def apply(self) -> None:
        """Copy it all into the model. No other thread may use the model meanwhile."""
        model = self._model
        if self._builds_on not in (None, _checkpoint_of(model)):
            raise CheckpointError(
                f"the model has changed since the refresh to {self.path} was prepared; prepare another. "
                "Nothing was loaded"
            )
        live = weights.live_state(model)
        before = {name: copy.deepcopy(live[name]) for name in live if name.endswith(weights.EXTRA_STATE)}
        attempt(
            lambda: weights.put_extra_state(model, live, self._saved),
            undo=lambda: weights.put_extra_state(model, live, before),
            gather=_gather_alone,
        )
        # If the copying is interrupted, the next refresh reads everything again.
        _last_refreshes.pop(model, None)
        has_inference_tensors = any(each.is_inference() for each in weights.tensors_of(live).values())
        with torch.inference_mode(has_inference_tensors), torch.no_grad():
            weights.put(model, live, self._saved)
        _last_refreshes[model] = _LastRefresh(self._id, _versions(model))


def _gather_alone(value: Any) -> list[Any]:
    """Stand in for a gather over the ranks, since a refresh involves only this process."""
    return [value]


def _id_problems(model: nn.Module, meanings: Mapping[str, str]) -> list[str]:
    """Compare what the ids of each saved table meant with what they mean in the model."""
    found = []
    for prefix, module in weights.modules_of(model):
        if (table := table_of(module)) is not None:
            found += weights.id_problems(f"{prefix}weight", table, meanings)
    return found


def _require_a_plain_model(model: nn.Module) -> None:
    for name, tensor in weights.tensors_of(weights.live_state(model)).items():
        if tensor.is_meta:
            raise CheckpointError(f"cannot refresh {name}, which is on the meta device; give it memory first")
        if isinstance(tensor, Weight) and tensor.rows.placement.is_sharded:
            raise CheckpointError(
                f"cannot refresh {name}, which is sharded over several ranks; use checkpoint.load with "
                "weights_only=True"
            )
        if isinstance(tensor, Weight) and tensor.rows.in_window:
            raise CheckpointError(f"cannot refresh {name}, which a pipeline is training; call flush() first")


def prepare_refresh(model: nn.Module, folder: PathOrUrl, *, rename: Rename = str) -> Refresh | None:
    """Read what the model lacks of a folder's newest checkpoint, or return None if it lacks nothing.

    The model gives the same results until `Refresh.apply` is called, so other threads may go on using it.

    Args:
        rename: It gives the model's name for each saved name, or None for one that is to be left out.
            The default keeps every name.
    """
    _require_a_plain_model(model)
    since = _checkpoint_of(model)
    unseen = read_unseen(folder, since, rename)
    if unseen is None:
        return None
    return Refresh(model, unseen, since)


def refresh(model: nn.Module, folder: PathOrUrl, *, rename: Rename = str) -> AnyPath | None:
    """Bring a plain model up to a folder's newest checkpoint, reading only what the model has not seen.

    It returns the checkpoint's path, or None if the model was there already. If it raises, the model is as it
    was. Where other threads use the model, call `prepare_refresh`, and then `apply` under their lock.
    """
    prepared = prepare_refresh(model, folder, rename=rename)
    if prepared is None:
        return None
    prepared.apply()
    return prepared.path
