"""A run's folder, on this machine or behind a URL: the names in it, and the rules for reusing it.

Training writes the folder through `RunFolder`, and `--init`, `--resume` and `trainpipe.load` read it.
"""

from __future__ import annotations

import dataclasses
import errno
import json
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from batches import Events, Schema
from batches.eventlog.events import FILES as EVENT_FILES
from batches.files.joins import SideTable
from batches.files.location import without_secrets
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl, UrlPath, as_path, remove_tree, write_whole
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.transfer import downloaded, replacing

VERSION = 3  # This is the version of settings.json, metrics.json, the report and `evaluate --json`.

# These say that a file system cannot lock, as on some Lustre mounts, and on NFS without its lock daemon.
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP

# Runs of earlier format versions behaved as if they had these settings. Such a run is read with them, or it
# would resume on other rows.
_AS_IN_VERSION_1 = {"split": "tenth", "streaming": True, "plateau_patience": 0}
_AS_IN_VERSION_2 = {"refit": False}
_NEXT_ITEM_IN_VERSION_2 = {"split": "last", "repeats": False}
_SCHEMA_FILES = ("schema.json", "vocabulary.npz")


class RunFolder:
    """Names a run's files, and reads those that describe its data."""

    def __init__(self, path: PathOrUrl) -> None:
        self.path = as_path(path)
        self.settings = self.path / "settings.json"
        self.schema_files = [self.path / name for name in _SCHEMA_FILES]
        self.model = self.path / "model.safetensors"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.trace = self.path / "trace.json"
        self.known_rows = self.path / "trained-rows.npz"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path / ".lock"
        self._writer: str | None = None  # This is our name in the lock file of a folder behind a URL.

    def _names(self) -> set[str]:
        """Return the names in the folder, with one request if it is behind a URL."""
        try:
            return {path.name for path in self.path.iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def _contents(self) -> list[AnyPath]:
        """Return what a run has written here. The settings come last, as they mark the folder as a run."""
        results = [self.model, self.metrics, self.report, self.trace, self.checkpoints, self.tensorboard]
        inputs = [self.known_rows, *self.side_files()]
        inputs += [*(self.path / name for name in EVENT_FILES), *self.schema_files]
        present = self._names()
        return [path for path in (*results, *inputs, self.settings) if path.name in present]

    def side_files(self) -> list[AnyPath]:
        """Return the files of the run's side tables, in the order in which they are joined."""
        present = self._names()
        files: list[AnyPath] = []
        while (file := self._side_file(len(files))).name in present:
            files.append(file)
        return files

    def _side_file(self, index: int) -> AnyPath:
        return self.path / f"join-{index}.parquet"

    def side_tables(self) -> list[SideTable]:
        """Return the run's copies of its side tables, which are the files of --join."""
        names = [file.name for file in self.side_files()]
        with downloaded(self.path, names) as local:
            return [SideTable.load(local / name) for name in names]

    def write_side_tables(self, sides: Sequence[SideTable], schema: Schema) -> None:
        """Store the side tables. If one of them has a bad value, none of the stored ones is replaced."""
        with ExitStack() as stack:
            for index, side in enumerate(sides):
                side.save(stack.enter_context(replacing(self._side_file(index))), schema)

    def read_schema(self) -> Schema:
        with downloaded(self.path, _SCHEMA_FILES) as local:
            return Schema.load(local)

    def read_events(self, schema: Schema) -> Events:
        with downloaded(self.path, EVENT_FILES) as local:
            return Events.load(local, schema)

    def is_same(self, other: RunFolder) -> bool:
        """Return whether both name one folder, also through a link or with another password."""
        if isinstance(self.path, Path) and isinstance(other.path, Path):
            return self.path.exists() and other.path.exists() and self.path.samefile(other.path)
        return str(self.path) == str(other.path)

    def check_free(self, overwrite: bool) -> None:
        """Raise a JobError if a new run would destroy something here that it has not been told to."""
        if self.path.exists() and not self.path.is_dir():
            raise JobError(f"{self.path} is a file; --out needs a folder")
        if (present := self._contents()) and not self.settings.exists():
            raise JobError(f"{self.path} is not a run, yet holds {present[0].name}; choose another --out")
        if present and not overwrite:
            raise JobError(
                f"{self.path} already holds a run; add --resume or --overwrite, or choose another --out"
            )
        if present:
            read_json(self.settings)  # Some other program's settings.json does not make its files ours.

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Make this run the folder's only writer, if `check_free` allows that.

        An object store has no lock, and nothing in it tells a live run from a killed one. So there the newer
        run takes the folder over, and the older one stops at its next `check_not_taken_over`.
        """
        if isinstance(self.path, UrlPath):
            self.check_free(overwrite)
            self._writer = uuid.uuid4().hex
            self.path.mkdir()
            write_whole(self._lock, self._writer.encode())
            yield
            return
        with self.locked():
            self.check_free(overwrite)
            yield

    def check_not_taken_over(self) -> None:
        """Raise a JobError if another run has claimed the folder since this one did."""
        if self._writer is not None and self._lock.read_text() != self._writer:
            raise JobError(f"another run has taken over {self.path}, so this one stops")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of a local folder. The system frees the lock however its holder ends."""
        assert isinstance(self._lock, Path)
        self.path.mkdir(parents=True, exist_ok=True)
        # filelock's fallback is a marker file, which would outlive `kill -9` and keep the resumed run out.
        lock = FileLock(self._lock, fallback_to_soft=False)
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
        """Remove the files of an earlier run, and nothing else, and mark the folder as a new run's."""
        for path in self._contents():
            is_link = isinstance(path, Path) and path.is_symlink()
            if path.is_dir() and not is_link:
                remove_tree(path)
            else:
                path.unlink()
        if left := self._contents():
            raise JobError(
                f"{left[0]} of the earlier run cannot be removed; remove it, or choose another --out"
            )
        self.write_settings(settings, fingerprint)

    def write_settings(self, settings: Settings, fingerprint: str) -> None:
        """Store the settings, with no password or token in their URLs."""
        stored = dataclasses.asdict(settings.with_files(without_secrets))
        write_json(self.settings, {"settings": stored, "data_fingerprint": fingerprint})

    def read_settings(self) -> tuple[Settings, str]:
        """Return the run's settings, and the fingerprint of its data."""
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


def write_json(path: AnyPath, content: dict[str, Any]) -> None:
    """Write the content with the format's version. The file appears whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(json.dumps({"version": VERSION, **content}, indent=1) + "\n")


def read_json(path: AnyPath) -> dict[str, Any]:
    """Return what `write_json` has written, unless it is damaged or of a later release."""
    try:
        content = json.loads(path.read_text())
        check_version(path, content["version"], VERSION)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise JobError(f"{path}: damaged, or not written by trainpipe") from None
    return dict(content)


def check_version(path: AnyPath, version: object, latest: int) -> None:
    """Raise a JobError unless the format version of the file is one from 1 to `latest`."""
    if str(version) not in map(str, range(1, latest + 1)):
        raise JobError(f"{path}: format version {version}, but this release reads up to version {latest}")
