"""Finds the files that a path, a folder, a glob or a URL stands for, and opens them for reading bytes.

URLs go through fsspec. Every failure becomes a DataError that names the file, without any password in its
URL.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, BinaryIO
from urllib.parse import unquote

from batches.errors import DataError

_NOT_DATA = re.compile(r"[._]|(?i:readme|licen[cs]e)|.*\.(?:crc|md|toml|ya?ml|html|py)$")
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_WEB = ("http://", "https://")
# The secrets of a URL are its login and its query. A password may hold slashes, as the keys of S3 do.
_SECRET = re.compile(r"(?<=://)[^/]*@|(?<=://)[^/:@]+:(?!\d*/|:)[^@]*@|\?[^/]*=.*")


@dataclass(frozen=True)
class Location:
    """One file, on this machine or behind a URL.

    Attributes:
        name: The file's name for messages.
        path: Its path in its file system.
        size: Its size in bytes.
        filesystem: fsspec's file system, or None for a local file.
        root: What the user named, which is this file, or a folder or a glob above it.
    """

    name: str
    path: str
    size: int
    filesystem: Any = None
    root: str = ""

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading bytes."""
        with _explained(self.name):
            open_file = self.filesystem.open if self.filesystem else open
            file = open_file(self.path, "rb")
        with file:
            yield file

    def read(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes from the offset `start`."""
        with self.open() as file, _explained(self.name):
            file.seek(start)
            return file.read(size)

    @property
    def identity(self) -> object:
        """A value that is equal for any two names of one file, also through links."""
        if self.filesystem is not None:
            return self.filesystem.protocol, self.path
        status = os.stat(self.path)
        return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(self.path)

    @property
    def partitions(self) -> dict[str, str]:
        """The columns that the folders' names stand for, as Spark and Hive write them: day=7/part-0."""
        found = {}
        for folder in PurePath(self.path).parent.parts:
            # Only folders below the one named count: runs/lr=0.1/clicks.parquet has no column lr.
            if "=" in folder and folder not in PurePath(self.root).parts:
                name, value = folder.split("=", 1)
                found[unquote(name)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
        return found


def is_url(name: str | os.PathLike[str]) -> bool:
    """Return whether the name begins with a protocol, such as s3:// or https://."""
    return isinstance(name, str) and _URL.match(name) is not None


def without_secrets(name: str | os.PathLike[str]) -> str:
    """Return the name without the password or signature of a URL, which must reach no log or report."""
    if not is_url(name):
        return str(name)
    return _SECRET.sub("", str(name))


def secrets_of(url: str) -> list[str]:
    """Return the parts of a URL that `without_secrets` leaves out."""
    return _SECRET.findall(url)


def find_files(pattern: str | os.PathLike[str]) -> list[Location]:
    """Return the files that a path, a folder, a glob or a URL stands for, with day_2 before day_10."""
    found = _remote_files(str(pattern)) if is_url(pattern) else _local_files(pattern)
    found.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path))
    # Spark and Hadoop leave empty parts behind. If all files are empty, one is kept for its error message.
    return [file for file in found if file.size] or found[:1]


def _local_files(pattern: str | os.PathLike[str]) -> list[Location]:
    path = Path(os.path.expanduser(pattern))
    if os.path.isdir(path):
        found = _data_files([str(file) for file in path.rglob("*") if file.is_file()], str(path))
        problem = "the folder holds no data file"
    elif os.path.exists(path):
        found = [str(path)] if path.is_file() else []
        problem = "not a regular file; the data is read more than once, so save it to a file first"
    else:
        found = [str(Path(name)) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)]
        problem = "no file matches" if glob.has_magic(str(path)) else "no such file"
    if not found:
        raise DataError(f"{pattern}: {problem}")
    return [Location(name, name, os.path.getsize(name), root=str(path)) for name in found]


def _data_files(paths: list[str], folder: str) -> list[str]:
    """Return those of a folder's files that are not hidden, and are neither documentation nor metadata."""
    kept = []
    for path in paths:
        names = PurePath(path).relative_to(folder).parts
        if not any(map(_NOT_DATA.match, names)):
            kept.append(path)
    # Beside other files a .json is metadata. Alone, it is JSON Lines under the name that Spark gives them.
    return [path for path in kept if not path.endswith(".json")] or kept


def _remote_files(url: str) -> list[Location]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    name = without_secrets(url)
    with _explained(name):
        filesystem, root = fsspec.url_to_fs(url)
        if isinstance(filesystem, LocalFileSystem):
            return _local_files(root)
        if url.startswith(_WEB):
            return [_web_file(filesystem, url)]
        if filesystem.isdir(root):
            paths = _data_files(filesystem.find(root), root)
            problem = "the folder holds no data file"
        elif filesystem.isfile(root):
            return [Location(name, root, filesystem.size(root), filesystem, root)]
        else:
            paths = [path for path in filesystem.glob(root) if filesystem.isfile(path)]
            problem = "no file matches" if glob.has_magic(root) else "no such file"
        if not paths:
            raise DataError(f"{name}: {problem}")
        return [
            Location(filesystem.unstrip_protocol(path), path, size, filesystem, root)
            for path, size in zip(paths, filesystem.sizes(paths), strict=True)
        ]


def _web_file(filesystem: Any, url: str) -> Location:
    """Locate a file on the web. If its server cannot send a range of bytes, it is copied once."""
    import fsspec

    size = filesystem.size(url)
    try:
        # Reading the last byte shows whether the server can send a range.
        with filesystem.open(url, "rb", cache_type="none") as file:
            file.seek(max((size or 0) - 1, 1))
            file.read(1)
    except ValueError:
        filesystem = fsspec.filesystem("simplecache", fs=filesystem, skip_instance_cache=True)
        with filesystem.open(url, "rb") as file:
            size = file.seek(0, os.SEEK_END)
    return Location(without_secrets(url), url, size, filesystem, url)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn any error inside the block into a DataError about the file of this name."""
    try:
        yield
    except DataError:
        raise
    except ImportError as error:  # fsspec's message names the backend's package.
        raise DataError(f"{name}: a package is missing for this kind of URL: {error}") from None
    except Exception as error:  # Each backend has exception classes of its own.
        cause = error.__cause__ or error
        if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
            raise DataError(f"{name}: no such file") from None
        reason = getattr(cause, "strerror", None) or getattr(cause, "message", None) or cause
        raise DataError(f"{name}: cannot be read: {reason}") from None
