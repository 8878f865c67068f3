"""Lists, checks and loads a model's weights and buffers, by their names in the plain, unwrapped model.

Throughout, `live` is the state dict that the running model holds, and `saved` is the one to load into it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from trainpipe.checkpoint import matrices
from trainpipe.errors import CheckpointError
from trainpipe.tables.adapters import wrappers
from trainpipe.tables.adapters.survey import sharded_adapter
from trainpipe.tables.leaves import TableLeaf
from trainpipe.tables.table import ShardedTable, count_load

EXTRA_STATE = "_extra_state"
_MOST_PROBLEMS = 6  # A message lists this many.


def modules_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its names' prefix, once for every path that leads to it."""
    module = wrappers.unwrap(module)
    yield prefix, module
    if wrappers.is_sharded(module):
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_of(child, f"{prefix}{name}.")


def live_state(model: nn.Module) -> dict[str, Any]:
    """Return the model's own tensors, each with its whole shape. Parameters keep their type."""
    state: dict[str, Any] = {}
    for prefix, module in modules_of(model):
        if wrappers.is_sharded(module):
            state.update(
                {prefix + name: each for name, each in sharded_adapter().live_tensors(module).items()}
            )
        elif isinstance(module, TableLeaf):  # A table module's own state dict may be a copy.
            nn.Module._save_to_state_dict(module, state, prefix, keep_vars=True)
        else:
            module._save_to_state_dict(state, prefix, keep_vars=True)
    return state


def embedding_names(model: nn.Module) -> set[str]:
    """Return the names of all embedding weights, whether or not the pipeline does their lookups."""
    modules = modules_of(model)
    return {f"{prefix}weight" for prefix, each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)}


def tensors_of(live: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state without the modules' extra state, which may be anything."""
    return {name: value for name, value in live.items() if not name.endswith(EXTRA_STATE)}


def problems(live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """Return each reason why the saved state cannot be loaded into the live one."""
    found = [f"{name} is missing" for name in live if name not in saved]
    for name, target in tensors_of(live).items():
        if name in saved and (reason := matrices.mismatch(target, saved[name])):
            found.append(f"{name} {reason}")
    return found


def id_problems(name: str, table: ShardedTable, meanings: Mapping[str, str]) -> list[str]:
    """Compare a table's `ids` option with the one that it was saved with, if `meanings` has that."""
    saved = meanings.get(name, table.config.ids)
    if saved == table.config.ids:
        return []
    return [f'{name} was saved with ids="{saved}", and now has ids="{table.config.ids}"']


def refuse(found: list[str], what: str) -> None:
    """Raise a CheckpointError that begins with `what`, if any problem has been found."""
    distinct = list(dict.fromkeys(found))
    if len(distinct) > _MOST_PROBLEMS:
        distinct[_MOST_PROBLEMS:] = [f"and {len(distinct) - _MOST_PROBLEMS} more"]
    if distinct:
        raise CheckpointError(f"{what}: {'; '.join(distinct)}. Nothing was loaded")


def reserve(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Take the memory and the disk that `put` will need."""
    for name, target in tensors_of(live).items():
        matrices.reserve(target, saved[name])


def put_extra_state(model: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for prefix, module in modules_of(model):
        if prefix + EXTRA_STATE in live:
            module.set_extra_state(saved[prefix + EXTRA_STATE])


def put(model: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Copy the saved tensors into the live ones, and tell the tables that they have been loaded."""
    for name, target in tensors_of(live).items():
        matrices.fill(target, saved[name])
    for module in model.modules():
        count_load(module)


def all_problems(reports: list[tuple[list[str], list[str]]], saved: Mapping[str, Any]) -> list[str]:
    """Join the ranks' problems, and add one for each saved name that no rank has.

    Each rank's report is its problems and the names of its tensors.
    """
    known = {name for _, names in reports for name in names}
    unexpected = [f"{name} is not in the model" for name in saved if name not in known]
    return [problem for found, _ in reports for problem in found] + unexpected
