"""The `trainpipe` command. This folder parses the arguments and prints, and `trainpipe.job` does the work."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from trainpipe.cli.commands import app
from trainpipe.cli.display import printable
from trainpipe.job.planning.settings import EXPLAINED

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and end in SystemExit. TRAINPIPE_TRACEBACK=1 shows an error's traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A column's name may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        app(_with_trace_value(list(arguments)), prog_name="trainpipe")
    except EXPLAINED as error:
        if os.environ.get("TRAINPIPE_TRACEBACK"):
            raise
        message = _without_secrets_of(arguments, str(error) or type(error).__name__)
        print(f"trainpipe: {printable(message)}", file=sys.stderr)
        sys.exit(1)


def _without_secrets_of(arguments: Sequence[str], message: str) -> str:
    """Remove from the message any password or token of a URL, also of one given where no URL belongs."""
    from batches.files.location import secrets_of

    for argument in arguments:
        if "://" in argument:
            for secret in secrets_of(argument):
                message = message.replace(secret, "")
    return message


def _with_trace_value(arguments: list[str]) -> list[str]:
    """Give a bare --trace an empty value, because typer has no option whose value is optional."""
    words = list(arguments)
    for place, (word, after) in enumerate(zip(arguments, [*arguments[1:], ""], strict=False)):
        if word == "--trace" and not after.endswith(".json"):
            words[place] = "--trace="
    return words
