"""A sharded model's whole tensors, passing by every rank a few rows at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.checkpoint import blocks, keyed, tensor_file, weights
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.comm import ranks
from trainpipe.errors import CheckpointError, describe
from trainpipe.tables.discover import wrappers
from trainpipe.tables.held import state_dicts
from trainpipe.tables.held.holding import Holding
from trainpipe.tables.store import memory


class _Held(NamedTuple):
    """A block of a tensor, and the rank to get it from."""

    rank: int
    at: tuple[int, ...]
    shape: tuple[int, ...]


def streamed(model: nn.Module) -> dict[str, Any]:
    """The plain model's state dict, as Streamed tensors.

    Every rank goes through the blocks of each tensor, in the same order.
    """
    group = wrappers.process_group(model)
    flat = _with_plain_keys(weights.live_state(model), group)
    outlines: dict[str, tuple[Any, Any, dict[Any, _Held]]] = {}
    extras: dict[str, Any] = {}
    for rank, theirs in enumerate(ranks.gather({n: _outline(n, v) for n, v in flat.items()}, group)):
        for name, (shape, dtype, held) in theirs.items():
            if shape is None:
                extras.setdefault(name, held)
            elif held:
                found = outlines.setdefault(name, (shape, dtype, {}))[2]
                for at, size in held:  # of several copies, the lowest rank's counts
                    found.setdefault(at, _Held(rank, at, size))
    return extras | {
        name: Streamed(shape, dtype, _rows(flat.get(name), shape, dtype, list(held.values()), group))
        for name, (shape, dtype, held) in outlines.items()
    }


def _with_plain_keys(live: Mapping[str, Any], group: dist.ProcessGroup | None) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in live.items():
        if isinstance(value := keyed.as_blocks(value), keyed.Live):
            prefix = name.removesuffix("weight")
            flat |= {prefix + key: each for key, each in _as_one_part(value.holding, group).items()}
        else:
            flat[name] = value
    return flat


def _as_one_part(holding: Holding, group: dist.ProcessGroup | None) -> dict[str, Any]:
    """A mapped table as its unsharded module has it. In each tensor, the ranks' rows follow one another."""
    part = state_dicts.own_part(holding)
    header, counts = state_dicts.Header(*part.pop("header").tolist()), part.pop("counts")
    own = {key: len(tensor) for key, tensor in part.items()}, counts
    reports, rank = (ranks.gather(own, group), ranks.rank()) if holding.blocks else ([own], 0)
    total = torch.stack([theirs for _, theirs in reports]).sum(0)
    total[0] = counts[0]  # the windows, which every rank counts
    whole: dict[str, Any] = {
        "header": torch.tensor(header._replace(part=0, parts=1), device="cpu"),
        "counts": total,
    }
    for key, tensor in part.items():
        sizes = [lengths[key] for lengths, _ in reports]
        whole[key] = {"shape": [sum(sizes), *tensor.shape[1:]]}
        # An empty block would hide the next rank's, which starts at its row.
        if len(tensor) or not any(sizes):
            whole[key][f"at {sum(sizes[:rank])}" + ",0" * (tensor.dim() - 1)] = tensor
    return whole


def _outline(name: str, value: Any) -> tuple[Any, Any, Any]:
    if name.endswith(weights.EXTRA_STATE):
        return None, None, value
    held = blocks.blocks_of(value)
    return blocks.shape_of(value), held and held[0][1].dtype, [(at, tuple(t.shape)) for at, t in held]


def _rows(own: Any, shape: Any, dtype: torch.dtype, held: list[_Held], group: Any) -> Iterator[Tensor]:
    if not shape:  # a scalar goes as one row
        own, shape, held = None if own is None else own.reshape(1), (1,), [_Held(held[0].rank, (0,), (1,))]
    # Used for every block: fresh ones would fragment the heap, until it held a dozen of them.
    result, incoming = (torch.empty(0, dtype=dtype, device="cpu") for _ in range(2))
    for rows in memory.blocks(shape[0], torch.Size(shape[1:]).numel() * dtype.itemsize):
        result.resize_(rows.stop - rows.start, *shape[1:])
        corner = (rows.start, *[0] * len(shape[1:]))
        for each in held:
            if (shared := blocks.overlap((corner, result), (each.at, each))) is None:
                continue
            target, is_own = result[shared[0]], group is None or group.rank() == each.rank
            if is_own:
                piece = dict(blocks.blocks_of(own))[each.at].detach()[shared[1]]
            else:
                piece = incoming.resize_(target.shape)
            alone = group is None or group.size() == 1
            target.copy_(piece if alone else ranks.broadcast(piece, each.rank, group))
        yield result


def write_together(
    tensors: Mapping[str, Any], path: str | os.PathLike[str], metadata: Mapping[str, str] | None, group: Any
) -> None:
    """The tensors are those of `streamed`."""
    final = Path(path)
    if others := [name for name, value in tensors.items() if not isinstance(value, Streamed)]:
        raise CheckpointError(f"cannot export to {path}: {others[0]} is not a tensor")
    draft, complaint = final.with_name(f".writing-{final.name}"), None
    if group is None or group.rank() == 0:
        try:
            tensor_file.write(draft, tensors, metadata)
            draft.replace(final)
        except OSError as error:
            draft.unlink(missing_ok=True)
            complaint = f"cannot export to {path}: {describe(error)}"
    for each in tensor_file.in_file_order(tensors).values():  # whatever is left: all ranks take part
        for _ in each.blocks:
            pass
    if (complaint := ranks.gather(complaint, group)[0]) is not None:
        raise CheckpointError(complaint)
