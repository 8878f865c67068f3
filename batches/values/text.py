"""Turns any Arrow column into plain values or text, and has the helpers that the parsers share.

A typed column becomes the text that a CSV file of the same data would have, so all formats are read alike.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.errors import BadValue

# These words stand for a missing number or date. In a column of ids, NA is an id like any other.
_MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?"])
HIVE_NULL = "\\N"  # Hive and MySQL write a null so. It stands for a missing id too.


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column as one array, with no dictionary or extension type around its values."""
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks == 1:
            column = column.chunk(0)
        else:
            column = column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    return column


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_null(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def to_text(values: pa.Array) -> pa.Array:
    """Return the values as a CSV file would have them: as trimmed text, with "" for a missing one."""
    if pa.types.is_nested(values.type):
        raise BadValue(int(np.argmax(mask(values.is_valid()))), "is not a single value")
    if is_bytes(values.type):
        return _bytes_to_text(values)
    if pa.types.is_floating(values.type):
        return _floats_to_text(values)
    text = values.cast(pa.string())
    if text.null_count:
        text = text.fill_null("")
    if is_text(values.type) and _may_be_padded(text):
        return pc.utf8_trim_whitespace(text)
    return text


def _floats_to_text(values: pa.Array) -> pa.Array:
    """Return floats as text, with 7.0 as 7. pandas turns whole ids into floats as soon as one is missing."""
    numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
    digits = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(np.isnan(numbers), "", pc.if_else(whole, digits, values.cast(pa.string())))


def _bytes_to_text(values: pa.Array) -> pa.Array:
    """Return printable bytes as the text that they spell, and others, such as UUIDs, in hexadecimal."""
    raw = values.cast(pa.binary()).fill_null(b"")
    offsets, data = buffers(raw)
    digits = pa.py_buffer(data.tobytes().hex().encode())
    hexadecimal = pa.StringArray.from_buffers(len(raw), pa.py_buffer(offsets * 2), digits)
    printable = pc.match_substring_regex(raw, r"^[ -~]*$")
    return pc.if_else(printable, raw, hexadecimal.cast(pa.binary())).cast(pa.string())


def buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of each string, counted from 0 and followed by the end, and all their bytes."""
    _, offsets, data = text.buffers()
    if not len(text) or data is None:
        return np.zeros(len(text) + 1, np.int32), np.zeros(0, np.uint8)
    starts = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return starts - starts[0], np.frombuffer(data, np.uint8)[starts[0] : starts[-1]]


def _may_be_padded(text: pa.Array) -> bool:
    """Return whether the text has any space, control character or byte beyond ASCII, and may need a trim."""
    # One pass over the bytes is several times cheaper than trimming. Bytes beyond ASCII are negative here.
    data = buffers(text)[1]
    return bool(len(data)) and data.view(np.int8).min() <= ord(" ")


def holds(text: pa.Array, characters: bytes) -> bool:
    """Return whether any of these ASCII characters occurs anywhere in the column."""
    data = buffers(text)[1]
    return any((data == character).any() for character in characters)


def mask(flags: pa.Array) -> np.ndarray:
    """Return Arrow booleans as a NumPy mask, in which a null is False."""
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the values that the pattern matches whole."""
    return mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def is_missing(text: pa.Array) -> np.ndarray:
    """Return a mask of the values that are empty, or a word for a missing value such as NA or null."""
    return mask(pc.is_in(pc.ascii_lower(text), _MISSING))


def is_empty(text: pa.Array) -> np.ndarray:
    return np.diff(buffers(text)[0]) == 0


def mostly(flags: np.ndarray) -> bool:
    """Return whether so nearly all flags are set that the other values are mistakes, and not another kind."""
    return bool(len(flags) and (flags.mean() >= 0.9 or (len(flags) > 3 and (~flags).sum() == 1)))


def refuse(bad: np.ndarray, problem: str) -> None:
    """Raise a BadValue for the first value in the mask, if there is one. `problem` completes its message."""
    if bad.any():
        raise BadValue(int(np.argmax(bad)), problem)
