"""A run's folder: the names in it, its versioned JSON files, and the rules for reusing it."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from trainpipe.job.planning.settings import JobError, Settings, check_local

if TYPE_CHECKING:
    from batches.files.joins import SideTable

VERSION = 3  # of settings.json, metrics.json, the report and `evaluate --json`

# These say that a file system cannot lock, as on some Lustre mounts, and on NFS without its lock daemon.
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP

# What version 1 did without being asked. A run keeps it, or it would resume on other rows in another order.
_AS_IN_VERSION_1 = {"split": "tenth", "streaming": True, "plateau_patience": 0}
_AS_IN_VERSION_2 = {"refit": False}
_NEXT_ITEM_IN_VERSION_2 = {"split": "last", "repeats": False}
_OF_EVENTS = [f"events-{side}.{ending}" for side in ("users", "items") for ending in ("parquet", "npz")]


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        check_local(self.path, "a run's folder")
        self.settings = self.path / "settings.json"
        self.model = self.path / "model.safetensors"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.trace = self.path / "trace.json"
        self.known_rows = self.path / "trained-rows.npz"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"

    def _contents(self) -> list[Path]:
        """What a run writes and is there now. The settings come last: they mark the folder as a run."""
        results = [self.model, self.metrics, self.report, self.trace, self.checkpoints, self.tensorboard]
        results += [self.known_rows, *self._side_files(), *(self.path / name for name in _OF_EVENTS)]
        ours = [*results, self.path / "schema.json", self.path / "vocabulary.npz", self.settings]
        return [path for path in ours if os.path.lexists(path)]

    def _side_files(self) -> list[Path]:
        paths = (self.side_file(index) for index in itertools.count())
        return list(itertools.takewhile(Path.exists, paths))

    def side_file(self, index: int) -> Path:
        return self.path / f"join-{index}.parquet"

    def side_tables(self) -> list[SideTable]:
        """The run's copies of the tables that were joined to its log."""
        from batches.files.joins import (
            SideTable,  # here, because the command line's --help must load no torch
        )

        return [SideTable.load(path) for path in self._side_files()]

    def check_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise JobError(f"{self.path} is a file; --out needs a folder")
        if (present := self._contents()) and not self.settings.exists():
            raise JobError(f"{self.path} is not a run, yet holds {present[0].name}; choose another --out")
        if present and not overwrite:
            raise JobError(
                f"{self.path} already holds a run; add --resume or --overwrite, or choose another --out"
            )
        if present:
            read_json(self.settings)  # some other program's settings.json does not make its files ours

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when its holder dies, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        # filelock's fallback is a marker file, which would outlive `kill -9` and keep the resumed run out.
        lock = FileLock(self.path / ".lock", fallback_to_soft=False)
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                raise JobError(
                    f"another run is writing to {self.path}; wait for it, or choose another --out"
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                warnings.warn(
                    f"the file system of {self.path} has no locks, so nothing keeps a second run out of it",
                    stacklevel=1,
                )
            yield

    def start(self, settings: Settings, fingerprint: str) -> None:
        """Clears out an earlier run, and nothing else."""
        for path in self._contents():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        self.write_settings(settings, fingerprint)

    def write_settings(self, settings: Settings, fingerprint: str) -> None:
        write_json(self.settings, {"settings": dataclasses.asdict(settings), "data_fingerprint": fingerprint})

    def read_settings(self) -> tuple[Settings, str]:
        if not self.settings.exists():
            raise JobError(f"{self.path}: not a run; `trainpipe train FILE --out {self.path}` makes one")
        content = read_json(self.settings)
        if not isinstance(content.get("settings"), dict):
            raise JobError(f"{self.settings}: damaged: it holds no settings")
        stored = content["settings"]
        if int(content["version"]) < 2:
            stored |= _AS_IN_VERSION_1
        if int(content["version"]) < 3:
            stored |= _AS_IN_VERSION_2
            if stored.get("user") is not None:
                stored |= _NEXT_ITEM_IN_VERSION_2
        return Settings().updated(stored, str(self.settings)), content.get("data_fingerprint", "")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to. It becomes `path` once complete, so a kill never leaves half a file there."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps({"version": VERSION, **content}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text())
        check_version(path, content["version"], VERSION)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise JobError(f"{path}: damaged, or not written by trainpipe") from None
    return dict(content)


def check_version(path: Path, version: object, latest: int) -> None:
    if str(version) not in map(str, range(1, latest + 1)):
        raise JobError(f"{path}: format version {version}, but this release reads up to version {latest}")
