"""Moves weights between a sharded model and the plain, unsharded one: `gather`, `export` and `scatter`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainpipe.checkpoint import weights
from trainpipe.checkpoint.attempts import attempt
from trainpipe.checkpoint.storage import PathOrUrl
from trainpipe.checkpoint.streaming import streamed, write_together
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.comm import ranks
from trainpipe.tables import state_dicts
from trainpipe.tables.adapters import wrappers


def gather(model: nn.Module) -> dict[str, Any]:
    """Return a copy of the whole model on the CPU of every rank, which the unsharded model can load."""
    state_dict = streamed(model)
    for name, each in state_dict.items():
        if isinstance(each, Streamed):
            state_dict[name] = each.whole()
    state_dicts.put_in_order(state_dict, weights.live_state(model))
    return state_dict


def export(model: nn.Module, path: PathOrUrl, metadata: Mapping[str, str] | None = None) -> None:
    """Write the plain model's state dict from rank 0 as a safetensors file, which appears atomically.

    No rank holds more than a few rows of another's at a time.
    """
    write_together(streamed(model), path, metadata, wrappers.process_group(model))


def scatter(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Have every rank take its part of a plain state dict. This is the reverse of `gather` and `export`.

    As with `load_state_dict`, the optimizers' state stays as it is.
    """
    live = weights.live_state(model)
    saved = dict(state_dict)
    gather_values = functools.partial(ranks.gather, group=wrappers.process_group(model))
    # A table that is stored by its ids has several entries, which `join_entries` makes one in `saved`.
    own_problems = state_dicts.join_entries(saved, live) + weights.problems(live, saved)
    reports = gather_values((own_problems, list(live)))
    weights.refuse(weights.all_problems(reports, saved), "the state dict is another model's")
    extra_state = {name: copy.deepcopy(live[name]) for name in live.keys() - weights.tensors_of(live).keys()}

    def prepare() -> None:
        weights.reserve(live, saved)
        weights.put_extra_state(model, live, saved)

    attempt(prepare, lambda: weights.put_extra_state(model, live, extra_state), gather_values)
    weights.put(model, live, saved)
