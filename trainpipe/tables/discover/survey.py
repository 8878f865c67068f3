"""Finding the table modules of a model. `survey` only looks; `take_over` makes the few changes needed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from trainpipe.tables import torchrec_private
from trainpipe.tables.discover import local
from trainpipe.tables.discover.wrappers import Found, has_sharded_processors, is_sharded, walk
from trainpipe.tables.held.modules import is_whole
from trainpipe.tables.optim.declarations import declarations, declare, declared, parts
from trainpipe.tables.optim.in_backward import step_in_backward
from trainpipe.tables.optim.kinds import NEEDS_WHOLE_ROWS, kind_of, needs_whole_rows
from trainpipe.tables.optim.rates import Rate, first_group, schedule_group
from trainpipe.tables.spec import Collection, DenseTable, PlacedTable


@dataclass
class Survey:
    """The table modules that the pipeline can serve, and why it cannot serve the others."""

    collections: list[Collection] = field(default_factory=list)
    unserved: dict[str, str] = field(default_factory=dict)  # by path; they run as part of the dense network
    dense_tables: list[DenseTable] = field(default_factory=list)  # theirs
    processors: list[nn.Module] = field(default_factory=list)  # torchrec's sharded wrappers of collections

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
                found.collections.append(local.describe(path, module, ranks))
            elif not all(map(is_whole, local.leaves(module).values())):
                raise NotImplementedError(
                    f"{path or 'the model'} is sharded, mapped or cached, so the pipeline must serve its "
                    f"calls, and cannot: {reason}"
                )
            else:
                found.unserved[path] = reason
                found.dense_tables += local.describe_unserved(path, module)
        elif has_sharded_processors(module):
            found.processors.append(module)
        else:
            _refuse_other_tables(path, type(module).__name__, ranks)
    found.collections = _plain_ones_together(found.collections)
    for collection in found.collections:
        for placed in collection.tables:
            if collection.weighted and placed.table.pooling == "mean":
                raise NotImplementedError(f'table "{placed.table.name}": weighted ids need sum pooling')
    return found


def _plain_ones_together(collections: list[Collection]) -> list[Collection]:
    """So that they share their lookups and their updates."""
    if not (plain := [each for each in collections if each.plain]):
        return collections
    guard = next((each.guard for each in plain if each.guard is not None), None)
    together = replace(plain[0], tables=[each.tables[0] for each in plain], guard=guard)
    return [each for each in collections if not each.plain] + [together]


def _refuse_other_tables(path: str, kind: str, ranks: int) -> None:
    if ranks > 1 and kind == "ManagedCollisionCollection":
        raise NotImplementedError(
            f"{path} uses managed collision: each rank would map ids its own way; {local.MAP_INSTEAD}"
        )
    if kind.startswith(("FusedEmbedding", "SplitTableBatchedEmbeddingBagsCodegen")):
        raise NotImplementedError(
            f"{path} is a {kind}, which updates inside backward(); use a plain "
            "collection, with trainpipe.shard or apply_optimizer_in_backward"
        )


def refuse_optimizers_of_shards(found: Survey, optimizer: Any, ranks: int) -> None:
    """A dense-kernel table may have the pipeline's optimizer, which then sees each shard on its own."""
    tables = [
        placed for collection in found.collections if collection.sharded for placed in collection.tables
    ]
    for placed in found.tables if optimizer is not None else ():
        if placed.keyed is not None and placed.sparse is None and placed.parameter.requires_grad:
            raise NotImplementedError(
                f'table "{placed.table.name}" maps its ids, so it needs a table optimizer; see '
                "trainpipe.shard"
            )
    shards = {placed.parameter: placed for placed in tables if placed.lr is None and not placed.replicated}
    for part in parts(optimizer):
        for placed in (shards[p] for group in part.param_groups for p in group["params"] if p in shards):
            if needs_whole_rows(kind_of(type(part))) and not placed.whole_rows:
                raise NotImplementedError(f'table "{placed.table.name}": {NEEDS_WHOLE_ROWS}')
            if ranks > 1 and torchrec_private.clips_by_norm(part):
                raise NotImplementedError(
                    "GradientClippingOptimizer would clip each rank by its own shard of table "
                    f'"{placed.table.name}"; use clip_norm, which takes the norm over all ranks'
                )


def local_weights(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """The parameter of every unsharded table, served or not, by its module and its name."""
    modules = [each for each in walk(model) if local.is_local(each.module)]
    tables = [table for path, module, _ in modules for table in local.describe_unserved(path, module)]
    return {(each.module, each.table.name): each.parameter for each in tables}


def settle_declarations(model: nn.Module) -> None:
    """Give every unsharded table the optimizers that it is to train by."""
    for weight in local_weights(model).values():
        chosen = local.effective_declarations(weight)
        if chosen and [each.instance for each in chosen] != declared(weight):
            declare(weight, chosen)


def pass_declarations_on(before: dict[tuple[nn.Module, str], Tensor]) -> None:
    """A table keeps its optimizer when its parameter is replaced, as by `load_state_dict(assign=True)`."""
    for (module, name), old in before.items():
        new = local.leaves(module)[name]._parameters.get("weight")
        if new is None or new is old or declarations(new) or not (chosen := declarations(old)):
            continue
        declare(new, [each._replace(instance=None) for each in chosen])
        for earlier, optimizer in zip(declared(old), declared(new), strict=False):
            if new.shape == old.shape:
                optimizer.load_state_dict(earlier.state_dict())
        if not chosen[0].is_default:
            step_in_backward(new)


def take_over(collection: Collection) -> None:
    """Make a collection ready to train: build its tables' optimizers, and follow their rates."""
    if collection.sharded:
        from trainpipe.tables.discover import sharded  # which imports torchrec

        sharded.take_over(collection)
    local.take_state(collection.tables)
    for placed in collection.tables:
        if placed.lr is not None:
            optimizers = [placed.fused_optimizer, *declared(placed.parameter), *declared(placed.origin)]
            optimizers += [] if placed.holding is None else placed.holding.superseded
            placed.rate = rate_of(placed.module, placed.table.name, placed.lr, optimizers)


def take_over_processors(found: Survey) -> None:
    for module in found.processors:
        from trainpipe.tables.discover import sharded  # which imports torchrec

        sharded.take_over_processors(module)


def rate_of(module: nn.Module, table: str, lr: float, optimizers: list[Any]) -> Rate:
    """It follows the table's group in `trainpipe.table_optimizer`, and the optimizers that users hold."""
    own = schedule_group(module, table, lr)
    with_groups = [each for each in dict.fromkeys(optimizers) if each is not None and each.param_groups]
    return Rate(lr, [lambda: own, *map(first_group, with_groups)])
