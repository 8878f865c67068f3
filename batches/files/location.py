"""Finds the files that a path, a folder, a glob or a URL stands for, and opens them for reading bytes.

URLs go through fsspec. Every failure becomes a DataError that names the file, without any password in its
URL.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any, BinaryIO
from urllib.parse import unquote

from batches.errors import DataError

_NOT_DATA = re.compile(r"[._]|(?i:readme|licen[cs]e)|.*\.(?:crc|md|toml|ya?ml|html|py)$")
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "modify", "created")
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
        stamp: A text that changes whenever the file is written, as of when the file was found.
        url: The URL that the user named, with any password, which is kept only to hide that in errors.
    """

    name: str
    path: str
    size: int
    filesystem: Any = None
    root: str = ""
    stamp: str = ""
    url: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading bytes."""
        with _explained(self.name, self.url):
            open_file = self.filesystem.open if self.filesystem else open
            file = open_file(self.path, "rb")
        with file:
            yield file

    def read(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes from the offset `start`."""
        with self.open() as file, _explained(self.name, self.url):
            file.seek(start)
            return file.read(size)

    def is_unchanged(self) -> bool:
        """Return whether the file is still there, and has not been written since it was found."""
        with suppress(DataError), _explained(self.name, self.url):
            return file_stamp(self.path, self.filesystem) == self.stamp
        return False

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
        columns = {}
        for folder in PurePath(self.path).parent.parts:
            # Only folders below the one named count: runs/lr=0.1/clicks.parquet has no column lr.
            if "=" in folder and folder not in PurePath(self.root).parts:
                name, value = folder.split("=", 1)
                columns[unquote(name)] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
        return columns


def is_url(name: object) -> bool:
    """Return whether the name begins with a protocol, such as s3:// or https://."""
    return isinstance(name, str) and _URL.match(name) is not None


def without_secrets(name: object) -> str:
    """Return the name without the password or signature of a URL, which must reach no log or report."""
    if not is_url(name):
        return str(name)
    return _SECRET.sub("", str(name))


def secrets_of(url: str) -> list[str]:
    """Return the parts of a URL that `without_secrets` leaves out."""
    return _SECRET.findall(url)


def hide_secrets(text: str, url: str) -> str:
    """Remove a URL's secrets from a backend's message, which may quote them whole or one at a time."""
    for secret in secrets_of(url):
        if secret.startswith("?"):
            pieces = [pair.partition("=")[2] for pair in secret.split("&")]
        else:
            pieces = secret.removesuffix("@").rpartition(":")[2].split("/")
        text = text.replace(secret, "")
        for piece in filter(None, [*pieces, *map(unquote, pieces)]):
            text = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", "***", text)
    return text


def file_stamp(path: str, filesystem: Any = None) -> str:
    """Return a text that changes whenever the file is written. Without a `filesystem` the file is local."""
    if filesystem is None:
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}"
    filesystem.invalidate_cache()
    return _stamp(filesystem.info(path))


def _stamp(details: Mapping[str, Any]) -> str:
    """Return a file's stamp from what fsspec knows of it, which differs from one backend to another."""
    version: Any = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    if isinstance(version, datetime):
        version = version.timestamp()
    return f"{details['size']} {version}"


def find_files(pattern: str | os.PathLike[str] | Location, all_json: bool = False) -> list[Location]:
    """Return the files that a path, a folder, a glob or a URL stands for, with day_2 before day_10.

    A folder's .json files count as data if it has no other data, or with `all_json`.
    """
    if isinstance(pattern, Location):
        return [pattern]
    if is_url(pattern):
        found = _remote_files(str(pattern), all_json)
    else:
        found = _local_files(pattern, all_json)
    found.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path))
    # Spark and Hadoop leave empty parts behind. If all files are empty, one is kept for its error message.
    return [file for file in found if file.size] or found[:1]


def _local_files(pattern: str | os.PathLike[str], all_json: bool) -> list[Location]:
    path = Path(os.path.expanduser(pattern))
    if os.path.isdir(path):
        found = _data_files([str(file) for file in path.rglob("*") if file.is_file()], str(path), all_json)
        problem = "the folder holds no data file"
    elif os.path.exists(path):
        found = [str(path)] if path.is_file() else []
        problem = "not a regular file; the data is read more than once, so save it to a file first"
    else:
        found = [str(Path(name)) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)]
        problem = "no file matches" if glob.has_magic(str(path)) else "no such file"
    files = []
    for name in found:
        with suppress(FileNotFoundError):  # Another program may have renamed or removed it just now.
            stamp = file_stamp(name)
            files.append(Location(name, name, os.path.getsize(name), root=str(path), stamp=stamp))
    if not files:
        raise DataError(f"{pattern}: {problem}")
    return files


def _data_files(paths: list[str], folder: str, all_json: bool) -> list[str]:
    """Return those of a folder's files that are not hidden, and are neither documentation nor metadata."""
    kept = []
    for path in paths:
        names = PurePath(path).relative_to(folder).parts
        if not any(map(_NOT_DATA.match, names)):
            kept.append(path)
    if all_json:
        return kept
    # Beside other files a .json is metadata. Alone, it is JSON Lines under the name that Spark gives them.
    return [path for path in kept if not path.endswith(".json")] or kept


def _remote_files(url: str, all_json: bool) -> list[Location]:
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    name = without_secrets(url)
    with _explained(name, url):
        filesystem, root = fsspec.url_to_fs(url)
        if isinstance(filesystem, LocalFileSystem):
            return _local_files(root, all_json)
        if url.startswith(_WEB):
            return [_web_file(filesystem, url)]
        filesystem.invalidate_cache()  # Files may have come since fsspec last listed the folder.
        if filesystem.isdir(root):
            details = filesystem.find(root, detail=True)
            paths = _data_files(list(details), root, all_json)
            problem = "the folder holds no data file"
        elif filesystem.isfile(root):
            info = filesystem.info(root)
            return [Location(name, root, info["size"], filesystem, root=root, stamp=_stamp(info), url=url)]
        else:
            details = filesystem.glob(root, detail=True)
            paths = [path for path in details if details[path]["type"] != "directory"]
            problem = "no file matches" if glob.has_magic(root) else "no such file"
        if not paths:
            raise DataError(f"{name}: {problem}")
        found = []
        for path in paths:
            size = details[path]["size"]
            stamp = _stamp(details[path])
            file_name = without_secrets(filesystem.unstrip_protocol(path))
            found.append(Location(file_name, path, size, filesystem, root=root, stamp=stamp, url=url))
        return found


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
    return Location(without_secrets(url), url, size, filesystem, root=url, url=url)


@contextmanager
def _explained(name: str, url: str) -> Iterator[None]:
    """Turn any error inside the block into a DataError about this file, without the URL's secrets."""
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
        raise DataError(f"{name}: cannot be read: {hide_secrets(str(reason), url)}") from None
