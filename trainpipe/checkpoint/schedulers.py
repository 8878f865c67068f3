"""Saves and loads the state of a pipeline's learning-rate schedulers.

A scheduler keeps lists with an entry for each parameter group, and another sharding plan may have other
groups. Such lists are therefore loaded only if the groups are the same.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any


def collect(schedulers: Sequence[Any]) -> dict[str, Any]:
    return {"schedulers": [each.state_dict() for each in schedulers], "groups": _group_sizes(schedulers)}


def restore(schedulers: Sequence[Any], state: Mapping[str, Any], same_ranks: bool) -> None:
    """Load what `collect` gave. `same_ranks` says whether it was saved by as many ranks as there are now."""
    same_groups = same_ranks and state["groups"] == _group_sizes(schedulers)
    for scheduler, saved in zip(schedulers, copy.deepcopy(state["schedulers"]), strict=False):
        if not same_groups:
            saved = _keep_lists(saved, scheduler.state_dict(), scheduler)
        scheduler.load_state_dict(saved)


def _group_sizes(schedulers: Sequence[Any]) -> list[list[int]]:
    """Return the size of each scheduler's parameter groups, which shows if its lists still mean the same."""
    optimizers = [getattr(scheduler, "optimizer", None) for scheduler in schedulers]
    return [[len(group["params"]) for group in getattr(each, "param_groups", [])] for each in optimizers]


def _keep_lists(saved: Any, current: Any, scheduler: Any) -> Any:
    """Return the saved state, but with the scheduler's current lists of per-group values."""
    if type(saved) is dict and isinstance(current, dict):
        merged = {key: _keep_lists(value, current.get(key), scheduler) for key, value in saved.items()}
        if "_last_lr" in saved:
            merged["_last_lr"] = [group["lr"] for group in scheduler.optimizer.param_groups]
        return merged
    if not (isinstance(saved, list) and isinstance(current, list)):
        return saved
    has_inner_schedulers = len(saved) == len(current) and all(isinstance(each, dict) for each in saved)
    if has_inner_schedulers:
        return [_keep_lists(*pair, scheduler) for pair in zip(saved, current, strict=True)]
    return current
