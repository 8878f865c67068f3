"""Implements `save` and `wait`, which write a pipeline's state. All ranks succeed or all raise."""

from __future__ import annotations

import functools
import logging
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainpipe.checkpoint import encoding, increments, state, tensor_file
from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.attempts import Pipeline, together
from trainpipe.checkpoint.encoding import Stored
from trainpipe.checkpoint.increments import Changes, Newest, Plan
from trainpipe.checkpoint.reading import TENSORS
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl, as_path
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.errors import CheckpointError, describe

log = logging.getLogger("trainpipe")


class _Draft:
    """A checkpoint that has been begun, and this rank's part of the work on it."""

    def __init__(self, pipeline: Pipeline, path: AnyPath, manifest: dict[str, Any], keep: int | None) -> None:
        self.path = path
        self._parts = [_part_of(rank) for rank in range(pipeline.world_size)]
        self._part = _part_of(pipeline.rank)
        self._manifest = manifest
        self._keep = keep

    def write(self, tensors: dict[str, Streamed]) -> None:
        """Write this rank's part, and complete the checkpoint if that was the last."""
        folders.begin_part(self.path, self._part)
        name = f"{self._part}/{TENSORS}"
        checksums = tensor_file.write(self.path / name, tensors)
        folders.report(self.path, self._part, {name: checksums})
        self._commit_if_all_reported()

    def finish(self) -> None:
        """Complete the checkpoint if no rank has: a network file system can hide a part for a moment."""
        if not folders.is_complete(self.path) and not self._commit_if_all_reported():
            raise FileNotFoundError("rank 0 does not see every rank's part; use a shared folder")

    def _commit_if_all_reported(self) -> bool:
        has_committed = folders.commit_if_all_reported(self.path, self._parts, self._manifest, self._part)
        if has_committed and self._keep is not None:
            folders.remove_old(self.path, self._keep)
        return has_committed


# For each pipeline, this has the draft of its last save, and the call that ends this rank's writing.
_unfinished: weakref.WeakKeyDictionary[Pipeline, tuple[_Draft, Callable[[], None]]]
_unfinished = weakref.WeakKeyDictionary()


def _part_of(rank: int) -> str:
    """Return the name of a rank's folder in a checkpoint, which also begins the keys of its tensors."""
    return f"rank-{rank}"


def save(
    pipeline: Pipeline,
    folder: PathOrUrl,
    *,
    keep: int | None = None,
    background: bool = False,
    incremental: bool = False,
    extra: Any = None,
) -> AnyPath:
    """Add a checkpoint to a folder, which may be any fsspec URL, and return the checkpoint's path.

    Args:
        keep: Remove all but this many of the newest checkpoints, and the earlier ones that those need.
        background: Copy the state, and have a thread write it. If that fails, `wait` or the next `save` or
            `load` raises.
        incremental: Of the tables, write only the changes since the folder's newest checkpoint. That must be
            one that this pipeline has saved or loaded; otherwise this one is full.
        extra: Any pytree of plain values and tensors, which `load` returns.
    """
    if keep is not None and keep < 1:
        raise ValueError(f"keep must be at least 1, not {keep}")
    folder = as_path(folder)
    wait(pipeline)
    what = f"cannot save to {folder}"
    folder = folder.absolute()
    state_dict: dict[str, Any] = {}
    tensors: dict[str, Any] = {}

    def collect() -> tuple[Newest | None, str] | None:
        state_dict.update(state.collect(pipeline.engine), extra=extra)
        if pipeline.rank == 0:
            return increments.newest_to_build_on(pipeline, folder, incremental), uuid.uuid4().hex
        return None

    def encode() -> tuple[Any, AnyPath | None]:
        encoded = encoding.encode(state_dict, tensors, _part_of(pipeline.rank))
        if pipeline.rank == 0:
            return encoded, folders.begin(folder, pipeline.engine.last_step.step)
        return encoded, None

    # `together` runs a step on every rank and gathers the results. Rank 0's are the ones that count here.
    newest, checkpoint_id = together(pipeline, what, collect)[0]  # type: ignore[misc]
    changes, plan = _find_changes(pipeline, what, newest, incremental)
    changes.put_into(state_dict, plan)
    changes.remember(folder, checkpoint_id)

    encoded, paths = zip(*together(pipeline, what, encode), strict=True)
    merged = functools.reduce(encoding.merge, encoded)
    draft = _Draft(pipeline, paths[0], {"id": checkpoint_id, **plan.manifest, "state": merged}, keep)
    # Of a tensor that several ranks have, the merged state names one copy, and only that one is written.
    named: list[Stored] = []
    encoding.decode(merged, named.append)
    own_tensors = {each.key: Streamed.of(tensors[each.key]) for each in named if each.key in tensors}
    if background:
        copies = {key: Streamed.of(each.whole()) for key, each in own_tensors.items()}
        _unfinished[pipeline] = draft, _in_background(functools.partial(draft.write, copies)).result
    else:
        _unfinished[pipeline] = draft, functools.partial(draft.write, own_tensors)
        wait(pipeline)
    return draft.path


def _find_changes(
    pipeline: Pipeline, what: str, newest: Newest | None, incremental: bool
) -> tuple[Changes, Plan]:
    """Return what has changed on this rank since the newest checkpoint, and the plan of all ranks."""
    own_changes: list[Changes] = []  # They stay on this rank, and only their summary is gathered.

    def summarize() -> increments.Summary:
        own_changes.append(Changes(pipeline, newest and newest.id))  # type: ignore[arg-type]
        return own_changes[0].summary()

    summaries = together(pipeline, what, summarize)
    return own_changes[0], increments.plan(newest, summaries, incremental)


def _in_background(write: Callable[[], None]) -> Future[None]:
    def complain(future: Future[None]) -> None:
        """Log a failure, in case nobody waits for this save."""
        if (error := future.exception()) is not None:
            log.error("a checkpoint was not saved: %s", describe(error))

    # Python does not exit before the thread of a pool has ended.
    pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="trainpipe checkpoint")
    future = pool.submit(write)
    future.add_done_callback(complain)
    pool.shutdown(wait=False)
    return future


def wait(pipeline: Pipeline) -> None:
    """Wait until the last background save is complete, and raise on every rank if it has failed on one."""
    if pipeline not in _unfinished:
        return
    draft, end_writing = _unfinished.pop(pipeline)
    what = f"cannot save to {draft.path.parent}"

    def finish() -> None:
        if pipeline.rank == 0:
            draft.finish()

    try:
        together(pipeline, what, end_writing)
        together(pipeline, what, finish)
    except CheckpointError:
        if pipeline.rank == 0:
            folders.abandon(draft.path)
        raise
