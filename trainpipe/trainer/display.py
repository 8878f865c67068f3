"""Shows the progress of a fit: as log records, and as a bar on a terminal or plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
from time import monotonic
from typing import Any

from trainpipe.comm import ranks
from trainpipe.trainer.state import State

_SECONDS_BETWEEN_LINES = 10.0
_METRIC_LABELS = {"logloss": "log loss", "auc": "AUC", "rmse": "RMSE", "hr@10": "HR@10", "ndcg@10": "NDCG@10"}


class _ByRank(logging.Filter):
    """Drops other ranks' copies of rank 0's records. A warning may be one rank's own, so it is kept."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.rank = ranks.rank()
        if record.levelno >= logging.WARNING and ranks.world_size() > 1:
            record.msg = f"rank {ranks.rank()}: {record.msg}"
        return record.levelno >= logging.WARNING or ranks.rank() == 0


log = logging.getLogger("trainpipe.trainer")
log.addFilter(_ByRank())


def summary(results: dict[str, Any]) -> str:
    """Return an evaluation's main metrics as one line, or its loss if it has none of them."""
    labels = {name: label for name, label in _METRIC_LABELS.items() if name in results}
    labels = labels or {"loss": "loss"}
    parts = [
        f"{label} {results[name]:.4f}" for name, label in labels.items() if results.get(name) is not None
    ]
    if note := results.get("note"):
        parts.append(note)
    return "  ".join(parts) or "no loss"


class Display:
    """Shows a fit on standard error. `batches` is the expected length of an epoch, if it is known."""

    def __init__(self, batches: int | None) -> None:
        self._expected_batches = batches
        self._batches_seen = batches
        self._last_printed_at = monotonic()
        self._bar: Any = None
        if sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
            console = Console(stderr=True, markup=False, highlight=False)
            self._bar = progress.Progress("{task.description}", *columns, console=console, transient=True)
            self._task = self._bar.add_task("epoch 1", total=batches)
            self._bar.start()

    def stepped(self, state: State) -> None:
        """Move the bar after an optimizer step. Without a terminal, print a line now and then."""
        if self._bar is not None:
            text = self._status(state, state.epoch + 1)
            self._bar.update(
                self._task, description=text, completed=state.batch, total=self._expected_batches
            )
        elif monotonic() - self._last_printed_at > _SECONDS_BETWEEN_LINES:
            share = f"  {min(state.batch / self._expected_batches, 1):.0%}" if self._expected_batches else ""
            self._print(self._status(state, state.epoch + 1) + share)
        self._batches_seen = state.batch

    def evaluated(self, state: State, results: dict[str, Any]) -> None:
        """Print the results of a validation."""
        self._print(f"{self._status(state, state.epoch + 1)}  validation {summary(results)}")

    def epoch_ended(self, state: State) -> None:
        """Print the epoch's last loss, unless a validation has reported on it."""
        self._expected_batches = self._batches_seen  # The next epoch will probably be as long.
        if not state.evaluations:
            self._print(self._status(state, state.epoch))

    def close(self) -> None:
        """Take the bar off the terminal."""
        if self._bar is not None:
            self._bar.stop()

    @staticmethod
    def _status(state: State, epoch: int) -> str:
        loss = f"  loss {state.losses[-1][1]:.4f}" if state.losses else ""
        return f"epoch {epoch}  step {state.step}{loss}"

    def _print(self, line: str) -> None:
        self._last_printed_at = monotonic()
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.console.print(line)
