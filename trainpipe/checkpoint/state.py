"""Assembles a pipeline's state dict from those of its parts, and checks and loads one.

docs/checkpoints.md describes the layout. The `engine` is the pipeline's training loop. A *live* tensor is one
that the running model or optimizer holds.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.checkpoint import matrices, optimizers, schedulers, weights
from trainpipe.checkpoint.attempts import attempt
from trainpipe.checkpoint.optimizers import Trained
from trainpipe.engine.loop import Engine
from trainpipe.errors import CheckpointError
from trainpipe.feed import position
from trainpipe.tables.optim.declarations import parts
from trainpipe.tables.store.rows import WEIGHT, Rows
from trainpipe.tables.weight import rows_of

VERSION = 2  # This is the version of the state dict. folder.py has that of the files.


class TableMatrix(NamedTuple):
    """The weights of a table, or a tensor of its optimizer's state: a matrix that is saved incrementally."""

    path: list[str]  # These keys lead to it in the state dict.
    rows: Rows  # This holds the table's weights and its optimizer's state.
    column: str  # This is the matrix's name in `rows`.
    compare: bool  # Writes to it may go unlogged, so only checksums can show what has changed.


def collect(engine: Engine) -> dict[str, Any]:
    """Return this rank's part of the state. Its tensors are views of the live ones."""
    rank_state = engine.state_dict()
    engine.rebind_if_changed()
    engine.tables.flush()  # Cached rows are written back to their tables.
    optimizers.refuse_partitioned(engine.optimizer)
    live = weights.live_state(engine.model)
    # Between two optimizer steps, the buffers are saved as they were after the first of those.
    earlier_buffers = rank_state.pop("buffers")
    model = dict(live)
    for name, value in live.items():
        if isinstance(value, Tensor):
            model[name] = matrices.stored(earlier_buffers.get(value, value))
    rank_state["buffers"] = {}
    if engine.peers.others:  # Each rank has buffers of its own, and `model` will have only one rank's.
        rank_state["buffers"] = {name: model[name] for name in _buffer_names(engine.model, live)}
    return {
        "version": VERSION,
        "world_size": engine.peers.size,
        "model": model,
        "ids": {key: table.config.ids for table, key in engine.tables.keys.items()},
        "optimizer": {name: optimizers.collect(trained) for name, trained in _trained(engine, live).items()},
        "counters": engine.counters.state_dict(),
        "ranks": {str(engine.peers.rank): rank_state | schedulers.collect(engine.options.schedulers)},
    }


def for_the_user(engine: Engine) -> dict[str, Any]:
    """Return the state dict as `pipeline.state_dict` does. Its tensors are views that users may write to."""
    collected = collect(engine)
    for table in engine.tables.keys:
        table.rows.lend()  # From now on, only checksums can show an incremental save what has changed.
    return collected


def table_matrices(engine: Engine) -> list[TableMatrix]:
    """Return the matrices in the pipeline's state dict of which a step may change only a few rows."""
    live = weights.live_state(engine.model)
    tables = {table.parameter: table for table in engine.tables.keys}
    names = set(engine.tables.keys.values()) | weights.embedding_names(engine.model)
    found = []
    for name in filter(names.__contains__, live):
        path = ["model", name]
        if (table := tables.get(live[name])) is not None and not table.is_external:
            found.append(TableMatrix(path, table.rows, WEIGHT, compare=not table.sees_every_write))
        else:
            found.append(TableMatrix(path, *rows_of(live[name]), compare=True))
    for name, trained in _trained(engine, live).items():
        if name not in names:
            continue
        table = trained.table
        for key, value in optimizers.live_state(trained).items():
            path = ["optimizer", name, "state", key]
            if table is not None and table.rule is not None:  # A sparse optimizer keeps its state in `rows`.
                found.append(TableMatrix(path, table.rows, key, compare=not table.sees_every_write))
            elif isinstance(value, Tensor) and value.dim() == 2 and not value.is_sparse:
                found.append(TableMatrix(path, *rows_of(value), compare=True))
    return found


def _buffer_names(model: nn.Module, live: Mapping[str, Any]) -> list[str]:
    buffers = set(model.buffers())
    return [name for name, value in live.items() if isinstance(value, Tensor) and value in buffers]


def _trained(engine: Engine, live: Mapping[str, Any]) -> dict[str, Trained]:
    """Return each parameter that is trained, by its name. One with several names goes by the first."""
    parameters = [(name, value) for name, value in live.items() if isinstance(value, nn.Parameter)]
    names: dict[Tensor, str] = {parameter: name for name, parameter in reversed(parameters)}
    return optimizers.find(engine.optimizer, names, engine.tables.keys)


