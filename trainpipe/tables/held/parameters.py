"""Parameters that are not what they seem: a part of a table, or a table whose latest rows are in a cache.

They change class, as torch's lazy parameters do, since the user's optimizer may hold them already.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:  # it imports NumPy, which other tables do without
    from trainpipe.tables.store.cache import TableCache

# What says nothing about the values.
_HARMLESS = {
    *("device", "dtype", "layout", "shape", "size", "dim", "ndim", "numel", "element_size", "data_ptr"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad", "__hash__", "__len__"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    *("_backward_hooks", "_post_accumulate_grad_hooks", "requires_grad_"),
}
table_names = WeakIdKeyDictionary()  # by parameter
_caches = WeakIdKeyDictionary()


@functools.lru_cache(256)
def _is_harmless(function: Callable[..., Any]) -> bool:
    name = function.__name__
    if name in ("__get__", "__set__"):  # of a property
        name = function.__self__.__name__  # type: ignore[attr-defined]
    return name in _HARMLESS or name.startswith("is_")


class Partial(nn.Parameter):
    """Holds a shard of a table; or nothing, on a rank without one and for a keyed table."""


class Cached(nn.Parameter):
    """Whoever reads it finds every row current, and whatever is written to it reaches the cache."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not _is_harmless(function):
                for leaf in tree_leaves((args, kwargs)):
                    if isinstance(leaf, Cached) and leaf in _caches:
                        RefusingReads.check(leaf)
                        _caches[leaf].flush()
            return function(*args, **(kwargs or {}))


def mark_partial(parameter: Any, table: str) -> None:
    table_names[parameter], parameter.__class__ = table, Partial


def mark_cached(parameter: Any, table: str, cache: TableCache) -> None:
    table_names[parameter], _caches[parameter], parameter.__class__ = table, cache, Cached


class RefusingReads:
    """Inside a `with` block, computing with such a parameter raises.

    Outside it, a shard is not slowed down.
    """

    kinds: ClassVar[list[Any]] = [Partial]
    _entered: ClassVar[int] = 0

    def __enter__(self) -> None:
        RefusingReads._entered += 1
        for kind in self.kinds:
            kind.__torch_function__ = classmethod(_refuse_reading)

    def __exit__(self, *error: object) -> None:
        RefusingReads._entered -= 1
        for kind in self.kinds:
            kind.__torch_function__ = nn.Parameter.__torch_function__

    @classmethod
    def check(cls, cached: Cached) -> None:
        if cls._entered:
            raise NotImplementedError(
                f'the model reads the weights of table "{table_names[cached]}" directly, but only the '
                "rows in use are on the device; look the rows up, or enlarge the cache"
            )


def _refuse_reading(
    cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if _is_harmless(function):
            return function(*args, **(kwargs or {}))
        shard = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in RefusingReads.kinds)
        raise NotImplementedError(
            f'the model reads the weights of table "{table_names.get(shard)}" directly, but each rank '
            "holds only a shard of them, or the rows that were used; look the rows up, or make the table "
            "data-parallel"
        )
