"""Prints for the commands. Results go to standard output, and what accompanies them to standard error."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console

from trainpipe.cli.table import table_lines, wrapped
from trainpipe.job.planning.settings import Settings

if TYPE_CHECKING:
    from batches import Schema
    from trainpipe.job.planning.plan import Plan, Setup
    from trainpipe.job.reporting.outcome import Outcome

_MOST_IMPORTANT = 10  # The importance of only this many columns is printed.
_ANY_WIDTH = 10**6  # Output to a file or a pipe is never wrapped.


def printable(text: str) -> str:
    """Return the text on one line, with no character from a user's file left to act on the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def busy(text: str) -> AbstractContextManager[Any]:
    """Return a context in which a spinner shows the text, if standard error is a terminal."""
    if sys.stderr.isatty():
        return Console(stderr=True).status(text)
    return nullcontext()


def show_schema(schema: Schema, settings: Settings, file: TextIO | None = None) -> None:
    from trainpipe.job.reporting import describe

    file = file or sys.stdout
    rows = [describe.HEADINGS, *([*map(printable, row)] for row in describe.schema_rows(schema, settings))]
    numbers = ("missing", "distinct", "table rows", "memory")
    optional = ("table rows", "encoding", "memory", "distinct")
    for line in table_lines(rows, _width(file), right=numbers, optional=optional):
        print(line, file=file)
    _say([describe.totals(schema, settings), *describe.remarks(schema)], file)


def show_warnings(warnings: Iterable[str], notes: Iterable[str] = ()) -> None:
    sys.stdout.flush()  # This keeps the two streams in order where they meet.
    _say([*(f"note: {text}" for text in notes), *(f"warning: {text}" for text in warnings)], sys.stderr)
    sys.stderr.flush()


def _say(texts: Iterable[str], file: TextIO) -> None:
    for text in texts:
        print("\n".join(wrapped(printable(text), _width(file))), file=file)


def _width(file: TextIO) -> int:
    if file.isatty():
        return Console(file=file).width
    return _ANY_WIDTH


def show_schema_json(schema: Schema, settings: Settings) -> None:
    from batches.columns.schema import VERSION
    from trainpipe.job.reporting import describe

    content = dataclasses.asdict(schema)
    for column, described in zip(schema.columns, content["columns"], strict=True):
        rows = describe.table_rows_of(column)
        del described["sample"], described["vocabulary_rows"]
        described.update(
            vocabulary=len(column.vocabulary),
            table_rows=rows,
            table_bytes=rows * settings.dim * describe.FLOAT_BYTES,
        )
    print(json.dumps({"version": VERSION, **content}, indent=1))


def show_plan(plan: Setup) -> None:
    """Print the schema and the warnings before training, so that the user can stop a job that is wrong."""
    from batches.files.location import without_secrets

    if not plan.settings.data:
        print("No file given: training on synthetic clicks.", file=sys.stderr)
    show_schema(plan.schema, plan.settings, sys.stderr)
    show_warnings(plan.warnings, plan.notes)
    if plan.resume and plan.folder is not None:
        print(f"Resuming {plan.folder.path}.", file=sys.stderr)
    elif plan.settings.init is not None:
        print(f"Going on from {printable(without_secrets(plan.settings.init))}.", file=sys.stderr)


def show_outcome(plan: Plan, outcome: Outcome) -> None:
    print(outcome.timings, file=sys.stderr, flush=True)
    print("tables: " + ", ".join(f"{n} {where}" for where, n in Counter(outcome.placement.values()).items()))
    if best := outcome.metrics["validation"]:
        print(f"kept the weights of epoch {best['epoch']}, step {best['step']}")
    if plan.folder is not None:
        print(f"report {plan.folder.report}")
    if plan.trace is not None:
        print(f"trace {plan.trace}")
    print(outcome.bottleneck)
    print(f"samples a second {outcome.samples_per_second:.0f}")
    _show_importance(outcome.metrics["importance"])
    print(f"tested on {printable(outcome.metrics['tested_on'])}")
    show_metrics(outcome.metrics["test"], "held-out rows")
    show_warnings(outcome.metrics["warnings"], outcome.metrics["notes"])


def _show_importance(importance: list[dict[str, Any]]) -> None:
    if not importance:
        return
    loss = "loss"
    if "logloss" in importance[0]:
        loss = "logloss"
    print(f"importance, as the rise in validation {loss} when a column is shuffled:")
    for entry in importance[:_MOST_IMPORTANT]:
        print(f"  {entry[loss]:+.4f}  {printable(entry['column'])}")
    if rest := importance[_MOST_IMPORTANT:]:
        print(f"  and {len(rest)} more, of at most {rest[0][loss]:+.4f}")


def show_metrics(results: dict[str, Any], rows: str = "rows") -> None:
    """Print an evaluation's results. `rows` is the word to put before their count."""
    print(f"{rows} {results['rows']}")
    for name, task in results.get("tasks", {}).items():
        print(f"{printable(name)}: rows {task['rows']}")
        for line in _metric_lines(task):
            print(f"{printable(name)}: {line}")
    for line in _metric_lines(results):
        print(line)


def _metric_lines(results: dict[str, Any]) -> Iterator[str]:
    from trainpipe.job.reporting import describe

    # Baselines are spelled as in the JSON, so that a script that looks for "AUC" or "RMSE" finds one line.
    if results.get("auc") is not None:
        intervals = ["{:.4f} to {:.4f}".format(*results[f"{key}_interval"]) for key in ("auc", "logloss")]
        yield f"95% interval: auc {intervals[0]}, logloss {intervals[1]}"
        yield f"a constant scores: auc 0.5000, logloss {results['constant_logloss']:.4f}"
    if results.get("constant_rmse") is not None:
        yield f"a constant scores: rmse {results['constant_rmse']:.4f}"
    if results.get("mrr") is not None:
        yield from _ranking_lines(results)
    if "tasks" in results:
        return
    reason = "no rows"
    if results["rows"]:
        reason = "no group has both classes"
    for name, value in describe.named_metrics(results):
        if value is None:
            yield f"{name} undefined ({results.get('note', reason)})"
        else:
            yield f"{name} {value:.4f}"


def _ranking_lines(results: dict[str, Any]) -> Iterator[str]:
    """Yield a next-item test's metrics for each baseline, such as popularity, and each subset of the test."""
    from trainpipe.job.reporting import describe

    def scores(metrics: dict[str, Any]) -> str:
        return ", ".join(f"{key} {metrics[key]:.4f}" for key in describe.RANKING_METRICS)

    for rule in describe.RULES:
        yield f"{rule} scores: {scores(results[rule])}"
    for part, text in describe.PARTS.items():
        if 0 < results[part]["rows"] < results["rows"]:
            yield f"on {text} ({results[part]['rows']:,}): {scores(results[part])}"
    yield f"{results['coverage']:.1%} of the catalogue is in some top 10"
