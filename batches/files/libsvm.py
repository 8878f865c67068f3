"""libsvm (`1 4:0.24 14:0.64`) and libffm (`1 0:4:1 1:14:1`), as a label and lists of `id:weight`."""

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
    """The name of the format that most of the file's first lines have, if any."""
    lines = _rows(head[: 2**16])[:200]
    for name, entry in _ENTRIES.items():
        # Only the start of each line: the last one may be cut short, and a mistake is reported later.
        fitting = matches(lines, rf"{_NUMBER}(?: {entry}(?: .*)?)?")
        if len(lines) and fitting.mean() > 0.8 and matches(lines, rf"{_NUMBER} {entry}(?: .*)?").any():
            return name
    return None


def _rows(block: bytes) -> pa.Array:
    """The lines that hold a row, without comments, and with single spaces."""
    lines = pa.array(block.splitlines(), pa.binary())
    lines = pc.replace_substring_regex(lines, r"(?:#|//).*", "")
    lines = pc.replace_substring_regex(lines, r"[^\t -~]", "?").cast(pa.string())
    lines = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, r"[ \t][ \t]+|\t", " "))
    return lines.filter(~is_empty(lines))


class SparseFile(LineFile):
    """libsvm gives `label`, any `qid`, and `features`. libffm gives `label`, `field_0` and so on."""

    def __init__(self, location: Location, head: bytes, format: str) -> None:
        self._format = format
        if format == "libffm":
            fields = sorted({int(field) for field in re.findall(rb"[ \t](\d+):\d+:", head)})
            # Fields are numbered without gaps, so a rare one counts even if the top of the file lacks it.
            gapless = range(min(fields[0], 1), fields[-1] + 1) if fields[-1] < 2 * len(fields) else fields
            lists = [f"field_{field}" for field in gapless]
        else:
            lists = ["features"]
        query = ["qid"] if b"qid:" in head else []
        super().__init__(location, ["label", *query, *lists])
        self.declared = dict.fromkeys(lists, Declared("list", f"{format} features", " ", weighted=True))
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
        columns, field_of = {}, field_of.to_numpy()
        for position, name in enumerate(self.names[1:]):
            own = field_of == position
            offsets = np.searchsorted(row_of[own], np.arange(len(features) + 1)).astype(np.int32)
            columns[name] = pc.binary_join(
                pa.ListArray.from_arrays(offsets, entries.field("pair").filter(own)), " "
            )
        return columns

    def _refusal(self, block: bytes, line: int, index: int, problem: str) -> DataError:
        return DataError(f"{self.name}, line {line + self._lines_before_row(block, index)}: {problem}")
