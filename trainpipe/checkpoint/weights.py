"""A model's weights and buffers under the names that the plain, unwrapped model has for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.checkpoint import blocks
from trainpipe.comm import ranks
from trainpipe.errors import CheckpointError
from trainpipe.tables.discover import wrappers
from trainpipe.tables.spec import note_load

EXTRA_STATE = "_extra_state"


def modules_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module with its names' prefix, once for every path that leads to it."""
    module = wrappers.unwrap(module)
    yield prefix, module
    if wrappers.is_sharded(module):
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from modules_of(child, f"{prefix}{name}.")


def live_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, not copies. Parameters keep their type."""
    state: dict[str, Any] = {}
    for prefix, module in modules_of(model):
        if wrappers.is_sharded(module):
            from trainpipe.tables.discover.sharded import local_blocks, whole_shape

            for name, value in module.state_dict().items():
                held = [block for block in local_blocks(value) if block[1].numel()]
                replicated = type(value) is Tensor
                state[prefix + name] = value if replicated else blocks.from_blocks(whole_shape(value), held)
        else:
            module._save_to_state_dict(state, prefix, keep_vars=True)
    return state


def problems(live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    found = [f"{name} is missing" for name in live if name not in saved]
    for name, target in live.items():
        if name not in saved or name.endswith(EXTRA_STATE):
            continue
        if reason := blocks.mismatch(target, saved[name]):
            found.append(f"{name} {reason}")
    return found


def refuse(found: list[str], what: str) -> None:
    if found := list(dict.fromkeys(found)):
        more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
        raise CheckpointError(f"{what}: {'; '.join(found[:6])}{more}. Nothing was loaded")


def put(model: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name, target in live.items():
        if not name.endswith(EXTRA_STATE):
            blocks.fill(target, saved[name])
    for prefix, module in modules_of(model):
        if prefix + EXTRA_STATE in live:
            module.set_extra_state(saved[prefix + EXTRA_STATE])
        note_load(module)


def gather(model: nn.Module) -> dict[str, Any]:
    """A copy of the whole model on the CPU of every rank, which the unsharded model can load."""
    live, group = live_state(model), wrappers.process_group(model)
    outline = {name: _outline(name, value) for name, value in live.items()}
    whole: dict[str, Any] = {}
    done = set()
    for rank, theirs in enumerate(ranks.gather(outline, group)):
        for name, (shape, dtype, held) in theirs.items():
            if shape is None:
                whole.setdefault(name, held)
                continue
            for at, size in held:
                if (name, at) not in done:  # of several copies, the lowest rank's counts
                    done.add((name, at))
                    if name not in whole:
                        whole[name] = torch.empty(shape, dtype=dtype)
                    ranges = tuple(slice(start, start + n) for start, n in zip(at, size, strict=True))
                    part = whole[name][ranges]
                    part.copy_(_block_of_rank(live.get(name), at, part, rank, group))
    return whole


def _outline(name: str, value: Any) -> tuple[Any, Any, Any]:
    if name.endswith(EXTRA_STATE):
        return None, None, value
    held = blocks.blocks_of(value)
    return blocks.shape_of(value), held and held[0][1].dtype, [(at, tensor.shape) for at, tensor in held]


def _block_of_rank(value: Any, at: Any, like: Tensor, rank: int, group: dist.ProcessGroup | None) -> Tensor:
    own = group is None or group.rank() == rank
    tensor = dict(blocks.blocks_of(value))[at].detach() if own else torch.empty(like.shape, dtype=like.dtype)
    if group is not None and group.size() > 1:
        return ranks.broadcast(tensor, rank, group)
    return tensor


def scatter(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """The reverse of `gather`: every rank takes its part of a plain state dict."""
    live = live_state(model)
    reports = ranks.gather((problems(live, state_dict), list(live)), wrappers.process_group(model))
    refuse(all_problems(reports, state_dict), "the state dict is another model's")
    put(model, live, state_dict)


def all_problems(reports: list[tuple[list[str], list[str]]], saved: Mapping[str, Any]) -> list[str]:
    """From each rank's problems and names. A name is unexpected only if no rank has it."""
    known = {name for _, names in reports for name in names}
    unexpected = [f"{name} is not in the model" for name in saved if name not in known]
    return [problem for found, _ in reports for problem in found] + unexpected
