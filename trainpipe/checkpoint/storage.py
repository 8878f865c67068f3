"""Reads and writes files that are either local or behind a URL, such as s3://bucket/run.

A local path is a pathlib.Path. A URL becomes a UrlPath, which has the methods of a Path that an object store
can offer, and so has no rename. The functions at the end do the same thing for both kinds.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from batches.files.location import file_stamp, hide_secrets, is_url, secrets_of, without_secrets
from trainpipe.errors import describe

# pathlib joins the two slashes of a URL into one. A single letter before the colon is a Windows drive.
_MANGLED_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+):/")
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_LOCAL_URLS = ("file://", "local://")


@dataclass(frozen=True, order=True, repr=False)
class UrlPath:
    """A file or a folder in any of fsspec's file systems. Its text and its errors never have a password.

    Attributes:
        base: The URL up to its first name, such as "s3://bucket", with any password.
        parts: The names below that.
        query: What follows the names, from the question mark on. It may hold a token.
    """

    base: str
    parts: tuple[str, ...] = ()
    query: str = ""

    @classmethod
    def of(cls, url: str) -> UrlPath:
        """Split a URL. A password may hold slashes, so the names begin only after it."""
        start = url.rindex("://") + len("://")
        query = ""
        for secret in secrets_of(url):
            if secret.startswith("?"):
                query = secret
            else:
                start = max(start, url.index(secret) + len(secret))
        first, *names = url.removesuffix(query)[start:].split("/")
        return cls(url[:start] + first, tuple(filter(None, names)), query)

    @property
    def url(self) -> str:
        """The whole URL, with its secrets. It is for opening, and never for showing or storing."""
        return "/".join([self.base, *self.parts]) + self.query

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __repr__(self) -> str:
        return f"UrlPath({str(self)!r})"

    def __truediv__(self, name: str) -> UrlPath:
        return replace(self, parts=(*self.parts, *PurePosixPath(name).parts))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> UrlPath:
        return replace(self, parts=self.parts[:-1])

    def with_name(self, name: str) -> UrlPath:
        return self.parent / name

    def absolute(self) -> UrlPath:
        return self

    @contextmanager
    def located(self) -> Iterator[tuple[Any, str]]:
        """Give fsspec's file system and this path in it. Any error becomes an OSError without secrets."""
        import fsspec

        try:
            filesystem, path = fsspec.url_to_fs(self.url)
            # Other processes write here too, so a listing that fsspec remembers may be out of date.
            filesystem.invalidate_cache()
            yield filesystem, path
        except FileNotFoundError:
            raise FileNotFoundError(f"{self}: no such file or folder") from None
        except Exception as error:  # Each backend has exception classes of its own.
            raise OSError(f"{self}: {hide_secrets(describe(error), self.url)}") from None

    def exists(self) -> bool:
        with self.located() as (filesystem, path):
            # fsspec's own `exists` takes any failure, such as a lost connection, for a missing file.
            try:
                filesystem.info(path)
            except FileNotFoundError:
                return False
            return True

    def is_dir(self) -> bool:
        with suppress(FileNotFoundError), self.located() as (filesystem, path):
            return filesystem.info(path)["type"] == "directory"
        return False

    def iterdir(self) -> Iterator[UrlPath]:
        with self.located() as (filesystem, path):
            found = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
            found.discard(path.rstrip("/"))  # Some stores list the folder's own marker.
        return iter([self / entry.rpartition("/")[2] for entry in sorted(found)])

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Make the folder where the file system has folders. An object store cannot say if it was there."""
        with self.located() as (filesystem, path):
            # A store with buckets has no folders, and fsspec would make a new bucket of a mistyped name.
            last_url = self.base.rpartition("::")[2]  # fsspec chains URLs with "::".
            if last_url.partition("://")[0] not in _WITH_BUCKETS:
                filesystem.makedirs(path, exist_ok=True)

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[BinaryIO]:
        with self.located() as (filesystem, path), filesystem.open(path, mode) as file:
            yield file

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self.located() as (filesystem, path):
            return filesystem.cat_file(path, start=start, end=end)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self.located() as (filesystem, path):
                filesystem.rm_file(path)
        except FileNotFoundError:
            if not missing_ok:
                raise


AnyPath = Path | UrlPath
PathOrUrl = str | os.PathLike[str] | UrlPath


def as_path(name: PathOrUrl) -> AnyPath:
    """Return what the user has named as a Path if it is on this machine, and else as a UrlPath."""
    if isinstance(name, UrlPath):
        return name
    # A path class for object stores gives its URL as its text.
    text = str(name)
    if text.startswith(_LOCAL_URLS):
        return Path(text.partition("://")[2])
    if is_url(text):
        return UrlPath.of(text)
    if (mangled := _MANGLED_URL.match(text)) is not None:
        raise ValueError(
            f'a path that begins with "{mangled[0]}" is a URL that has lost a slash, as it does in '
            f'pathlib.Path; pass it as a string that begins with "{mangled[1]}://"'
        )
    return Path(name)


def size_of(path: AnyPath) -> int:
    """Return the file's size in bytes."""
    if isinstance(path, Path):
        return path.stat().st_size
    with path.located() as (filesystem, name):
        return filesystem.size(name)


