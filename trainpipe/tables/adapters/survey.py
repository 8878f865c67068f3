"""Finds the table modules of a model, and decides which of them the pipeline can serve.

To *serve* a module is to do its lookups in place of its forward. The others run as ordinary dense layers.
Each module is described by a Collection, which lists its tables. ModelTables starts from this survey.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from trainpipe.tables.adapters import own, plain
from trainpipe.tables.adapters.collection import Collection, leaves_attribute, leaves_of, obstacle_to_serving
from trainpipe.tables.adapters.torchrec import unsharded
from trainpipe.tables.adapters.wrappers import Found, has_sharded_processors, is_sharded, walk
from trainpipe.tables.assign import follow_declarations
from trainpipe.tables.leaves import require_own_parameter
from trainpipe.tables.table import ShardedTable, table_of
from trainpipe.tables.whole_reads import require_own_ranks

_WORTH_SERVING_BYTES = 1 << 20  # Serving must spare this many bytes of dense gradients in a step.


def sharded_adapter() -> Any:
    """Return the adapter for a user's DistributedModelParallel, which imports torchrec."""
    from trainpipe.tables.adapters.torchrec import sharded

    return sharded


def table_leaves(module: nn.Module) -> list[nn.Module]:
    """Return the modules that each hold one table's `weight`: this one, its submodules, or none."""
    if plain.is_plain(module):
        return [module]
    has_leaves = is_sharded(module) and hasattr(module, leaves_attribute(module))
    is_collection = has_leaves or own.is_own(module) or unsharded.is_collection(module)
    if is_collection:
        return list(leaves_of(module).values())
    return []


def spans_ranks(module: nn.Module) -> bool:
    """Say whether any table inside the module is sharded over the ranks."""
    tables = filter(None, map(table_of, module.modules()))
    return any(map(is_sharded, module.modules())) or any(each.rows.placement.is_sharded for each in tables)


def _distinct_modules(model: nn.Module) -> list[Found]:
    """Return each module once. One that has several paths goes by the first."""
    modules: dict[nn.Module, Found] = {}
    for each in walk(model):
        modules.setdefault(each.module, each)
    return list(modules.values())


def _describe(path: str, module: nn.Module) -> Collection | None:
    if is_sharded(module):
        return sharded_adapter().describe(path, module)
    if own.is_own(module):
        return own.describe(path, module)
    if unsharded.is_collection(module):
        return unsharded.describe(path, module)
    if plain.is_plain(module):
        return plain.describe(path, module)
    return None


def find_collections(model: nn.Module) -> list[Collection]:
    """Return a collection for each table module, with the declared optimizers applied to its tables."""
    collections = []
    for path, module, owner in _distinct_modules(model):
        if (collection := _describe(path, module)) is None:
            continue
        if collection.sharded:
            collection.owner = owner
            sharded_adapter().assign_optimizers(collection, owner)
        for table in () if collection.sharded else collection.tables:
            follow_declarations(table)
        collections.append(collection)
    return collections


@dataclass
class Survey:
    """The table modules that the pipeline can serve, and those that run as part of the dense network."""

    collections: list[Collection] = field(default_factory=list)
    unserved: list[Collection] = field(default_factory=list)  # The `obstacle` of each says why.
    # These are torchrec's sharded collections that have feature processors.
    processors: list[nn.Module] = field(default_factory=list)
    # This maps every table, served or not, to its state dict key, in the model's order.
    keys: dict[ShardedTable, str] = field(default_factory=dict)

    @property
    def tables(self) -> list[ShardedTable]:
        """The tables that the pipeline serves."""
        return [table for collection in self.collections for table in collection.tables]


def survey(model: nn.Module, ranks: int, serve_unsharded: bool, window: int) -> Survey:
    """Sort the model's table modules into those that the pipeline serves and those that it does not.

    `window` is the number of batches in an optimizer step. Without `serve_unsharded`, it serves only the
    tables that are not *whole*, which means an ordinary parameter on this rank's device.

    Raise NotImplementedError if one cannot be trained to the same weights as in a plain PyTorch loop.
    """
    result = Survey()
    for path, module, _ in _distinct_modules(model):
        unsharded.refuse_other_tables(path, module, ranks)
        if has_sharded_processors(module):
            result.processors.append(module)
    collections = find_collections(model)
    uses = Counter(table.parameter for collection in collections for table in collection.tables)
    tied = {parameter for parameter, count in uses.items() if count > 1}
    for collection in collections:
        result.keys.update(zip(collection.tables, collection.keys, strict=True))
        if not collection.sharded:
            _find_obstacle(collection, tied, ranks, serve_unsharded)
            if _is_faster_by_itself(collection, window):
                collection.obstacle = "that is faster for a whole table with no table optimizer"
        if collection.obstacle is not None:
            result.unserved.append(collection)
            continue
        result.collections.append(collection)
        for table in collection.tables:
            if collection.weighted and table.config.pooling == "mean":
                raise NotImplementedError(f'table "{table.name}": weighted ids need sum pooling')
    result.collections = _plain_ones_together(result.collections)
    return result


def _find_obstacle(collection: Collection, tied: set[Any], ranks: int, serve_unsharded: bool) -> None:
    collection.obstacle = obstacle_to_serving(collection, tied)
    not_whole = [table for table in collection.tables if not table.is_whole]
    if not not_whole and not serve_unsharded:
        collection.obstacle = "it is part of a stage"
    if not_whole and collection.obstacle is not None:
        raise NotImplementedError(
            f"{collection.path or 'the model'} is sharded, mapped or cached, so the pipeline must serve its "
            f"calls, and cannot: {collection.obstacle}"
        )
    for table in not_whole:
        require_own_parameter(table)
        require_own_ranks(table.rows)
        if table.rows.placement.ranks != ranks:
            raise NotImplementedError(
                f'table "{table.name}" has not been sharded over the ranks that are to train it; see '
                "trainpipe.shard"
            )


def _is_faster_by_itself(collection: Collection, window: int) -> bool:
    """Return whether an nn.Embedding or nn.EmbeddingBag is faster running its own forward than served.

    If it needs a dense gradient, serving builds that once for each optimizer step, and not once for each
    batch. That pays only for a large table under gradient accumulation.
    """
    if not collection.plain or collection.obstacle is not None:
        return False
    (table,) = collection.tables
    needs_dense_gradient = table.is_whole and table.rule is None and table.config.ids == "index"
    return needs_dense_gradient and (window - 1) * table.parameter.nbytes < _WORTH_SERVING_BYTES


def _plain_ones_together(collections: list[Collection]) -> list[Collection]:
    """Make one collection of all plain embeddings, so that they share their lookups and their updates."""
    if not (plain_ones := [each for each in collections if each.plain]):
        return collections
    tables = [each.tables[0] for each in plain_ones]
    together = replace(plain_ones[0], tables=tables, keys=[each.keys[0] for each in plain_ones])
    return [each for each in collections if not each.plain] + [together]
