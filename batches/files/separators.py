"""Handles the separators between cells that pyarrow cannot take, such as `::` or runs of spaces.

pyarrow splits at a single character, the *delimiter*. A longer separator is replaced by one before parsing.
"""

from __future__ import annotations

import re

from batches.errors import DataError, shown

SPACES = "  "  # This separator stands for any run of spaces and tabs.
_UNIT_SEPARATOR = "\x1f"  # This control character, which text does not have, replaces a longer separator.
_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " "}
_CELL_WITH_OPENING_QUOTE = rb'(?<![^\x1f\r\n])"[^\x1f\r\n]*'
_QUOTED_CELL = rb'(?<![^ \t\r\n])"(?:[^"\r\n]|"")*"'


def spelled_separator(given: str, what: str) -> str:
    """Return the separator that a user has typed. Those that are hard to type have names: tab, \\x03.

    `what` names the option in an error.
    """
    unescaped = re.sub(r"\\x([0-7][0-9a-fA-F])", lambda code: chr(int(code[1], 16)), given)
    separator = _BY_NAME.get(given, unescaped)
    if not separator or not separator.isascii() or re.search(r'["\r\n]|\w\w', separator):
        raise DataError(f"the {what} must be ASCII punctuation, 'tab' or like '\\x03', not {shown(given)}")
    return separator


def delimiter_of(separator: str) -> str:
    """Return the one character that pyarrow is given for this separator."""
    return separator if len(separator) == 1 else _UNIT_SEPARATOR


def with_delimiter(text: bytes, separator: str) -> bytes:
    """Return the text with `delimiter_of(separator)` between its cells. Its lines stay as they are."""
    delimiter = delimiter_of(separator).encode()
    if len(separator) == 1:
        return text
    if separator != SPACES:
        # Such files quote nothing, so a quote that opens a cell is part of its text.
        text = text.replace(separator.encode(), delimiter)
        if b'"' not in text:
            return text
        return re.sub(_CELL_WITH_OPENING_QUOTE, _quoted, text)
    if b'"' in text:
        # Spaces inside a quoted cell stay, and all others become the delimiter.
        text = re.sub(rb"(%b)|[ \t]+" % _QUOTED_CELL, lambda found: found[1] or delimiter, text)
    else:
        text = text.translate(bytes.maketrans(b" \t", delimiter * 2))
        while delimiter * 2 in text:
            text = text.replace(delimiter * 2, delimiter)
    # Aligned columns leave spaces at both ends of a line.
    for end in (b"\n", b"\r"):
        text = text.replace(end + delimiter, end).replace(delimiter + end, end)
    return text.strip(delimiter)


def _quoted(found: re.Match[bytes]) -> bytes:
    """Return a cell in quotes, so that the parser keeps the quote that it begins with."""
    cell = found[0]
    if re.fullmatch(rb'"(?:[^"]|"")*"', cell):
        return cell
    return b'"' + cell.replace(b'"', b'""') + b'"'
