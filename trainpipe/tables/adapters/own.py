"""The adapter for this project's own modules, EmbeddingBags and Embeddings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from batches import Jagged
from trainpipe.tables.adapters.collection import Collection, add_tables
from trainpipe.tables.config import outputs_of
from trainpipe.tables.modules import EmbeddingBags, Embeddings, Pooled


def is_own(module: nn.Module) -> bool:
    return isinstance(module, EmbeddingBags | Embeddings)


def describe(path: str, module: Any) -> Collection:
    outputs = outputs_of(module.tables)
    names = [output.name for output in outputs]
    collection = Collection(path, module, starts=[(-table.bound, table.bound) for table in module.tables])
    if isinstance(module, EmbeddingBags):
        collection.pooled = True
        collection.weighted = module.weighted
        collection.make_output = functools.partial(Pooled, names, [output.table.dim for output in outputs])
    else:
        collection.make_output = functools.partial(_sequences, names)
    if "forward" in vars(module) or type(module).forward not in (EmbeddingBags.forward, Embeddings.forward):
        collection.obstacle = "it has a forward of its own"
    add_tables(collection, module.tables)
    return collection


def _sequences(names: list[str], vectors: Sequence[Tensor], lengths: Sequence[Tensor], _: object) -> Any:
    return {name: Jagged([name], vectors[n], lengths[n]) for n, name in enumerate(names)}
