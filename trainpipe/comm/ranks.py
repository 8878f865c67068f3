"""This process among the others, for code that runs between `progress()` calls."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """The value of every rank of `group`, by default of all ranks, on each of them."""
    values: list[Any] = [value] * (world_size() if group is None else group.size())
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def collectives_issued() -> int:
    """By this process so far, on any process group."""
    if world_size() == 1:
        return 0
    groups = [group for group in dist.distributed_c10d._world.pg_map if isinstance(group, dist.ProcessGroup)]
    backends: list[Any] = [group._get_backend(device) for group in groups for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends if _counts(backend))


def _counts(backend: Any) -> bool:
    return backend.name() in ("gloo", "nccl")
