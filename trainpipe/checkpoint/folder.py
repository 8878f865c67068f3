"""Manages a folder of numbered checkpoints, on a disk or in an object store such as S3.

An object store has neither a rename nor a lock. So the ranks write straight into the checkpoint's own folder,
and the checkpoint exists once its *manifest*, the JSON file that describes it, does. The manifest is written
last, and removed first. Until then the folder is a *draft*. Each rank's files in it are that rank's *part*.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from trainpipe.checkpoint import storage
from trainpipe.checkpoint.checksums import CheckedFile
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl
from trainpipe.errors import CheckpointError

VERSION = 3
MANIFEST = "manifest.json"
FORMAT = "trainpipe checkpoint"
_BEGUN = "begun"  # Rank 0 writes this file, by which the other ranks know that they see the same folder.
_NAME = re.compile(r"\d{6,}-step\d+")
_LEFTOVER = re.compile(r"\.(writing|deleting)-\d{6,}-step\d+")  # Format version 2 used these while it worked.


def _entries(folder: AnyPath) -> list[AnyPath]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _numbered(folder: AnyPath) -> list[AnyPath]:
    """Return all that is named like a checkpoint, complete or not, from the newest to the oldest."""
    found = [path for path in _entries(folder) if _NAME.fullmatch(path.name)]
    return sorted(found, key=_serial, reverse=True)


def _serial(path: AnyPath) -> int:
    return int(path.name.partition("-")[0])


def is_complete(path: AnyPath) -> bool:
    return (path / MANIFEST).exists()


def _checkpoints(folder: AnyPath) -> Iterator[AnyPath]:
    """Yield the complete checkpoints, from the newest to the oldest."""
    return filter(is_complete, _numbered(folder))


def latest(folder: PathOrUrl) -> AnyPath | None:
    """Return the newest complete checkpoint in a folder, or None if it has none."""
    return next(_checkpoints(storage.as_path(folder)), None)


def before(path: AnyPath) -> AnyPath | None:
    """Return the checkpoint that was saved to the same folder before this one, if one is still there."""
    if not _NAME.fullmatch(path.name):
        return None
    return next((each for each in _checkpoints(path.parent) if _serial(each) < _serial(path)), None)


def find(path: AnyPath) -> AnyPath:
    """Return the path if it is a checkpoint, and else the newest checkpoint in it."""
    if is_complete(path):
        return path
    if (found := latest(path)) is not None:
        return found
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}: it does not exist")
    raise CheckpointError(f"{path} is not a trainpipe checkpoint, and holds no complete one")


# These functions write a checkpoint. Rank 0 begins it, each rank reports its part, and the last one commits.


def begin(folder: AnyPath, step: int) -> AnyPath:
    """Make the place to write the next checkpoint, and clear away what a killed save has left."""
    folder.mkdir(parents=True, exist_ok=True)
    serial = 1
    if (newest := latest(folder)) is not None:
        serial += _serial(newest)
    for path in _entries(folder):
        if _LEFTOVER.fullmatch(path.name) or (_NAME.fullmatch(path.name) and _serial(path) >= serial):
            storage.remove_tree(path)
    draft = folder / f"{serial:06d}-step{step}"
    if draft.exists():  # Its reports would be taken for this save's.
        raise FileExistsError(f"a save that failed has left {draft}, which cannot be removed")
    draft.mkdir()
    storage.write_whole(draft / _BEGUN, b"")
    storage.sync_folder(folder)
    return draft


def begin_part(draft: AnyPath, part: str) -> None:
    """Make the folder for one rank's files."""
    if not (draft / _BEGUN).exists():
        raise FileNotFoundError(f"rank 0 made {draft}, but this rank does not see it; use a shared folder")
    (draft / part).mkdir()


def report(draft: AnyPath, part: str, files: Mapping[str, list[int]]) -> None:
    """Record that one rank's part has been written. `files` has the checksums of each of its files."""
    storage.write_whole(draft / f"{part}.done", json.dumps(files).encode())


def commit_if_all_reported(draft: AnyPath, parts: list[str], manifest: dict[str, Any], writer: str) -> bool:
    """Write the manifest if every part has been reported, and say whether that was done.

    Every rank tries as it finishes, so none waits for another. Two may succeed, and write the same bytes.
    `writer` is this rank's name, which keeps their temporary files apart.
    """
    reports = [f"{part}.done" for part in parts]
    if not {path.name for path in draft.iterdir()}.issuperset(reports):
        return False
    files = {}
    try:
        for name in reports:
            files.update(json.loads((draft / name).read_bytes()))
    except FileNotFoundError:  # Another rank has committed, and is clearing the reports away.
        return False
    manifest = {"format": FORMAT, "version": VERSION, **manifest, "files": files}
    manifest["crc"] = _manifest_crc(manifest)
    storage.write_whole(draft / MANIFEST, json.dumps(manifest).encode(), writer)
    for name in [_BEGUN, *reports]:
        (draft / name).unlink(missing_ok=True)
    return True


def abandon(draft: AnyPath) -> None:
    """Remove what a failed save has written, unless the checkpoint was completed before the failure."""
    with suppress(OSError):
        if not is_complete(draft):
            storage.remove_tree(draft)


def remove_old(newest: AnyPath, keep: int) -> None:
    """Remove all but `keep` checkpoints up to this one, and the earlier ones that incremental ones need."""
    needed: set[str] = set()
    for path in _numbered(newest.parent):
        if _serial(path) > _serial(newest):
            continue
        if keep and is_complete(path):
            keep -= 1
            try:
                needed.update(name for name, _ in read_manifest(path)["needs"])
            except (CheckpointError, OSError, ValueError, KeyError):
                return  # Nobody can tell what it needs, so all stay until it is itself too old to keep.
        elif path.name not in needed:
            # Going from the newest to the oldest never leaves a checkpoint without those that it needs.
            (path / MANIFEST).unlink(missing_ok=True)
            storage.remove_tree(path)


# These functions read a checkpoint.


def _manifest_crc(manifest: dict[str, Any]) -> int:
    covered: Any = [manifest["files"], manifest["state"]]
    if manifest["version"] >= 3:
        covered = {key: value for key, value in manifest.items() if key != "crc"}
    return zlib.crc32(json.dumps(covered).encode())


def read_manifest(path: AnyPath) -> dict[str, Any]:
    """Return a checkpoint's verified manifest. That of an earlier version gets the keys that it lacks."""
    manifest = json.loads((path / MANIFEST).read_bytes())
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a trainpipe checkpoint")
    if manifest["version"] > VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest['version']}, but this trainpipe reads up to "
            f"{VERSION}; upgrade it"
        )
    if manifest["crc"] != _manifest_crc(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    for name in map(PurePosixPath, manifest["files"]):
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"it lists {name}, which lies outside it")
    # An earlier format version lacks these keys, which describe an increment's place in its chain. `previous`
    # is the checkpoint that it builds on, `needs` has all those back to a full one, and `layout` identifies
    # the tables' shapes and placement, which a further increment must share.
    return {"id": str(manifest["crc"]), "needs": [], "previous": None, "layout": None} | manifest


def verify(path: AnyPath, name: str, checksums: list[int]) -> None:
    """Raise unless the checkpoint's file of this name is there, and has these checksums."""
    CheckedFile(path / name, checksums).verify()
