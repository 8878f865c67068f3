"""Finds the user's modules inside DDP, DistributedModelParallel and torch.compile. It imports no torchrec."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainpipe.tables import torchrec_private


def _is_torchrec(module: nn.Module, file: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"torchrec.distributed.{file}"), name, None)
    return kind is not None and isinstance(module, kind)


def is_sharded(module: nn.Module) -> bool:
    return _is_torchrec(module, "types", "ShardedModule") and not has_sharded_processors(module)


def has_sharded_processors(module: nn.Module) -> bool:
    """Return whether this is torchrec's sharded collection with feature processors.

    It is treated as the ordinary module that it was: dense processors, and a sharded collection.
    """
    return _is_torchrec(module, "fp_embeddingbag", "ShardedFeatureProcessedEmbeddingBagCollection")


def _is_sharded_model(module: nn.Module) -> bool:
    return _is_torchrec(module, "model_parallel", "DistributedModelParallel")


def _layers(module: Any) -> Iterator[nn.Module]:
    """Yield the wrappers from the outside in, and last the user's own module."""
    while True:
        yield module
        if isinstance(module, DistributedDataParallel) or _is_sharded_model(module):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return


def has_compiled_parts(model: nn.Module) -> bool:
    """Say whether `torch.compile` has been put around the model or one of its modules."""
    return any(
        "_orig_mod" in each._modules or each._compiled_call_impl is not None for each in model.modules()
    )


def unwrap(module: nn.Module) -> nn.Module:
    """Return the user's own module from inside its wrappers."""
    *_, inner = _layers(module)
    return inner


class Found(NamedTuple):
    """A module, its path in the plain model, and the DistributedModelParallel above it if there is one."""

    path: str
    module: nn.Module
    owner: Any


def walk(module: nn.Module, path: str = "", owner: Any = None) -> Iterator[Found]:
    """Yield each module of the plain model, without descending into torchrec's sharded modules."""
    *wrappers, inner = _layers(module)
    owner = next(filter(_is_sharded_model, wrappers), owner)
    yield Found(path, inner, owner)
    if not is_sharded(inner):
        for name, child in inner.named_children():
            yield from walk(child, f"{path}.{name}".lstrip("."), owner)


def process_group(model: nn.Module) -> dist.ProcessGroup | None:
    """Return the process group of the ranks that train the model together."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group
        if is_sharded(module):
            return getattr(torchrec_private.environment(module), "process_group", None)
    if dist.is_available() and dist.is_initialized():
        return dist.group.WORLD
    return None
