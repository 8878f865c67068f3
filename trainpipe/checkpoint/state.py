"""A pipeline's state dict. docs/checkpoints.md describes the layout."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.checkpoint import optimizers, weights
from trainpipe.checkpoint.optimizers import Trained
from trainpipe.errors import CheckpointError
from trainpipe.feed import position
from trainpipe.feed.position import Position
from trainpipe.pipeline import Pipeline
from trainpipe.tables.optimizers import parts

VERSION = 1
_COUNTERS = ("steps", "skipped", "skipped_in_a_row", "steps_at_scale")


def collect(pipeline: Pipeline) -> dict[str, Any]:
    loop = pipeline._loop
    if loop.updating:
        raise CheckpointError("an error interrupted the last update, so the weights are half stepped")
    loop.tables.refresh()
    mark = loop.mark
    live = weights.live_state(pipeline.model)
    model = {
        name: _detached(mark.buffers.get(v, v) if mark and isinstance(v, Tensor) else v)
        for name, v in live.items()
    }
    at = mark.position if mark else pipeline._sources.position
    own = {
        "position": at and at._asdict(),
        "random": (mark and mark.random) or position.random_state(loop.streams),
        "buffers": {name: model[name] for name in _buffer_names(pipeline, live)}
        if pipeline.world_size > 1
        else {},
        "schedulers": [scheduler.state_dict() for scheduler in loop.options.schedulers],
        "groups": _group_sizes(pipeline),
    }
    counters = {name: getattr(loop.updater, name) for name in _COUNTERS}
    return {
        "version": VERSION,
        "world_size": pipeline.world_size,
        "model": model,
        "optimizer": {
            name: optimizers.collect(trained) for name, trained in _trained(pipeline, live).items()
        },
        "counters": counters | {"loss_scale": loop.updater.loss_scale if loop.options.scales_loss else None},
        "ranks": {str(pipeline.rank): own},
    }


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _buffer_names(pipeline: Pipeline, live: Mapping[str, Any]) -> list[str]:
    buffers = set(pipeline.model.buffers())
    return [name for name, value in live.items() if isinstance(value, Tensor) and value in buffers]


def _trained(pipeline: Pipeline, live: Mapping[str, Any]) -> dict[str, Trained]:
    # A parameter with several names goes by the first.
    names: dict[Tensor, str] = {
        v: name for name, v in reversed(list(live.items())) if isinstance(v, nn.Parameter)
    }
    return optimizers.find(pipeline.optimizer, names, pipeline._loop.tables.all)


def _group_sizes(pipeline: Pipeline) -> list[list[int]]:
    """Tells whether a scheduler's lists, with an entry a group, still mean the same."""
    groups = (
        getattr(getattr(s, "optimizer", None), "param_groups", []) for s in pipeline._loop.options.schedulers
    )
    return [[len(group["params"]) for group in each] for each in groups]


