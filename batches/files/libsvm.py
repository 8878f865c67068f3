"""Reads the sparse text formats libsvm (`1 4:0.24 14:0.64`) and libffm (`1 0:4:1 1:14:1`).

A libsvm line is a label and then `index:value` entries, and libffm puts a field's number before each entry.
The entries stay text here, in columns that are marked as lists of `id:weight` for later parsing.
"""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.errors import DataError, shown
from batches.files.lines import LineFile
from batches.files.location import Location
from batches.files.part import Declared
from batches.values.text import is_empty, mask, matches

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ENTRIES = {"libsvm": rf"(?:qid|\d+):{_NUMBER}", "libffm": rf"\d+:\d+:{_NUMBER}"}


def sparse_format(head: bytes) -> str | None:
    """Return "libsvm" or "libffm" if most of the file's first lines have that format, and else None.

    `head` is the beginning of the file.
    """
    lines = _rows(head[: 2**16])[:200]
    for name, entry in _ENTRIES.items():
        # Only each line's start is checked: the last may be cut short, and a mistake is reported later.
        fitting = matches(lines, rf"{_NUMBER}(?: {entry}(?: .*)?)?")
        with_entries = matches(lines, rf"{_NUMBER} {entry}(?: .*)?")
        if with_entries.any() and fitting.mean() > 0.8:
            return name
    return None


def _rows(block: bytes) -> pa.Array:
    """Return the lines that have a row, without comments, and with single spaces between their entries."""
    lines = pa.array(block.splitlines(), pa.binary())
    lines = pc.replace_substring_regex(lines, r"(?:#|//).*", "")
    lines = pc.replace_substring_regex(lines, r"[^\t -~]", "?").cast(pa.string())
    lines = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, r"[ \t][ \t]+|\t", " "))
    return lines.filter(~is_empty(lines))


class SparseFile(LineFile):
    """A libsvm file has the columns `label`, any `qid`, and `features`; libffm has `field_0` and so on."""

    def __init__(self, location: Location, head: bytes, format: str) -> None:
        self._format = format
        if format == "libffm":
            fields = sorted({int(field) for field in re.findall(rb"[ \t](\d+):\d+:", head)})
            if fields[-1] < 2 * len(fields):
                # These fields seem numbered without gaps, so a rare one counts even if the head lacks it.
                fields = list(range(min(fields[0], 1), fields[-1] + 1))
            lists = [f"field_{field}" for field in fields]
        else:
            lists = ["features"]
        query = ["qid"] if b"qid:" in head else []
        super().__init__(location, ["label", *query, *lists])
        self.declared = dict.fromkeys(
            lists, Declared("list", f"{format} features", separator=" ", weighted=True)
        )
        self.declared |= dict.fromkeys(query, Declared("categorical", f"{format} query"))

    def _parse(self, block: bytes, line: int) -> pa.Table:
        rows = _rows(block)
        well_formed = matches(rows, rf"\S+(?: {_ENTRIES[self._format]})*")
        if not well_formed.all():
            index = int(np.argmin(well_formed))
            form = "index:value" if self._format == "libsvm" else "field:index:value"
            problem = f"{shown(rows[index].as_py())} is not {self._format}: a label, then {form}"
            raise self._refusal(block, line, index, problem)
        parts = pc.extract_regex(rows, r"^(?P<label>\S+)(?: qid:(?P<qid>\S+))? ?(?P<features>.*)$")
        columns = {name: parts.field(name) for name in ("label", "qid", "features")}
        if self._format == "libffm":
            columns |= self._fields(columns["features"], block, line)
        return pa.table(columns).select(self.names)

    def _fields(self, features: pa.Array, block: bytes, line: int) -> dict[str, pa.Array]:
        """Sort each row's libffm entries into a column for each field."""
        lists = pc.split_pattern(features, " ")
        filled = ~is_empty(lists.flatten())
        row_of = pc.list_parent_indices(lists).to_numpy()[filled]
        entries = pc.extract_regex(lists.flatten().filter(filled), r"^0*(?P<field>\d+):(?P<pair>.*)$")
        known = pa.array([name.removeprefix("field_") for name in self.names[1:]])
        field_of = pc.index_in(entries.field("field"), known)
        if field_of.null_count:
            index = int(np.argmax(mask(field_of.is_null())))
            field = entries.field("field")[index].as_py()
            problem = f"field {field} is not among those at the top of the file; move this line up"
            raise self._refusal(block, line, int(row_of[index]), problem)
        columns = {}
        field_of = field_of.to_numpy()
        for position, name in enumerate(self.names[1:]):
            in_field = field_of == position
            offsets = np.searchsorted(row_of[in_field], np.arange(len(features) + 1)).astype(np.int32)
            pairs_by_row = pa.ListArray.from_arrays(offsets, entries.field("pair").filter(in_field))
            columns[name] = pc.binary_join(pairs_by_row, " ")
        return columns

    def _refusal(self, block: bytes, line: int, index: int, problem: str) -> DataError:
        """Return the error for the row at `index` of a block that starts at this line."""
        return DataError(f"{self.name}, line {line + self._lines_before_row(block, index)}: {problem}")