class Restore:
    """One load of a state dict. All ranks `check` it first, so a state that does not fit changes nothing.

    `live_state` has the model's tensors to load, and `trained` the parameters whose optimizer state to load.
    """

    def __init__(
        self,
        engine: Engine,
        position: bool,
        weights_only: bool = False,
        tables: Collection[str] | None = None,
    ) -> None:
        self._engine = engine
        engine.rebind_if_changed()
        engine.tables.flush()
        self.live_state = weights.live_state(engine.model)
        self.trained = {} if weights_only else _trained(engine, self.live_state)
        self._every_weight = tables is None
        self._everything = self._every_weight and not weights_only
        self._loads_position = position and self._everything
        if tables is not None:
            chosen = self._names_of([tables] if isinstance(tables, str) else tables)
            self.live_state = {name: value for name, value in self.live_state.items() if name in chosen}
            self.trained = {name: value for name, value in self.trained.items() if name in chosen}

    def _names_of(self, tables: Collection[str]) -> set[str]:
        known = [table.name for table in self._engine.tables.keys]
        if unknown := [name for name in tables if name not in known]:
            raise ValueError(f'no table is named "{unknown[0]}"; the model has {known}')
        return {key for table, key in self._engine.tables.keys.items() if table.name in tables}

    def rank_key(self, state: Mapping[str, Any]) -> str:
        """Return this rank's key in `state["ranks"]`, or the first key if the saved run had no such rank."""
        rank = str(self._engine.peers.rank)
        if rank in state["ranks"]:
            return rank
        return next(iter(state["ranks"]))

    def check(self, state: Mapping[str, Any]) -> None:
        """Raise on every rank if the state does not fit on one. Its tensors need not have been read."""
        if (version := state.get("version")) not in range(1, VERSION + 1):
            raise CheckpointError(
                f"the state dict has version {version}; this trainpipe reads 1 to {VERSION}"
            )
        self._check_weights(state["model"], state.get("ids", {}))
        self._check_optimizers(state)
        if self._loads_position and state["world_size"] != self._engine.peers.size:
            positions = map(position.from_state, state["ranks"].values())
            if not all(map(position.is_between_epochs, positions)):
                raise CheckpointError(
                    f"the position in the data was saved by {state['world_size']} ranks, and cannot be "
                    f"carried over to {self._engine.peers.size}; load with position=False. Nothing was loaded"
                )

    def _check_weights(self, saved: Mapping[str, Any], ids: Mapping[str, str]) -> None:
        """Check the names and shapes. `ids` says what each saved table's ids meant, if that was stored."""
        own_problems = weights.problems(self.live_state, saved)
        for table, key in self._engine.tables.keys.items():
            if key in self.live_state:
                own_problems += weights.id_problems(key, table, ids)
        reports = self._engine.peers.gather((own_problems, list(self.live_state)))
        found = weights.all_problems(reports, saved if self._every_weight else {})
        weights.refuse(found, "the checkpoint is another model's")

    def _check_optimizers(self, state: Mapping[str, Any]) -> None:
        saved = state["optimizer"]
        own_problems = []
        for name, trained in self.trained.items():
            own_problems += optimizers.problems(name, trained, saved.get(name))
        if self._everything:
            own_problems += self._loop_problems(state)
        reports = self._engine.peers.gather((own_problems, list(self.trained)))
        found = [problem for theirs, _ in reports for problem in theirs]
        if self._everything:
            taken = {name for _, names in reports for name in names}
            found += [f"nothing trains {name} now" for name in saved if name not in taken]
        weights.refuse(found, "the optimizer state cannot be carried over (weights_only=True leaves it out)")

    def _loop_problems(self, state: Mapping[str, Any]) -> list[str]:
        """Return each way in which the saved schedulers and loss scale do not fit this pipeline."""
        options = self._engine.options
        found = []
        saved = max(len(rank_state["schedulers"]) for rank_state in state["ranks"].values())
        if self._engine.optimizer is not None and saved != len(options.schedulers):
            found.append(f"{saved} schedulers were saved, but the pipeline has {len(options.schedulers)}")
        if state["counters"]["loss_scale"] is not None and not options.scales_loss:
            found.append("a loss scale was saved, but the pipeline does not scale its loss")
        return found

    def apply(self, state: Mapping[str, Any]) -> None:
        """Load a state that has passed `check`."""
        engine = self._engine
        rank_state = state["ranks"][self.rank_key(state)]
        same_ranks = state["world_size"] == engine.peers.size
        model = dict(state["model"])
        if same_ranks:
            model.update(rank_state["buffers"])
        self._prepare(model, rank_state, same_ranks)
        with engine.loading(), torch.no_grad():
            weights.put(engine.model, self.live_state, model)
            for name, trained in self.trained.items():
                optimizers.restore(trained, state["optimizer"][name])
            if self._everything:
                engine.counters.load_state_dict(state["counters"])
                for part in parts(engine.optimizer):
                    # torchrec's warm-up sets its rates from its counter.
                    if hasattr(part, "post_load_state_dict"):
                        part.post_load_state_dict()
                schedulers.restore(engine.options.schedulers, rank_state, same_ranks)
            # This comes last, as the schedulers may have written other rates into the groups.
            for name, trained in self.trained.items():
                if trained.rate is not None:
                    trained.rate.settle(state["optimizer"][name]["settings"]["lr"])
            engine.load_state_dict(rank_state if self._loads_position and same_ranks else None)
        if self._loads_position and not same_ranks:
            warnings.warn("the random state of another number of ranks is not loaded", stacklevel=3)

    def _prepare(self, model: Mapping[str, Any], rank_state: Mapping[str, Any], same_ranks: bool) -> None:
        """Try all that may still fail: finding room for the rows, and the user's own code for loading."""
        engine = self._engine
        scheduled = engine.options.schedulers if self._everything else []
        extra_names = self.live_state.keys() - weights.tensors_of(self.live_state).keys()
        extra_state = {name: copy.deepcopy(self.live_state[name]) for name in extra_names}
        schedules = copy.deepcopy(schedulers.collect(scheduled))

        def try_it() -> None:
            weights.reserve(self.live_state, model)
            weights.put_extra_state(engine.model, self.live_state, model)
            schedulers.restore(scheduled, rank_state, same_ranks)

        def undo() -> None:
            weights.put_extra_state(engine.model, self.live_state, extra_state)
            schedulers.restore(scheduled, schedules, same_ranks=True)

        attempt(try_it, undo, engine.peers.gather)