class Restore:
    """Checks everything on every rank first, so that a state that does not fit changes nothing."""

    def __init__(
        self,
        pipeline: Pipeline,
        position: bool,
        weights_only: bool = False,
        tables: Collection[str] | None = None,
    ) -> None:
        self._pipeline, self._loop = pipeline, pipeline._loop
        self._loop.tables.refresh()
        self.live = weights.live_state(pipeline.model)
        self._whole = tables is None and not weights_only
        self.position = position and self._whole
        self.trained = {} if weights_only else _trained(pipeline, self.live)
        self._every_weight = tables is None
        if tables is not None:
            chosen = self._names_of([tables] if isinstance(tables, str) else tables)
            self.live = {name: value for name, value in self.live.items() if name in chosen}
            self.trained = {name: value for name, value in self.trained.items() if name in chosen}

    def _names_of(self, tables: Collection[str]) -> set[str]:
        known = self._loop.tables.all
        if unknown := [name for name in tables if all(name != placed.table.name for placed in known)]:
            raise ValueError(
                f'no table is named "{unknown[0]}"; the model has {[p.table.name for p in known]}'
            )
        return {placed.name for placed in known if placed.table.name in tables}

    def own_part(self, state: Mapping[str, Any]) -> str:
        rank = str(self._pipeline.rank)
        return rank if rank in state["ranks"] else next(iter(state["ranks"]))

    def check(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("version")) not in range(1, VERSION + 1):
            raise CheckpointError(
                f"the state dict has version {version}; this trainpipe reads 1 to {VERSION}"
            )
        gather, saved = self._loop.peers.gather, state["model"] if self._every_weight else {}
        found = weights.all_problems(
            gather((weights.problems(self.live, state["model"]), list(self.live))), saved
        )
        weights.refuse(found, "the checkpoint is another model's")
        found = [
            p
            for name, t in self.trained.items()
            for p in optimizers.problems(name, t, state["optimizer"].get(name))
        ]
        reports = gather((found + self._loop_problems(state), list(self.trained)))
        found = [problem for theirs, _ in reports for problem in theirs]
        taken = {name for _, names in reports for name in names}
        found += [
            f"nothing trains {name} now" for name in state["optimizer"] if self._whole and name not in taken
        ]
        weights.refuse(found, "the optimizer state cannot be carried over (weights_only=True leaves it out)")
        moved = self.position and state["world_size"] != self._pipeline.world_size
        if moved and not all(position.is_between_epochs(_position(own)) for own in state["ranks"].values()):
            raise CheckpointError(
                f"the position in the data was saved by {state['world_size']} ranks, and cannot be carried "
                f"over to {self._pipeline.world_size}; load with position=False. Nothing was loaded"
            )

    def _loop_problems(self, state: Mapping[str, Any]) -> list[str]:
        options, found = self._loop.options, []
        saved = max(len(own["schedulers"]) for own in state["ranks"].values())
        if self._whole and self._pipeline.optimizer is not None and saved != len(options.schedulers):
            found.append(f"{saved} schedulers were saved, but the pipeline has {len(options.schedulers)}")
        if self._whole and state["counters"]["loss_scale"] is not None and not options.scales_loss:
            found.append("a loss scale was saved, but the pipeline does not scale its loss")
        return found

    def apply(self, state: Mapping[str, Any]) -> None:
        own, same_ranks = (
            state["ranks"][self.own_part(state)],
            state["world_size"] == self._pipeline.world_size,
        )
        buffers = {name: value for name, value in own["buffers"].items() if same_ranks}
        weights.put(self._pipeline.model, self.live, {**state["model"], **buffers})
        with torch.no_grad():
            for name, trained in self.trained.items():
                optimizers.restore(trained, state["optimizer"][name])
        if self._whole:
            self._restore_loop(state, own)
        for name, trained in self.trained.items():
            if trained.table is not None and trained.table.rate is not None:
                trained.table.rate.settle(state["optimizer"][name]["settings"]["lr"])
        self._loop.start_afresh()
        if self.position:
            self._restore_position(own, same_ranks)

    def _restore_loop(self, state: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        for name, value in state["counters"].items():
            if value is not None:
                setattr(self._loop.updater, name, value)
        for part in parts(self._pipeline.optimizer):
            getattr(part, "post_load_state_dict", lambda: None)()
        same_groups = (
            own["groups"] == _group_sizes(self._pipeline) and state["world_size"] == self._pipeline.world_size
        )
        for scheduler, saved in zip(self._loop.options.schedulers, own["schedulers"], strict=False):
            saved = copy.deepcopy(saved)
            scheduler.load_state_dict(
                saved if same_groups else _keep_lists(saved, scheduler.state_dict(), scheduler)
            )

    def _restore_position(self, own: Mapping[str, Any], same_ranks: bool) -> None:
        if same_ranks:
            self._pipeline._sources.resume_at(_position(own), own["random"])
        else:
            warnings.warn("the random state of another number of ranks is not loaded", stacklevel=4)


def _position(own: Mapping[str, Any]) -> Position | None:
    return own["position"] and Position(**own["position"])


def _keep_lists(saved: Any, current: Any, scheduler: Any) -> Any:
    """The groups differ, so a scheduler's numbers for each group stay as it was built."""
    if isinstance(saved, dict) and isinstance(current, dict) and type(saved) is dict:
        merged = {key: _keep_lists(value, current.get(key), scheduler) for key, value in saved.items()}
        return merged | (
            {"_last_lr": [g["lr"] for g in scheduler.optimizer.param_groups]} if "_last_lr" in saved else {}
        )
    if isinstance(saved, list) and isinstance(current, list):
        nested = len(saved) == len(current) and all(isinstance(each, dict) for each in saved)
        return (
            [_keep_lists(*pair, scheduler) for pair in zip(saved, current, strict=True)]
            if nested
            else current
        )
    return saved


def restore(pipeline: Pipeline, state: Mapping[str, Any], position: bool) -> None:
    plan = Restore(pipeline, position)
    plan.check(state)
    plan.apply(state)
