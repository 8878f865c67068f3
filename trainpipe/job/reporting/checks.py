"""Looks for reasons to doubt a score, and words them for the terminal and the report.

A warning says that the score may mislead, and a note says how it came about. The checks of held-out files and
of joins run before training, and `score_warnings` runs after the test.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from batches import Schema
from batches.errors import listed, shown
from batches.files.chunk import Chunk
from batches.files.joins import side_tables
from batches.files.source import Source
from batches.fit.drift import Drift
from batches.loading.encode import Encoder
from batches.loading.readers import Readers
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.reporting.describe import RULES

# A score gets a warning if its test had fewer rows or baskets than this, or if the AUC's 95% interval is
# wider. A basket is the items that one user took at one moment.
_FEWEST_OF_A_CLASS = 50
_FEWEST_BASKETS = 100
_WIDEST_INTERVAL = 0.1
_WORTH_A_WARNING = 0.05  # New items get a warning from this share of the held-out events on.


def score_warnings(results: dict[str, Any]) -> list[str]:
    """Return the warnings for a test's results on clicks, numbers, rankings or several tasks."""
    if "tasks" in results:
        tasks = results["tasks"].items()
        return [f"for {shown(name)}, {text}" for name, of_task in tasks for text in score_warnings(of_task)]
    if "rmse" in results:
        return _regression_warnings(results)
    if "mrr" in results:
        return _ranking_warnings(results)
    return _click_warnings(results)


def _regression_warnings(results: dict[str, Any]) -> list[str]:
    if results["rmse"] is None or results["rows"] < _FEWEST_OF_A_CLASS:
        return [f"too few rows to trust the score: {results['rows']}"]
    if results["rmse"] < results["constant_rmse"]:
        return []
    return [f"the model is no better than a constant, whose RMSE is {results['constant_rmse']:.4f}"]


def _ranking_warnings(results: dict[str, Any]) -> list[str]:
    baskets = results["rows"]
    events = results["events"]
    warnings = []
    if baskets < _FEWEST_BASKETS:
        warnings.append(f"too few baskets to trust the score: {baskets}")
    if not baskets:
        return warnings

    model_ndcg = results["ndcg@10"]
    best_rule = max((rule for rule in RULES if rule in results), key=lambda rule: results[rule]["ndcg@10"])
    if results[best_rule]["ndcg@10"] > model_ndcg:
        warnings.append(
            f"a simple rule beats the model: ranking by {RULES[best_rule]} has an NDCG@10 of "
            f"{results[best_rule]['ndcg@10']:.4f}, against {model_ndcg:.4f}"
        )
    elif results["popularity"]["ndcg@10"] == model_ndcg:
        warnings.append("the model is no better than ranking by popularity")
    if results["unknown"] >= _WORTH_A_WARNING * events:
        warnings.append(
            f"{results['unknown']:,} of {events:,} held-out events are of new items, which had no event to "
            "train on, and count as misses; train more often, or give --model two-tower the items' columns"
        )
    if results["repeats"] and not results["recommends_repeats"]:
        warnings.append(
            f"{results['repeats']:,} of {events:,} held-out events repeat an item of the same user, and "
            "count as misses, because this model recommends no repeats; training with --repeats changes that"
        )
    return warnings


def _click_warnings(results: dict[str, Any]) -> list[str]:
    if results.get("auc") is None:
        return [f"too few rows to tell how good the model is: {results.get('note', 'no rows')}"]
    warnings = []
    low, high = results["auc_interval"]
    rarer = min(results["positives"], results["rows"] - results["positives"])
    if rarer < _FEWEST_OF_A_CLASS or high - low > _WIDEST_INTERVAL:
        warnings.append(
            f"too few rows to trust the score: of {results['rows']:,}, the rarer class has {rarer:,}, "
            f"so the AUC could be anywhere from {low:.2f} to {high:.2f}"
        )
    if low <= 0.5:
        warnings.append(
            f"the model is no better than a constant: its AUC could be {low:.2f}, and chance is 0.5"
        )
    elif results["logloss"] >= results["constant_logloss"]:
        warnings.append(
            f"the model ranks rows, but its probabilities are no better than a constant: a log loss of "
            f"{results['logloss']:.4f} against {results['constant_logloss']:.4f}"
        )
    return warnings


def split_notes(settings: Settings, schema: Schema, log_columns: list[str]) -> list[str]:
    """Return a note if a log with times was split at random. `log_columns` excludes joined ones."""
    times = [
        column.name for column in schema.columns if column.kind == "timestamp" and column.name in log_columns
    ]
    if not times or settings.test is not None or settings.split not in ("random", "tenth"):
        return []
    return [
        f"the log has times ({listed(times)}), and a random split flatters the model, which trains on rows "
        "later than those it is tested on; --split time shows how it does on the future"
    ]


def check_held_out(source: Source, schema: Schema, readers: Readers) -> list[str]:
    """Read a held-out file, and return warnings of how it differs from the training data.

    This runs before training, so that a bad value in the file is found before any time is spent.
    """
    encoder = Encoder(schema, labelled=True)
    summary = readers.summarise(source, encoder.columns, lambda: _HeldOut(encoder))
    if not summary.rows:
        raise JobError(f"{source.name}: no rows of data")
    return summary.drift.warnings(schema)


def count_matches(source: Source, readers: Readers) -> list[dict[str, Any]]:
    """Count the log's rows that have no match in each table of --join. Raise a JobError if no row has one."""
    if not (sides := side_tables(source)):
        return []
    summary = readers.summarise(source, [name for side in sides for name in side.columns], _Matches)
    if missed := next((join for join, count in summary.unmatched.items() if count == summary.rows > 0), None):
        table, key = missed
        raise JobError(
            f"{source.name}: no row has a match in {table} by {shown(key)}; ids are text, so 007 is not 7"
        )
    return [
        {"table": table, "key": key, "unmatched": count} for (table, key), count in summary.unmatched.items()
    ]


class _Matches:
    """Counts a joined log's rows, and those that each side table lacks."""

    def __init__(self) -> None:
        self.rows = 0
        self.unmatched: Counter[tuple[str, str]] = Counter()

    def add(self, chunk: Chunk) -> None:
        self.rows += len(chunk)
        self.unmatched.update(chunk.unmatched())

    def merge(self, other: _Matches) -> None:
        self.rows += other.rows
        self.unmatched.update(other.unmatched)


class _HeldOut:
    """A summary that encodes a held-out file, to count its rows and compare it with the training data."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.drift = Drift()
        self.rows = 0

    def add(self, chunk: Chunk) -> None:
        self.rows += len(self._encoder.encode(chunk, self.drift))

    def merge(self, other: _HeldOut) -> None:
        self.rows += other.rows
        self.drift.merge(other.drift)
