"""The checksums of a checkpoint's files.

A file is divided into pieces, such as its header and each of its tensors, so that a reader can verify just
what it needs. The checkpoint's manifest.json lists the offset at which each piece ends, and its CRC-32:
[end, crc, end, crc]. Before format version 3, a file was a single piece.
"""

from __future__ import annotations

import bisect
import zlib
from collections.abc import Sequence
from typing import Any

from trainpipe.checkpoint.storage import AnyPath, read_into, size_of

_CHUNK_BYTES = 1 << 23


class CheckedFile:
    """A file with the checksums that its manifest lists. A mismatch raises ValueError."""

    def __init__(self, path: AnyPath, checksums: Sequence[int]) -> None:
        self._path = path
        self._name = f"{path.parent.name}/{path.name}"
        self._bounds = [0, *checksums[::2]]
        self._crcs = checksums[1::2]
        self._verified: set[int] = set()
        require_size(self._name, size_of(path), checksums)

    def verify(self) -> None:
        """Check the whole file."""
        buffer = memoryview(bytearray(min(_CHUNK_BYTES, self._bounds[-1])))
        piece = crc = 0
        # One request to an object store serves many small pieces.
        for start in range(0, self._bounds[-1], _CHUNK_BYTES):
            end = min(start + _CHUNK_BYTES, self._bounds[-1])
            read_into(self._path, start, buffer[: end - start])
            position = start
            while position < end:
                stop = min(end, self._bounds[piece + 1])
                crc = zlib.crc32(buffer[position - start : stop - start], crc)
                position = stop
                if position == self._bounds[piece + 1]:
                    self._require_crc(piece, crc)
                    piece += 1
                    crc = 0

    def read_into(self, start: int, buffer: Any) -> None:
        """Fill the buffer with verified bytes.

        If those are exactly one piece, nothing else is read. Otherwise the whole file is checked, once.
        """
        target = memoryview(buffer).cast("B")
        piece = bisect.bisect_right(self._bounds, start) - 1
        is_whole_piece = self._bounds[piece : piece + 2] == [start, start + len(target)]
        if not is_whole_piece and len(self._verified) < len(self._crcs):
            self.verify()
        for offset in range(0, len(target), _CHUNK_BYTES):
            read_into(self._path, start + offset, target[offset : offset + _CHUNK_BYTES])
        if is_whole_piece:
            self._require_crc(piece, zlib.crc32(target))

    def _require_crc(self, piece: int, crc: int) -> None:
        if crc != self._crcs[piece]:
            raise ValueError(f"{self._name} does not match its checksum")
        self._verified.add(piece)


def require_size(name: str, size: int, checksums: Sequence[int]) -> None:
    """Raise ValueError unless the file of this name and size ends where its last piece does."""
    last_end = checksums[-2]
    if size != last_end:
        raise ValueError(f"{name} has {size} bytes instead of {last_end}; is it truncated?")
