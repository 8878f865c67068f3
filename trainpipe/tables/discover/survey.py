"""Finding the table modules of a model."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainpipe.tables.discover import local
from trainpipe.tables.optimizers import NEEDS_WHOLE_ROWS, kind_of, parts, settle_declaration
from trainpipe.tables.spec import Collection, Placed


def _is_torchrec(module: nn.Module, home: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"torchrec.distributed.{home}"), name, None)
    return kind is not None and isinstance(module, kind)


def is_sharded(module: nn.Module) -> bool:
    return _is_torchrec(module, "types", "ShardedModule")


def is_sharded_model(module: nn.Module) -> bool:
    return _is_torchrec(module, "model_parallel", "DistributedModelParallel")


def unwrap(module: Any) -> nn.Module:
    """The user's own module, inside DDP, DistributedModelParallel or torch.compile."""
    while True:
        if isinstance(module, DistributedDataParallel) or is_sharded_model(module):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def walk(module: nn.Module, path: str = "", owner: Any = None) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module down to the table modules: its path in the plain model, and the sharded model above it."""
    if (inner := unwrap(module)) is not module:
        owner = next((wrapper for wrapper in _wrappers(module, inner) if is_sharded_model(wrapper)), owner)
    yield path, inner, owner
    if not is_sharded(inner):
        for name, child in inner.named_children():
            yield from walk(child, f"{path}.{name}".lstrip("."), owner)


def _wrappers(module: nn.Module, inner: nn.Module) -> Iterator[nn.Module]:
    while module is not inner:
        yield module
        module = next(module.children())


def process_group(model: nn.Module) -> dist.ProcessGroup | None:
    """The ranks that train the model together."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            return module.process_group
        if is_sharded(module):
            from trainpipe.tables.discover import sharded

            return sharded.process_group(module)
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


@dataclass
class Survey:
    collections: list[Collection] = field(default_factory=list)
    unserved: dict[str, str] = field(default_factory=dict)  # path: why it runs as part of the dense network

    @property
    def tables(self) -> list[Placed]:
        return [placed for collection in self.collections for placed in collection.tables]


def survey(model: nn.Module, ranks: int, serve_unsharded: bool = True) -> Survey:
    found, seen = Survey(), set()
    modules = [entry for entry in walk(model) if not (entry[1] in seen or seen.add(entry[1]))]  # type: ignore[func-returns-value]
    uses = Counter(
        w for _, module, _ in modules if local.is_local(module) for w in local.weights_of(module).values()
    )
    tied = {weight for weight, count in uses.items() if count > 1}
    for path, module, owner in modules:
        if is_sharded(module):
            from trainpipe.tables.discover import sharded

            found.collections.append(sharded.collect(path, module, owner))
        elif ranks > 1 and type(module).__name__ == "ManagedCollisionCollection":
            raise NotImplementedError(f"{path} uses managed collision: each rank would map ids its own way")
        elif type(module).__name__.startswith(("FusedEmbedding", "SplitTableBatchedEmbeddingBagsCodegen")):
            raise NotImplementedError(
                f"{path} is a {type(module).__name__}, which updates inside backward(); use a plain "
                "collection, with trainpipe.shard or apply_optimizer_in_backward"
            )
        elif local.is_local(module):
            for weight in local.weights_of(module).values():
                settle_declaration(weight)
            if reason := local.obstacle(module, tied) if serve_unsharded else "it is part of a stage":
                found.unserved[path] = reason
            else:
                found.collections.append(local.collect(path, module, replicated=ranks > 1))
    for collection in found.collections:
        for placed in collection.tables:
            if collection.weighted and placed.table.pooling == "mean":
                raise NotImplementedError(f'table "{placed.table.name}": weighted ids need sum pooling')
    return found


def refuse_split_rows(found: Survey, optimizer: Any) -> None:
    """A dense-kernel table may have the pipeline's optimizer, which then sees each shard on its own."""
    split = {p.parameter: p for p in found.tables if not p.whole_rows and p.rate is None}
    for part in parts(optimizer):
        if kind_of(type(part)) == "rowwise_adagrad":
            for placed in (split[p] for group in part.param_groups for p in group["params"] if p in split):
                raise NotImplementedError(f'table "{placed.table.name}": {NEEDS_WHOLE_ROWS}')
