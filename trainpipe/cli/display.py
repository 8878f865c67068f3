"""What the commands print. Results go to standard output; what only accompanies them, to standard error."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console
from rich.table import Table

from trainpipe.job.settings import Settings

if TYPE_CHECKING:
    from batches import Schema
    from trainpipe.job.outcome import Outcome
    from trainpipe.job.plan import Plan

_METRICS = {
    "normalized_entropy": "normalised entropy",
    "calibration": "calibration",
    "grouped_auc": "grouped AUC",
    "logloss": "log loss",
    "auc": "AUC",
}


def printable(text: str) -> str:
    """On one line, and with no character from a user's file left to act on the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def busy(text: str) -> AbstractContextManager[Any]:
    """A spinner, on a terminal only."""
    return Console(stderr=True).status(text) if sys.stderr.isatty() else nullcontext()


def show_schema(schema: Schema, settings: Settings, file: TextIO | None = None) -> None:
    from trainpipe.job import describe

    file = file or sys.stdout
    table = Table(box=None, pad_edge=False)
    for heading in describe.HEADINGS:
        numeric = heading in ("missing", "distinct", "table rows", "memory")
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in describe.schema_rows(schema, settings):
        table.add_row(*map(printable, row))
    console = Console(
        file=file, markup=False, emoji=False, highlight=False, width=None if file.isatty() else 1000
    )
    console.print(table)
    for line in (describe.totals(schema, settings), *describe.remarks(schema)):
        print(printable(line), file=file)


def show_schema_json(schema: Schema, settings: Settings) -> None:
    from batches.schema import FEATURE_KINDS, VERSION

    content = dataclasses.asdict(schema)
    for column, described in zip(schema.columns, content["columns"], strict=True):
        rows = sum(column.table_rows().values()) if column.kind in FEATURE_KINDS else 0
        described.update(
            vocabulary=len(column.vocabulary), table_rows=rows, table_bytes=rows * settings.dim * 4
        )
    print(json.dumps({"version": VERSION, **content}, indent=1))


def show_plan(plan: Plan) -> None:
    if not plan.settings.data:
        print("No file given: training on synthetic clicks.", file=sys.stderr)
    show_schema(plan.schema, plan.settings, sys.stderr)
    if plan.resume and plan.folder is not None:
        print(f"Resuming {plan.folder.path}.", file=sys.stderr)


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
    show_metrics(outcome.metrics["test"], "held-out rows")


def show_metrics(results: dict[str, Any], rows: str = "rows") -> None:
    print(f"{rows} {results['rows']}")
    for key, name in _METRICS.items():
        if results.get(key) is not None:
            print(f"{name} {results[key]:.4f}")
        elif key in results or key == "auc":
            reason = results.get("note", "no group has both classes" if results["rows"] else "no rows")
            print(f"{name} undefined ({reason})")
