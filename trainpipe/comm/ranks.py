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
