"""`trainpipe.load`: a run in one process, which can catch up with its folder while it serves requests.

A refresh never writes to the model that is serving. It builds another beside it, and then switches one
reference. So a request needs no lock, and sees one model from its start to its end.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from batches import Schema
from batches.files.joins import SideTable
from trainpipe.checkpoint.storage import AnyPath, PathOrUrl, stamp_of
from trainpipe.job.planning.settings import JobError
from trainpipe.job.recommending.stock import with_unseen_items
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.runs.predictor import Predictor
from trainpipe.job.runs.published import Published, catch_up
from trainpipe.job.runs.recommender import Recommender
from trainpipe.job.training.network import load_model, memory_mapped_weights
from trainpipe.models import ClickModel
from trainpipe.tables.table import table_of

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa


class _Stamps(NamedTuple):
    """A stamp for each of a run's files, which is a text that changes whenever the file is written."""

    schema: list[str | None]
    model: str | None
    sides: list[str | None]


class _Loaded(NamedTuple):
    """The model that serves, and what it was made from.

    `sides` are the side tables, which --join named. `published` has the weights of the newest checkpoint if
    the run is one of `train --follow`, which never writes a finished model.
    """

    model: Predictor | Recommender
    stamps: _Stamps
    stored_schema: Schema
    sides: list[SideTable]
    published: Published | None


class ServedRun:
    """A run's model, with `refresh`. All other attributes are those of its Predictor or Recommender.

    `fresher` has newer side tables, from `recommend --join`. Their columns win over the run's own copies.
    """

    def __init__(
        self, run: PathOrUrl, device: torch.device | str = "cpu", fresher: Sequence[SideTable] = ()
    ) -> None:
        self._folder = RunFolder(run)
        self._device = device
        self._fresher = fresher
        self._refreshing = threading.Lock()
        self._loaded = self._read(None)
        self._folder = RunFolder(self._folder.path.absolute())  # A server may change its directory later.

    @property
    def current(self) -> Predictor | Recommender:
        """The model as it is now, which no refresh changes. Keep it for calls that must see one model."""
        return self._loaded.model

    def refresh(self) -> bool:
        """Bring the model up to what the run's folder holds now, and return whether anything was new.

        Other threads may go on with their requests. If this raises, the old model goes on serving.
        """
        with self._refreshing:
            before = self._loaded
            loaded = self._read(before)
            if loaded is before:
                return False
            if isinstance(loaded.model, Predictor):
                loaded.model.prepare()
            self._loaded = loaded
            return True

    def _read(self, before: _Loaded | None) -> _Loaded:
        """Return the folder's latest version, and read only what differs from the one `before`."""
        folder = self._folder
        stamps = self._stamps()
        settings, _ = folder.read_settings()
        if before is not None and before.stamps.schema != stamps.schema:
            before = None  # The folder holds another run now.

        if before is None:
            stored_schema = folder.read_schema()
        else:
            stored_schema = before.stored_schema
        published = None
        if settings.follow:
            published = catch_up(before and before.published, folder, stored_schema, settings)
        if before is not None and before.stamps == stamps and before.published is published:
            return before

        if before is not None and before.stamps.sides == stamps.sides:
            sides = before.sides
        else:
            sides = [*self._fresher, *folder.side_tables()]
        # `load_model` writes the tables' ids into the schema's columns, so each model needs its own copies.
        schema = dataclasses.replace(stored_schema, columns=list(map(copy.copy, stored_schema.columns)))
        if published is None:
            network = load_model(schema, settings, memory_mapped_weights(folder.model), folder.model)
        else:
            network = load_model(schema, settings, published.weights, folder.checkpoints)

        _free_tables_with(network)

        model: Predictor | Recommender
        try:
            if isinstance(network, ClickModel):
                model = Predictor(network, schema, self._device, sides, settings)
            else:
                events = folder.read_events(schema)
                if self._fresher:
                    events = with_unseen_items(events, schema, sides)
                model = Recommender(network, schema, events, settings.history_length, self._device, sides)
        except (RuntimeError, AssertionError) as error:
            raise JobError(f"cannot use the device {self._device}: {error}") from None
        if self._stamps().schema != stamps.schema:
            raise JobError(f"{folder.path}: another run has replaced it while it was read; try again")
        return _Loaded(model, stamps, stored_schema, sides, published)

    def _stamps(self) -> _Stamps:
        folder = self._folder
        schema = list(map(_stamp_if_there, folder.schema_files))
        return _Stamps(schema, _stamp_if_there(folder.model), list(map(_stamp_if_there, folder.side_files())))

    # These three are spelled out so that a method which a server has stored also follows each refresh.

    def predict(self, data: Any) -> np.ndarray:
        """Return each row's score, as `Predictor.predict` does."""
        return self.current.predict(data)

    def evaluate(self, data: Any, group: str | None = None) -> dict[str, Any]:
        """Return the metrics of all rows, and `warnings`."""
        return self.current.evaluate(data, group)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> pa.Table:
        """Return each user's `k` best items, as `Recommender.recommend` and `Predictor.recommend` do."""
        return self.current.recommend(users, k, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.current, name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the lock, which cannot be copied."""
        return {name: value for name, value in vars(self).items() if name != "_refreshing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _refreshing=threading.Lock())


def _free_tables_with(network: nn.Module) -> None:
    """Make the network's tables go as soon as the last request has let go of it.

    A table and its module refer to each other. Left to the garbage collector, which goes by the number of
    objects and not by their size, the tables of many refreshes would pile up.
    """
    for table in filter(None, map(table_of, network.modules())):
        weakref.finalize(network, setattr, table, "module", None)


def _stamp_if_there(file: AnyPath) -> str | None:
    try:
        return stamp_of(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def load(run: PathOrUrl, device: torch.device | str = "cpu") -> ServedRun:
    """Return the model that `trainpipe train --out RUN` has left in that folder or at that URL.

    It runs in this one process, on however many ranks it trained. On a CPU, the tables of a finished run are
    mapped from their file.
    """
    return ServedRun(run, device)