def sizes_under(folder: AnyPath) -> dict[str, int]:
    """Return the size of every file in a folder and below it, by its name relative to the folder."""
    if isinstance(folder, Path):
        files = filter(Path.is_file, folder.rglob("*"))
        return {file.relative_to(folder).as_posix(): size_of(file) for file in files}
    with folder.located() as (filesystem, root):
        found = filesystem.find(root, detail=True)
    return {name.removeprefix(f"{root}/"): details["size"] for name, details in found.items()}


def read_into(path: AnyPath, start: int, buffer: Any) -> None:
    """Fill the buffer with the file's bytes from the offset `start` on."""
    target = memoryview(buffer).cast("B")
    if isinstance(path, Path):
        with path.open("rb") as file:
            file.seek(start)
            count = file.readinto(target)
    else:
        data = path.read_bytes(start, start + len(target))
        count = len(data)
        target[:count] = data
    if count != len(target):
        raise OSError(f"{path} ends before byte {start + len(target)}; is it truncated?")


@contextmanager
def writing(path: AnyPath) -> Iterator[BinaryIO]:
    """Open a file for writing. Once the block has ended, its bytes outlast a power cut."""
    with path.open("wb") as file:
        yield file
        if isinstance(path, Path):
            file.flush()
            os.fsync(file.fileno())
    sync_folder(path.parent)


@contextmanager
def writing_whole(path: AnyPath, writer: str = "") -> Iterator[BinaryIO]:
    """Open a file for an atomic write: it appears as the block ends, or not at all if that raises.

    Processes that may write the same file at once each give a `writer` name of their own.
    """
    if isinstance(path, UrlPath):
        # A store would publish a half-written object as it is closed, so the bytes wait on the local disk.
        with tempfile.NamedTemporaryFile(prefix="trainpipe-") as waiting:
            yield waiting.file  # type: ignore[misc]
            waiting.flush()
            upload(Path(waiting.name), path)
        return
    draft = path.with_name(f".writing-{writer}{path.name}")
    try:
        with writing(draft) as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_whole(path: AnyPath, data: bytes, writer: str = "") -> None:
    """Write a small file as `writing_whole` does. A store gets it in one request."""
    if isinstance(path, UrlPath):
        with path.located() as (filesystem, name):
            filesystem.pipe_file(name, data)
        return
    with writing_whole(path, writer) as file:
        file.write(data)


def download(path: UrlPath, local: Path) -> None:
    """Copy a file from behind a URL to this machine."""
    with path.located() as (filesystem, name):
        filesystem.get_file(name, str(local))


def upload(local: Path, path: UrlPath) -> None:
    """Copy a local file to a URL. On an object store it appears whole or not at all."""
    with path.located() as (filesystem, name):
        filesystem.put_file(str(local), name)


def stamp_of(path: AnyPath) -> str:
    """Return a text that changes whenever the file is written."""
    if isinstance(path, Path):
        return file_stamp(str(path))
    with path.located() as (filesystem, name):
        return file_stamp(name, filesystem)


def remove_tree(path: AnyPath) -> None:
    """Remove a folder with all that it holds, as far as that is possible. Another process may do so too."""
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
        return
    # fsspec's recursive `rm` would take a name such as run[1] for a glob, and remove what matches that.
    with suppress(OSError), path.located() as (filesystem, root):
        found = filesystem.find(root, withdirs=True, detail=True)
        for name in sorted(found, reverse=True):  # A folder comes after all that it holds.
            with suppress(OSError):
                if found[name]["type"] == "directory":
                    filesystem.rmdir(name)
                else:
                    filesystem.rm_file(name)


def sync_folder(folder: AnyPath) -> None:
    """Make the names in a local folder outlast a power cut."""
    if isinstance(folder, UrlPath):
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
