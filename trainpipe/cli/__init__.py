"""The `trainpipe` command: arguments and display. Each command imports its work, so --help needs no torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from trainpipe.cli.commands import app
from trainpipe.cli.display import printable
from trainpipe.job.planning.settings import EXPLAINED

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit. TRAINPIPE_TRACEBACK=1 shows an error's traceback instead of its line."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a column's name may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        app(_with_trace_value(list(sys.argv[1:] if arguments is None else arguments)), prog_name="trainpipe")
    except EXPLAINED as error:
        if os.environ.get("TRAINPIPE_TRACEBACK"):
            raise
        print(f"trainpipe: {printable(str(error) or type(error).__name__)}", file=sys.stderr)
        sys.exit(1)


def _with_trace_value(arguments: list[str]) -> list[str]:
    """typer has no option with an optional value, so a bare --trace gets an empty one."""
    following = [*arguments[1:], ""]
    pairs = zip(arguments, following, strict=False)
    return [
        "--trace=" if word == "--trace" and not after.endswith(".json") else word for word, after in pairs
    ]
