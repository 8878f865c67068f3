"""Wraps every private name of torchrec's that the pipeline uses. A test fails if a release moves one.

Nothing here imports torchrec. `module` is a sharded bag or sequence collection.
"""

from __future__ import annotations

from typing import Any


def environment(module: Any) -> Any:
    """Return the module's ShardingEnv, or None if it has none."""
    return getattr(module, "_env", None)


def configs(module: Any) -> list[Any]:
    """Return the tables' configs, in the unsharded module's order."""
    return list(module._table_name_to_config.values())


def fused_settings(module: Any) -> dict[str, dict[str, Any]]:
    """Return for each table the sharder's fused_params, overlaid with what was declared for the table."""
    shardings = getattr(module, "_embedding_shardings", None) or module._sharding_type_to_sharding.values()
    return {
        table.name: table.fused_params or {}
        for sharding in shardings
        for on_one_rank in sharding._grouped_embedding_configs_per_rank
        for grouped in on_one_rank
        for table in grouped.embedding_tables
    }


def unsharded_parameters(module: Any) -> dict[str, Any]:
    """Return the parameters as they were before sharding, by table name, if torchrec has kept them."""
    infos = getattr(module, "sharding_type_to_sharding_infos", {}).values()
    return {info.embedding_config.name: info.param for of_one_type in infos for info in of_one_type}


def is_weighted(module: Any) -> bool:
    return bool(getattr(module, "_is_weighted", False))


def needs_indices(module: Any) -> bool:
    return bool(module._need_indices)


def output_names(module: Any) -> list[str]:
    """Return the names of a bag collection's outputs, in the order of their columns."""
    return list(module._embedding_names)


def without_weights(features: Any) -> Any:
    """Return a KeyedJaggedTensor of the same ids without weights. Only `to` keeps every kind of stride."""
    copy = features.to(features.device())
    copy._weights = copy._jt_dict = None
    return copy


def wrapped_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside an OptimizerWrapper or a KeyedOptimizerWrapper, or else None."""
    return getattr(optimizer, "_optimizer", None)


def clips(optimizer: Any) -> bool:
    """Return whether the optimizer is a GradientClippingOptimizer."""
    return hasattr(optimizer, "_clipping")


def clips_by_norm(optimizer: Any) -> bool:
    """Return whether the optimizer is a GradientClippingOptimizer that clips by norm."""
    return getattr(getattr(optimizer, "_clipping", None), "name", None) == "NORM"


def processors_and_collection(module: Any) -> tuple[Any, Any]:
    """Return the feature processors of a sharded collection, and the collection inside it."""
    return module._feature_processors, module._embedding_bag_collection
