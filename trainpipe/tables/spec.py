"""What discovery finds in a model: its table modules, their tables, and the shards that live here."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainpipe.tables.held.holding import Holding
from trainpipe.tables.modules import Table
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import Declaration
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.store.row_store import Shard


@dataclass(eq=False)
class PlacedTable:
    """One table, as this rank sees it."""

    table: Table
    name: str  # in the plain model's state dict
    module: nn.Module  # that the model calls for it
    parameter: nn.Parameter  # holds this rank's shards, one below the other
    origin: Tensor  # the parameter before sharding, where that is known
    shards: list[Shard]
    placement: str  # in words
    replicated: bool = False  # every rank has all of it
    whole_rows: bool = True  # False if it is sharded column-wise
    holding: Holding | None = None  # if its memory is laid out by this project

    # How it trains:
    sparse: RowOptimizer | None = None  # if None, the gradient goes to parameter.grad for an optimizer
    lr: float | None = None  # the first rate of its own optimizer; None if it has none
    by_default: bool = False  # nobody chose that optimizer
    on_fused_kernel: bool = False  # of torchrec, which has its optimizer's state
    fused_optimizer: Any = None  # torchrec's, on the ranks that hold such a shard
    declaration: Declaration | None = None  # the ordinary optimizer that sharding dropped
    rate: Rate | None = None  # once it has been taken over
    record: dict[str, Any] = field(default_factory=dict)  # has its "step", if it counts them
    trained_earlier: bool = False  # it was not frozen for some earlier batch of the open window

    @property
    def trains(self) -> bool:
        """As in torch, freezing it does not take away the gradient that it has."""
        return self.trained_earlier or self.parameter.requires_grad

    @property
    def counts_steps(self) -> bool:
        """The rounding of half-precision rows goes by the step too."""
        return self.sparse is not None and (self.sparse.counts_steps or self.table.dtype.itemsize == 2)

    @property
    def steps(self) -> int:
        """The updates in which any rank had a gradient for it."""
        return int(self.record.get("step", 0))

    @steps.setter
    def steps(self, count: int) -> None:
        if isinstance(self.record.get("step"), Tensor):  # as torch's Adagrad has it
            self.record["step"].fill_(count)
        else:
            self.record["step"] = count

    @property
    def keyed(self) -> Any:
        """Its KeyedRows, if it holds only the rows that have been used."""
        return None if self.holding is None else self.holding.keyed

    @property
    def cache(self) -> Any:
        """Its TableCache, if it has one."""
        return None if self.holding is None else self.holding.any_cache

    @property
    def finds_slots_on_host(self) -> bool:
        return self.keyed is not None or self.cache is not None


@dataclass(eq=False)
class Collection:
    """A table module whose calls the pipeline serves; or all of the model's plain embeddings, as one."""

    path: str
    module: nn.Module
    tables: list[PlacedTable]
    pooled: bool
    weighted: bool
    wrap: Callable[..., Any]  # builds what the module returns; see outputs.py
    sharded: bool = False
    guard: AbstractContextManager[None] | None = None  # to enter while a batch runs
    plain: bool = False  # each table is an nn.Embedding or nn.EmbeddingBag that the model calls itself

    @property
    def modules(self) -> list[nn.Module]:
        return [placed.module for placed in self.tables] if self.plain else [self.module]

    @property
    def has_id_weights(self) -> bool:
        """A mean is a weighted sum too, which stays right when a bag's rows live on several ranks."""
        return self.weighted or any(placed.table.pooling == "mean" for placed in self.tables)


@dataclass(eq=False)
class DenseTable:
    """A table of a module that runs its own forward. It trains like a dense layer."""

    table: Table
    name: str  # in the plain model's state dict
    module: nn.Module
    parameter: nn.Parameter
    lr: float | None


_loads: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def count_loads(module: nn.Module) -> int:
    """How often weights have been loaded into the module since this was first asked."""
    if module not in _loads:
        _loads[module] = 0
        module.register_load_state_dict_post_hook(note_load)
    return _loads[module]


def note_load(module: nn.Module, _: object = None) -> None:
    """Outdates the module's prepared lookups. Pickled models name this hook, so it cannot move."""
    if module in _loads:
        _loads[module] += 1
