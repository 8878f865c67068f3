"""Records element-wise operations on sharded tables in a forward as a *formula*, to be computed later.

An L2 penalty is `(0.01 * weight.square()).sum()`. If such a formula is summed, it is sent to the table's
owners, each of which evaluates it on its own rows. That also works when an owner has no batch, or has taken
another branch. Any other use of a formula evaluates it here, on a full copy of the table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from trainpipe.tables.derived import DerivedTensor, written_arguments
from trainpipe.tables.uncompiled import uncompiled
from trainpipe.tables.weight import Weight
from trainpipe.tables.whole_reads import running_batch


class Operand(NamedTuple):
    """The weights of the table that has this number on every rank."""

    table: int


class Operation(NamedTuple):
    """One of torch's element-wise operators, applied to expressions and plain numbers."""

    operator: str  # An example is "mul.Tensor".
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


Expression = Operand | Operation


def detached(expression: Expression) -> Expression:
    return Operation("detach.default", (expression,))


def evaluate(expression: Any, weights_of: Callable[[int], Tensor]) -> Any:
    """Return the expression's value, given each table's weights, or the same part of each."""
    if isinstance(expression, Operand):
        return weights_of(expression.table)
    if not isinstance(expression, Operation):
        return expression
    args = [evaluate(each, weights_of) for each in expression.args]
    return _operator(expression.operator)(*args, **dict(expression.kwargs))


@functools.cache
def _operator(full_name: str) -> Any:
    name, overload = full_name.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


@functools.lru_cache(1024)
def tables_in(expression: Any, differentiated: bool = False) -> tuple[int, ...]:
    """Return the numbers of the expression's tables, or only of those that its gradient reaches."""
    if isinstance(expression, Operand):
        return (expression.table,)
    if not isinstance(expression, Operation) or (differentiated and expression.operator == "detach.default"):
        return ()
    return tuple(sorted({table for each in expression.args for table in tables_in(each, differentiated)}))


class Result(NamedTuple):
    """The properties, such as the dtype, of the tensor that a formula stands for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Contents:
    """What a formula shares with its detached aliases: its expression, and its value once that is needed.

    `source` is the DirectUse of the batch that made it.
    """

    def __init__(self, expression: Expression, source: Any) -> None:
        self.expression = expression
        self.source = source
        self.value: Tensor | None = None


class Formula(DerivedTensor):
    """The result of element-wise work on sharded tables, which has not been computed yet."""

    contents: Contents
    is_detached: bool

    def __new__(cls, contents: Contents, result: Result | Tensor, is_detached: bool = False) -> Self:
        formula = cls._make_wrapper_subclass(cls, result.shape, dtype=result.dtype, device=result.device)
        formula.contents = contents
        formula.is_detached = is_detached
        return formula

    def __init__(self, contents: Contents, result: Result | Tensor, is_detached: bool = False) -> None:
        pass

    def expression(self) -> Expression | None:
        """Return the expression, if it still says what this tensor is and where its gradient goes."""
        expression = self.contents.expression
        if self.contents.value is not None or self._backward_hooks:
            return None
        if not self.requires_grad:
            return detached(expression)
        # Otherwise a custom autograd function has returned it, and has its own idea of the gradient.
        is_differentiable = not self.is_detached and tables_in(expression, differentiated=True)
        return expression if is_differentiable else None

    def value(self) -> Tensor:
        if self.contents.value is None:
            self.contents.source.compute(self.contents)
        assert self.contents.value is not None
        return self.contents.value

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            batch = running_batch()
            total = None if batch is None else batch.total(function, args, kwargs)
            return function(*args, **kwargs) if total is None else total

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(operator, args, kwargs or {})


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if operator is torch.ops.aten.detach.default:
        return Formula(args[0].contents, args[0], is_detached=True)
    batch = running_batch()
    if batch is not None and (result := batch.defer(operator, args, kwargs)) is not None:
        return result
    written = written_arguments(operator, args, kwargs)
    if batch is not None and written and isinstance(written[0], Weight):
        # A momentum encoder writes a formula to a table, for which each rank needs only its own rows.
        args = [
            each.contents.source.on_own_rows(each) if isinstance(each, Formula) else each for each in args
        ]
    result = DerivedTensor.call_on_values(operator, args, kwargs)
    return written[0] if written and isinstance(written[0], Tensor) else result


_SUMS = (torch.sum, Tensor.sum)
_MEANS = (torch.mean, Tensor.mean)
_NORMS = (torch.norm, Tensor.norm, torch.linalg.vector_norm, torch.linalg.norm)
REDUCTIONS = frozenset([*_SUMS, *_MEANS, *_NORMS])


def reduce_by_sums(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], total: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """Compute a reduction of all elements from `total`, which sums them. Return None for any other."""
    tensor, *others = args
    options = {name: value for name, value in kwargs.items() if value is not None and value is not False}
    if function not in _NORMS:
        if others or options:
            return None
        return total(tensor) if function in _SUMS else total(tensor) / tensor.numel()
    order = others.pop() if len(others) == 1 else options.pop("p", options.pop("ord", "fro"))
    if others or options or tensor.dtype != torch.float32:
        return None
    if order != "fro" and function is torch.linalg.norm:  # Its other orders are norms of a matrix.
        return None
    if order == 1:
        return total(tensor.abs())
    if order not in ("fro", 2):
        return None
    squares = total(tensor.square())
    # As in torch, a table of zeros gets a gradient of zero, where the root's own would be infinite.
    is_zero = squares == 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
