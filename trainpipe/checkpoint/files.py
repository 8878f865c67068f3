"""`save` and `load`: a pipeline's state dict to and from a folder, with all ranks succeeding or raising."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from trainpipe.checkpoint import encoding, matrices, state, tensor_file
from trainpipe.checkpoint import folder as folders
from trainpipe.checkpoint.encoding import Stored
from trainpipe.checkpoint.reading import TENSORS, Reader, reader_of
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.checkpoint.weights import EXTRA_STATE
from trainpipe.engine.loop import Engine
from trainpipe.errors import CheckpointError, describe

T = TypeVar("T")
log = logging.getLogger("trainpipe")


class Pipeline(Protocol):
    """What `save` and `load` need of any of this package's pipelines."""

    engine: Engine
    rank: int
    world_size: int

    def state_dict(self) -> dict[str, Any]: ...


class _Saving(NamedTuple):
    """A checkpoint that has been begun."""

    draft: Path
    write: Callable[[], None]  # waits for this rank's part
    commit: Callable[[], None]


_unfinished: weakref.WeakKeyDictionary[Pipeline, _Saving] = weakref.WeakKeyDictionary()


def save(
    pipeline: Pipeline,
    folder: str | os.PathLike[str],
    *,
    keep: int | None = None,
    background: bool = False,
    extra: Any = None,
) -> Path:
    """Add a checkpoint to `folder`, and return its path. `keep` removes all but that many of the newest.

    With `background`, the state is copied and then written by a thread; `wait` or the next `save` or
    `load` raises if that fails. `extra` is any pytree of plain values and tensors, which `load` returns.
    """
    if keep is not None and keep < 1:
        raise ValueError(f"keep must be at least 1, not {keep}")
    wait(pipeline)
    what, tensors = f"cannot save to {folder}", dict[str, Tensor]()
    parts = [f"rank-{rank}" for rank in range(pipeline.world_size)]
    part = parts[pipeline.rank]

    def encode() -> tuple[Any, Path | None]:
        encoded = encoding.encode(pipeline.state_dict() | {"extra": extra}, tensors, part)
        if pipeline.rank:
            return encoded, None
        return encoded, folders.begin(Path(folder).absolute(), pipeline.engine.last_step.step)

    reports = _together(pipeline, what, encode)
    merged, draft = functools.reduce(encoding.merge, (encoded for encoded, _ in reports)), reports[0][1]
    assert draft is not None
    # Of a tensor that several ranks hold, the merged state names one copy, and only that is written.
    wanted: list[Stored] = []
    encoding.decode(merged, wanted.append)
    own = {each.key: tensors[each.key] for each in wanted if each.key in tensors}
    if background:
        own = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
    commit = functools.partial(
        folders.commit_if_whole, draft, parts, {"version": state.VERSION, "state": merged}, keep
    )

    def write() -> None:
        if not draft.is_dir():
            raise FileNotFoundError(
                f"rank 0 made {draft}, but this rank does not see it; use a shared folder"
            )
        (draft / part).mkdir()
        tensor_file.write(draft / part / TENSORS, {key: Streamed.of(each) for key, each in own.items()})
        folders.report(draft, part)
        commit()

    _unfinished[pipeline] = _Saving(draft, _in_background(write).result if background else write, commit)
    if not background:
        wait(pipeline)
    return folders.final_path(draft)


def _in_background(write: Callable[[], None]) -> Future[None]:
    def complain(future: Future[None]) -> None:  # in case nobody waits
        if (error := future.exception()) is not None:
            log.error("a checkpoint was not saved: %s", describe(error))

    pool = ThreadPoolExecutor(1, "trainpipe checkpoint")  # Python does not exit before its thread does
    future = pool.submit(write)
    future.add_done_callback(complain)
    pool.shutdown(wait=False)
    return future


