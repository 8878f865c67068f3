"""The adapter for the modules in a user's own DistributedModelParallel, with their shards and optimizers.

torchrec plans, allocates and saves them. The pipeline looks rows up and updates them in place, because
the fused kernels update inside backward(), before the accumulated gradient is known.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv2D
from torchrec.modules.fp_embedding_modules import apply_feature_processors_to_kjt

from batches import Jagged
from trainpipe.tables import torchrec_private
from trainpipe.tables.adapters.collection import Collection, hook_dicts, leaves_attribute, leaves_of
from trainpipe.tables.adapters.torchrec import frozen, plans, unsharded
from trainpipe.tables.adapters.torchrec.rates import fused_optimizer_of
from trainpipe.tables.assign import follow_declarations
from trainpipe.tables.config import outputs_of
from trainpipe.tables.optim.declarations import Declaration, declarations, declare, declared
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.optim.kinds import (
    NEEDS_WHOLE_ROWS,
    dense_form,
    is_ours,
    kind_of_fused,
    needs_whole_rows,
    row_optimizer,
    sparse_form,
)
from trainpipe.tables.optim.rates import Rate, same_rate
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.placement import Block, Placement
from trainpipe.tables.store.rows import WEIGHT
from trainpipe.tables.table import ShardedTable, table_for, table_of
from trainpipe.tables.weight import Weight, saved_rows


class _Freezable(TableBatchedEmbeddingSlice):
    """A torchrec parameter that can be frozen. The original is a view, whose `requires_grad` is fixed.

    The user's optimizer may hold the parameter already, so it changes class, as torch's lazy parameters do.
    """

    __slots__ = ()
    _trains: bool

    @property
    def requires_grad(self) -> bool:
        return self._trains

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        self.__dict__["_trains"] = trains

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self


@contextmanager
def _naming(table: str, path: str) -> Iterator[None]:
    """Put the table's name before the message of any refusal that is raised inside the block."""
    try:
        yield
    except (ValueError, NotImplementedError) as reason:
        raise NotImplementedError(f'table "{table}" of {path or "the model"}: {reason}') from None


def describe(path: str, module: Any) -> Collection:
    """Describe a sharded module. Raise NotImplementedError if it would not equal the plain loop."""
    name = type(module).__name__
    if "ManagedCollision" in name:
        raise NotImplementedError(
            f"{path} is a {name}: sharded managed collision is not supported; {unsharded.MAP_INSTEAD}"
        )
    if type(module) not in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
        raise NotImplementedError(
            f"{path} is a {name}: trainpipe does not support this kind of module when sharded"
        )
    if isinstance(torchrec_private.environment(module), ShardingEnv2D):
        raise NotImplementedError(f"{path} uses 2D sharding, whose replicas drift from the plain loop")
    pooled = isinstance(module, ShardedEmbeddingBagCollection)
    collection = Collection(path, module, pooled, weighted=torchrec_private.is_weighted(module), sharded=True)
    weights = module.state_dict()
    for config in torchrec_private.configs(module):
        with _naming(config.name, path):
            _add_table(collection, config, weights)
    tables = [table.config for table in collection.tables]
    if pooled:
        collection.make_output = unsharded.pooled_output(tables)
    else:
        collection.make_output = unsharded.sequence_output(tables, torchrec_private.needs_indices(module))
    return collection


def _add_table(collection: Collection, config: Any, weights: dict[str, Any]) -> None:
    module = collection.module
    plan = module.module_sharding_plan[config.name]
    _require_supported(config, plan.compute_kernel)
    leaf: Any = leaves_of(module)[config.name]
    if any(hook_dicts(leaf)) or not isinstance(leaf.weight, nn.Parameter) or has_gradient_hooks(leaf.weight):
        raise ValueError(
            "hooks, pruning and parametrizations do not work on a table that torchrec has sharded"
        )
    key = f"{leaves_attribute(module)}.{config.name}.{WEIGHT}"
    if (table := table_of(leaf)) is None:
        rows = None
        if plan.sharding_type != "data_parallel":
            ranks = torchrec_private.environment(module).world_size
            rows = _rows_of(weights[key], config.name, plans.blocks_of(plan), ranks)
        table = table_for(leaf, unsharded.from_config(config), rows)
        if type(table.parameter) is TableBatchedEmbeddingSlice:
            table.parameter.__class__ = _Freezable
        table.parameter.requires_grad_(not _was_frozen(module, table))  # From now on, the user controls this.
    collection.tables.append(table)
    collection.keys.append(f"{collection.path}.{key}".lstrip("."))
    # Lookups read the kernel's memory, and pass through neither the table's module nor its parameter.
    memory = range(leaf.weight.data_ptr(), leaf.weight.data_ptr() + leaf.weight.nbytes)
    if any(shard.weight.data_ptr() not in memory for shard in table.rows.shards()):
        raise ValueError(
            "its parameter or its `.data` was replaced, which a sharded table does not follow; copy the "
            "values in with `copy_`, load_state_dict or checkpoint.scatter"
        )


