"""A text file's bytes: decompressed, and in UTF-8 however they were saved."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from batches.errors import DataError
from batches.files.location import Location

BLOCK_BYTES = 4 * 2**20
SAVE_AS_TABLE = "save its columns as Parquet or CSV, with pandas for example"

_ZIP = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 9)},
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
    b"\x04\x22\x4d\x18": lambda file: pa.input_stream(file, compression="lz4"),
}
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_blocks(path: Location, size: int | None = None) -> Generator[bytes, None, None]:
    """The content in pieces, without a byte-order mark. UTF-16 and UTF-32 come out as UTF-8."""
    size = size or BLOCK_BYTES
    try:
        with ExitStack() as stack:
            stream = _open(path, stack)
            block = stream.read(max(size, 256))
            wide = _wide_encoding(block)
            decoder = codecs.getincrementaldecoder(wide)() if wide else None
            block = block.removeprefix(codecs.BOM_UTF8)
            while block:
                yield decoder.decode(block).encode() if decoder else block
                block = stream.read(size)
            if decoder:
                decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise DataError(f"{path}: its {wide} text is damaged ({error}); save it again as UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def start_of_plain_text(path: Location) -> int | None:
    """Where in the file the bytes of `read_blocks` begin, if they are stored as they come out."""
    start = path.read(0, 256)
    if start.startswith((_ZIP, *_DECOMPRESSORS)) or _wide_encoding(start):
        return None
    return len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0


def _open(path: Location, stack: ExitStack) -> Any:
    file = stack.enter_context(path.open())
    start = file.read(8)
    file.seek(0)
    if start.startswith(_ZIP):
        archive = stack.enter_context(zipfile.ZipFile(file))
        return stack.enter_context(archive.open(_only_member(archive, path)))
    for magic, opener in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return stack.enter_context(opener(file))
    return file


def _only_member(archive: zipfile.ZipFile, path: Location) -> str:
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


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in its separators and digits: every other byte is zero.
    even, odd = start[0:256:2].count(0), start[1:256:2].count(0)
    if max(even, odd) > len(start[:256]) / 4 and min(even, odd) * 8 <= max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def count_lines(text: bytes) -> int:
    """Line ends of any style."""
    lines = text.count(b"\n")
    return lines + text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else lines


class EncodingCheck:
    """Checks whole lines in order. The first character beyond ASCII, however late, settles the encoding."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._encoding: str | None = None

    def __call__(self, block: bytes, first_line: int) -> str | None:
        """The block's encoding; None for ASCII."""
        if block.isascii():
            return None
        try:
            block.decode(self._encoding or "utf-8")
        except UnicodeDecodeError as error:
            if self._encoding is None and block[: error.start].isascii():
                self._encoding = "cp1252"
                return self(block, first_line)
            line = first_line + count_lines(block[: error.start])
            expected = "Windows-1252" if self._encoding == "cp1252" else "UTF-8, as the text before it is"
            raise DataError(
                f"{self._name}, line {line}: byte 0x{block[error.start]:02x} is not {expected}; "
                "save the file again as UTF-8"
            ) from None
        self._encoding = self._encoding or "utf-8"
        return self._encoding
