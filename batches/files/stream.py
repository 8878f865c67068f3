"""Turns a text file, however it was compressed and encoded, into blocks of bytes that the parsers can read.

Libraries do the work: `filetype` names the compression, fsspec opens it, and `chardet` names the encoding.
`lines.py` then cuts the blocks into whole rows.
"""

from __future__ import annotations

import codecs
import re
import zipfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import chardet
import filetype
import fsspec.compression
import fsspec.utils

from batches.errors import DataError
from batches.files.location import Location

BLOCK_BYTES = 4 * 2**20
SAVE_AS_TABLE = "save its columns as Parquet or CSV, with pandas for example"

# The libraries see this much of a file's start.
_SAMPLE_BYTES = 256
# These encodings write separators and line ends as ASCII does, so a file can be cut into rows undecoded.
_ASCII_COMPATIBLE = ("utf-8", "cp1252")
# These do not, so their files are converted to UTF-8 as they are read.
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")


def read_blocks(path: Location, size: int | None = None) -> Generator[bytes, None, None]:
    """Yield the file's decompressed content in blocks of about `size` bytes, without a byte-order mark.

    UTF-16 and UTF-32 come out as UTF-8. Other text comes out as it is stored, for `EncodingCheck` to check.
    """
    size = size or BLOCK_BYTES
    with _decompressed(path) as stream:
        first_block = stream.read(max(size, _SAMPLE_BYTES))
        later_blocks = iter(partial(stream.read, size), b"")
        blocks = chain([first_block.removeprefix(codecs.BOM_UTF8)], later_blocks)
        encoding = _encoding_of(first_block[:_SAMPLE_BYTES], _ASCII_COMPATIBLE + _WIDE)
        if encoding not in _WIDE:
            yield from blocks
            return
        try:
            for text in codecs.iterdecode(blocks, encoding):
                yield text.encode()
        except UnicodeError as error:
            problem = f"its {encoding} text is damaged ({error}); save it again as UTF-8"
            raise DataError(f"{path}: {problem}") from None


def read_undecoded(path: Location, size: int) -> bytes:
    """Return the first `size` bytes of the decompressed content, where a binary format is recognised."""
    with _decompressed(path) as stream:
        return stream.read(size)


def start_of_plain_text(path: Location) -> int | None:
    """Return the offset in the file at which the bytes of `read_blocks` begin, so that a reader can seek.

    The result is None if the file is compressed or converted, as it can then only be read from its start.
    """
    sample = path.read(0, _SAMPLE_BYTES)
    if _compression_of(sample) or _encoding_of(sample, _ASCII_COMPATIBLE + _WIDE) in _WIDE:
        return None
    return len(sample) - len(sample.removeprefix(codecs.BOM_UTF8))


def _compression_of(sample: bytes) -> str | None:
    """Return fsspec's name for the compression of a file that starts so, or None if it has none."""
    file_type = filetype.archive_match(sample)
    return file_type and fsspec.utils.compressions.get(file_type.extension)


def _encoding_of(sample: bytes, candidates: tuple[str, ...]) -> str:
    """Return the one of the `candidates` that the sample is written in. Binary data gets the first."""
    found = chardet.detect(sample, include_encodings=candidates, compat_names=False)
    return found["encoding"] or candidates[0]


@contextmanager
def _decompressed(path: Location) -> Iterator[Any]:
    """Open the file for reading its decompressed bytes. A failure to read becomes a DataError."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open())
            compression = _compression_of(file.read(_SAMPLE_BYTES))
            file.seek(0)
            if compression == "zip":
                # fsspec would read the first member of any archive, and pass over the others in silence.
                archive = stack.enter_context(zipfile.ZipFile(file))
                stream = archive.open(_only_member(archive, path))
            else:
                stream = fsspec.compression.compr[compression](file, mode="rb")
            yield stack.enter_context(stream)
    except DataError:
        raise
    except Exception as error:  # Each decompressor and each file system has exception classes of its own.
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot be read: {reason}") from None


def _only_member(archive: zipfile.ZipFile, path: Location) -> str:
    """Return the name of the archive's one file. Other formats that are zip archives are refused by name."""
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError(f"{path}: this is a spreadsheet or a document; save it as CSV")
    if names and all(name.endswith(".npy") for name in names):
        raise DataError(f"{path}: this looks like NumPy arrays (.npz); {SAVE_AS_TABLE}")
    if any(name.endswith("/data.pkl") for name in names):
        raise DataError(f"{path}: this looks like tensors from torch.save; {SAVE_AS_TABLE}")
    if len(names) != 1:
        raise DataError(f"{path}: the archive holds {len(names)} files; unpack it and name the folder")
    return names[0]


def count_lines(text: bytes) -> int:
    """Count the line ends in `text`, whether they are LF, CRLF or CR."""
    line_feeds = text.count(b"\n")
    if b"\r" not in text:
        return line_feeds
    return line_feeds + text.count(b"\r") - text.count(b"\r\n")


class EncodingCheck:
    """Checks that one file keeps to one encoding. It is called on the file's blocks of whole lines, in order.

    The first characters beyond ASCII settle the encoding, however late in the file they come.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._encoding: str | None = None

    def __call__(self, block: bytes, first_line: int) -> str | None:
        """Return the block's encoding, or None if it is ASCII. A byte that does not fit is a DataError."""
        if block.isascii():
            return None
        if self._encoding is None:
            # Given the whole block, chardet would take UTF-8 with one damaged byte for Windows-1252, and
            # every other accent would be misread. The line end tells it that the sample was not cut short.
            characters = next(_BEYOND_ASCII.finditer(block)).group()
            self._encoding = _encoding_of(characters + b"\n", _ASCII_COMPATIBLE)
        try:
            block.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = first_line + count_lines(block[: error.start])
            expected = "Windows-1252" if self._encoding == "cp1252" else "UTF-8, as the text before it is"
            raise DataError(
                f"{self._name}, line {line}: byte 0x{block[error.start]:02x} is not {expected}; "
                "save the file again as UTF-8"
            ) from None
        return self._encoding
