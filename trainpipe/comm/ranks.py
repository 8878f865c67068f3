"""The rank, the world size and simple collectives, for code that runs between `progress()` calls.

Metrics, checkpoints and the Trainer use these. They also work in a process that has no process group.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainpipe.comm.groups import OWN_GROUPS
from trainpipe.comm.peers import Peers

T = TypeVar("T")


def rank() -> int:
    """Return this process's rank, which is 0 without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    return 0


def world_size() -> int:
    """Return the number of ranks, which is 1 without a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return 1


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return the value of every rank of `group`, by default of all ranks, on each of them.

    Once these ranks have a pipeline, the wait has its timeout, and ends at once if a rank fails.
    """
    size = world_size()
    if group is not None:
        size = group.size()
    values: list[Any] = [value] * size
    if len(values) == 1:
        return values
    if (peers := Peers.already_connected(group)) is not None:
        return peers.gather(value)
    dist.all_gather_object(values, value, group)
    return values


def broadcast(tensor: Tensor, source: int, group: dist.ProcessGroup) -> Tensor:
    """Return the tensor of the rank `source` of `group`. The others pass one of the same shape and dtype.

    The result is on whichever device the transport needs.
    """
    peers = Peers.already_connected(group)
    device = "cpu"
    if peers is None and uses_nccl(group):
        device = "cuda"
    tensor = tensor.to(device).contiguous()
    as_bytes = tensor.view(-1).view(torch.uint8)  # No backend knows every dtype.
    if peers is None:
        dist.broadcast(as_bytes, dist.get_global_rank(group, source), group)
    else:
        peers.broadcast_on_host(as_bytes, source)
    return tensor


def uses_nccl(group: dist.ProcessGroup | None = None) -> bool:
    """Return whether the group has NCCL. `dist.get_backend` says "undefined" if no backend was named."""
    return torch.cuda.is_available() and "nccl" in dist.get_backend_config(group)


def users_collectives(size: int | None = None) -> int:
    """Count this process's collectives on the user's process groups, or only on those of `size` ranks."""
    if world_size() == 1:
        return 0
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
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
