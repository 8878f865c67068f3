"""Turns ids into 64-bit hashes of their text, by which vocabularies and hashed tables know them.

An id is its text: the integer 196 in a Parquet file and `196` in a CSV file are one id, `0196` is another.
Saved runs hold these hashes, so the function must never change within a version of the schema format.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.values.text import buffers, holds, to_text

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Entry n is the mask of a word's first n bytes.
_KEEP_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
MISSING = np.uint64(0)  # This is the hash of the empty text.


class Salt:
    """A salt for each use of `row_keys`, so that their random choices are independent.

    Splits and saved positions depend on the numbers, so none may change. `trainpipe` takes 9 and 10, to
    measure the importance of columns.
    """

    VALIDATION_ROWS = 0
    FITTED_SAMPLE = 1
    DISTINCT_NUMBERS = 2
    ORDER_IN_WINDOW = 3
    ORDER_IN_RUN = 4
    ORDER_OF_WINDOWS = 5
    TEST_ROWS = 6
    SPLIT_OF_GROUPS = 7
    SAMPLE_OF_TIMES = 8
    ORDER_OF_USERS = 11
    ORDER_OF_SEQUENCES = 12
    NEGATIVES = 13
    SAMPLE_OF_QUERIES = 14
    ITEM_HASHES = 15
    HIDDEN_IDS = 16
    ORDER_IN_BASKET = 17
    SPLIT_OF_USERS = 19


def mix(bits: np.ndarray) -> np.ndarray:
    """Scramble each uint64, one to one, with the finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def row_keys(rows: np.ndarray, *salts: int) -> np.ndarray:
    """Return a pseudo-random uint64 for each row number. Other `salts` give independent keys.

    A key depends only on its number and the salts, so it is the same on every rank and in every chunk.
    """
    salt = np.random.SeedSequence([salt % 2**64 for salt in salts]).generate_state(1, np.uint64)
    return mix(rows.astype(np.uint64) * _GOLDEN + salt)


def hash_text(text: pa.Array) -> np.ndarray:
    """Return the 64-bit hash of each string.

    It is `mix(length * G + sum(mix(word + position * G)))`, over the string's 8-byte little-endian words with
    positions from 0. G is the golden ratio constant.
    """
    offsets, data = buffers(text)
    lengths = np.diff(offsets)
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    # With a stride of one byte, entry i is the 8-byte word that starts at byte i.
    word_at = np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))
    if lengths.max(initial=0) <= 8:
        total = mix(word_at[offsets[:-1]] & _KEEP_BYTES[lengths])
    else:
        counts = np.maximum((lengths + 7) // 8, 1)
        firsts = np.cumsum(counts) - counts
        position = np.arange(counts.sum()) - np.repeat(firsts, counts)
        left = np.minimum(np.repeat(lengths, counts) - 8 * position, 8)
        words = word_at[np.repeat(offsets[:-1], counts) + 8 * position] & _KEEP_BYTES[left]
        total = np.add.reduceat(mix(words + position.astype(np.uint64) * _GOLDEN), firsts)
    return mix(total + lengths.astype(np.uint64) * _GOLDEN)


def id_text(values: pa.Array, form: str, null: str = "") -> pa.Array:
    """Return each id as the text that identifies it. The text `null` is a missing id, as an empty cell is.

    `form` says which spellings are one id. Under "integer" those are 7.0 and 7, and under "boolean" TRUE, yes
    and 1. Under "integer" and "text", a no-break space is a space. Schemas before version 3 have "" in place
    of "text".
    """
    text = to_text(values)
    if null and holds(text, null[:1].encode()):
        text = pc.if_else(pc.equal(text, null), "", text)
    if form == "boolean":
        text = pc.replace_substring_regex(text, r"^(?i:true|yes|1)$", "true")
        return pc.replace_substring_regex(text, r"^(?i:false|no|0)$", "false")
    if form == "integer" and holds(text, b".,"):
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0{1,2}$", r"\1")
    if buffers(text)[1].max(initial=0) <= 127:  # All of it is ASCII.
        return text
    if form:
        text = with_plain_spaces(text)
    # macOS and some exports write é as two code points.
    return pc.utf8_normalize(text, "NFC")


def with_plain_spaces(text: pa.Array) -> pa.Array:
    """Replace no-break spaces, which text that was copied from a web page has in place of ordinary ones."""
    return pc.replace_substring_regex(text, "[\u00a0\u2007\u202f]", " ")


def to_ids(values: pa.Array, form: str = "", null: str = "") -> np.ndarray:
    """Return the hash of each value's `id_text`."""
    return hash_text(id_text(values, form, null))
