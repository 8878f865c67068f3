"""Seeing through DDP, DistributedModelParallel and torch.compile, without importing torchrec."""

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
    """We see it as the ordinary module that it was: dense feature processors, and a sharded collection."""
    return _is_torchrec(module, "fp_embeddingbag", "ShardedFeatureProcessedEmbeddingBagCollection")


def _is_sharded_model(module: nn.Module) -> bool:
    return _is_torchrec(module, "model_parallel", "DistributedModelParallel")


def _layers(module: Any) -> Iterator[nn.Module]:
    """The wrappers from the outside in, and last the user's own module."""
    while True:
        yield module
        if isinstance(module, DistributedDataParallel) or _is_sharded_model(module):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return


def unwrap(module: nn.Module) -> nn.Module:
    """The user's own module."""
    *_, inner = _layers(module)
    return inner


class Found(NamedTuple):
    """A module, its path in the plain model, and the DistributedModelParallel above it if there is one."""

    path: str
    module: nn.Module
    owner: Any


def walk(module: nn.Module, path: str = "", owner: Any = None) -> Iterator[Found]:
    """Each module of the plain model. What lies inside a sharded one is torchrec's own."""
    *wrappers, inner = _layers(module)
    owner = next(filter(_is_sharded_model, wrappers), owner)
    yield Found(path, inner, owner)
    if not is_sharded(inner):
        for name, child in inner.named_children():
            yield from walk(child, f"{path}.{name}".lstrip("."), owner)


def process_group(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that train the model together."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group
        if is_sharded(module):
            return getattr(torchrec_private.environment(module), "process_group", None)
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
