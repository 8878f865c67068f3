"""Reads text files with a user and then that user's items on each line, as in research data sets."""

from __future__ import annotations

import re
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.files.lines import LineFile, holds_a_row
from batches.files.location import Location

USER = "user_id"
ITEM = "item_id"
SEQUENCES = "sequences"  # As the separator, it says that a file has this layout.
_LINES = 200


def holds_sequences(head: bytes) -> bool:
    """Return whether the first lines are runs of ids that differ in length, each after a different user.

    Every id must have a digit, which tells the lines from prose and from a table with a header.
    """
    lines = list(filter(holds_a_row, head.splitlines()))[:_LINES]
    # The pattern is ids with a digit each, between spaces, tabs or commas.
    if not all(re.fullmatch(rb"(?:[ \t,]*+(?=[^ \t,]*\d)[\w-]++)++[ \t,]*", line) for line in lines):
        return False
    if any(b",," in line.rstrip(b", \t") for line in lines):
        return False  # A table with empty cells has these.
    rows = [_words(line) for line in lines]
    _, counts = np.unique([len(row) for row in rows], return_counts=True)
    # A table with a few broken rows is no such file. Its reader says which rows they are.
    ragged = len(counts) > 1 and counts.max() < 0.9 * len(rows)
    return ragged and len({row[0] for row in rows}) == len(rows)


def _words(line: bytes) -> list[bytes]:
    return line.replace(b",", b" ").split()


class SequenceFile(LineFile):
    """A file of sequences, which gives a row of `user_id` and `item_id` for each item, in order."""

    def __init__(self, location: Location) -> None:
        super().__init__(location, [USER, ITEM])

    def _each_line_is_a_row(self, lines: pa.Array, text: bytes) -> bool:
        return False

    def _parse(self, block: bytes, line: int) -> pa.Table:
        rows = filter(holds_a_row, block.replace(b",", b" ").splitlines())
        lines = pa.array(rows, pa.binary()).cast(pa.string())
        words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(lines))
        items = pc.list_slice(words, 1)
        users = pc.list_element(words, 0).take(pc.list_parent_indices(items))
        return pa.table({USER: users, ITEM: items.flatten()})

    def _lines_before_row(self, block: bytes, index: int) -> int:
        ends = accumulate(len(_words(line)) - 1 if holds_a_row(line) else 0 for line in block.splitlines())
        return next(number for number, end in enumerate(ends) if end > index)
