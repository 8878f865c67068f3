"""Detects a file's format from its content, and opens the file with the reader for that format.

For a format that is not supported, the error names the format and says what to do.
"""

from __future__ import annotations

import re
from collections import Counter

from batches.errors import DataError, shown
from batches.files.columnar import FeatherFile, OrcFile, ParquetFile
from batches.files.dialect import sniff
from batches.files.jsonl import JsonLinesFile
from batches.files.libsvm import SparseFile, sparse_format
from batches.files.lines import read_head
from batches.files.location import Location
from batches.files.part import Part
from batches.files.sequences import SEQUENCES, SequenceFile, holds_sequences
from batches.files.stream import SAVE_AS_TABLE, read_blocks, read_undecoded
from batches.files.text import TextFile

# These are the formats' first bytes. A CSV header may begin with the same letters, but no binary bytes follow
# them there.
_COLUMNAR = {
    rb"PAR1(?![\w ]*[,;|\t])": ParquetFile,
    rb"(?s)ORC.{0,4}[\x00-\x08\x0e-\x1f]": OrcFile,
    rb"ARROW1\x00": FeatherFile,
}

# By a pattern for the start of the content: what the file is, and what to do.
_NOT_READ = {
    rb"\x93NUMPY": f"a NumPy array; {SAVE_AS_TABLE}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which could run code; {SAVE_AS_TABLE}",
    rb"\x89HDF": f"an HDF5 file; {SAVE_AS_TABLE}",
    rb"Obj\x01": f"an Avro file; {SAVE_AS_TABLE}",
    rb"SQLite format 3": "an SQLite database; export the table as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Office file; save it as CSV",
    rb"FEA1\x00": "Feather of version 1; write it again with today's pyarrow",
    rb"\xff\xff\xff\xff": "an Arrow stream; save it as Feather or Parquet",
    rb"PAR1\x15|ARROW1\x00": "a compressed Parquet or Feather file; unpack it",
    rb"(?s).{257}ustar(?:  )?\x00": "a tar archive; unpack it and name the folder",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive; unpack it and name the folder",
    rb"(?s).{3}\x00{5}.{4}\x0a": f"a TFRecord file; {SAVE_AS_TABLE}",
    rb"%PDF-|\x89PNG|\xff\xd8\xff": "a document or a picture; give the table that it shows as CSV",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    rb"(?i)\s*<(?:!doctype|html|\?xml)": "a web page or XML; give the data itself, as CSV or Parquet",
    rb"\s*\[\s*\{|\s*\{\s*[\r\n]|\s*\{[^\r\n]*?:\s*\[\s*[\r\n]": (
        'one JSON document; write JSON Lines, an object on each line: `jq -c ".[]"` does that'
    ),
    rb"(?i)(?:\s*%.*\n)*\s*@relation": "a Weka ARFF file; keep the lines below @data, under a header",
    rb"-?[\d.]+ (?:[^|,;\t\r\n]* )?\|\w* [^|\s]": "Vowpal Wabbit input; convert it to libsvm or CSV",
    rb"(?:\D.*\n)?\d+\tU\d+\t[^\t]*\t[^\t]*\tN\d+-[01][ \r\n]": (
        "a MIND behaviors file, with many impressions on a line; "
        "write a row for each, with N25-1 as the item N25 and the label 1"
    ),
}


def open_part(location: Location, separator: str | None) -> Part:
    """Open one file with the reader for its format. `separator` is the one that the user gave, if any."""
    start = location.read(0, 8)
    for pattern, columnar in _COLUMNAR.items():
        if re.match(pattern, start):
            return columnar(location)
    _refuse_other_formats(location, separator_given=separator is not None)
    head = read_head(location)
    if separator is None and re.match(rb'(?:\s*(?:#|//).*\n)*\s*\{\s*"', head):
        return JsonLinesFile(location)
    if separator is None and (sparse := sparse_format(head)):
        return SparseFile(location, head, sparse)
    if separator == SEQUENCES or (separator is None and holds_sequences(head)):
        return SequenceFile(location)
    return TextFile(location, sniff(head, location.name, separator))


def _refuse_other_formats(location: Location, separator_given: bool) -> None:
    # Signatures are looked for before decoding too, because a small binary file can pass for UTF-16.
    undecoded = read_undecoded(location, 2**14)
    for pattern, advice in _NOT_READ.items():
        if b"\x00" in undecoded[:1024] and re.match(pattern, undecoded):
            raise DataError(f"{location}: this looks like {advice}")
    blocks = read_blocks(location, 2**14)
    start = next(blocks, b"")
    blocks.close()
    binary = b"\x00" in start[:1024]
    for pattern, advice in _NOT_READ.items():
        # Text that only looks like another format can be read by naming its separator.
        if re.match(pattern, start) and (binary or not separator_given):
            raise DataError(f"{location}: this looks like {advice}")
    if binary and re.search(rb"[\x00-\x08\x0e-\x1a]{2}", start[:1024]):
        raise DataError(f"{location}: this is neither text nor Parquet, ORC or Feather; {SAVE_AS_TABLE}")


def one_column_advice(part: Part) -> str | None:
    """Return advice for a text file in which no separator was found, based on what it looks like."""
    if not isinstance(part, TextFile) or len(part.names) > 1:
        return None
    lines = [line.strip() for line in read_head(part.location).decode(errors="replace").splitlines()]
    lines = list(filter(None, lines))[:200]
    opening = f"{part.name}: this reads as one column, with lines like {shown(lines[-1])}"
    if all(line[0] == line[-1] == '"' and re.search(r"[,;\t|]", line) for line in lines):
        return f"{opening}; each whole line is in quotes, so save it again without them"
    lines_with_symbol = Counter(
        symbol for line in lines for symbol in set(re.findall(r"[^\w\s.\"'-]+|\t", line))
    )
    for symbol, count in lines_with_symbol.most_common(1):
        if count >= 0.9 * len(lines):
            return f"{opening}; if {shown(symbol)} separates the columns, add --separator {shown(symbol)}"
    if sum(" " in line for line in lines) > len(lines) / 2:
        advice = "write a row for each event, with commas between cells"
        return f"{opening}; it looks like lists or prose, so {advice}"
    return f"{opening}; a log needs a label and a feature, so name the --separator or add the other columns"
