"""Separators longer than one character. pyarrow takes only one, so they are replaced before it parses."""

from __future__ import annotations

import re

from batches.errors import DataError, shown

SPACES = "  "  # stands for any run of spaces and tabs
_UNIT_SEPARATOR = "\x1f"
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " "}
_QUOTED = rb'(?<![^ \t\r\n])"(?:[^"\r\n]|"")*"'


def spelled_separator(given: str, what: str) -> str:
    """A shell makes a tab or a control character hard to type, so they have spellings: tab, \\x03."""
    unescaped = re.sub(r"\\x([0-7][0-9a-fA-F])", lambda code: chr(int(code[1], 16)), given)
    separator = _SPELLED.get(given, unescaped)
    if not separator or not separator.isascii() or re.search(r'["\r\n]|\w\w', separator):
        raise DataError(f"the {what} must be ASCII punctuation, 'tab' or like '\\x03', not {shown(given)}")
    return separator


def delimiter_of(separator: str) -> str:
    return separator if len(separator) == 1 else _UNIT_SEPARATOR


def with_delimiter(text: bytes, separator: str) -> bytes:
    """`text`, with as many lines, and `delimiter_of(separator)` between its cells."""
    delimiter = delimiter_of(separator).encode()
    if len(separator) == 1:
        return text
    if separator != SPACES:
        # Such files quote nothing, so a quote that opens a cell is part of its text.
        text = text.replace(separator.encode(), delimiter)
        return re.sub(rb'(?<![^\x1f\r\n])"[^\x1f\r\n]*', _quoted, text) if b'"' in text else text
    if b'"' in text:
        text = re.sub(rb"(%b)|[ \t]+" % _QUOTED, lambda found: found[1] or delimiter, text)
    else:
        text = text.translate(bytes.maketrans(b" \t", delimiter * 2))
        while delimiter * 2 in text:
            text = text.replace(delimiter * 2, delimiter)
    # Aligned columns leave spaces at both ends of a line.
    for end in (b"\n", b"\r"):
        text = text.replace(end + delimiter, end).replace(delimiter + end, end)
    return text.strip(delimiter)


def _quoted(found: re.Match[bytes]) -> bytes:
    cell = found[0]
    if re.fullmatch(rb'"(?:[^"]|"")*"', cell):
        return cell
    return b'"' + cell.replace(b'"', b'""') + b'"'
