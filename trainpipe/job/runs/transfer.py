"""Lets code that reads and writes local files work on a folder behind a URL, by way of a temporary folder.

For a local path each function here hands out that path itself, so nothing is copied.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from batches.errors import DataError
from batches.files.location import Location, find_files
from trainpipe.checkpoint.storage import AnyPath, UrlPath, download, upload
from trainpipe.job.planning.settings import JobError


@contextmanager
def downloaded(folder: AnyPath, names: Iterable[str]) -> Iterator[Path]:
    """Give a local folder with those of the named files that `folder` has."""
    if isinstance(folder, Path):
        yield folder
        return
    with _standing_in_for(folder) as local:
        for name in names:
            with suppress(FileNotFoundError):  # The reader knows whether it can do without the file.
                download(folder / name, local / name)
        yield local


@contextmanager
def uploading(folder: AnyPath) -> Iterator[Path]:
    """Give a local folder to write files into. They are in `folder` once the block has ended."""
    if isinstance(folder, Path):
        yield folder
        return
    with _standing_in_for(folder) as local:
        yield local
        folder.mkdir()
        for file in sorted(local.iterdir()):
            upload(file, folder / file.name)


@contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Give a local name to write to. It becomes `path` once complete, so a kill leaves no half file there."""
    with uploading(path.parent) as folder:
        partial = folder / f".{path.name}.partial"
        try:
            yield partial
            os.replace(partial, folder / path.name)
        finally:
            partial.unlink(missing_ok=True)


def check_destination(out: AnyPath, suffixes: Sequence[str]) -> str:
    """Return the suffix of a file that is to be written, which must be one of these, in lower case."""
    suffix = PurePath(out.name).suffix.lower()
    if suffix not in suffixes:
        choices = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise JobError(f"{out}: the name must end in {choices}")
    if isinstance(out, Path) and not out.parent.is_dir():
        raise JobError(f"{out.parent}: no such folder")
    return suffix


def is_among(out: AnyPath, files: Iterable[Location]) -> bool:
    """Return whether `out` is one of these files, under whatever name."""
    if not out.exists() or out.is_dir():
        return False
    (existing,) = find_files(full_name(out))
    return existing.identity in {file.identity for file in files}


def full_name(path: AnyPath) -> str:
    """Return the text by which the path can be opened. It may hold a password, so it must not be shown."""
    if isinstance(path, UrlPath):
        return path.url
    return str(path)


@contextmanager
def _standing_in_for(folder: UrlPath) -> Iterator[Path]:
    """Give a temporary folder. An error that names a file in it names the file behind the URL instead."""
    with tempfile.TemporaryDirectory(prefix="trainpipe-") as local:
        try:
            yield Path(local)
        except (DataError, JobError) as error:
            raise type(error)(str(error).replace(local, str(folder))) from None
