"""This process among the others, for code that runs between `progress()` calls."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm.groups import OWN_GROUPS
from trainpipe.comm.peers import Peers

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """The value of every rank of `group`, by default of all ranks, on each of them.

    Once these ranks have a pipeline, its watchdog and its timeout cover the wait.
    """
    values: list[Any] = [value] * (world_size() if group is None else group.size())
    if len(values) == 1:
        return values
    if (peers := Peers.already_connected(group)) is not None:
        return peers.gather(value)
    dist.all_gather_object(values, value, group)
    return values


def broadcast(tensor: Tensor, source: int, group: dist.ProcessGroup) -> Tensor:
    """The tensor of the rank `source` of `group`, on any device. The others give one like it."""
    peers = Peers.already_connected(group)
    on_host = peers is not None or not uses_nccl(group)
    tensor = tensor.to("cpu" if on_host else "cuda").contiguous()
    as_bytes = tensor.view(-1).view(torch.uint8)  # no backend knows every dtype
    if peers is None:
        dist.broadcast(as_bytes, dist.get_global_rank(group, source), group)
    else:
        peers.broadcast_on_host(as_bytes, source)
    return tensor


def uses_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """`dist.get_backend` cannot tell: it says "undefined" for a group that was made without naming one."""
    return torch.cuda.is_available() and "nccl" in dist.get_backend_config(group)


def users_collectives(size: int | None = None) -> int:
    """How many this process has issued on process groups other than ours; of `size` ranks, if given."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map) if world_size() > 1 else ():
        if (
            isinstance(group, dist.ProcessGroup)
            and group.group_desc != OWN_GROUPS
            and size in (None, group.size())
        ):
            backends: list[Any] = [group._get_backend(device) for device in group._device_types]
            count += sum(
                each._get_sequence_number_for_group() for each in backends if each.name() in ("gloo", "nccl")
            )
    return count
