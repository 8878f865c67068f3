"""The parameters of sharded tables: letting users freeze them, and keeping a forward from reading a shard.

torchrec makes these objects, and the user's optimizer may hold them already, so new ones in their place would
not do. They change class instead, as torch's lazy parameters do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice

# What says nothing about the values.
_HARMLESS = {
    *("device", "dtype", "layout", "shape", "size", "dim", "ndim", "numel", "element_size", "data_ptr"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "__hash__", "__len__"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
_table_names = WeakIdKeyDictionary()  # of every parameter that has been adopted


class _Freezable(TableBatchedEmbeddingSlice):
    """torchrec's parameter is a view, whose `requires_grad` torch lets nobody change."""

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


class _Shard(_Freezable):
    """This rank's part of a table that is spread over several."""

    __slots__ = ()


class _NoShard(nn.Parameter):
    """The empty parameter on a rank that has no part of such a table."""


def adopt(parameter: Any, table: str, trains: bool, spread: bool) -> None:
    """The first time only: afterwards `requires_grad` is the user's."""
    if parameter in _table_names:
        return
    _table_names[parameter] = table
    if type(parameter) is TableBatchedEmbeddingSlice:
        parameter.__class__ = _Shard if spread else _Freezable
    elif spread and type(parameter) is nn.Parameter:
        parameter.__class__ = _NoShard
    parameter.requires_grad_(trains)


class RefusingReads:
    """Inside a `with` block, computing with a shard raises. Outside it nothing is checked, or slowed down."""

    def __enter__(self) -> None:
        for kind in (_Shard, _NoShard):
            kind.__torch_function__ = classmethod(_refuse_reading)  # type: ignore[assignment]

    def __exit__(self, *error: object) -> None:
        for kind in (_Shard, _NoShard):
            kind.__torch_function__ = nn.Parameter.__torch_function__  # type: ignore[method-assign]


def _refuse_reading(
    cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    name = function.__name__
    if name in ("__get__", "__set__"):  # of a property
        name = function.__self__.__name__  # type: ignore[attr-defined]
    with torch._C.DisableTorchFunctionSubclass():
        if name in _HARMLESS or name.startswith("is_"):
            return function(*args, **(kwargs or {}))
        shard = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, (_Shard, _NoShard)))
        raise NotImplementedError(
            f'the model reads the weights of table "{_table_names[shard]}" directly, but each rank '
            "holds only a shard of them; look the rows up, or make the table data-parallel"
        )