def _was_frozen(module: Any, table: ShardedTable) -> bool:
    if (origin := torchrec_private.unsharded_parameters(module).get(table.name)) is not None:
        return not origin.requires_grad
    if (names := frozen.frozen_tables(module)) is not None:
        return table.name in names
    warnings.warn(
        f'torchrec forgets whether table "{table.name}" was frozen, and has sharded it before trainpipe was '
        "imported, so it trains; import trainpipe after torch and before sharding, or freeze it from now on",
        stacklevel=2,
    )
    return False


def _require_supported(config: Any, kernel: str) -> None:
    if config.data_type.name not in unsharded.DTYPES:
        raise ValueError(f"{config.data_type.name} tables do not train; use float32, float16 or bfloat16")
    if kernel not in ("fused", "dense"):
        raise ValueError(
            f'the kernel "{kernel}" is not supported: no UVM caching, no key-value; use '
            "trainpipe.shard(model, device, cache=trainpipe.Cache(bytes))"
        )
    if kernel == "dense" and (dtype := unsharded.DTYPES[config.data_type.name]) != torch.float32:
        raise ValueError(
            f"torchrec's dense kernel does not round {dtype} stochastically; use trainpipe.shard"
        )


def _rows_of(sharded: Any, name: str, blocks: list[Block], ranks: int) -> DenseRows:
    """Return rows on the memory of a ShardedTensor or a DTensor."""
    saved = saved_rows(sharded)
    own = tuple(Block(0, block.ids, block.columns(WEIGHT)) for block in saved.blocks)  # type: ignore[arg-type]
    tensors = [block.values[WEIGHT] for block in saved.blocks]
    if tensors:
        device = tensors[0].device
        dtype = tensors[0].dtype
    else:
        device = torch.device("cpu")
        dtype = sharded.dtype
    rows = DenseRows(name, saved.shape, Placement(tuple(blocks), own, ranks), dtype, device)
    rows.tensors[WEIGHT] = tensors
    return rows


def live_tensors(module: Any) -> dict[str, Tensor]:
    """Return the state dict of any sharded module, with a Weight for each matrix that is sharded."""
    tensors = module.state_dict()
    for name, value in tensors.items():
        if hasattr(value, "local_shards") or hasattr(value, "to_local"):
            # Only this rank's shards are needed. Any number of ranks above 1 marks the rows as sharded.
            tensors[name] = Weight(_rows_of(value, name, blocks=[], ranks=2))
    return tensors


def assign_optimizers(collection: Collection, owner: Any) -> None:
    """Give each table the optimizer that torchrec was told of. `owner` is the DistributedModelParallel."""
    module = collection.module
    if collection.pooled:
        kind = EmbeddingBagCollection
    else:
        kind = EmbeddingCollection
    sharders = [sharder for sharder in getattr(owner, "sharders", []) if sharder.module_type is kind]
    if sharders:
        of_sharder = sharders[-1].fused_params or {}
    else:
        of_sharder = {}
    settings = torchrec_private.fused_settings(module)
    for table in collection.tables:
        with _naming(table.name, collection.path):
            _assign_optimizer(table, module, settings[table.name], of_sharder)


def _assign_optimizer(table: ShardedTable, module: Any, settings: Any, of_sharder: dict[str, Any]) -> None:
    origin = torchrec_private.unsharded_parameters(module).get(table.name, table.parameter)
    # Where the origin is unknown, a declaration shows as settings that differ from the sharder's.
    differs = any(settings.get(name) != of_sharder.get(name) for name in ("optimizer", "learning_rate"))
    was_declared = differs or bool(declarations(origin))
    if "optimizer" in settings:
        name = settings["optimizer"].name
    else:
        name = "EXACT_SGD"
    if module.module_sharding_plan[table.name].compute_kernel == "fused":
        _use_fused_optimizer(table, module, name, settings, was_declared)
    elif was_declared:
        _declare_again(table, name, settings)
    elif "optimizer" in of_sharder:
        warnings.warn(
            f'table "{table.name}" is on no fused kernel, so fused_params do not reach it and it is '
            "left to the dense optimizer; apply_optimizer_in_backward holds under every plan",
            stacklevel=9,
        )
    if table.rate is None:
        return
    if needs_whole_rows(kind_of_fused(name)) and not table.rows.placement.has_whole_rows:
        raise ValueError(NEEDS_WHOLE_ROWS)
    for instance in declared(origin):
        if instance.param_groups:
            table.rate.follow(instance)


