"""Remembers which tables were frozen when torchrec replaces their module, since torchrec forgets that.

A sharded bag collection keeps its old parameters, but a sequence collection keeps nothing. So this module
asks torch to tell it of every replacement, from the moment that it is imported.
"""

from __future__ import annotations

import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_frozen: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _note_replacement(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if new is not None and type(new).__name__ == "ShardedEmbeddingCollection":
        tables = getattr(parent._modules.get(name), "embeddings", None)
        if tables is not None and new not in _frozen:
            _frozen[new] = {table for table, leaf in tables.items() if not leaf.weight.requires_grad}


register_module_module_registration_hook(_note_replacement)


def frozen_tables(sharded: nn.Module) -> set[str] | None:
    """Return the names of the tables that were frozen, or None if sharding came before this import."""
    return _frozen.get(sharded)