def wait(pipeline: Pipeline) -> None:
    """Wait until the last background save is complete; raise on every rank if it failed on one."""
    if (saving := _unfinished.pop(pipeline, None)) is None:
        return
    what = f"cannot save to {saving.draft.parent}"
    try:
        _together(pipeline, what, saving.write)
        # A network file system can hide two ranks' parts from each other for a moment.
        _together(pipeline, what, lambda: None if pipeline.rank else _finish(saving))
    except CheckpointError:
        if pipeline.rank == 0:
            shutil.rmtree(saving.draft, ignore_errors=True)
        raise


def _finish(saving: _Saving) -> None:
    saving.commit()
    if not folders.final_path(saving.draft).is_dir():
        raise FileNotFoundError("rank 0 does not see every rank's part; use a shared folder")


def load(
    pipeline: Pipeline,
    path: str | os.PathLike[str],
    *,
    position: bool = True,
    weights_only: bool = False,
    tables: Collection[str] | None = None,
) -> Any:
    """Load a checkpoint, or the newest in a folder, and return its `extra`.

    For a warm start: `position=False` leaves out the place in the data and the random state;
    `weights_only` the optimizers too; and `tables` loads the tables of those names alone.
    Everything is verified before anything is loaded, so on an error the pipeline is as it was.
    """
    wait(pipeline)
    what, restore = f"cannot load {path}", state.Restore(pipeline.engine, position, weights_only, tables)
    found = _together(pipeline, what, lambda: folders.find(Path(path)))[0]
    outline: dict[str, Any] = {}
    loaded: dict[str, Any] = {}

    def inspect() -> None:
        manifest = folders.read_manifest(found, state.VERSION)
        for name, measures in list(manifest["files"].items())[pipeline.rank :: pipeline.world_size]:
            folders.verify(found, name, measures)
        outline.update(encoding.decode(manifest["state"]))

    def read_headers() -> None:
        """Whether a table that is stored by its ids fits depends on them."""
        for value in filter(matrices.is_by_id, outline["model"].values()):
            for part in matrices.parts_of(value):
                part["header"] = reader_of(found, outline["version"]).read(part["header"])

    def read() -> None:
        loaded.update(_read(outline, restore, reader_of(found, outline["version"])))

    def unless_damaged(what: str, action: Callable[[], None]) -> None:
        try:
            _together(pipeline, what, action)
        except CheckpointError as error:
            if (older := folders.before(found)) is None:
                raise
            raise CheckpointError(
                f"{error}. The one before it is {older}: load that, or move {found.name} out of its folder "
                "and resume as before"
            ) from error.__cause__

    unless_damaged(f"{found} is damaged or not a checkpoint", inspect)
    unless_damaged(f"{found} is damaged", read_headers)
    restore.check(outline)
    unless_damaged(f"{found} is damaged", read)
    restore.apply(loaded)
    return loaded["extra"]


def _read(outline: dict[str, Any], restore: state.Restore, reader: Reader) -> dict[str, Any]:
    """Return the part of the state that this rank needs. Its matrices stay on disk."""
    own = restore.own_part(outline)
    model = {}
    for name in restore.live:
        read = reader.read if name.endswith(EXTRA_STATE) else reader.open
        model[name] = read(outline["model"][name])
    return outline | {
        "model": model,
        "optimizer": {name: reader.open(outline["optimizer"][name]) for name in restore.trained},
        "ranks": {own: reader.read(outline["ranks"][own])},
        "extra": reader.read(outline["extra"]),
    }


def _together(pipeline: Pipeline, what: str, action: Callable[[], T]) -> list[T]:
    """Each rank's result, or on every rank the first rank's error."""
    result = cause = complaint = None
    try:
        result = action()
    except Exception as error:
        cause = error
        complaint = str(error) if isinstance(error, CheckpointError) else f"{what}: {describe(error)}"
    reports = pipeline.engine.peers.gather((result, complaint))
    for rank, (_, complaint) in enumerate(reports):
        if complaint is not None:
            where = f" (on rank {rank})" if len(reports) > 1 else ""
            raise CheckpointError(complaint + where) from cause
    return [result for result, _ in reports]  # type: ignore[misc]
