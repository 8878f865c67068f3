"""Finding the table modules of a model. `survey` only looks; `take_over` makes the few changes needed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainpipe.tables.discover import local
from trainpipe.tables.discover.wrappers import Found, is_sharded, walk
from trainpipe.tables.optim.declarations import declare, declared, parts
from trainpipe.tables.optim.kinds import NEEDS_WHOLE_ROWS, kind_of, needs_whole_rows
from trainpipe.tables.optim.rates import Rate, first_group, schedule_group
from trainpipe.tables.spec import Collection, PlacedTable


@dataclass
class Survey:
    """The table modules that the pipeline can serve, and why it cannot serve the others."""

    collections: list[Collection] = field(default_factory=list)
    unserved: dict[str, str] = field(default_factory=dict)  # by path; they run as part of the dense network

    @property
    def tables(self) -> list[PlacedTable]:
        return [placed for collection in self.collections for placed in collection.tables]


def survey(model: nn.Module, ranks: int, serve_unsharded: bool = True) -> Survey:
    """Raises NotImplementedError for whatever would not equal the plain loop."""
    modules: dict[nn.Module, Found] = {}
    for each in walk(model):
        modules.setdefault(each.module, each)  # one with several paths goes by the first
    uses = Counter(
        w for module in modules if local.is_local(module) for w in local.weights_of(module).values()
    )
    tied = {weight for weight, count in uses.items() if count > 1}
    found = Survey()
    for path, module, owner in modules.values():
        if is_sharded(module):
            from trainpipe.tables.discover import sharded  # which imports torchrec

            found.collections.append(sharded.describe(path, module, owner))
        elif local.is_local(module):
            reason = local.obstacle(module, tied) if serve_unsharded else "it is part of a stage"
            if reason is None:
                found.collections.append(local.describe(path, module, replicated=ranks > 1))
            else:
                found.unserved[path] = reason
        else:
            _refuse_other_tables(path, type(module).__name__, ranks)
    for collection in found.collections:
        for placed in collection.tables:
            if collection.weighted and placed.table.pooling == "mean":
                raise NotImplementedError(f'table "{placed.table.name}": weighted ids need sum pooling')
    return found


def _refuse_other_tables(path: str, kind: str, ranks: int) -> None:
    if ranks > 1 and kind == "ManagedCollisionCollection":
        raise NotImplementedError(f"{path} uses managed collision: each rank would map ids its own way")
    if kind.startswith(("FusedEmbedding", "SplitTableBatchedEmbeddingBagsCodegen")):
        raise NotImplementedError(
            f"{path} is a {kind}, which updates inside backward(); use a plain "
            "collection, with trainpipe.shard or apply_optimizer_in_backward"
        )


def refuse_split_rows(found: Survey, optimizer: Any) -> None:
    """A dense-kernel table may have the pipeline's optimizer, which then sees each shard on its own."""
    split = {
        placed.parameter: placed for placed in found.tables if not placed.whole_rows and placed.lr is None
    }
    for part in parts(optimizer):
        if needs_whole_rows(kind_of(type(part))):
            for parameter in (p for group in part.param_groups for p in group["params"] if p in split):
                raise NotImplementedError(f'table "{split[parameter].table.name}": {NEEDS_WHOLE_ROWS}')


def settle_declarations(model: nn.Module) -> None:
    """Give every unsharded table, served or not, the optimizers that it is to train by."""
    for _, module, _ in walk(model):
        if local.is_local(module):
            for weight in local.weights_of(module).values():
                if chosen := local.effective_declarations(weight):
                    declare(weight, chosen)


def take_over(collection: Collection) -> None:
    """Make a collection ready to train: build its tables' optimizers, and follow their rates."""
    if collection.sharded:
        from trainpipe.tables.discover import sharded  # which imports torchrec

        sharded.take_over(collection)
    else:
        local.take_over(collection)
    for placed in collection.tables:
        if placed.lr is not None:
            placed.rate = _rate(collection.module, placed, placed.lr)


def _rate(module: nn.Module, placed: PlacedTable, lr: float) -> Rate:
    """It follows every optimizer that a user may hold for the table."""
    own = schedule_group(module, placed.table.name, lr)
    optimizers = [placed.fused_optimizer, *declared(placed.parameter), *declared(placed.origin)]
    with_groups = [each for each in dict.fromkeys(optimizers) if each is not None and each.param_groups]
    return Rate(lr, [lambda: own, *map(first_group, with_groups)])
