"""Defines `Collection`, the description of a table module that every adapter returns.

It also decides whether the pipeline can *serve* the module, which is to do its lookups in place of its
forward.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainpipe.tables.config import Table
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.leaves import TableEmbedding, TableEmbeddingBag
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.optim.plain import HALF
from trainpipe.tables.random import Bounds
from trainpipe.tables.store.rows import WEIGHT
from trainpipe.tables.table import ShardedTable, only_parameter, table_for

_LEAVES = (nn.Embedding, nn.EmbeddingBag, TableEmbedding, TableEmbeddingBag)
Start = Bounds | Callable[[Tensor], Any]  # A table starts from a known distribution, or the user's function.


@dataclass(eq=False)
class Collection:
    """A table module and its tables; or all of the model's plain embeddings, as one."""

    path: str
    module: Any
    pooled: bool = False  # It gives a vector for each bag of ids, and not one for each id.
    weighted: bool = False  # Its input has a weight for each id.
    make_output: Callable[..., Any] = list  # This builds the module's result from the looked-up tensors.
    tables: list[ShardedTable] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # Each table has this key in the plain model's state dict.
    starts: Sequence[Start] = ()  # These initialise the tables that were built on the meta device.
    obstacle: str | None = None  # For this reason the module has to run its own forward.
    plain: bool = False  # Each table is an nn.Embedding or nn.EmbeddingBag that the model calls itself.
    sharded: bool = False  # The user's DistributedModelParallel has made the module.
    owner: Any = None  # This is that DistributedModelParallel.
    # This is called as a backward reaches one of its lookups, and says whether to keep the gradient.
    on_backward: Callable[[], bool] = lambda: True

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that the model calls to look these tables up."""
        if self.plain:
            return [table.module for table in self.tables]
        return [self.module]

    @property
    def has_id_weights(self) -> bool:
        """Whether ids have weights. A mean counts, as only a weighted sum can be split over ranks."""
        return self.weighted or any(table.config.pooling == "mean" for table in self.tables)

    def add(self, config: Table, leaf: nn.Module, path: str) -> None:
        """Add the table whose weight is in `leaf`, a module at this path."""
        if only_parameter(leaf) is None:
            self.obstacle = f'table "{config.name}" is wrapped or has hooks'
            return
        self.tables.append(table_for(leaf, config))
        self.keys.append(next(leaf.named_parameters(path.lstrip(".")))[0])


def leaves_attribute(module: Any) -> str:
    """Return the attribute under which a collection keeps one submodule for each table."""
    if hasattr(module, "embedding_bags"):
        return "embedding_bags"
    return "embeddings"


def leaves_of(module: Any) -> Mapping[str, nn.Module]:
    """Return a collection's *leaves*, the submodules that each have one table's `weight`, by name."""
    return getattr(module, leaves_attribute(module))


def add_tables(collection: Collection, configs: Sequence[Table]) -> None:
    for config in configs:
        path = f"{collection.path}.{leaves_attribute(collection.module)}.{config.name}"
        collection.add(config, leaves_of(collection.module)[config.name], path)


def hook_dicts(module: nn.Module) -> list[Any]:
    """Return the dicts of the hooks that run when the module is called."""
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    ]


def obstacle_to_placing(collection: Collection, tied: set[Tensor]) -> str | None:
    """Say why only the module's own forward can give its result, so that `shard` must leave it as it is."""
    if collection.obstacle is not None:
        return collection.obstacle
    for table in collection.tables:
        leaf = table.module
        dtype = table.parameter.dtype
        is_wrapped = type(leaf) not in _LEAVES or WEIGHT not in leaf._parameters
        has_unserved_hooks = any(hook_dicts(leaf)) and not table.is_plain  # A plain one runs its hooks.
        if is_wrapped or has_unserved_hooks:
            return f'table "{table.name}" is wrapped or has hooks'
        if is_dtensor(table.parameter):
            return f'table "{table.name}" is a DTensor'
        if has_gradient_hooks(table.parameter):
            return f'table "{table.name}" has a gradient hook'
        has_padding = leaf.padding_idx is not None and not table.is_plain
        if leaf.scale_grad_by_freq or leaf.max_norm is not None or has_padding:
            return f'table "{table.name}" has options of its own'
        # torchrec builds a bfloat16 table as float16, and `shard` converts it.
        if dtype != table.config.dtype and not (dtype in HALF and table.config.dtype in HALF):
            return f'table "{table.name}" is {dtype}'
        if table.parameter in tied:
            return f'table "{table.name}" shares its weights with another module'
    return None


def obstacle_to_serving(collection: Collection, tied: set[Tensor]) -> str | None:
    """Say why the module must run its own forward, as part of the dense network. That is exact too."""
    if (reason := obstacle_to_placing(collection, tied)) is not None:
        return reason
    for table in (each for each in collection.tables if each.is_whole):
        dtype = table.parameter.dtype
        if not table.parameter.is_contiguous():
            return f'table "{table.name}" is not contiguous'
        if table.module.sparse and table.rule is None:
            return f'table "{table.name}" has options of its own: its optimizer expects a sparse gradient'
        if dtype != table.config.dtype or (dtype in HALF and table.rule is None):
            return f'table "{table.name}" is {dtype}'
    return None