def _use_fused_optimizer(
    table: ShardedTable, module: Any, name: str, settings: Any, was_declared: bool
) -> None:
    """Give the table its row optimizer, on torchrec's own state, so torchrec's `state_dict` stays valid."""
    kind = kind_of_fused(name)
    if settings.get("weight_decay") and not _decays(kind, settings, was_declared):
        raise ValueError(f"fbgemm's {name} ignores this weight_decay; use trainpipe.shard")
    # apply_optimizer_in_backward means torch's defaults. Anything else means fbgemm's.
    if was_declared:
        defaults = {}
    else:
        defaults = {"learning_rate": 0.01, "eps": 1e-8}
    chosen = sparse_form(kind, f"the fused optimizer {name}", defaults | settings)
    if chosen.initial_accumulator_value:
        raise ValueError("torchrec's fused kernels start their sums at 0; use trainpipe.shard")
    table.set_rule(rule := row_optimizer(chosen))
    table.rate = table.rate or Rate(table.name, chosen.lr)
    if (optimizer := fused_optimizer_of(module, table)) is None:
        return
    table.rate.follow(optimizer)
    state = optimizer.state[optimizer.params[f"{leaves_attribute(module)}.{table.name}.{WEIGHT}"]]
    for each in rule.state:
        blocks = saved_rows(state[f"{table.name}.{each.fused_name}"]).blocks
        by_corner = {(block.ids[0], block.first_column): block.values[WEIGHT] for block in blocks}
        tensors = [by_corner.get((own.rows.start, own.columns.start)) for own in table.rows.placement.own]
        if any(tensor is None for tensor in tensors):
            raise ValueError(NEEDS_WHOLE_ROWS)
        table.rows.put_column(each.name, table.state_columns[each.name], tensors)  # type: ignore[attr-defined]


def _decays(kind: str | None, settings: dict[str, Any], was_declared: bool) -> bool:
    """Return whether the fused optimizer applies weight decay.

    torchrec's RowWiseAdagrad class means L2, though fbgemm does nothing without a mode.
    """
    has_mode = was_declared or getattr(settings.get("weight_decay_mode"), "name", "NONE") != "NONE"
    return kind in ("adamw", "partial_rowwise_adam") or (kind == "rowwise_adagrad" and has_mode)


def _declare_again(table: ShardedTable, name: str, settings: Any) -> None:
    """Restore the declared optimizer that torchrec drops for a data-parallel or dense-kernel table."""
    kind = kind_of_fused(name)
    declaration = Declaration(*dense_form(kind, name, settings))
    has_rule = is_ours(declaration.optimizer_class)
    if has_rule and row_optimizer(sparse_form(kind, name, settings)).moves_on_zero_gradient:
        raise ValueError(
            f"on no fused kernel, {name} with its moments or weight_decay would move every row; use "
            "trainpipe.shard"
        )
    table.rate = table.rate or Rate(table.name, float(declaration.settings["lr"]))
    if table.rows.placement.own and not declared(table.parameter):
        declare(table.parameter, [declaration])
    follow_declarations(table)


def trains_by_default(collection: Collection, table: ShardedTable) -> bool:
    """Say whether the table trains by SGD at 0.01 only because that is torchrec's rule."""
    settings = torchrec_private.fused_settings(collection.module)[table.name]
    return table.rule is not None and not settings.keys() & {"optimizer", "learning_rate"}


def take_over(collection: Collection) -> None:
    """Have the module predict outside the pipeline as the unsharded one would."""
    vars(collection.module).setdefault("forward", functools.partial(_as_unsharded, collection.module))


def take_over_processors(module: Any) -> None:
    """Run the feature processors before the lookup, as the unsharded module does.

    torchrec would run them on the owning rank, inside its own lookup.
    """
    vars(module).setdefault("forward", functools.partial(_process_and_look_up, module))


def _process_and_look_up(module: Any, features: Any) -> Any:
    processors, collection = torchrec_private.processors_and_collection(module)
    if isinstance(features, Jagged):
        features = features.to_torchrec()
    if isinstance(processors, nn.ModuleDict):
        return collection(apply_feature_processors_to_kjt(features, processors))
    return collection(processors(features))


def _as_unsharded(module: Any, features: Any) -> Any:
    """Run torchrec's own lookup, outside the pipeline, and return what the unsharded module would.

    Left alone it orders the output's columns by the plan, and applies weights to unweighted tables.
    """
    if torch.is_grad_enabled():
        _pass_rates_to_the_kernels(module)
    if isinstance(features, Jagged):
        features = features.to_torchrec()
    if not isinstance(module, ShardedEmbeddingBagCollection):
        return type(module).forward(module, features)
    if not torchrec_private.is_weighted(module) and features.weights_or_none() is not None:
        features = torchrec_private.without_weights(features)
    result = type(module).forward(module, features)
    tables = [unsharded.from_config(config) for config in torchrec_private.configs(module)]
    names = [output.name for output in outputs_of(tables)]
    if torchrec_private.output_names(module) == names:
        return result
    by_name = result.wait().to_dict()
    return unsharded.pooled_output(tables)(torch.cat([by_name[name] for name in names], dim=1))


def _pass_rates_to_the_kernels(module: Any) -> None:
    """Give torchrec's kernels the latest rates, since outside the pipeline they step in backward()."""
    rates: dict[Any, float] = {}
    for table in filter(None, map(table_of, leaves_of(module).values())):
        if table.rate is None or (optimizer := fused_optimizer_of(module, table)) is None:
            continue
        if not same_rate(rates.setdefault(optimizer, table.rate()), table.rate()):
            raise NotImplementedError(
                f'table "{table.name}" has its own rate, but shares a kernel of torchrec\'s that has one '
                "rate; outside the pipeline, call the model under torch.no_grad()"
            )
    for optimizer, lr in rates.items():
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()  # This only hands the rate to the kernel.
