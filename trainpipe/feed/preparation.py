"""Prepares a batch for the model: it copies it to the device, and finds its loss weight and its ids.

This work runs on the loader thread. The training loop (engine/) supplies the part that depends on the
embedding tables. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batches.containers import tree
from trainpipe.comm.loss_weights import checked_weight
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Handoff, Streams


@dataclass(eq=False, slots=True)
class LoadedBatch:
    """A batch that is ready to run, or the error that was raised in its place.

    Attributes:
        index: The batch's number within its epoch.
        data: The batch on the device, in a wrapper that makes it safe to use on another CUDA stream.
        prepared: The result of `Preparation.prepare`: the ids that the tables may be given from this batch.
        prepared_by: The function that gave that result. It is replaced when the model changes.
        prepared_window: The result of `Preparation.prepare_window`, if this batch is the last of its window.
        rows: The number of rows.
        weight: The batch's weight in its window's loss.
        loader_state: The loader's `state_dict()` just after this batch was read, if it has one.
        error: What the loader, the transform or the preparation raised.
        weight_error: What the user's `loss_weight` raised.
    """

    index: int
    data: Handoff[Any] | None = None
    prepared: Any = ()
    prepared_by: object = None
    prepared_window: Any = None
    rows: int = 0
    weight: float = 0.0
    loader_state: Any = None
    error: BaseException | None = None
    weight_error: BaseException | None = None

    def failure(self, training: bool) -> BaseException | None:
        """Return the error to raise when this batch's turn comes, if there is one.

        Only training needs the weight, and a batch to predict may have no labels to weigh.
        """
        if self.error is None and training:
            return self.weight_error
        return self.error


@dataclass
class Preparation:
    """The steps that turn a batch from the loader into a `LoadedBatch`.

    `prepare` gets each batch as the model will see it. `prepare_window` gets the results of `prepare` for all
    batches of a window. Neither may refer to the pipeline, or the loader thread would keep that alive.
    """

    options: Options
    streams: Streams
    stats: Stats
    prepare: Callable[[Any], Any] | None = None
    prepare_window: Callable[[list[Any]], Any] | None = None

    def fill(self, loaded: LoadedBatch, batch: Any) -> None:
        """Give `loaded` a private copy of `batch` on the device, with its rows, weight and ids."""
        on_host = self.streams.snapshot(batch)
        rows = tree.count_rows(on_host)
        loaded.rows = 1 if rows is None else rows  # A batch whose rows cannot be counted weighs as one row.
        try:
            loaded.weight = self._weigh(on_host, loaded.rows)
        except Exception as error:
            loaded.weight_error = error
        loaded.data = self.streams.upload(on_host, is_snapshot=True)
        self._prepare(loaded)

    def refresh(self, loaded: LoadedBatch) -> None:
        """Prepare a batch again if `prepare` has been replaced since it was read."""
        if loaded.prepared_by is not self.prepare and loaded.data is not None:
            self._prepare(loaded)

    def _prepare(self, loaded: LoadedBatch) -> None:
        prepare = self.prepare  # The training thread may replace it at any moment.
        if prepare is None or loaded.data is None:
            return
        with self.streams.on("copy"):
            loaded.prepared = prepare(loaded.data.value)
            loaded.prepared_by = prepare
            # The batch is handed off again, because a KeyedJaggedTensor that is asked for its lengths may
            # compute them on this stream and keep them.
            loaded.data = self.streams.hand_off(loaded.data.value)

    def _weigh(self, batch: Any, rows: int) -> float:
        if self.options.loss_weight is None or not rows:
            return rows
        return checked_weight(self.options.loss_weight(batch))
