"""Reasons to doubt a score. A warning says that it may mislead; a note, how it came about."""

from __future__ import annotations

from typing import Any

from batches import Schema
from batches.drift import Drift
from batches.encode import Encoder
from batches.errors import listed
from batches.files.chunk import Chunk
from batches.files.source import Source
from batches.readers import Readers
from trainpipe.job.settings import JobError, Settings

_FEWEST_OF_A_CLASS = 50
_WIDEST_INTERVAL = 0.1


def score_warnings(results: dict[str, Any]) -> list[str]:
    """Takes the results of ClickMetrics."""
    if results.get("auc") is None:
        return [f"too few rows to tell how good the model is: {results.get('note', 'no rows')}"]
    found = []
    low, high = results["auc_interval"]
    rarer = min(results["positives"], results["rows"] - results["positives"])
    if rarer < _FEWEST_OF_A_CLASS or high - low > _WIDEST_INTERVAL:
        found.append(
            f"too few rows to trust the score: of {results['rows']:,}, the rarer class has {rarer:,}, "
            f"so the AUC could be anywhere from {low:.2f} to {high:.2f}"
        )
    if low <= 0.5:
        found.append(f"the model is no better than a constant: its AUC could be {low:.2f}, and chance is 0.5")
    elif results["logloss"] >= results["constant_logloss"]:
        found.append(
            f"the model ranks rows, but its probabilities are no better than a constant: a log loss of "
            f"{results['logloss']:.4f} against {results['constant_logloss']:.4f}"
        )
    return found


def split_notes(settings: Settings, schema: Schema) -> list[str]:
    times = [column.name for column in schema.columns if column.kind == "timestamp"]
    if not times or settings.test is not None or settings.split not in ("random", "tenth"):
        return []
    return [
        f"the log has times ({listed(times)}), and a random split flatters the model, which trains on rows "
        "later than those it is tested on; --split time shows how it does on the future"
    ]


def check_held_out(source: Source, schema: Schema, readers: Readers) -> list[str]:
    """Reads a held-out file now, so that a bad value in it costs no training. Returns how it has changed."""
    encoder = Encoder(schema, labelled=True)
    found = readers.summarise(source, encoder.columns, lambda: _HeldOut(encoder))
    if not found.rows:
        raise JobError(f"{source.name}: no rows of data")
    return found.drift.warnings(schema)


class _HeldOut:
    """What encoding a held-out file shows."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.drift, self.rows = encoder, Drift(), 0

    def add(self, chunk: Chunk) -> None:
        self.rows += len(self._encoder.encode(chunk, self.drift))

    def merge(self, other: _HeldOut) -> None:
        self.rows += other.rows
        self.drift.merge(other.drift)
