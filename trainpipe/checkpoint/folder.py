"""A folder of numbered checkpoints. One appears whole, by a rename, or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from trainpipe.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT = "trainpipe checkpoint"
_COMPLETE = re.compile(r"(\d{6,})-step\d+")
_LEFTOVER = re.compile(r"\.(writing|deleting)-\d{6,}-step\d+")


def _checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*-step*") if _COMPLETE.fullmatch(path.name)]
    return sorted(found, key=_serial)


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def latest(folder: str | os.PathLike[str]) -> Path | None:
    """The newest complete checkpoint in a folder."""
    return next(reversed(_checkpoints(Path(folder))), None)


def before(path: Path) -> Path | None:
    """The checkpoint that was saved to the same folder before this one, if it is still there."""
    older = _checkpoints(path.parent)
    return older[older.index(path) - 1] if path in older[1:] else None


def begin(folder: Path, step: int) -> Path:
    """Make the place to write the next checkpoint, and clear away what a killed save left."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if _LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path)
    newest = latest(folder)
    draft = folder / f".writing-{1 if newest is None else _serial(newest) + 1:06d}-step{step}"
    draft.mkdir()
    return draft


def report(draft: Path, part: str) -> None:
    """Say that one rank's part is on disk, and what it consists of."""
    files = {f"{part}/{file.name}": _measure(file) for file in sorted((draft / part).iterdir())}
    (draft / f"{part}.tmp").write_text(json.dumps(files), encoding="utf-8")
    _sync(draft / part)
    (draft / f"{part}.tmp").rename(draft / f"{part}.done")


def final_path(draft: Path) -> Path:
    return draft.with_name(draft.name.removeprefix(".writing-"))


def commit_if_whole(draft: Path, parts: list[str], manifest: dict[str, Any], keep: int | None) -> None:
    """Every rank tries as it finishes, so the last one succeeds and none waits for another."""
    try:
        reports = [json.loads((draft / f"{part}.done").read_text(encoding="utf-8")) for part in parts]
        (draft / f"{parts[0]}.done").unlink()  # of two ranks that get this far, one goes on
    except FileNotFoundError:
        return
    for part in parts[1:]:
        (draft / f"{part}.done").unlink()
    _commit(draft, manifest | {"files": {name: m for files in reports for name, m in files.items()}}, keep)


def _commit(draft: Path, manifest: dict[str, Any], keep: int | None) -> None:
    with (draft / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, **manifest, "crc": _manifest_crc(manifest)}, file)
        file.flush()
        os.fsync(file.fileno())
    _sync(draft)
    final = draft.rename(final_path(draft))
    _sync(final.parent)
    for old in _checkpoints(final.parent)[:-keep] if keep else ():
        shutil.rmtree(old.rename(old.with_name(f".deleting-{old.name}")), ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _manifest_crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([manifest["files"], manifest["state"]]).encode())


def find(path: Path) -> Path:
    """`path` is a checkpoint, or a folder of them."""
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}: it does not exist")
    if (found := path if (path / MANIFEST).exists() else latest(path)) is None:
        raise CheckpointError(f"{path} is not a trainpipe checkpoint, and holds no complete one")
    return found


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a trainpipe checkpoint")
    if manifest["version"] > newest_version:
        raise CheckpointError(
            f"{path} has format version {manifest['version']}, but this trainpipe reads up to "
            f"{newest_version}; upgrade it"
        )
    if manifest["crc"] != _manifest_crc(manifest):
        raise CheckpointError(f"{path} is damaged: {MANIFEST} does not match its checksum")
    return manifest


def _measure(file: Path) -> list[int]:
    """A file's size and checksum."""
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            crc = zlib.crc32(chunk, crc)
    return [file.stat().st_size, crc]


def verify(path: Path, name: str, expected: list[int]) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{path} is damaged: it lists {name}, which lies outside it")
    size, crc = _measure(path / name)
    if size != expected[0]:
        raise CheckpointError(
            f"{path} is damaged: {name} has {size} bytes instead of {expected[0]}; is it truncated?"
        )
    if crc != expected[1]:
        raise CheckpointError(f"{path} is damaged: {name} does not match its checksum")
