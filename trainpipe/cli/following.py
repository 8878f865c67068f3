"""Prints the progress of `trainpipe train --follow`: a line for each new file, with its score and trend."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from trainpipe.cli.display import printable, show_warnings
from trainpipe.comm import ranks
from trainpipe.job.following.history import History, ScoredFile
from trainpipe.job.following.report import headline_metrics, metric_name
from trainpipe.job.runs.folder import RunFolder

_BARS = "▁▂▃▄▅▆▇█"


class Terminal:
    """The `ProgressDisplay` of a --follow run. Every rank makes the same calls, and only rank 0 prints."""

    def say(self, text: str) -> None:
        if ranks.rank() == 0:
            _print(text, sys.stderr)

    def warn(self, texts: Iterable[str]) -> None:
        if ranks.rank() == 0:
            show_warnings(texts)

    def trained(self, file: ScoredFile, history: History) -> None:
        """Print the line for a file whose rows have all trained."""
        if ranks.rank() != 0:
            return
        parts = [f"file {file.number}", file.name, f"{file.rows:,} rows"]
        headlines = headline_metrics(file.scores)
        parts += [f"{metric_name(metric)} {file.scores[metric]:.4f}" for metric in headlines]
        parts += [f"test {metric_name(key)} {file.test[key]:.4f}" for key in headline_metrics(file.test)]
        parts.append(f"{file.new_ids:,} new ids")
        if headlines and len(values := history.lately(headlines[0])) > 1:
            mean = statistics.fmean(values)
            parts.append(f"mean {metric_name(headlines[0])} of the last {len(values)}: {mean:.4f}")
            if sys.stdout.isatty() and sys.stdout.encoding.lower() == "utf-8":
                parts.append(_sparkline(values))
        _print("  ".join(parts), sys.stdout)

    def ended(self, history: History, folder: RunFolder) -> None:
        """Print the totals of a run that has ended for want of new files."""
        if ranks.rank() == 0:
            _print(f"report {folder.report}", sys.stdout)
            _print(f"trained on {history.rows:,} rows of {history.files:,} files in all", sys.stdout)


def _print(text: str, file: TextIO) -> None:
    """Print a line at once, as the output of a service often goes to a pipe."""
    encoded = printable(text).encode(file.encoding or "utf-8", "backslashreplace")
    print(encoded.decode(file.encoding or "utf-8"), file=file, flush=True)


def _sparkline(values: Sequence[float]) -> str:
    """Return a bar chart of the values, with one character for each."""
    low = min(values)
    span = max(values) - low or 1.0
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)
